"""Batches of an iterable data set, which either every rank reads whole or which divides itself among them."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from trainer.data.batches import Batch, even_slices
from trainer.data.fingerprints import Fingerprint, differing_fields, fingerprint
from trainer.data.order import Order, derive_seed, seed_cpu_generators
from trainer.data.sources import Collator
from trainer.messages import UserError
from trainer.plan.batches import too_few_samples

COMPARED_SAMPLES = 16


class Opening(NamedTuple):
    """The fingerprints of an epoch's first samples, as one reader (a rank or a worker) saw them.

    It comes before that reader's batches. Comparing openings shows whether readers get the same samples.
    """

    samples: list[Fingerprint]


def read_whole_stream(
    dataset: IterableDataset[Any], collator: Collator, order: Order
) -> Iterator[Opening | Batch | None]:
    """Every rank reads the same stream and keeps its own share of each step. None ends an epoch."""
    size = order.batch_size if order.training else order.batch_size * order.world_size
    for epoch, skipped in order.each_epoch():
        for step, samples in enumerate(_chunks(dataset, order, epoch, size)):
            is_full = len(samples) == size
            if step == 0 and order.training and not is_full:
                raise too_few_samples(len(samples), size)
            if step == 0 and order.world_size > 1:
                yield _opening(samples)
            share = even_slices(len(samples), order.world_size)[order.rank]
            own_samples = samples[share]
            if own_samples and step >= skipped and (is_full or not order.training):
                yield collator.gather(own_samples)
        yield None


def read_shard(
    dataset: IterableDataset[Any], collator: Collator, order: Order, epoch: int
) -> Iterator[Opening | Batch]:
    """One epoch of what a sharded stream gives this rank, or this worker."""
    share = order.share()
    size = share.stop - share.start if order.training else order.batch_size
    worker = get_worker_info()
    reader = (order.rank, worker.id if worker else 0)
    for step, samples in enumerate(_chunks(dataset, order, epoch, size, reader)):
        if step == 0:
            yield _opening(samples)
        if samples and (len(samples) == size or not order.training):
            yield collator.gather(samples)


def join_shards(epochs: Iterator[Iterator[Any]], order: Order, readers: int) -> Iterator[Opening | Batch | None]:
    """Join the epochs of a sharded stream into one iterator: an opening, the batches, and None for each epoch.

    Within each of `epochs`, this rank's `readers` take turns, so the first items are their openings. The batches that a
    resumed run has already trained on are read and dropped.
    """
    for (_, skipped), items in zip(order.each_epoch(), epochs, strict=False):
        openings = list(islice(items, readers))
        if _has_duplicates(openings):
            raise UserError(
                "The stream gives each worker the same samples. Divide it by torch.utils.data.get_worker_info() too, "
                "or set data.workers=1."
            )
        yield openings[0]
        batches = 0
        for batch in items:
            batches += 1
            if batches > skipped:
                yield batch
        if not batches and order.training:
            raise UserError(
                f"Rank {order.rank}'s shard is too short for one step. Lower train.batch_size or data.workers."
            )
        yield None


def check_openings(openings: list[Opening], mode: str) -> None:
    """Raise UserError if the ranks' openings contradict `mode`, the value of `data.stream`."""
    if mode == "sharded" and _has_duplicates(openings):
        raise UserError(
            "data.stream=sharded, but the stream gives several ranks the same samples. Set data.stream=whole."
        )
    first, *others = (opening.samples for opening in openings)
    # Where the labels agree and only the inputs don't, each rank has augmented the same samples in its own way.
    varying = _varying_fields(first)
    if mode == "auto" and any(varying and varying <= differing_fields(first, other) for other in others):
        raise UserError(
            "The ranks' streams start with different samples. Each rank keeps only its share of what it reads, so data "
            "would be lost. If the stream divides itself among the ranks, set data.stream=sharded. If each rank "
            "shuffles it differently, use the same seed on all. If only random draws differ, set data.stream=whole."
        )


def _chunks(
    dataset: IterableDataset[Any], order: Order, epoch: int, size: int, reader: tuple[int, ...] = ()
) -> Iterator[list[Any]]:
    """An epoch in lists of `size` samples. The last one is shorter, and may be empty.

    Each `reader` of a sharded stream has seeds of its own, or all would augment alike. Only the first list is seeded
    alike on all: a stream may shuffle its files there before it divides them, and the openings have to be comparable.
    """
    seed_cpu_generators(derive_seed(order.seed, epoch))
    if hasattr(dataset, "set_epoch") and order.training:
        dataset.set_epoch(epoch)
    stream = iter(dataset)
    for step in count():
        seeded_for = reader if step > 0 else ()
        # Without workers the training step uses the same generators in between.
        seed_cpu_generators(derive_seed(order.seed, epoch, step, *seeded_for))
        samples = list(islice(stream, size))
        yield samples
        if len(samples) < size:
            return


def _opening(samples: list[Any]) -> Opening:
    return Opening([fingerprint(sample) for sample in samples[:COMPARED_SAMPLES]])


def _varying_fields(samples: list[Fingerprint]) -> set[int]:
    """The fields that aren't the same in all of `samples`."""
    return differing_fields(samples, samples[1:])


def _has_duplicates(openings: list[Opening]) -> bool:
    """Whether another reader got the same samples as the first. Samples that are all alike prove nothing."""
    first, *others = (opening.samples for opening in openings)
    return bool(_varying_fields(first)) and first in others
