"""Image batches decoded and cropped by workers. They stay uint8 until they are on the device."""

import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from trainer.data.batches import Batch, Part, to_device
from trainer.data.order import Ticket
from trainer.images.bad_files import BadFiles, read_each
from trainer.images.cache import HostCache
from trainer.images.crops import apply_crop
from trainer.images.dataset import ImageFolder
from trainer.images.decode import read_rgb


@dataclass(frozen=True)
class ImageFormat:
    device: torch.device
    dtype: torch.dtype
    channels_last: bool

    def part(self, images: torch.Tensor, labels: torch.Tensor) -> Part:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return Part([images.to(self.dtype).contiguous(memory_format=layout), labels], len(labels))


class Cropped(NamedTuple):
    pixels: torch.Tensor
    labels: np.ndarray
    problems: dict[str, str]


def byte_buffer(size: int) -> torch.Tensor:
    """In a worker it is shared memory from the start, which saves a copy of the batch."""
    if get_worker_info() is None or not size:
        return torch.empty(size, dtype=torch.uint8)
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))


class CpuImageSource:
    def __init__(
        self, dataset: ImageFolder, seed: int, form: ImageFormat, bad: BadFiles, cache: HostCache | None
    ) -> None:
        self._dataset, self._seed, self._form, self._bad, self._cache = dataset, seed, form, bad, cache
        self._gain, self._bias = dataset.normalization(form.device)

    def load(self, ticket: Ticket) -> Cropped:
        files, size = self._dataset.files, self._dataset.crop.size
        squares, indices, problems = read_each(files, ticket, self._seed, self._read)
        pixels = byte_buffer(len(squares) * size * size * 3).view(len(squares), size, size, 3)
        if squares:
            np.stack(squares, out=pixels.numpy())
        return Cropped(pixels, files.labels[indices], problems)

    def finish(self, loaded: Cropped) -> Batch:
        self._bad.count(len(loaded.labels), loaded.problems)
        if not len(loaded.labels):
            return []
        pixels, labels = to_device([loaded.pixels, torch.from_numpy(loaded.labels)], self._form.device, False)
        return [self._form.part(torch.addcmul(self._bias, pixels, self._gain).permute(0, 3, 1, 2), labels)]

    def _read(self, index: int, rng: random.Random) -> np.ndarray:
        pixels = self._cache.get(index) if self._cache else None
        if pixels is None:
            pixels = read_rgb(self._dataset.files.path(index))
            if self._cache:
                self._cache.put(index, pixels)
        cropper = self._dataset.crop
        return apply_crop(pixels, cropper(pixels.shape[1], pixels.shape[0], rng), cropper.size)
