"""Saves after an error between two steps, when the other ranks may be waiting in a collective.

Every rank holds the whole state, so one that has failed can write it alone. The ranks only use torchrun's store here.
"""

import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.finiteness import Finiteness
from trainer.checkpoint.reader import step_in
from trainer.checkpoint.writer import CheckpointWriter
from trainer.distributed.group import Group
from trainer.messages import notice

HEAD_START_SECONDS = 1.0  # for rank 0, in case it has failed too: its buffers are the ones that are usually saved
PATIENCE_SECONDS = 600.0


class Rescue:
    """Decides which of the failed ranks writes last.pt, and keeps that write after rank 0's regular ones."""

    def __init__(
        self,
        group: Group,
        folder: Path,
        keep: int,
        device: torch.device,
        finiteness: Finiteness,
        run_dir: str | None = None,
    ) -> None:
        self._run_dir = run_dir or folder  # as the user knows it, which may be a URL
        self.saves = 0  # that the loop has asked of rank 0
        self._rank = group.rank
        self._store = group.store if group.size > 1 else None
        self._folder = folder
        self._keep = keep
        self._device = device
        self._finiteness = finiteness

    def count_write(self) -> None:
        """Rank 0's writer calls this after each regular save, so that other ranks can tell when none is pending."""
        if self._store:
            with suppress(RuntimeError):
                self._store.add("rescue/writes", 1)

    def save(self, checkpoint: dict[str, Any], writer: CheckpointWriter | None) -> None:
        """Write `checkpoint` to last.pt, with `writer` if this rank has one.

        Only the first rank to get here writes. The rest wait, since torchrun ends all ranks once one exits.
        """
        if not self._is_first():
            self._wait_until(lambda: self._count("done") > 0)
            return
        try:
            self._write(checkpoint, writer or self._new_writer())
        finally:
            if self._store:
                self._store.add("rescue/done", 1)

    def _is_first(self) -> bool:
        if self._store is None:
            return True
        if self._rank != 0:
            time.sleep(HEAD_START_SECONDS)
        try:
            return self._store.add("rescue/ranks", 1) == 1
        except RuntimeError:  # The store is gone.
            return self._rank == 0

    def _new_writer(self) -> CheckpointWriter:
        """A writer for a rank other than 0, once rank 0's has nothing left to write."""
        self._wait_until(lambda: self._count("writes") >= self.saves)  # Rank 0's older state must not land on top.
        folder = self._folder / "checkpoints"
        last_step = step_in(folder / "last.pt")
        return CheckpointWriter(folder, self._keep, self._device, last_step, self._finiteness)

    def _write(self, checkpoint: dict[str, Any], writer: CheckpointWriter) -> None:
        writer.save(checkpoint, ["last.pt"])
        writer.wait()
        if writer.last_step == checkpoint["step"]:
            notice(
                f"Saved at step {checkpoint['step']}. Mend the error below, "
                f"and run the same command with run.dir={shlex.quote(str(self._run_dir))}",
                every_rank=True,
            )

    def _count(self, name: str) -> int:
        """Read one of the counters in the store."""
        assert self._store
        return self._store.add(f"rescue/{name}", 0)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.05)
