"""Checkpoint files: written in the background from a snapshot, and read back with a fall-back."""

import os
import pickle
import re
import shutil
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.data.batches import is_dense, map_leaves, map_tensors, tensors
from trainer.files import PARTIAL_SUFFIX, replacing
from trainer.messages import UserError, notice
from trainer.training.state import FORMAT

_EARLIER_NAME = r"step-\d{9,}\.pt"  # A copy such as step-000000020-KEEP.pt is the user's.


class CheckpointWriter:
    def __init__(self, folder: Path, keep: int, device: torch.device, last_step: int | None) -> None:
        """`last_step` is the step in a good last.pt, if there is one."""
        self.non_finite: str | None = None  # set when a state was refused
        self.failure: str | None = None  # set while the newest write has failed
        self._folder, self._keep, self._last_step = folder, keep, last_step
        self._has_written = False
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._thread, self._pending = ThreadPoolExecutor(1, "checkpoint"), Future[None]()
        self._pending.set_result(None)

    def save(self, checkpoint: dict[str, Any], names: list[str]) -> None:
        self.wait()
        try:
            # A copy on the GPU is queued like any kernel, so training doesn't wait for the transfer.
            snapshot = map_tensors(torch.clone, checkpoint)
        except torch.OutOfMemoryError:
            snapshot = map_tensors(lambda tensor: tensor.to("cpu", copy=True), checkpoint)
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        self._pending = self._thread.submit(self._write, snapshot, names)

    def wait(self) -> None:
        self._pending.result()

    def _write(self, snapshot: dict[str, Any], names: list[str]) -> None:
        with torch.cuda.stream(self._stream):
            snapshot = map_leaves(_storable, snapshot)
        if spoilt := _first_non_finite(snapshot):
            self.non_finite = self.non_finite or f"{spoilt} wasn't finite at step {snapshot['step']}"
            return
        try:
            self._folder.mkdir(exist_ok=True)
            for name in names:
                with replacing(self._folder / name, durable=True) as file:
                    torch.save(snapshot, file)
                    if name == "last.pt":
                        self._retire_last(snapshot["step"])
            if not self._has_written and _unsafe_names(written := self._folder / names[-1]):
                notice(f"WARNING: this run can't be resumed or evaluated. {_refusal(written)}")
            self._has_written = True
            self._last_step = snapshot["step"] if "last.pt" in names else self._last_step
            for old in _earlier(self._folder)[self._keep - 1 :]:
                old.unlink()
            self.failure = None
        except (OSError, RuntimeError) as error:
            cause = next((e.strerror for e in (error, error.__context__) if isinstance(e, OSError)), error)
            self.failure = f"Can't write a checkpoint in {self._folder}: {cause}. Earlier ones are unharmed."
            notice(f"{self.failure} Free some space or mend the permissions; the next save tries again.")

    def _retire_last(self, new_step: int) -> None:
        """Give last.pt a second name before it is replaced, so that there is never a moment without one."""
        last = self._folder / "last.pt"
        if self._last_step in (None, new_step) or self._keep == 1 or not last.exists():
            return
        retired = self._folder / f"step-{self._last_step:09d}.pt"
        retired.unlink(missing_ok=True)
        try:
            os.link(last, retired)
        except OSError:  # Some network file systems have no hard links.
            with last.open("rb") as source, replacing(retired, durable=True) as target:
                shutil.copyfileobj(source, target)


def load_newest(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """The newest checkpoint in `folder` that is whole."""
    candidates = [path for path in (folder / "last.pt", *_earlier(folder)) if path.exists()]
    for path in [*candidates, folder / "best.pt"] if candidates or (folder / "best.pt").exists() else ():
        try:
            return path, load_checkpoint(path)
        except DamagedCheckpoint as error:
            if path.exists():
                notice(f"WARNING: {error} Falling back to the checkpoint before it.")
                candidates.append(path)
    if candidates:
        raise UserError(f"Every checkpoint in {folder} is damaged. Restore one, or use a new run.dir to start again.")
    return None


class DamagedCheckpoint(UserError):
    pass


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load doesn't look at the checksums.
                raise ValueError("a checksum is wrong")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = int(checkpoint["format"])
    except pickle.UnpicklingError:
        raise DamagedCheckpoint(_refusal(path)) from None
    except Exception as error:
        raise DamagedCheckpoint(f"{path} is damaged, or isn't this trainer's checkpoint ({error}).") from None
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade the trainer.")
    return checkpoint


def remove_partial_files(folder: Path) -> None:
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        if re.fullmatch(rf"\.\d+\.(last\.pt|best\.pt|{_EARLIER_NAME})", path.stem):
            with suppress(OSError):
                path.unlink()


def _earlier(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("step-*.pt") if re.fullmatch(_EARLIER_NAME, path.name)), reverse=True)


def _storable(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.cpu().contiguous() if is_dense(value) else value.cpu()
    return value.item() if isinstance(value, np.generic) else value  # torch.load refuses numpy's numbers.


def _unsafe_names(path: Path) -> list[str]:
    with suppress(Exception):  # The file may be damaged as well.
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    return []


def _refusal(path: Path) -> str:
    names = ", ".join(_unsafe_names(path))
    cure = f": {names}. Keep those out of the model's and the optimizer's state." if names else "."
    return f"{path} holds objects other than tensors and plain values, so it isn't opened{cure}"


def _first_non_finite(snapshot: dict[str, Any]) -> str | None:
    for name, value in snapshot["model"].items():
        # -inf is how an attention mask is written, and no sign of divergence.
        if any(is_dense(t) and t.is_floating_point() and (t.isnan() | t.isposinf()).any() for t in tensors(value)):
            return str(name)
    return None
