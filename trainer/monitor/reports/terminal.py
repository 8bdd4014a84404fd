"""Prints sentences, tables, findings and a run's summary, and keeps them clear of the live display."""

import sys
import textwrap
from contextlib import AbstractContextManager, nullcontext

import rich.table
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from trainer.monitor.diagnose.finding import Finding
from trainer.monitor.diagnose.rules import verdict
from trainer.monitor.measure.records import RunRecord
from trainer.monitor.reports import document

PIPED_WIDTH = 400  # Wide enough that a table's rows aren't wrapped in a log file.
_live: Live | None = None  # While it shows, other output has to go through its console to land above it.


def console() -> Console:
    """The console to print through. It takes text literally, since names and paths may look like rich's markup."""
    if _live is not None:
        return _live.console
    plain = Console(markup=False, highlight=False, emoji=False)
    if plain.is_terminal:
        return plain
    return Console(markup=False, highlight=False, emoji=False, width=PIPED_WIDTH)


def show_live(content: RenderableType) -> None:
    """Draw `content` at the bottom of the terminal, in place of what was drawn there last."""
    global _live
    if _live is None:
        _live = Live(console=console(), auto_refresh=False, transient=True)
        _live.start()
    _live.update(content, refresh=True)


def clear_live() -> None:
    """Remove what `show_live` drew, if anything."""
    global _live
    live = _live
    _live = None
    if live is not None:
        live.stop()


def say(text: str, style: str = "") -> None:
    """A paragraph that the terminal wraps, so that commands and paths in it can be copied whole."""
    with _above_progress_bars():
        console().print(text, style=style, soft_wrap=True)


def _above_progress_bars() -> AbstractContextManager[None]:
    """A script's tqdm bars are cleared, and drawn again below. tqdm's lock would fix multiprocessing's start method."""
    bars = getattr(sys.modules.get("tqdm"), "tqdm", None)
    return bars.external_write_mode(nolock=True) if bars else nullcontext()


def print_table(table: document.Table) -> None:
    """Print a table without the spaces that rich pads its lines with."""
    output = console()
    with output.capture() as captured:
        output.print(render_table(table))
    lines = [line.rstrip() for line in captured.get().splitlines()]
    print("\n".join(lines), flush=True)


def print_findings(findings: list[Finding]) -> None:
    """Print each finding with its evidence, its fix and what the fix would gain."""
    for finding in findings:
        say(document.finding_title(finding), "bold yellow")
        say(_indented(finding.evidence))
        say(f"  Fix: {finding.fix}", "cyan")
        say(_indented(document.finding_outlook(finding)), "dim")


def _indented(text: str) -> str:
    """In a terminal it breaks between words. A fix doesn't get this, since it may hold a command to copy."""
    width = console().width if console().is_terminal else sys.maxsize
    lines = textwrap.wrap(text, max(1, width - 2), break_long_words=False, break_on_hyphens=False)
    return textwrap.indent("\n".join(lines), "  ")


def print_summary(run: RunRecord, findings: list[Finding]) -> None:
    """Print what a run ends with: its speed and metrics, where its time went, and the findings."""
    say(document.headline(run), "bold")
    if run.metrics:
        say(f"Validation: {values_text(run.metrics)}")
    if run.best:
        say(f"best.pt: {document.best_text(run.best)}")
    efficiency = document.efficiency_text(run.ranks[0])
    if efficiency:
        say(f"Rank 0: {efficiency}")
    memory = document.memory_text(run)
    if memory:
        say(f"Peak memory of a rank: {memory}")
    bad_files = document.bad_files(run)
    if bad_files:
        say(f"{len(bad_files)} unreadable file(s) were left out. summary.json lists them.")
    print_table(document.time_table(document.rank_tallies(run)))
    for table in document.profile_tables(run):
        print_table(table)
    print_findings(findings)
    for sentence in verdict(run, findings):
        say(sentence)


def render_table(table: document.Table) -> RenderableType:
    """A table without borders, below its title and explanation if it has them."""
    grid = rich.table.Table(box=None, header_style="dim", pad_edge=False, show_header=any(table.columns))
    for index, title in enumerate(table.columns):
        grid.add_column(Text(title), justify="left" if index < table.text_columns else "right", overflow="fold")
    for row in table.rows:
        grid.add_row(*map(Text, row))
    headings = [Text(text, "dim") for text in (table.title, table.explanation) if text]
    return Group(*headings, grid)


def values_text(values: dict[str, float]) -> str:
    """Such as "loss 0.6931  accuracy 0.5"."""
    return "  ".join(f"{name} {value:.4g}" for name, value in values.items())
