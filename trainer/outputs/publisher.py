"""Rank 0's outputs, driven from the reporter's thread."""

from pathlib import Path

import torch

from trainer import messages
from trainer.files import write_json
from trainer.measure.records import RunRecord, Window
from trainer.outputs.board import Board
from trainer.outputs.folder import make_folder
from trainer.outputs.summary import summarize
from trainer.outputs.terminal import Terminal


class Publisher:
    def __init__(self, folder: Path, run: RunRecord) -> None:
        self._folder, self._run = make_folder(folder), run
        self._terminal, self._board = Terminal(folder, run), Board(folder, run)

    def windows(self, windows: list[Window], values: dict[str, float]) -> None:
        self._terminal.windows(windows, values)
        self._board.windows(windows, values)

    def metrics(self, step: int, metrics: dict[str, float]) -> None:
        self._terminal.metrics(step, metrics)
        self._board.metrics(step, metrics)

    def pictures(self, step: int, pictures: dict[str, torch.Tensor], drawn: torch.cuda.Event | None) -> None:
        if drawn:
            drawn.synchronize()
        self._board.pictures(step, pictures)

    def close(self) -> None:
        self._run.notices = list(messages.notices)
        self._terminal.close()
        write_json(self._folder / "summary.json", summarize(self._run))
        self._board.close()
