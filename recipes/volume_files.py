"""Reads volumes and their targets from .npy and .npz files."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from trainer import UserError

VOLUME_NAMES = ("volumes", "volume", "x", "inputs", "data", "arr_0")
TARGET_NAMES = ("targets", "target", "y", "labels", "label", "arr_1")
MOST_TENSOR_BYTES = 16 << 30  # Larger files are read by workers, a sample at a time.


class LazyVolumes(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Over a memory-mapped array, or over one .npz file per sample."""

    def __init__(self, volumes: Any, targets: torch.Tensor) -> None:
        self._volumes, self._targets = volumes, targets
        self._shape = self._read(0).shape

    def __len__(self) -> int:
        return len(self._targets)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        volume = self._read(index)
        if volume.shape != self._shape:
            raise UserError(f"{self._volumes[index]} has shape {volume.shape}, not {self._shape}. Give all one shape.")
        return torch.from_numpy(volume.astype(volume.dtype.newbyteorder("="))), self._targets[index]

    def _read(self, index: int) -> np.ndarray:
        item = self._volumes[index]
        return _with_channels(_load(item, VOLUME_NAMES)[None], item)[0] if isinstance(item, Path) else item


def read_volumes(path: Path, targets_path: Path | None) -> tuple[Dataset[Any], torch.Tensor]:
    """A data set of ([C, D, H, W] volume, [K] targets), and all the targets."""
    if not path.exists():
        raise UserError(f"{path} doesn't exist. Point data.path at a .npz or .npy file, or at a folder of them.")
    folder = path if path.is_dir() else path.parent
    if path.is_dir() and not (named := _named_file(folder, VOLUME_NAMES)):
        files = sorted(file for file in path.rglob("[!.]*") if file.suffix.lower() in (".npy", ".npz"))
        files = [file for file in files if file != targets_path and file.stem.lower() not in TARGET_NAMES]
        if not files:
            raise UserError(f"There are no .npy or .npz files in {path}. Check data.path.")
        if len(files) > 1:
            listed = targets_path or _named_file(folder, TARGET_NAMES)
            values = _load(listed, TARGET_NAMES) if listed else _own_targets(files)
            targets = _checked_targets(values, len(files), listed or path)
            return LazyVolumes(files, targets), targets
        named = files[0]
    file = named if path.is_dir() and named else path
    targets_path = targets_path or (file if zipfile.is_zipfile(file) else _named_file(folder, TARGET_NAMES))
    if targets_path is None:
        raise UserError(f"{file} has no targets. Put targets.npy beside it, or set recipe.targets=FILE.")
    volumes = _with_channels(_load(file, VOLUME_NAMES), file)
    targets = _checked_targets(_load(targets_path, TARGET_NAMES), len(volumes), targets_path)
    if volumes.nbytes > MOST_TENSOR_BYTES or not volumes.dtype.isnative or volumes.dtype in (np.uint16, np.uint32):
        return LazyVolumes(volumes, targets), targets
    return TensorDataset(torch.from_numpy(volumes), targets), targets


def _load(file: Path, names: tuple[str, ...]) -> np.ndarray:
    try:
        array = np.load(file, mmap_mode="c")
        if isinstance(array, np.lib.npyio.NpzFile):
            with array as archive:
                keys = {key.lower(): key for key in archive.files}
                if not (key := next((keys[name] for name in names if name in keys), None)):
                    raise UserError(
                        f"{file} holds {', '.join(archive.files)}. Name an array '{names[0]}' or '{names[2]}'."
                    )
                array = archive[key]
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"Can't read {file} ({str(error)[:120]}). Save it again with numpy.save or numpy.savez."
        ) from None
    if array.dtype.kind not in "buif":
        raise UserError(f"{file} holds {array.dtype} values. Save it as real numbers.")
    return np.asarray(array)


def _own_targets(files: list[Path]) -> np.ndarray:
    if plain := next((file for file in files if file.suffix.lower() == ".npy"), None):
        raise UserError(f"{plain} has no target. Add targets.npy, with one row per file in order of name.")
    targets = [_load(file, TARGET_NAMES).reshape(-1) for file in files]
    if odd := next((file for file, target in zip(files, targets, strict=True) if len(target) != len(targets[0])), None):
        raise UserError(f"{odd} has another number of targets than {files[0]}. Give all the same number.")
    return np.stack(targets)


def _with_channels(volumes: np.ndarray, file: Path) -> np.ndarray:
    if volumes.ndim not in (4, 5):
        raise UserError(f"{file} has shape {volumes.shape}. Volumes must be [N, D, H, W] or [N, C, D, H, W].")
    if volumes.ndim == 5 and volumes.shape[4] <= 4 < volumes.shape[1]:  # Keras puts the channels last.
        return np.moveaxis(volumes, 4, 1)
    return volumes[:, None] if volumes.ndim == 4 else volumes


def _checked_targets(targets: np.ndarray, count: int, file: Path) -> torch.Tensor:
    if targets.shape[:1] != (count,):
        raise UserError(f"{file} has targets of shape {targets.shape} for {count} volumes. Give one row per volume.")
    rows = targets.reshape(count, -1).astype(np.float64 if targets.dtype.itemsize == 8 else np.float32)
    if len(bad := np.flatnonzero(~np.isfinite(rows).all(1))):
        raise UserError(f"Target {bad[0]} in {file} is NaN or infinite. Mend it, or remove that sample.")
    return torch.from_numpy(rows)


def _named_file(folder: Path, names: tuple[str, ...]) -> Path | None:
    files = {file.stem.lower(): file for file in folder.iterdir() if file.suffix.lower() in (".npy", ".npz")}
    return next((files[name] for name in names if name in files), None)
