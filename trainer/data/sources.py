"""The two halves of making a batch: `load` in a worker, then `finish` in the training process."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, Protocol

import torch
from torch.utils.data import Dataset, IterableDataset

from trainer.data.batches import Batch, Part, even_slices, to_device
from trainer.data.order import Order, Ticket, derive_seed, seed_host
from trainer.plan.batches import too_few_samples


class Source(Protocol):
    def load(self, ticket: Ticket) -> Any: ...

    def finish(self, loaded: Any) -> Batch: ...


@dataclass(frozen=True)
class Assembly:
    """How samples become a batch on the device."""

    collate: Callable[[list[Any]], Any]
    parts: int
    device: torch.device
    float64: bool

    def gather(self, samples: list[Any]) -> Batch:
        groups = [samples[rows] for rows in even_slices(len(samples), min(self.parts, len(samples)))]
        return [Part(self.collate(group), len(group)) for group in groups]

    def move(self, batch: Batch) -> Batch:
        return [Part(to_device(part.data, self.device, self.float64), part.size) for part in batch]


class SampleSource:
    """Any map-style data set."""

    def __init__(self, dataset: Dataset[Any], assembly: Assembly, seed: int) -> None:
        self._dataset, self._assembly, self._seed = dataset, assembly, seed

    def load(self, ticket: Ticket) -> Batch:
        samples = []
        for index in ticket.indices.tolist():
            seed_host(derive_seed(self._seed, ticket.epoch, index))
            samples.append(self._dataset[index])
        return self._assembly.gather(samples)

    def finish(self, loaded: Batch) -> Batch:
        return self._assembly.move(loaded)


def read_stream(dataset: IterableDataset[Any], assembly: Assembly, order: Order) -> Iterator[Batch | None]:
    """Batches of an iterable data set. Every rank reads the same stream and keeps its own share of each step."""
    size = order.batch_size if order.training else order.batch_size * order.world_size
    for epoch, skipped in order.each_epoch():
        seed_host(derive_seed(order.seed, epoch))
        if hasattr(dataset, "set_epoch") and order.training:
            dataset.set_epoch(epoch)
        stream = iter(dataset)
        for step in count():
            # Without workers the training step uses the same generators in between.
            seed_host(derive_seed(order.seed, epoch, step))
            samples = list(islice(stream, size))
            if len(samples) < size and order.training and step == 0:
                raise too_few_samples(len(samples), size)
            if not samples or (len(samples) < size and order.training):
                break
            mine = samples[even_slices(len(samples), order.world_size)[order.rank]]
            if mine and step >= skipped:
                yield assembly.gather(mine)
        yield None
