"""`python -m trainer report RUN [OTHER ...]`"""

from collections.abc import Sequence
from pathlib import Path

from trainer.arguments import Parser
from trainer.diagnose.rules import diagnose
from trainer.files import write_text
from trainer.messages import UserError
from trainer.outputs import document, html, markdown, terminal
from trainer.outputs.publisher import write_report
from trainer.outputs.stored import read_records


def main(arguments: Sequence[str]) -> int:
    parser = Parser("python -m trainer report", description="Rebuild report.html, for live and killed runs too.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR", help="several are also compared")
    parser.add_argument("--markdown", action="store_true", help="print Markdown, to paste into a forum")
    given = parser.parse_intermixed_args(arguments)
    runs = {str(folder): read_records(folder) for folder in given.runs}
    compared = [document.comparison(runs)] if len(runs) > 1 else []

    if given.markdown:
        parts = [*map(markdown.table_markdown, compared), *(markdown.run_markdown(*run) for run in runs.items())]
        print("\n\n".join(parts))
    else:
        for name, run in runs.items():
            terminal.say(f"{name}: {document.setup_text(run)}", "bold")
            terminal.print_summary(run, diagnose(run))
            terminal.say(f"Report: {Path(name, 'report.html')}\n")
        for table in compared:
            terminal.print_table(table)
            terminal.say(f"Comparison: {given.runs[0] / 'comparison.html'}")
    try:
        for name, run in runs.items():
            write_report(Path(name), run)
        for table in compared:
            sections = [html.table_html(table), *(html.run_html(*run) for run in runs.items())]
            write_text(given.runs[0] / "comparison.html", html.page(table.title, *sections))
    except OSError as error:
        raise UserError(
            f"Can't write {error.filename}: {error.strerror}. Copy the run folder, and report on the copy."
        ) from None
    return 0
