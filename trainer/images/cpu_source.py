"""Batches of our ImageFolder, made wholly by workers. Plain crops stay uint8 until they are on the device."""

import random
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from trainer.data.batches import Batch, Part, to_device
from trainer.data.order import FILLING, Ticket, derive_seed, seed_host
from trainer.images.bad_files import BadFiles, read_each, require_one_size
from trainer.images.cache import HostCache
from trainer.images.dataset import ImageFolder
from trainer.images.decode import read_rgb


@dataclass(frozen=True)
class ImageFormat:
    device: torch.device
    dtype: torch.dtype
    channels_last: bool

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def empty(self, count: int, channels: int, width: int, height: int) -> torch.Tensor:
        shape = (count, channels, height, width)
        return torch.empty(shape, dtype=self.dtype, device=self.device, memory_format=self.layout)

    def part(self, images: torch.Tensor, labels: torch.Tensor) -> Part:
        return Part([images.to(self.dtype).contiguous(memory_format=self.layout), labels], len(labels))


class Cropped(NamedTuple):
    pixels: torch.Tensor | None
    labels: np.ndarray
    problems: dict[str, str]


class CpuImageSource:
    def __init__(
        self, dataset: ImageFolder, seed: int, form: ImageFormat, bad: BadFiles, cache: HostCache | None
    ) -> None:
        self._dataset, self._seed, self._form, self._bad, self._cache = dataset, seed, form, bad, cache
        self._prepare = dataset.preparation
        self._gain, self._bias = dataset.normalization(form.device)

    def load(self, ticket: Ticket) -> Cropped:
        files = self._dataset.files
        if ticket.epoch == FILLING:
            _, indices, problems = read_each(files, ticket, self._seed, lambda index, _: self._pixels(index))
            return Cropped(None, files.labels[indices], problems)
        images, indices, problems = read_each(files, ticket, self._seed, partial(self._read, ticket.epoch))
        require_one_size(files, indices, [(image.shape[1], image.shape[0]) for image in images])
        return Cropped(default_collate(images) if images else None, files.labels[indices], problems)

    def finish(self, loaded: Cropped) -> Batch:
        self._bad.count(len(loaded.labels), loaded.problems)
        if loaded.pixels is None:
            return []
        pixels, labels = to_device([loaded.pixels, torch.from_numpy(loaded.labels)], self._form.device, False)
        if self._prepare.only_crops:
            pixels = torch.addcmul(self._bias, pixels, self._gain)
        return [self._form.part(pixels.permute(0, 3, 1, 2), labels)]

    def _read(self, epoch: int, index: int, rng: random.Random) -> torch.Tensor:
        pixels = self._pixels(index)
        if not self._prepare.only_crops:
            seed_host(derive_seed(self._seed, epoch, index))
        return self._prepare(pixels, rng)

    def _pixels(self, index: int) -> np.ndarray:
        pixels = self._cache.get(index) if self._cache else None
        if pixels is None:
            pixels = read_rgb(self._dataset.files.path(index))
            if self._cache:
                self._cache.put(index, pixels)
        return pixels
