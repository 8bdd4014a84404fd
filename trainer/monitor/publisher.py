"""Hands what was measured to rank 0's outputs: the terminal, TensorBoard, trackers, and the run folder's files."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from trainer import messages
from trainer.files import write_json, write_text
from trainer.hardware.gpu import count_gpus
from trainer.monitor.diagnose import memory
from trainer.monitor.diagnose.finding import Finding
from trainer.monitor.diagnose.rules import diagnose
from trainer.monitor.loggers.tensorboard import TensorBoardLogger
from trainer.monitor.loggers.trackers import TrackerLogger
from trainer.monitor.measure.history import add_validation
from trainer.monitor.measure.records import RunRecord, Window
from trainer.monitor.reports import html
from trainer.monitor.reports.folder import make_folder
from trainer.monitor.reports.ownership import set_aside_foreign_reports
from trainer.monitor.reports.progress import ProgressDisplay
from trainer.monitor.reports.stored import write_records
from trainer.monitor.reports.summary import summarize
from trainer.trackers import names

# The first diagnosis waits for this much measured training. The wait then doubles each time, up to a limit.
FIRST_DIAGNOSIS_SECONDS = 5.0
FIRST_DIAGNOSIS_STEPS = 10
MAX_SECONDS_BETWEEN_DIAGNOSES = 600
# records.json is rewritten less often as the run gets older.
MIN_SECONDS_BETWEEN_SAVES = 1.0
MAX_SECONDS_BETWEEN_SAVES = 30.0
SECONDS_BETWEEN_MEMORY_CHECKS = 0.9  # so that it is done after each window of a second


class Publisher:
    """Decides when each output is written. It reads `run` as the monitor fills it.

    `windows`, `metrics`, `score` and `pictures` are called in the reporter's thread, so that training never waits for
    a disk or a terminal.
    """

    def __init__(
        self,
        folder: Path,
        run: RunRecord,
        on_growth: Callable[[str], None] | None = None,
        log_to: Sequence[str] = names.DEFAULT,
    ) -> None:
        """`on_growth` is called with "host" or "gpu" while that memory of rank 0 grows steadily."""
        self.folder = make_folder(folder)
        self._on_growth = on_growth
        self._run = run
        set_aside_foreign_reports(self.folder)
        has_tensorboard = names.TENSORBOARD in log_to
        trackers = [name for name in log_to if name in names.TRACKERS]
        # `run` doesn't have the ranks' devices yet. A run that has settings to show uses a GPU whenever it sees one.
        self._display = ProgressDisplay(folder, run, has_gpu=count_gpus() > 0, has_tensorboard=has_tensorboard)
        self._tensorboard = TensorBoardLogger(folder, run) if has_tensorboard else None
        self._trackers = TrackerLogger(trackers, self.folder, run) if trackers else None
        # Trackers come first: they never raise, and TensorBoard does on a full disk.
        self._loggers = [logger for logger in (self._trackers, self._tensorboard) if logger]
        self._started_at = time.monotonic()
        self._next_save_at = self._started_at
        self._next_diagnosis_after = FIRST_DIAGNOSIS_SECONDS  # of measured training
        self._shown_findings: set[tuple[str, int | str | None]] = set()  # cause, and rank or memory
        self._next_memory_check_at = self._started_at

    def windows(
        self, windows: list[Window], values: dict[str, float], pause: Callable[[], None] = lambda: None
    ) -> None:
        """Publish the latest steps, given each rank's window and the means of the logged values.

        `pause` is called before each of the longer jobs, and returns at a good moment for it.
        """
        self._display.show_steps(windows, values)
        now = time.monotonic()
        measured = self._run.ranks[0].measured
        if measured.wall >= self._next_diagnosis_after and measured.steps >= FIRST_DIAGNOSIS_STEPS:
            self._next_diagnosis_after = measured.wall + min(measured.wall, MAX_SECONDS_BETWEEN_DIAGNOSES)
            self._publish_diagnosis(pause)
        for logger in self._loggers:
            logger.log_steps(windows, values)
        is_short_of_memory = now >= self._next_memory_check_at and self._check_memory()
        if now >= self._next_save_at or is_short_of_memory:
            age = now - self._started_at
            self._next_save_at = now + min(max(MIN_SECONDS_BETWEEN_SAVES, age / 4), MAX_SECONDS_BETWEEN_SAVES)
            if not is_short_of_memory:
                pause()
            self._save_records()

    def metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Publish a validation's results."""
        add_validation(self._run, step, metrics)
        self._display.show_metrics(step, metrics)
        for logger in self._loggers:
            logger.log_metrics(step, metrics)

    def score(self, step: int, score: float, best: dict[str, Any] | None) -> None:
        """Publish the score of the validation that was published last."""
        self._display.show_score(step, score, best)
        name = "score" if "score" not in self._run.metrics else "checkpoint_score"
        add_validation(self._run, step, {name: score})
        for logger in self._loggers:
            logger.log_metrics(step, {name: score})

    def pictures(self, step: int, pictures: dict[str, torch.Tensor], drawn: torch.cuda.Event | None) -> None:
        """Publish batches of images. On a GPU, `drawn` marks the point at which they have been computed."""
        if self._tensorboard is None:
            return
        if drawn:
            drawn.synchronize()
        self._tensorboard.log_pictures(step, pictures)

    def close(self, beat: Callable[[], None] = lambda: None) -> None:
        """Write the reports and print the summary. A failed write is only a notice: the training itself is done.

        `beat` gives signs of life while the trackers are waited for.
        """
        findings = diagnose(self._run)
        has_reports = False
        try:
            if not self._failed_to_resume():
                self._save_records()
                write_report(self.folder, self._run)
                has_reports = True
            if self._tensorboard:
                self._tensorboard.close(findings)
        except OSError as error:
            messages.notice(f"Can't write the reports in {self.folder}: {error.strerror}.")
        self._display.close(findings)  # After the files, since a closed pipe ends the process here.
        if self._trackers:
            self._trackers.close(findings, has_reports, beat)

    def _failed_to_resume(self) -> bool:
        """The folder's reports then still describe all that was trained, and these would have no steps."""
        run = self._run
        has_no_steps = 0 < run.facts.first_step == run.step
        return run.status == "failed" and has_no_steps and (self.folder / "summary.json").exists()

    def _publish_diagnosis(self, pause: Callable[[], None] = lambda: None) -> None:
        """The loggers get all findings each time, and the terminal only those that it hasn't shown."""
        pause()
        findings = diagnose(self._run)
        findings = [finding for finding in findings if not self._may_level_off(finding)]
        new = [finding for finding in findings if _identity(finding) not in self._shown_findings]
        self._display.show_findings(new)
        self._shown_findings |= set(map(_identity, new))
        for logger in self._loggers:
            pause()
            logger.log_diagnosis(findings)
        pause()

    def _may_level_off(self, finding: Finding) -> bool:
        return finding.cause == "memory_growth" and not memory.is_urgent(self._run, finding.memory or "")

    def _check_memory(self) -> bool:
        """Warn at once, since the run may not live to its next diagnosis. Returns whether it could be killed soon."""
        self._next_memory_check_at = time.monotonic() + SECONDS_BETWEEN_MEMORY_CHECKS
        is_full = any(map(memory.is_nearly_full, self._run.ranks))
        warnings = {("memory_full", "host")} if is_full else set()
        ends_soon = False
        for kind in memory.READINGS:
            leaks = memory.leaks(self._run, kind)
            if leaks and leaks[0].rank.rank == 0 and self._on_growth:
                self._on_growth(kind)
            if leaks and memory.is_urgent(self._run, kind):
                warnings.add(("memory_growth", kind))
            ends_soon |= any(leak.seconds_left < 2 * MAX_SECONDS_BETWEEN_SAVES for leak in leaks)
        if warnings - self._shown_findings:
            self._publish_diagnosis()
            self._shown_findings |= warnings
        return is_full or ends_soon

    def _save_records(self) -> None:
        self._run.notices = list(messages.notices)
        self.folder.mkdir(parents=True, exist_ok=True)  # It may have been moved away.
        write_records(self.folder, self._run)


def _identity(finding: Finding) -> tuple[str, int | str | None]:
    return finding.cause, finding.memory or finding.rank


def write_report(folder: Path, run: RunRecord) -> None:
    """Write summary.json and report.html, at a run's end or for `python -m trainer report`."""
    write_json(folder / "summary.json", summarize(run))
    page = html.page(run.facts.name, html.run_html(str(folder), run))
    write_text(folder / "report.html", page)
