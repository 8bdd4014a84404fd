"""What all sharded data sets share: numbered samples, in blocks that can each be read in one go."""

import copy
import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
from torch.utils.data import Dataset

from trainer.messages import UserError, notice
from trainer.shards.files import File
from trainer.shards.listing import split_by_name

MB = 1 << 20
BLOCK_MB = 2.0
WINDOW_MB = 512.0
FEWEST_BLOCKS = 256  # A small data set gets smaller blocks, or there would be nothing to shuffle.
# A row group or a compressed tar is read whole, also by two ranks that each need a part of it. A window of many makes
# that rare.
BLOCKS_IN_WINDOW = 32
LARGEST_WINDOW_MB = 4096.0
LEAST_SAMPLE_BYTES = 128  # Shuffling a sample takes memory too.


class Layout(NamedTuple):
    """What is known about a file before its samples are read."""

    samples: int
    bytes: int  # that they take in memory
    cuts: np.ndarray | None = None  # the samples at which a read can begin; None for all


class Piece(NamedTuple):
    """The samples from `start` up to `stop`, all of one block, as `Shards.read` returned them."""

    start: int
    stop: int
    content: Any


class MayBeSharded:
    """A data set that the trainer can read a block at a time, if it has `own_shards`."""

    def own_shards(self) -> "Shards | None":
        """The shards whose sample n this data set's sample n is made from. None if there are no such."""
        raise NotImplementedError


