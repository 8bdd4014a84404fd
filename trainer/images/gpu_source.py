"""Image batches decoded and cropped on the GPU. Workers read the files and decode only what nvJPEG can't."""

import random
from typing import NamedTuple

import numpy as np
import torch

from trainer.data.batches import Batch, to_device
from trainer.data.order import Ticket
from trainer.images.bad_files import BadFiles, read_each
from trainer.images.cache import GpuCache, aligned
from trainer.images.cpu_source import CpuImageSource, ImageFormat, byte_buffer
from trainer.images.crop_kernel import crop_batch
from trainer.images.crops import Crop, apply_crop
from trainer.images.dataset import ImageFolder
from trainer.images.decode import open_image, read_bytes, suits_gpu, to_rgb
from trainer.images.nvjpeg import DecodeError, Decoder
from trainer.messages import notice

JPEG, PIXELS, SQUARE, CACHED = range(4)  # What a worker sends: the file, all its pixels, its crop, or nothing.
MOST_DECODED_BYTES = 512 << 20  # at a time, since a batch of phone photos is 9 GB


class _Read(NamedTuple):
    kind: int
    content: bytes
    width: int
    height: int
    crop: Crop


class Packed(NamedTuple):
    ticket: Ticket
    content: torch.Tensor | None
    rows: np.ndarray  # per image: index, kind, start, length, width, height, then its Crop
    problems: dict[str, str]


class GpuImageSource:
    def __init__(
        self, dataset: ImageFolder, seed: int, form: ImageFormat, bad: BadFiles, cache: GpuCache | None
    ) -> None:
        self._dataset, self._seed, self._form, self._bad, self._cache = dataset, seed, form, bad, cache
        self._gain, self._bias = dataset.normalization(form.device)
        self._decoder = Decoder()
        self._on_cpu = CpuImageSource(dataset, seed, form, bad, None)

    def load(self, ticket: Ticket) -> Packed:
        reads, indices, problems = read_each(self._dataset.files, ticket, self._seed, self._read)
        content = byte_buffer(sum(len(read.content) for read in reads))
        target, rows, start = content.numpy(), [], 0
        for index, read in zip(indices, reads, strict=True):
            target[start : start + len(read.content)] = np.frombuffer(read.content, np.uint8)
            rows.append((index, read.kind, start, len(read.content), read.width, read.height, *read.crop))
            start += len(read.content)
        return Packed(ticket, content if start else None, np.array(rows, np.int64), problems)

    def finish(self, loaded: Packed) -> Batch:
        rows = loaded.rows
        self._bad.count(len(rows), loaded.problems)
        if not len(rows):
            return []
        group = np.cumsum(rows[:, 4] * rows[:, 5] * 3 * (rows[:, 1] != CACHED)) // MOST_DECODED_BYTES
        try:
            images = [self._crop(loaded.content, some) for some in np.split(rows, np.flatnonzero(np.diff(group)) + 1)]
        except DecodeError as error:
            notice(f"The GPU decoder refused a batch ({error}). Such batches are decoded on the CPU.", every_rank=True)
            return self._on_cpu.finish(self._on_cpu.load(loaded.ticket))
        labels = to_device(torch.from_numpy(self._dataset.files.labels[rows[:, 0]]), self._form.device, False)
        return [self._form.part(images[0] if len(images) == 1 else torch.cat(images), labels)]

    def _read(self, index: int, rng: random.Random) -> _Read:
        cropper = self._dataset.crop
        if self._cache and self._cache.table[index, 2]:
            _, width, height = self._cache.table[index].tolist()
            return _Read(CACHED, b"", width, height, cropper(width, height, rng))
        content = read_bytes(self._dataset.files.path(index))
        image = open_image(content)
        if suits_gpu(image, content):
            return _Read(JPEG, content, *image.size, cropper(*image.size, rng))
        pixels = to_rgb(image)
        height, width, _ = pixels.shape
        crop, size = cropper(width, height, rng), cropper.size
        if self._cache:
            return _Read(PIXELS, pixels.tobytes(), width, height, crop)
        return _Read(SQUARE, apply_crop(pixels, crop, size).tobytes(), size, size, Crop(0, 0, size, size, size, size))

    def _crop(self, content: torch.Tensor | None, rows: np.ndarray) -> torch.Tensor:
        index, kind, start, length, width, height = rows[:, :6].T
        sizes = np.asarray(aligned(width * height * 3))
        address = self._cache_addresses(index, kind, sizes)
        kept = (address != 0) & (kind != CACHED)

        passing = address == 0
        offsets = np.cumsum(sizes * passing) - sizes
        scratch = torch.empty(_rounded_up(int(sizes[passing].sum())), dtype=torch.uint8, device=self._form.device)
        address[passing] = scratch.data_ptr() + offsets[passing]
        if content is not None:
            if (jpeg := kind == JPEG).any():
                self._decoder.decode(content.data_ptr() + start[jpeg], length[jpeg], address[jpeg], width[jpeg])
            for row in np.flatnonzero((kind == PIXELS) | (kind == SQUARE)):
                pixels = content[start[row] : start[row] + length[row]]
                if self._cache and kept[row]:
                    self._cache.write(int(address[row]), pixels)
                else:
                    scratch[offsets[row] : offsets[row] + length[row]].copy_(pixels, non_blocking=True)
        if self._cache:
            self._cache.table[index[kept], :2] = np.column_stack([address, width])[kept]
            self._cache.table[index[kept], 2] = height[kept]  # Last, since it tells workers that the image is there.

        table = to_device(torch.from_numpy(np.column_stack([address, width * 3, rows[:, 6:]])), scratch.device, False)
        return crop_batch(table, self._dataset.crop.size, self._gain, self._bias, self._form.dtype)

    def _cache_addresses(self, index: np.ndarray, kind: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Where each image lies or will lie in the cache, and 0 for those that don't."""
        if self._cache is None:
            return np.zeros(len(index), np.int64)
        address = self._cache.table[index, 0]
        for row in np.flatnonzero(address == 0):
            address[row] = self._cache.reserve(int(sizes[row])) or 0
        return address


def _rounded_up(size: int) -> int:
    """To a power of two, so that the allocator reuses a few blocks instead of growing with each new size."""
    return 1 << size.bit_length()
