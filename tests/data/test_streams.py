"""What a stream's readers draw at random, and a stream whose length is only an estimate."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import IterableDataset

from tests.reference import SGD
from tests.running import train
from trainer.data import streams
from trainer.data.order import Order
from trainer.data.sources import Collator

OVERSTATED = """
import torch, toy
class Rows(torch.utils.data.IterableDataset):
    def __len__(self):
        return 100
    def __iter__(self):
        return zip(*toy.rows(40, 1))
class Mine(toy.Toy):  # a Recipe
    def dataset(self, split):
        return Rows() if split == "train" else super().dataset(split)
"""


class Augmented(IterableDataset):
    """Shuffles 48 numbers, takes every fourth, and draws something for each."""

    def __init__(self, reader):
        self.reader = reader

    def __iter__(self):
        for number in torch.randperm(48)[self.reader :: 4].tolist():
            yield number, torch.rand((), dtype=torch.float64).item()


def test_the_readers_of_a_sharded_stream_shuffle_alike_and_then_draw_their_own_numbers(monkeypatch):
    collator = Collator(list, 1, torch.device("cpu"), float64=False)

    def read(rank, worker):
        monkeypatch.setattr(streams, "get_worker_info", lambda: SimpleNamespace(id=worker))
        order = Order(seed=0, batch_size=4, rank=rank, world_size=2)
        _opening, *batches = streams.read_shard(Augmented(2 * rank + worker), collator, order, epoch=0)
        return [sample for (part,) in batches for sample in part.data]

    readers = [read(rank, worker) for rank in (0, 1) for worker in (0, 1)]
    assert sorted(number for samples in readers for number, _ in samples) == list(range(48))
    after_first_batch = [draw for samples in readers for _, draw in samples[2:]]
    assert len(set(after_first_batch)) == len(after_first_batch) == 40
    assert read(1, 1) == readers[3]


@pytest.mark.slow
def test_a_stream_that_is_shorter_than_its_length_is_validated_after_every_epoch():
    Path("mine.py").write_text(OVERSTATED)
    run = train(f"{SGD} recipe=mine train.batch_size=20 train.max_steps=6 data.workers=0")
    assert [step for step, _ in run.scalars("val/loss")] == [2, 4, 6]
