"""TensorBoard. Each rank is a sub-run with the same tags, which puts all ranks on one chart."""

import math
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from trainer.config.typed import spell
from trainer.diagnose.finding import Finding, mean_share
from trainer.measure.efficiency import joules_per_sample, mfu, tflops
from trainer.measure.records import GROUPS, RunRecord, Tally, Window, throughput
from trainer.outputs.columns import DETAILS, LIVE, device_rows
from trainer.outputs.ledger_picture import draw_ledger
from trainer.outputs.markdown import findings_markdown

MOST_RANK_LINES = 16  # Past that: the lowest, the median and the highest.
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


class Board:
    def __init__(self, folder: Path, run: RunRecord) -> None:
        self._folder, self._run = folder, run
        self._writers: dict[str, SummaryWriter] = {}
        if run.facts.config:  # A user's own loop may share the folder with their own events.
            _forget_after(folder, run.facts.first_step)
        self._main = self._writer("")
        self._main.add_custom_scalars(_dashboard())

    def windows(self, windows: list[Window], values: dict[str, float]) -> None:
        step = windows[0].last_step
        for name, value in values.items():
            self._main.add_scalar(f"train/{name}", value, step)
        if windows[0].warmup:
            return  # A compile's minute would flatten every chart.
        self._main.add_scalar("train/samples_per_second", throughput([window.tally for window in windows]), step)
        facts, tally = self._run.ranks[0].facts, windows[0].tally
        derived = {
            "tflops": tflops(facts, tally),
            "mfu": mfu(facts, tally),
            "joules_per_sample": joules_per_sample(tally),
        }
        for name, figure in derived.items():
            if figure:
                self._main.add_scalar(f"efficiency/{name}", figure, step)
        rows = [row for window in windows for row in device_rows(window.rank, window.tally)]
        for name, tag, value in _lines(rows):
            self._writer(name).add_scalar(tag, value, step)

    def metrics(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._main.add_scalar(f"val/{name}", value, step)

    def pictures(self, step: int, pictures: dict[str, torch.Tensor]) -> None:
        from torchvision.utils import make_grid

        for name, images in pictures.items():
            grid = make_grid(images.cpu().float().clamp(0, 1), nrow=math.ceil(math.sqrt(len(images))))
            self._main.add_image(name, grid, step)

    def diagnosis(self, findings: list[Finding]) -> None:
        self._main.add_text("findings", findings_markdown(self._run, findings), self._run.step)
        self._main.add_image("time_by_rank", np.array(draw_ledger(self._run)), self._run.step, dataformats="HWC")

    def close(self, findings: list[Finding]) -> None:
        run = self._run
        self.diagnosis(findings)
        # The same keys and types in every run, or the HParams tab leaves runs out.
        described = {"name": run.facts.name, "top_finding": next((finding.cause for finding in findings), "none")}
        described |= {key: spell(run.facts.config.get(key, "")) for key in COMPARED_KEYS}
        described |= {name: spell(run.facts.settings.get(name, {}).get("value", "")) for name in COMPARED_SETTINGS}
        results = {f"summary/{group}_share": mean_share(run, *phases) for group, phases in GROUPS.items()}
        results["summary/samples_per_second"] = run.samples_per_second or 0.0
        listed = results | {f"val/{name}": value for name, value in run.metrics.items()}
        for summary in hparams(described | {"strategy": run.facts.strategy, "world_size": len(run.ranks)}, listed):
            self._main._get_file_writer().add_summary(summary)
        for tag, value in results.items() if run.samples_per_second else ():
            self._main.add_scalar(tag, value, run.step)
        for writer in self._writers.values():
            writer.close()

    def _writer(self, name: str) -> SummaryWriter:
        if name not in self._writers:
            self._writers[name] = SummaryWriter(str(self._folder / name), max_queue=1000, flush_secs=5)
        return self._writers[name]


def _lines(rows: list[tuple[str, Tally]]) -> list[tuple[str, str, float]]:
    lines = []
    for column in [*LIVE, *DETAILS]:
        values = {name: value for name, tally in rows if (value := column.read(tally)) is not None}
        if len(rows) > MOST_RANK_LINES and values:
            spread = list(values.values())
            values = {"ranks-min": min(spread), "ranks-median": statistics.median(spread), "ranks-max": max(spread)}
        lines += [(name, column.tag, value) for name, value in values.items()]
    return lines


def _dashboard() -> dict[str, Any]:
    def charts(prefix: str) -> dict[str, Any]:
        tags = [column.tag for column in [*LIVE, *DETAILS] if column.tag.startswith(prefix)]
        return {tag.partition("/")[2].replace("_", " "): ["Multiline", [tag]] for tag in tags}

    training = {
        "samples/s": "train/samples_per_second",
        "loss": "train/loss.*",
        "learning rate": "train/lr",
        "validation": "val/.*",
    }
    return {
        "Training": {title: ["Multiline", [tag]] for title, tag in training.items()},
        "Time by rank": charts("time/"),
        "GPU by rank": charts("gpu/"),
        "CPU by rank": charts("cpu/"),
    }


def _forget_after(folder: Path, step: int) -> None:
    """Cut from earlier event files the steps that this run repeats. `purge_step` doesn't reliably hide them."""
    for path in [*folder.glob("events.out.tfevents.*"), *folder.glob("rank*/events.out.tfevents.*")]:
        records = list(RawEventFileLoader(str(path)).Load())
        kept = [record for record in records if Event.FromString(record).step <= step]
        if len(kept) < len(records):
            # Not `replacing`: TensorBoard would take a partial file with "tfevents" in its name for a real one.
            with (partial := path.with_name("events.partial")).open("wb") as file:
                writer = RecordWriter(file)
                for record in kept:
                    writer.write(record)
            partial.replace(path)
