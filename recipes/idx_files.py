"""Reads MNIST's IDX files, plain or gzipped."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from trainer import UserError

PREFIXES = {"train": "train", "val": "t10k|test|val"}


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray] | None:
    """[N, H, W] images and [N] labels. None if the folder has no validation files."""
    if not folder.is_dir():
        raise UserError(f"{folder} isn't a folder. Point data.path at the one that holds train-images-idx3-ubyte.")
    images, labels = (_find(folder, split, kind) for kind in ("images", "labels"))
    if split == "val" and not images and not labels:
        return None
    if not images or not labels:
        missing = f"{PREFIXES[split].partition('|')[0]}-{'labels-idx1' if images else 'images-idx3'}-ubyte"
        raise UserError(f"There is no {missing} or {missing}.gz under {folder}. Check data.path.")
    arrays = read_idx(images, 3), read_idx(labels, 1)
    if len(arrays[0]) != len(arrays[1]):
        raise UserError(
            f"{images} has {len(arrays[0])} images and {labels} {len(arrays[1])} labels. Use a matching pair."
        )
    return arrays


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", content)
    except PermissionError:
        raise UserError(f"Can't read {path}. Check its permissions.") from None
    except (OSError, EOFError, zlib.error, struct.error):
        raise UserError(f"{path} is empty, cut off or damaged. Download it again.") from None
    if magic != 0x800 + dimensions:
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
    return any(_find(folder, split, kind) for kind in ("images", "labels"))


def _find(folder: Path, split: str, kind: str) -> Path | None:
    pattern = re.compile(rf"(?!\.)(.*[-_])?({PREFIXES[split]})[-_]{kind}[-._]idx\d[-._]ubyte(\.gz)?", re.IGNORECASE)
    found = sorted(path for path in folder.rglob("*") if pattern.fullmatch(path.name) and path.is_file())
    if len(distinct := list({str(path).removesuffix(".gz"): path for path in found}.values())) > 1:
        raise UserError(
            f"Both {distinct[0]} and {distinct[1]} could be meant. Point data.path at a folder with one set."
        )
    return found[0] if found else None
