"""Data sets that are whole tensors, batched by indexing where they lie."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from trainer.data.batches import Batch, Part, match_floats
from trainer.data.order import Order
from trainer.data.sources import Assembly

GATHER_BYTES = 32 << 20
GATHER_STEPS = 64


def whole_tensors(dataset: Dataset[Any]) -> tuple[tuple[torch.Tensor, ...], torch.Tensor | None] | None:
    """The tensors behind a TensorDataset or a Subset of one, and the subset's rows. None for any other data set."""
    if isinstance(dataset, TensorDataset) and type(dataset).__getitem__ is TensorDataset.__getitem__:
        return (dataset.tensors, None) if len(dataset) == len(dataset.tensors[0]) else None
    if type(dataset) is Subset and (inner := whole_tensors(dataset.dataset)):
        rows = torch.as_tensor(dataset.indices, dtype=torch.int64)
        return inner[0], rows if inner[1] is None else inner[1][rows]
    return None


def tensor_bytes(dataset: Dataset[Any] | None) -> int:
    whole = None if dataset is None else whole_tensors(dataset)
    return sum(tensor.nbytes for tensor in whole[0]) if whole else 0


def index_batches(dataset: Dataset[Any], assembly: Assembly, order: Order, cached: bool) -> Iterator[Batch | None]:
    whole = whole_tensors(dataset)
    assert whole is not None
    columns, subset = whole
    if cached:
        columns = tuple(match_floats(column.to(assembly.device), assembly.float64) for column in columns)
    row_bytes = max(1, sum(column[:1].nbytes for column in columns))
    for _, indices, size in order.runs(len(dataset)):  # type: ignore[arg-type]
        rows = torch.from_numpy(indices) if subset is None else subset[indices]
        if columns[0].is_cuda:
            rows = rows.pin_memory().to(columns[0].device, non_blocking=True)
        # Many steps per gather: on a GPU one launch costs more than copying a small batch.
        steps = min(max(1, GATHER_BYTES // (row_bytes * size)), GATHER_STEPS)
        for chunk in rows.split(size * steps) if len(rows) else ():
            gathered = [column[chunk] for column in columns]
            if not cached:
                gathered = assembly.move([Part(gathered, len(chunk))])[0].data
            # Unsafe only in that the views don't share a version counter, so a recipe may edit its batch in place.
            for data in zip(*(column.unsafe_split(size) for column in gathered), strict=True):
                yield [Part(list(data), data[0].shape[0])]
        yield None
