"""Sorts the edits of many images into a few kernel launches, each over a table with a row for each edit."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from trainer.images.augment.canvas import Edit, Kernel, Resize

TILE = 1024  # pixels that one of a kernel's programs writes
ALIGNMENT = 64
_LAST_ROUND = 1 << 20


class Column(IntEnum):
    """A row's entries. SOURCE, TARGET and PARAMETERS are offsets until the addresses on the device are known."""

    SOURCE = 0  # the first pixel of the view
    X_STRIDE = 1  # bytes to the next pixel as the view is seen; negative in a mirror
    Y_STRIDE = 2
    WIDTH = 3
    HEIGHT = 4
    TARGET = 5
    TARGET_WIDTH = 6
    TARGET_HEIGHT = 7
    PARAMETERS = 8
    IMAGE = 9  # which of the images it is
    READS_ORIGINAL = 10  # 1 for an image's first edit; the later ones read scratch memory
    FIRST_TILE = 11  # counted within the launch


class Launch(NamedTuple):
    kernel: Kernel
    rows: slice
    tiles: slice


class Tables(NamedTuple):
    rows: np.ndarray
    launches: list[Launch]
    owners: slice  # the uploaded bytes that give each tile's row within its launch, as int32
    scratch_bytes: int


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def plain_edits(edits: Sequence[Edit | Resize]) -> list[Edit]:
    return [part for edit in edits for part in (edit.edits() if isinstance(edit, Resize) else [edit])]


def scratch_bytes(edit: Edit) -> int:
    """The last edits write into the batch instead."""
    return aligned(3 * edit.width * edit.height) if edit.kernel < Kernel.EXPORT else 0


def make_tables(images: Sequence[tuple[int, Sequence[Edit]]], upload: Callable[[np.ndarray], int]) -> Tables:
    """`images` holds each one's stored width and its edits. `upload` sends an array and returns its offset."""
    rows, keys, parameters = [], [], []
    used = numbers = 0
    for image, (stored_width, edits) in enumerate(images):
        start = 0
        pitch = 3 * stored_width
        round_ = 0
        for place, edit in enumerate(edits):
            # A launch does one kind of edit for one round. All exports share a round, so they take one launch.
            round_ = _LAST_ROUND if edit.kernel == Kernel.EXPORT else round_ + 1
            keys.append(round_ * len(Kernel) + edit.kernel)
            offset, x_stride, y_stride = _addressing(edit, pitch)
            source = (start + offset, x_stride, y_stride, *edit.view.size)
            rows.append((*source, used, edit.width, edit.height, 4 * numbers, image, place == 0, 0))
            parameters.append(edit.parameters)
            numbers += len(edit.parameters)
            start = used
            pitch = 3 * edit.width
            used += scratch_bytes(edit)

    table = np.array(rows, np.int64)[np.argsort(keys, kind="stable")]
    table[:, Column.PARAMETERS] += upload(np.concatenate(parameters, dtype=np.float32))
    launches, owners = _divide_into_launches(table, keys)
    offset = upload(owners)
    return Tables(table, launches, slice(offset, offset + owners.nbytes), used)


def _addressing(edit: Edit, pitch: int) -> tuple[int, int, int]:
    """The offset of the view's first pixel, and its two strides."""
    view = edit.view
    x = view.left + view.width - 1 if view.mirror_x else view.left
    y = view.top + view.height - 1 if view.mirror_y else view.top
    across = -3 if view.mirror_x else 3
    down = -pitch if view.mirror_y else pitch
    return (y * pitch + 3 * x, down, across) if view.transposed else (y * pitch + 3 * x, across, down)


def _divide_into_launches(table: np.ndarray, keys: list[int]) -> tuple[list[Launch], np.ndarray]:
    """Images differ in size, so each tile is told its row. Fills in FIRST_TILE."""
    tiles = -(-table[:, Column.TARGET_WIDTH] * table[:, Column.TARGET_HEIGHT] // TILE)
    launches, owners = [], []
    first_row = first_tile = 0
    for key, count in zip(*np.unique(keys, return_counts=True), strict=True):
        rows = slice(first_row, first_row + int(count))
        table[rows, Column.FIRST_TILE] = tiles[rows].cumsum() - tiles[rows]
        owners.append(np.repeat(np.arange(count, dtype=np.int32), tiles[rows]))
        if len(owners[-1]):
            launches.append(Launch(Kernel(key % len(Kernel)), rows, slice(first_tile, first_tile + len(owners[-1]))))
        first_row = rows.stop
        first_tile += len(owners[-1])
    return launches, np.concatenate(owners)
