"""A trial: an ordinary run that ends a set time after its warm-up, and may leave out one part of the work."""

import math
from collections.abc import Iterator
from itertools import chain, islice, repeat
from time import perf_counter

import torch

from trainer.config.schema import TrialConfig
from trainer.data.batches import Batch
from trainer.data.feed import Feed
from trainer.distributed.group import Group
from trainer.monitor import Monitor

MIN_STEPS = 4
ENOUGH_TIME = 0.9  # of the trial's seconds
MAX_GROWTH = 8  # of the step count, from one look at the clock to the next


class TrialFeed:
    """A feed's epochs as one, which lasts until the time is up on every rank."""

    def __init__(self, feed: Feed, trial: TrialConfig, monitor: Monitor, group: Group) -> None:
        self.num_workers = feed.num_workers
        self._feed = feed
        self._trial = trial
        self._monitor = monitor
        self._group = group

    def __iter__(self) -> Iterator[Batch]:
        batches: Iterator[Batch] = chain.from_iterable(repeat(self._feed))
        if self._trial.what_if == "repeated_batch":
            batches = repeat(next(batches))
        while self._group.any(self._monitor.is_warming_up):
            yield next(batches)
        self._monitor.extend_warmup(0)
        # What the workers read ahead during the warm-up would flatter a slow loader.
        read_ahead = int(self._group.largest([self._feed.read_ahead])[0])
        for _ in islice(batches, read_ahead):
            self._monitor.timeline.beat()
        yield next(batches)
        yield from self._timed(batches)

    def _timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yield ever longer runs of batches, since the ranks must meet and wait for the GPU to read the clock."""
        assert self._trial.seconds
        # Workers deliver in rounds, and a part of one would tilt the rate.
        round_length = int(self._group.largest([max(1, self.num_workers)])[0])
        start = self._now()
        steps_done = 0
        steps_wanted = float(MIN_STEPS)
        while True:
            steps = round_length * math.ceil((steps_wanted - steps_done) / round_length)
            yield from islice(batches, steps)
            steps_done += steps
            share_of_time = self._group.largest([self._now() - start])[0] / self._trial.seconds
            if share_of_time >= ENOUGH_TIME:
                return
            steps_wanted = min(steps_done / share_of_time, MAX_GROWTH * steps_done)

    def _now(self) -> float:
        if self._monitor.device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # Sync, a handful of times in a trial.
        return perf_counter()
