"""What the terminal shows of a run: its settings, a live display (plain lines when piped), and the summary."""

import shlex
import time
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.text import Text

from trainer.config.typed import spell
from trainer.monitor.diagnose.finding import Finding
from trainer.monitor.measure.records import RunFacts, RunRecord, Window, speed_of
from trainer.monitor.reports import document, terminal
from trainer.monitor.reports.columns import DATA_WAIT, HARDWARE, measured_columns, rate_text
from trainer.monitor.reports.terminal import say
from trainer.monitor.units import duration_text

# The least time between two updates of each kind.
REDRAW_SECONDS = 0.5
LINE_SECONDS = 10.0
METRICS_SECONDS = 1.0
# The settings that the trainer varies only on a GPU: each one's config key, and the value that it has without one.
_GPU_SETTINGS = {
    "decode": ("data.decode", "cpu"),
    "precision": ("speed.precision", "fp32"),
    "channels_last": ("speed.channels_last", False),
    "cudnn_benchmark": ("speed.cudnn_benchmark", False),
    "fused_optimizer": ("speed.fused_optimizer", False),
    "compile": ("speed.compile", False),
    "cuda_graph": ("speed.cuda_graph", False),
    "fold_stem": ("speed.fold_stem", False),
    "rewrites": ("speed.rewrites", False),
}


class ProgressDisplay:
    """Rank 0's terminal output. It reads `run` as the monitor fills it, and prints the settings when it is built."""

    def __init__(self, folder: Path, run: RunRecord, has_gpu: bool, has_tensorboard: bool = True) -> None:
        self._folder = folder
        self._run = run
        # A user's own loop, which has no config, has its own progress bar.
        self._is_live = terminal.console().is_terminal and bool(run.facts.config)
        self._warming_up = True
        self._steps_shown_at = -LINE_SECONDS
        self._metrics_shown_at = -LINE_SECONDS
        self._shown_validation: int | None = None  # its step
        hint = f"   (tensorboard --logdir {shlex.quote(str(folder))})" if has_tensorboard else ""
        say(f"Run folder: {folder}{hint}", "bold")
        _print_settings(run.facts, has_gpu)

    def show_steps(self, windows: list[Window], values: dict[str, float]) -> None:
        """Show the latest steps, given each rank's window and the logged values, unless it is too soon for that."""
        just_warmed_up = self._warming_up and not windows[0].warmup
        self._warming_up = windows[0].warmup
        interval = REDRAW_SECONDS if self._is_live else LINE_SECONDS
        if time.monotonic() - self._steps_shown_at < interval and not just_warmed_up:
            return
        self._steps_shown_at = time.monotonic()
        headline = self._headline(windows, values)
        ranks = [(window.rank, window.tally) for window in windows]
        if self._is_live:
            self._redraw(headline, ranks)
        else:
            _print_line(headline, ranks)

    def show_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Print a validation's results. Some are skipped when epochs are very short."""
        if time.monotonic() - self._metrics_shown_at >= METRICS_SECONDS:
            self._metrics_shown_at = time.monotonic()
            self._shown_validation = step
            say(f"validation at step {step:,}: {terminal.values_text(metrics)}")

    def show_score(self, step: int, score: float, best: dict[str, Any] | None) -> None:
        """Print it below its validation's results, if those were printed."""
        if step != self._shown_validation or best is None:
            return
        verdict = "the best so far" if best["step"] == step else f"the best is {best['score']:.4g}"
        say(f"  score {score:.4g} ({best['name']}): {verdict}", "dim")

    def show_findings(self, findings: list[Finding]) -> None:
        """Print findings while the run goes on, so that the user can stop it and fix them."""
        if findings:
            say(f"Found so far, at step {self._run.step:,}:")
            terminal.print_findings(findings)

    def close(self, findings: list[Finding]) -> None:
        """Replace the live display with the summary. A failed run has none, which would bury its error."""
        terminal.clear_live()
        rate, _ = self._run.speed
        if self._run.status != "failed" and rate:
            say("")
            terminal.print_summary(self._run, findings)
            say(f"Report: {self._folder / 'report.html'}")
        elif self._run.facts.framework:
            ending = "failed" if self._run.status == "failed" else "ended too soon to be timed,"
            say(f"The script {ending} at step {self._run.step}. Report: {self._folder / 'report.html'}")

    def _redraw(self, headline: str, ranks: document.RankTallies) -> None:
        parts: list[RenderableType] = [Text(headline, "bold")]
        total_steps = self._run.facts.total_steps
        if total_steps:
            parts += [ProgressBar(total_steps, self._run.step, width=60), Text()]
        parts.append(terminal.render_table(document.time_table(ranks)))
        terminal.show_live(Group(*parts))

    def _headline(self, windows: list[Window], values: dict[str, float]) -> str:
        """Such as "step 120/600  epoch 1  loss 2.301  7,235 samples/s  17 s left"."""
        step = self._run.step
        facts = self._run.facts
        parts = [f"step {step:,}/{facts.total_steps:,}" if facts.total_steps else f"step {step:,}"]
        if facts.steps_per_epoch:
            parts.append(f"epoch {(step - 1) // facts.steps_per_epoch + 1}")
        if values:
            parts.append(terminal.values_text(values))
        rate, unit = speed_of([window.tally for window in windows])
        if windows[0].warmup or not rate:
            return "  ".join([*parts, "warming up"])
        parts.append(f"{rate_text(rate)} {unit}{document.items_text(facts, [window.tally for window in windows])}")
        if facts.total_steps:
            measured = self._run.ranks[0].measured
            steps_left = max(0, facts.total_steps - step)
            parts.append(f"{duration_text(steps_left * measured.wall / measured.steps)} left")
        return "  ".join(parts)


def _print_settings(facts: RunFacts, has_gpu: bool) -> None:
    rows = []
    for name, setting in facts.settings.items():
        if has_gpu or not _matters_only_on_gpu(facts, name):
            rows.append([f"  {name}", spell(setting["value"]), setting["reason"]])
    if rows:
        terminal.print_table(document.Table("", ["", "", ""], rows, text_columns=3))


def _matters_only_on_gpu(facts: RunFacts, name: str) -> bool:
    """False for a setting that the user chose, and for one with an unusual value, such as a float64 model's fp64."""
    if name not in _GPU_SETTINGS:
        return False
    key, usual_value = _GPU_SETTINGS[name]
    # The basis wouldn't do: the plan overrules a user's cuda_graph=true, and the user should see that it did.
    return facts.config.get(key) == "auto" and facts.setting(name) == usual_value


def _print_line(headline: str, ranks: document.RankTallies) -> None:
    """One line for a log file, with each rank's wait for data and its hardware's readings."""
    rows = document.rank_rows(ranks)
    columns = measured_columns([DATA_WAIT, *HARDWARE], [tally for _, tally in rows])
    parts = [headline]
    for name, tally in rows:
        figures = [f"{column.title} {column.text(tally)}" for column in columns if column.text(tally)]
        parts.append(f"{name}: {', '.join(figures)}")
    say(" | ".join(parts))
