"""Which samples a rank gets at each step, and their seeds. Neither depends on the number of workers."""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from trainer.data.batches import even_slices

VALIDATION = -1  # The epoch that seeds validation samples, so that every validation sees the same ones.
FILLING = -2  # The epoch of samples that are read only to put them into a cache.


class BatchRequest(NamedTuple):
    """A request to a worker for one batch: the samples' indices, and the epoch that seeds them."""

    epoch: int
    indices: np.ndarray


@dataclass(frozen=True)
class Order:
    """The order in which one rank reads a data set.

    In training, all ranks shuffle alike, drop the last incomplete batch, and take their own share of each global batch.
    In validation, each rank reads one contiguous range of the samples, so that every sample counts once.
    """

    seed: int
    batch_size: int  # global in training, this rank's in validation
    rank: int = 0
    world_size: int = 1
    training: bool = True
    first_epoch: int = 0
    first_position: int = 0  # steps of the first epoch that a resumed run has already done
    # Where to stop, so that workers don't read ahead past the run's end. None sets no limit.
    epochs: int | None = None  # counted from epoch 0
    steps: int | None = None  # counted from the first position
    # Each sample's chance in a draw. An epoch is then as many draws as there are samples, with replacement.
    chances: np.ndarray | None = field(default=None, compare=False)

    def share(self) -> slice:
        """This rank's part of a global batch."""
        return even_slices(self.batch_size, self.world_size)[self.rank]

    def each_epoch(self) -> Iterator[tuple[int, int]]:
        """Yields (epoch, steps to skip in it). In validation the epoch is always VALIDATION."""
        epochs = count(self.first_epoch) if self.epochs is None else range(self.first_epoch, self.epochs)
        for epoch in epochs:
            skipped = self.first_position if epoch == self.first_epoch else 0
            yield (epoch if self.training else VALIDATION), skipped

    def indices_by_epoch(self, samples: int) -> Iterator[tuple[int, np.ndarray, int]]:
        """Yields (epoch, this rank's indices for the rest of it, samples per step), for a data set of `samples`."""
        steps_left = self.steps
        for epoch, skipped in self.each_epoch():
            if not self.training:
                own_range = even_slices(samples, self.world_size)[self.rank]
                yield epoch, np.arange(samples)[own_range], self.batch_size
                continue
            rng = np.random.default_rng([self.seed, epoch])
            shuffled = (
                rng.permutation(samples) if self.chances is None else rng.choice(samples, samples, p=self.chances)
            )
            usable = samples - samples % self.batch_size
            global_batches = shuffled[:usable].reshape(-1, self.batch_size)
            own_batches = global_batches[skipped:, self.share()][:steps_left]
            yield epoch, own_batches.flatten(), own_batches.shape[1]
            if steps_left is not None:
                steps_left -= len(own_batches)
                if steps_left == 0:
                    return

    def requests(self, samples: int) -> Iterator[BatchRequest | None]:
        """One request per step, and None at the end of each epoch."""
        for epoch, indices, size in self.indices_by_epoch(samples):
            skipped = self.first_position if epoch == self.first_epoch else 0
            for position, start in enumerate(range(0, len(indices), size), skipped):
                # A sample that is drawn again in a later step of the epoch must be augmented anew.
                seeding_epoch = epoch if self.chances is None else epoch * samples + position
                yield BatchRequest(seeding_epoch, indices[start : start + size])
            yield None


def derive_seed(*parts: int | str) -> int:
    """A 56-bit seed from parts such as (seed, epoch, index). Unlike `hash`, it is the same in every process."""
    text = " ".join(map(str, parts))
    digest = hashlib.blake2b(text.encode(), digest_size=7).digest()
    return int.from_bytes(digest)


def seed_cpu_generators(seed: int) -> None:
    """Seed the three generators that data sets use. torch.manual_seed would reset the GPU's too."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def save_cpu_generators() -> Callable[[], None]:
    """Returns a function that puts those three generators back as they are now."""
    of_torch = torch.get_rng_state()
    of_python = random.getstate()
    of_numpy = np.random.get_state()

    def restore() -> None:
        torch.set_rng_state(of_torch)
        random.setstate(of_python)
        np.random.set_state(of_numpy)

    return restore


def seed_validation(seed: int, rank: int, gpus: Iterable[int]) -> None:
    """Every validation starts from the same random state, so that two of them differ only by the weights."""
    derived = derive_seed(seed, "validation", rank)
    seed_cpu_generators(derived)
    for index in gpus:
        torch.cuda.default_generators[index].manual_seed(derived)