class Shards(MayBeSharded, Dataset[Any]):
    """A map-style data set over several files. A subclass knows one format.

    The trainer reads it a block at a time. Indexing works too, and reads what it needs.
    """

    def __init__(
        self,
        files: list[File],
        layouts: list[Layout],
        transform: Callable[[Any], Any] | None,
        block_mb: float,
        window_mb: float | None,
    ) -> None:
        if not block_mb > 0 or not (window_mb is None or window_mb > 0):
            raise UserError(f"block_mb={block_mb} and window_mb={window_mb} must be above 0.")
        _point_out_mixed_splits(files)
        self.transform = transform
        self._files = files
        self._file_starts = np.cumsum([0, *(layout.samples for layout in layouts)])
        total_bytes = sum(layout.bytes for layout in layouts)
        block_bytes = max(1.0, min(block_mb * MB, total_bytes / FEWEST_BLOCKS))
        starts = [
            first + _block_starts(layout, block_bytes)
            for first, layout in zip(self._file_starts, layouts, strict=False)
        ]
        # Samples are numbered through all the files. A part from `hold_out` begins above 0.
        self._edges = np.concatenate([*starts, self._file_starts[-1:]]).astype(np.int64)
        self.reads_whole_blocks = any(layout.cuts is not None for layout in layouts)

        samples = max(1, int(self._file_starts[-1]))
        sample_bytes = max(LEAST_SAMPLE_BYTES, total_bytes / samples)
        if window_mb is None:
            mean_block_mb = sample_bytes * samples / max(1, len(self._edges) - 1) / MB
            window_mb = min(max(WINDOW_MB, BLOCKS_IN_WINDOW * mean_block_mb), LARGEST_WINDOW_MB)
        self.window_samples = max(1, int(window_mb * MB / sample_bytes))  # that are shuffled together
        self._held: Sequence[Piece] = ()
        self._latest = Piece(-1, -1, None)  # that indexing had to read

    @property
    def block_edges(self) -> np.ndarray:
        """The index of each block's first sample, and then the number of samples."""
        return self._edges - self._edges[0]

    def __len__(self) -> int:
        return int(self._edges[-1] - self._edges[0])

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no sample {index} among {len(self)}.")
        index = int(index) % len(self)
        piece = self._piece_with(index)
        number, first = self._locate(piece.start)
        row = index - piece.start
        sample = self._sample(number, first, row, piece.content)
        if self.transform is None:
            return sample
        try:
            return self.transform(sample)
        except Exception as error:
            error.add_note(f"This was sample {first + row} of {self._files[number].name}.")
            raise

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": (), "_latest": Piece(-1, -1, None)}

    def own_shards(self) -> Self | None:
        """A subclass with a length of its own numbers its samples in a way that we don't know."""
        return self if type(self).__len__ is Shards.__len__ else None

    def origin(self, index: int) -> tuple[File, int]:
        """The sample's file, and its position in that."""
        number, position = self._locate(index % len(self))
        return self._files[number], position

    def hold_out(self, samples: int) -> tuple[Self, Self]:
        """Two data sets: all but the last `samples` samples, and those. Each has a `transform` of its own."""
        if not 0 < samples < len(self):
            raise UserError(f"Can't hold out {samples} of {len(self)} samples. Both parts need at least one.")
        edge = self._edges[-1] - samples
        rest = np.append(self._edges[self._edges < edge], edge)
        held_out = np.insert(self._edges[self._edges > edge], 0, edge)
        return self._with_edges(rest), self._with_edges(held_out)

    def signature(self) -> str:
        """Equal for two data sets whose files have the same sizes, and are shuffled in the same way."""
        sizes = [file.size for file in self._files]
        numbers = np.concatenate([self._edges, sizes, [min(self.window_samples, len(self))]]).astype("<i8")
        return hashlib.blake2b(numbers.tobytes(), digest_size=8).hexdigest()

    def read(self, start: int, stop: int) -> Any:
        """The stored form of the samples from `start` up to `stop`, as a buffer. They must be of one block."""
        number, first = self._locate(start)
        return self._read(number, first, first + stop - start)

    @contextmanager
    def holding(self, pieces: Sequence[Piece]) -> Iterator[None]:
        """Have indexing take its samples from these pieces, which are sorted."""
        self._held = pieces
        try:
            yield
        finally:
            self._held = ()

    def _read(self, number: int, start: int, stop: int) -> Any:
        """As `read`, for samples that are counted within the file of that number."""
        raise NotImplementedError

    def _sample(self, number: int, first: int, row: int, content: Any) -> Any:
        """The file's sample `first + row`, from what `_read` gave from `first` on. It must keep no view of that."""
        raise NotImplementedError

    def _with_edges(self, edges: np.ndarray) -> Self:
        part = copy.copy(self)
        vars(part).update(_edges=edges)
        return part

    def _locate(self, index: int) -> tuple[int, int]:
        """The number of the sample's file, and its position in that."""
        position = index + self._edges[0]
        number = int(np.searchsorted(self._file_starts, position, "right")) - 1
        return number, int(position - self._file_starts[number])

    def _piece_with(self, index: int) -> Piece:
        after = bisect_right(self._held, index, key=lambda piece: piece.start)
        if after and index < self._held[after - 1].stop:
            return self._held[after - 1]
        if not self._latest.start <= index < self._latest.stop:
            block = np.searchsorted(self._edges, index + self._edges[0], "right") - 1
            start, stop = (self._edges[block : block + 2] - self._edges[0]).tolist()
            if not self.reads_whole_blocks:
                is_in_order = index == self._latest.stop
                start = index
                stop = stop if is_in_order else index + 1
            self._latest = Piece(start, stop, self.read(start, stop))
        return self._latest


def _block_starts(layout: Layout, block_bytes: float) -> np.ndarray:
    if not layout.samples:
        return np.zeros(0, np.int64)
    blocks = min(layout.samples, max(1, round(layout.bytes / block_bytes)))
    wanted = np.arange(blocks) * layout.samples // blocks
    if layout.cuts is None:
        return wanted
    return np.unique(layout.cuts[np.searchsorted(layout.cuts, wanted, "right") - 1])


def _point_out_mixed_splits(files: list[File]) -> None:
    training, others = split_by_name(files)
    if others:
        notice(
            f"WARNING: one data set has both {training[0].name} and {others[0].name}. "
            "To keep the splits apart, give each a folder or a glob of its own."
        )
