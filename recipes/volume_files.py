"""Reads volumes and their targets from .npy and .npz files."""

import re
import statistics
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from trainer import UserError, notice

# What a file, an array in an .npz or a folder may be called, in order of preference.
VOLUME_NAMES = ("volumes", "volume", "x", "inputs", "data", "arr_0")
TARGET_NAMES = ("targets", "target", "y", "labels", "label", "arr_1")
SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation", "test")}
ARRAY_SUFFIXES = (".npy", ".npz")
MOST_COPIED_BYTES = 1 << 30  # Larger files stay mapped, and cutting a mapped file short kills the process.
MOST_TENSOR_BYTES = 16 << 30  # Larger files are read by workers, a sample at a time.

Entry = TypeVar("Entry")


class LazyVolumes(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Reads each volume when it is asked for. `volumes` is a memory-mapped array, or a list with a file per sample."""

    def __init__(self, volumes: Any, targets: torch.Tensor) -> None:
        self._volumes = volumes
        self._targets = targets
        self._shape = self._read(0).shape

    @property
    def files(self) -> list[Path]:
        """Each sample's file. It is empty if one array holds them all."""
        return self._volumes if isinstance(self._volumes, list) else []

    def __len__(self) -> int:
        return len(self._targets)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return _as_tensor(self._read(index), self._shape, self.files, index), self._targets[index]

    def _read(self, index: int) -> np.ndarray:
        item = self._volumes[index]
        if not isinstance(item, Path):
            return item
        batch_of_one = _load(item, VOLUME_NAMES)[None]
        return _with_channels(batch_of_one, item)[0]


class UnlabelledVolumes(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """All volumes in `path`, for a model with `channels` inputs, if known. Each has the same stand-in `target`."""

    def __init__(self, path: Path, channels: int | None, target: torch.Tensor) -> None:
        _check_exists(path)
        named = _named_file(path, VOLUME_NAMES) if path.is_dir() else path
        files = [named] if named else sorted(_array_files(path), key=_natural_key)
        if not files:
            raise UserError(f"There are no .npy or .npz files in {path}. Check data.path.")
        if named and path.is_dir() and len(_array_files(path)) > 1:
            notice(f"Only {named} is read, for its name. To read all the files in {path}, rename it.")
        self._channels = channels
        self._target = target
        self._array: np.ndarray | None = None  # all volumes, if one file holds them
        self.sample_files: list[Path] | None = files
        if len(files) == 1:
            array = _load(files[0], VOLUME_NAMES)
            is_one_volume = array.ndim == 3 or (array.ndim == 4 and channels not in (None, 1))
            if not is_one_volume:
                self._array = self._checked(array, files[0])
                self.sample_files = None
                if array.ndim == 4 and array.shape[3] == 1:
                    notice(
                        f"WARNING: {files[0]} has shape {array.shape}, and is taken for {len(array):,} flat volumes. "
                        "If it is one volume with its channel last, save it as array[None]."
                    )
        self._files = files
        self.first_readable = self._find_readable()
        self._shape = self._read(self.first_readable).shape

    def __len__(self) -> int:
        return len(self._files if self._array is None else self._array)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return _as_tensor(self._read(index), self._shape, self._files, index), self._target

    def _read(self, index: int) -> np.ndarray:
        if self._array is not None:
            return self._array[index]
        file = self._files[index]
        return self._checked(_load(file, VOLUME_NAMES)[None], file)[0]

    def _checked(self, array: np.ndarray, file: Path) -> np.ndarray:
        volumes = _with_channels(array, file)
        if self._channels and volumes.shape[1] != self._channels:
            raise UserError(
                f"{file} has {volumes.shape[1]} channel(s), and the model takes {self._channels}. Check data.path."
            )
        return volumes

    def _find_readable(self) -> int:
        errors = []
        for index in range(len(self)):
            try:
                self._read(index)
                return index
            except UserError as error:
                errors.append(error)
        raise errors[0]


def find_splits(path: Path) -> dict[str, Path]:
    """{"train": ..., "val": ...} if the folder has both, as folders or .npz files. Otherwise it is empty."""
    if not path.is_dir() or _named_file(path, VOLUME_NAMES):
        return {}
    entries = {entry.name.lower().removesuffix(".npz"): entry for entry in path.iterdir()}
    splits = {}
    for split, names in SPLIT_NAMES.items():
        found = _first_named(entries, names)
        if found is None:
            return {}
        splits[split] = found
    for entry in sorted(set(entries.values()) - set(splits.values())):
        if entry.is_dir() and _array_files(entry):
            notice(f"{entry} is neither the training nor the validation set, and is left out.")
    return splits


def find_targets(folder: Path) -> Path | None:
    """The folder's targets.npy, or a file with another of the usual names."""
    return _named_file(folder, TARGET_NAMES)


def rows_under(volumes: Dataset[Any], folder: Path) -> torch.Tensor:
    """The rows of a file-per-sample data set whose files lie in `folder`."""
    files = volumes.files if isinstance(volumes, LazyVolumes) else []
    rows = [row for row, file in enumerate(files) if folder in file.parents]
    if not rows:
        raise UserError(f"{folder} has no file per sample. Give it its own targets.npy, and leave out recipe.targets.")
    return torch.tensor(rows)


def read_volumes(
    path: Path, targets_path: Path | None, natural_order: bool = True
) -> tuple[Dataset[Any], torch.Tensor]:
    """A data set of ([C, D, H, W] volume, [K] targets), and all the targets.

    With a file per sample, a list of targets has 2.npy before 10.npy, or after it without `natural_order`.
    """
    _check_exists(path)
    if not path.is_dir():
        return _read_one_file(path, targets_path)
    named = _named_file(path, VOLUME_NAMES)
    if named:
        return _read_one_file(named, targets_path)

    targets_list = targets_path or find_targets(path)
    files = _array_files(path)
    if targets_list:
        files = [file for file in files if file.resolve() != targets_list.resolve()]
    if not files:
        raise UserError(f"There are no .npy or .npz files in {path}. Check data.path.")
    if len(files) == 1 and _load(files[0], VOLUME_NAMES).ndim != 3:  # Three dimensions are a single sample.
        return _read_one_file(files[0], targets_path)

    if targets_list and natural_order:
        files = _in_natural_order(files, targets_list)
    _check_not_truncated(files)
    values = _load(targets_list, TARGET_NAMES) if targets_list else _own_targets(files)
    targets = _checked_targets(values, len(files), targets_list or path)
    return LazyVolumes(files, targets), targets


def _check_exists(path: Path) -> None:
    if not path.exists():
        raise UserError(f"{path} doesn't exist. Point data.path at a .npz or .npy file, or at a folder of them.")


def _as_tensor(volume: np.ndarray, shape: tuple[int, ...], files: list[Path], index: int) -> torch.Tensor:
    """Sample `index`, which must have the `shape` of the others. Only those in separate `files` can differ."""
    if volume.shape != shape:
        raise UserError(f"{files[index]} has shape {volume.shape}, not {shape}. Give all one shape.")
    return torch.from_numpy(volume.astype(volume.dtype.newbyteorder("=")))  # torch takes only the native byte order.


def _read_one_file(file: Path, targets_path: Path | None) -> tuple[Dataset[Any], torch.Tensor]:
    """All volumes are in one array. By default the targets are in the same .npz, or beside the .npy."""
    if targets_path is None:
        targets_path = file if zipfile.is_zipfile(file) else find_targets(file.parent)
    if targets_path is None:
        raise UserError(f"{file} has no targets. Put targets.npy beside it, or set recipe.targets=FILE.")
    volumes = _with_channels(_load(file, VOLUME_NAMES), file)
    targets = _checked_targets(_load(targets_path, TARGET_NAMES), len(volumes), targets_path)
    has_awkward_dtype = not volumes.dtype.isnative or volumes.dtype in (np.uint16, np.uint32)
    if volumes.nbytes > MOST_TENSOR_BYTES or has_awkward_dtype:
        return LazyVolumes(volumes, targets), targets
    return TensorDataset(torch.from_numpy(volumes), targets), targets


def _array_files(folder: Path) -> list[Path]:
    """The .npy and .npz files at any depth, except hidden ones and lists of targets."""
    files = (file for file in folder.rglob("[!.]*") if file.suffix.lower() in ARRAY_SUFFIXES)
    return sorted(file for file in files if file.stem.lower() not in TARGET_NAMES)


def _in_natural_order(files: list[Path], targets_list: Path) -> list[Path]:
    """2.npy before 10.npy. It says so if that changes the order, since the wrong one would mismatch the targets."""
    ordered = sorted(files, key=_natural_key)
    if ordered != files:
        notice(
            f"The rows of {targets_list} go with the files in natural order, 2 before 10. "
            "If they follow Python's sorted(), 10 before 2, add recipe.file_order=text."
        )
    return ordered


def _natural_key(file: Path) -> list[list[str | int]]:
    def with_numbers(name: str) -> list[str | int]:
        return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name)]

    return [with_numbers(part) for part in file.parts]


