"""Reads MNIST's IDX files, plain or gzipped."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from trainer import UserError

PREFIXES = {"train": "train", "val": "t10k|test|val"}  # of the files' names, as regular expressions
GZIP_MAGIC = b"\x1f\x8b"
IDX_MAGIC = 0x800  # for unsigned bytes; a file adds its number of dimensions


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray] | None:
    """[N, H, W] images and [N] labels. None if the folder has no validation files."""
    if not folder.is_dir():
        raise UserError(f"{folder} isn't a folder. Point data.path at the one that holds train-images-idx3-ubyte.")
    images_file = _find(folder, split, "images")
    labels_file = _find(folder, split, "labels")
    if split == "val" and not images_file and not labels_file:
        return None
    if not images_file or not labels_file:
        usual_prefix = PREFIXES[split].split("|")[0]
        kind = "labels-idx1" if images_file else "images-idx3"
        missing = f"{usual_prefix}-{kind}-ubyte"
        raise UserError(f"There is no {missing} or {missing}.gz under {folder}. Check data.path.")
    images = read_idx(images_file, dimensions=3)
    labels = read_idx(labels_file, dimensions=1)
    if len(images) != len(labels):
        raise UserError(
            f"{images_file} has {len(images)} images and {labels_file} {len(labels)} labels. Use a matching pair."
        )
    return images, labels


def read_images(folder: Path, split: str) -> np.ndarray:
    """[N, H, W] images, whose labels needn't exist."""
    file = _find(folder, split, "images")
    if file is None:
        raise UserError(f"There is no t10k-images-idx3-ubyte or train-images-idx3-ubyte in {folder}. Check data.path.")
    return read_idx(file, dimensions=3)


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """One file's array of bytes. Its header is a magic number and then the shape, as big-endian 32-bit integers."""
    content = _unpacked(path)
    if len(content) < 4 + 4 * dimensions:
        raise _damaged(path)
    magic, *shape = struct.unpack_from(f">{1 + dimensions}I", content)
    if magic != IDX_MAGIC + dimensions:
        raise UserError(f"{path} isn't an IDX file of bytes in {dimensions} dimension(s). Download it again.")
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
    if len(values) != math.prod(shape):
        raise UserError(
            f"{path} has {len(values)} values, and its header promises {math.prod(shape)}. Download it again."
        )
    if 0 in shape[1:]:
        raise UserError(f"{path} holds images without pixels. Write it again.")
    return values.reshape(shape)


def has_split(folder: Path, split: str) -> bool:
    """Whether `folder` has images or labels for "train" or "val". Nothing is read."""
    return any(_find(folder, split, kind) for kind in ("images", "labels"))


def _find(folder: Path, split: str, kind: str) -> Path | None:
    """The file of "images" or "labels" at any depth under `folder`. A prefix, as in emnist-digits-train, is fine."""
    pattern = re.compile(rf"(?!\.)(.*[-_])?({PREFIXES[split]})[-_]{kind}[-._]idx\d[-._]ubyte(\.gz)?", re.IGNORECASE)
    found = sorted(path for path in folder.rglob("*") if pattern.fullmatch(path.name) and path.is_file())
    if not found:
        return None
    # A file and its gzipped copy count as one.
    by_unpacked_name = {str(path).removesuffix(".gz"): path for path in found}
    first, *others = by_unpacked_name.values()
    for other in others:
        if _unpacked(other) != _unpacked(first):  # Kaggle's MNIST has each file twice, under two names.
            raise UserError(f"Both {first} and {other} could be meant. Point data.path at a folder with one set.")
    return found[0]


def _unpacked(path: Path) -> bytes:
    try:
        content = path.read_bytes()
        return gzip.decompress(content) if content.startswith(GZIP_MAGIC) else content
    except PermissionError:
        raise UserError(f"Can't read {path}. Check its permissions.") from None
    except (OSError, EOFError, zlib.error):
        raise _damaged(path) from None


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is empty, cut off or damaged. Download it again.")
