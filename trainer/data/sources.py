"""The two halves of making a batch: `load` in a worker, then `finish` in the training process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import Dataset

from trainer.data.batches import Batch, Part, even_slices, leaves, tensors, to_device
from trainer.data.isolation import find_generators, seed_generators
from trainer.data.order import Ticket, derive_seed, seed_host
from trainer.messages import notice

_NUMBERS = (torch.Tensor, np.ndarray, np.number, int, float)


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
    own_collate: bool = False

    def gather(self, samples: list[Any]) -> Batch:
        groups = [samples[rows] for rows in even_slices(len(samples), min(self.parts, len(samples)))]
        return [self._part(group) for group in groups]

    def move(self, batch: Batch) -> Batch:
        return [part._replace(data=to_device(part.data, self.device, self.float64)) for part in batch]

    def _part(self, samples: list[Any]) -> Part:
        if not self.own_collate:
            return Part(self.collate(samples), len(samples))
        data = self.collate(list(samples))  # A copy, since it may sort or filter in place.
        size = _kept(samples, data)
        is_square = size > 1 and any(tensor.shape[:2] == (size, size) for tensor in tensors(data))
        return Part(data, size, may_cut=not is_square or _stacks_rows(samples, data))


class SampleSource:
    """Any map-style data set."""

    def __init__(self, dataset: Dataset[Any], assembly: Assembly, seed: int) -> None:
        self._dataset, self._assembly, self._seed = dataset, assembly, seed
        generators = find_generators(dataset)
        self._generators = list(generators.values())
        if generators:
            notice(f"{next(iter(generators))} is seeded for each sample, or every worker would draw the same numbers.")

    def load(self, ticket: Ticket) -> Batch:
        samples = []
        for index in ticket.indices.tolist():
            seed = derive_seed(self._seed, ticket.epoch, index)
            seed_host(seed)
            seed_generators(self._generators, seed)
            samples.append(self._dataset[index])
        return self._assembly.gather(samples)

    def finish(self, loaded: Batch) -> Batch:
        return self._assembly.move(loaded)


def _kept(samples: list[Any], data: Any) -> int:
    """How many of the samples a recipe's collate has kept in `data`."""
    if missing := sum(sample is None for sample in samples):
        return len(samples) - missing
    columns = [tensor for tensor in tensors(data) if tensor.ndim]
    rows = {len(column) for column in columns}
    if len(rows) != 1 or min(rows) >= len(samples):
        return len(samples)
    # Fewer rows may also be time steps or packed sequences. They are samples if a row has the shape of one.
    shapes = {getattr(leaf, "shape", ()) for leaf in leaves(samples) if isinstance(leaf, _NUMBERS)}
    is_stacked = any(column.shape[1:] in shapes for column in columns)
    is_time_major = any(column.shape[1:2] == (len(samples),) and column.shape[:1] in shapes for column in columns)
    return min(rows) if is_stacked and not is_time_major else len(samples)


def _stacks_rows(samples: list[Any], data: Any) -> bool:
    """For a batch with as many columns as samples: whether each such tensor's first row is from a sample."""
    fields = [leaf for leaf in leaves(samples) if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim]
    squares = (tensor for tensor in tensors(data) if tensor.ndim > 1 and len(tensor) == tensor.shape[1])
    return all(any(_starts_with(square[0], field) for field in fields) for square in squares)


def _starts_with(row: torch.Tensor, field: Any) -> bool:
    return row[: len(field)].tolist() == field.tolist()