def _load(file: Path, names: tuple[str, ...]) -> np.ndarray:
    """The array in an .npy file, or the first of `names` in an .npz. It holds real numbers, and isn't empty."""
    try:
        array = np.load(file, mmap_mode="c")  # Mapping checks the header against the file's size.
        if isinstance(array, np.lib.npyio.NpzFile):
            with array as archive:
                key = _first_named({key.lower(): key for key in archive.files}, names)
                if key is None:
                    raise UserError(
                        f"{file} holds {', '.join(archive.files)}. Name an array '{names[0]}' or '{names[2]}'."
                    )
                array = archive[key]
        elif array.nbytes <= MOST_COPIED_BYTES:
            array = np.load(file)
    except (OSError, ValueError, EOFError, OverflowError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        raise UserError(
            f"Can't read {file} ({str(error)[:120]}). Save it again with numpy.save or numpy.savez."
        ) from None
    if array.dtype.kind not in "buif":
        raise UserError(f"{file} holds {array.dtype} values. Save it as real numbers.")
    if not array.size:
        raise UserError(f"{file} holds an empty array, of shape {array.shape}. Save it again with its values.")
    return np.asarray(array)


def _check_not_truncated(files: list[Path]) -> None:
    """Reads each file whose size is unusual, so that one that was cut short is named before training."""
    sizes = {file: file.stat().st_size if file.exists() else 0 for file in files}
    usual = statistics.mode(sizes.values())
    for file, size in sizes.items():
        if size != usual and not zipfile.is_zipfile(file):
            _load(file, VOLUME_NAMES)


def _own_targets(files: list[Path]) -> np.ndarray:
    """The targets that each sample's .npz holds beside its volume."""
    for file in files:
        if file.suffix.lower() == ".npy":
            raise UserError(f"{file} has no target. Add targets.npy, with one row per file in order of name.")
    targets = [_load(file, TARGET_NAMES).reshape(-1) for file in files]
    for file, target in zip(files, targets, strict=True):
        if len(target) != len(targets[0]):
            raise UserError(f"{file} has another number of targets than {files[0]}. Give all the same number.")
    return np.stack(targets)


def _with_channels(volumes: np.ndarray, file: Path) -> np.ndarray:
    """The volumes as [N, C, D, H, W], whether they have their channels first, last or not at all."""
    if volumes.ndim not in (4, 5):
        raise UserError(f"{file} has shape {volumes.shape}. Volumes must be [N, D, H, W] or [N, C, D, H, W].")
    if volumes.ndim == 5 and volumes.shape[4] <= 4 < volumes.shape[1]:  # Keras puts the channels last.
        return np.moveaxis(volumes, 4, 1)
    return volumes[:, None] if volumes.ndim == 4 else volumes


def _checked_targets(targets: np.ndarray, count: int, file: Path) -> torch.Tensor:
    """The targets as a [count, K] tensor of finite floats. `file` is where they came from."""
    if targets.shape[:1] != (count,):
        raise UserError(f"{file} has targets of shape {targets.shape} for {count} volumes. Give one row per volume.")
    dtype = np.float64 if targets.dtype.itemsize == 8 else np.float32
    rows = targets.reshape(count, -1).astype(dtype)
    not_finite = np.flatnonzero(~np.isfinite(rows).all(1))
    if len(not_finite):
        raise UserError(f"Target {not_finite[0]} in {file} is NaN or infinite. Correct it, or remove that sample.")
    return torch.from_numpy(rows)


def _named_file(folder: Path, names: tuple[str, ...]) -> Path | None:
    files = {file.stem.lower(): file for file in folder.iterdir() if file.suffix.lower() in ARRAY_SUFFIXES}
    return _first_named(files, names)


def _first_named(by_name: dict[str, Entry], names: tuple[str, ...]) -> Entry | None:
    """The entry with the earliest of `names`."""
    for name in names:
        if name in by_name:
            return by_name[name]
    return None
