"""TensorBoard. Each rank is a sub-run with the same tags, which puts all ranks on one chart."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.tensorboard.summary import custom_scalars, hparams, image, scalar, text

from trainer.config.typed import spell
from trainer.monitor.diagnose.finding import Finding
from trainer.monitor.loggers.event_files import EventFile, forget_after
from trainer.monitor.loggers.figures import measured_summary_figures, rank_figures, speed_figures, summary_figures
from trainer.monitor.measure.records import RunRecord, Window
from trainer.monitor.reports.breakdown_picture import draw_time_breakdown
from trainer.monitor.reports.columns import ALL
from trainer.monitor.reports.markdown import findings_markdown

# The columns of the HParams tab, which compares runs: config keys, and settings as the run resolved them.
COMPARED_KEYS = ("seed", "optim.name", "optim.lr", "optim.weight_decay", "optim.schedule")
COMPARED_SETTINGS = (
    "batch_size",
    "accumulate",
    "workers",
    "threads",
    "decode",
    "cache",
    "precision",
    "compile",
    "cuda_graph",
)


class TensorBoardLogger:
    """Writes a run's charts. What concerns the whole run goes into its folder, and a rank's figures into rankN/."""

    def __init__(self, folder: Path, run: RunRecord) -> None:
        self._folder = folder
        self._run = run
        self._files: dict[str, EventFile] = {}  # by sub-run
        self._resumable = bool(run.facts.config)  # A user's own loop isn't, so its events are never cut.
        if self._resumable:
            forget_after(folder, run.facts.first_step, resumed=run.facts.first_step > 0)
        Image.preinit()  # Or the first picture imports Pillow's formats, and holds up a measured step.
        self._main = self._file("")
        self._main.add(custom_scalars(_dashboard()))
        self._flush()

    def log_steps(self, windows: list[Window], values: dict[str, float]) -> None:
        """Chart the logged values of the latest steps and, after the warm-up, the speed and each rank's figures."""
        step = windows[0].last_step
        for name, value in values.items():
            self._main.add(scalar(f"train/{name}", value), step)
        if not windows[0].warmup:  # A compile's minute would flatten every chart.
            self._add_speed(windows, step)
        self._flush()

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Chart a validation's results, under val/."""
        for name, value in metrics.items():
            self._main.add(scalar(f"val/{name}", value), step)
        self._flush()

    def log_pictures(self, step: int, pictures: dict[str, torch.Tensor]) -> None:
        """Show each batch of images, [N, C, H, W] in 0..1, as a square grid."""
        from torchvision.utils import make_grid  # It is slow to import, and most runs have no pictures.

        for name, images in pictures.items():
            images_per_row = math.ceil(math.sqrt(len(images)))
            grid = make_grid(images.cpu().float().clamp(0, 1), nrow=images_per_row)
            self._main.add(image(name, grid, dataformats="CHW"), step)
        self._flush()

    def log_diagnosis(self, findings: list[Finding]) -> None:
        """Show the findings in the text tab, and where each rank's time went as an image."""
        step = self._run.step
        self._main.add(text("findings", findings_markdown(self._run, findings)), step)
        pixels = np.array(draw_time_breakdown(self._run))
        self._main.add(image("time_by_rank", pixels, dataformats="HWC"), step)
        self._flush()

    def close(self, findings: list[Finding]) -> None:
        """Write the last diagnosis, and the run's row in the HParams tab."""
        run = self._run
        self.log_diagnosis(findings)
        metrics = {f"val/{name}": value for name, value in run.metrics.items()}
        for summary in hparams(_hyperparameters(run, findings), summary_figures(run) | metrics):
            self._main.add(summary)
        for tag, value in measured_summary_figures(run).items():  # The others' cells stay empty.
            self._main.add(scalar(tag, value), run.step)
        self._flush()

    def _add_speed(self, windows: list[Window], step: int) -> None:
        for tag, value in speed_figures(self._run, windows).items():
            self._main.add(scalar(tag, value), step)
        for tag, lines in rank_figures(windows).items():
            for sub_run, value in lines.items():
                self._file(sub_run).add(scalar(tag, value), step)

    def _file(self, sub_run: str) -> EventFile:
        if sub_run not in self._files:
            self._files[sub_run] = EventFile(self._folder, sub_run, listed=self._resumable)
        return self._files[sub_run]

    def _flush(self) -> None:
        for file in self._files.values():
            file.flush()


def _hyperparameters(run: RunRecord, findings: list[Finding]) -> dict[str, str | int]:
    """Every run has the same keys, with the same types. Otherwise the HParams tab leaves runs out."""
    values: dict[str, str | int] = {"name": run.facts.name, "top_finding": findings[0].cause if findings else "none"}
    for key in COMPARED_KEYS:
        values[key] = spell(run.facts.config.get(key, ""))
    for name in COMPARED_SETTINGS:
        values[name] = spell(run.facts.settings.get(name, {}).get("value", ""))
    values["strategy"] = run.facts.strategy
    values["world_size"] = len(run.ranks)
    return values


def _dashboard() -> dict[str, Any]:
    """The layout of the Custom Scalars tab: its sections, their charts, and a pattern for each chart's tags."""

    def charts(prefix: str) -> dict[str, Any]:
        tags = [column.tag for column in ALL if column.tag.startswith(prefix)]
        return {tag.removeprefix(prefix).replace("_", " "): ["Multiline", [tag]] for tag in tags}

    training = {
        "speed": "train/(samples|steps)_per_second",
        "loss": "train/loss.*",
        "learning rate": "train/lr(_.*)?",
        "validation": "val/.*",
    }
    return {
        "Training": {title: ["Multiline", [tag]] for title, tag in training.items()},
        "Time by rank": charts("time/"),
        "GPU by rank": charts("gpu/"),
        "CPU by rank": charts("cpu/"),
        "Memory by rank": charts("memory/"),
    }
