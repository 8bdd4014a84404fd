"""TensorBoard. Each rank is a sub-run with the same tags, which puts all ranks on one chart."""

import math
import statistics
from pathlib import Path

import torch
from torch.utils.tensorboard import SummaryWriter

from trainer.measure.records import RunRecord, Tally, Window, throughput
from trainer.outputs.columns import DETAILS, LIVE, device_rows

MOST_RANK_LINES = 16  # Past that: the lowest, the median and the highest.


class Board:
    def __init__(self, folder: Path, run: RunRecord) -> None:
        self._folder, self._run = folder, run
        self._writers: dict[str, SummaryWriter] = {}
        self._main = self._writer("")

    def windows(self, windows: list[Window], values: dict[str, float]) -> None:
        step = windows[0].last_step
        for name, value in values.items():
            self._main.add_scalar(f"train/{name}", value, step)
        if windows[0].warmup:
            return  # A compile's minute would flatten every chart.
        self._main.add_scalar("train/samples_per_second", throughput([window.tally for window in windows]), step)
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

    def flush(self) -> None:
        for writer in self._writers.values():
            writer.flush()

    def close(self) -> None:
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
