"""Tells the batches that a script trains on from those that it validates on.

A batch can't be told by what follows it: Accelerate reads one ahead, and the Hugging Face Trainer a whole step's worth.
So each fetch gets a guess when it happens, and a verdict at the next optimizer step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from trainer.data.trees import SHAPE_TENSORS, tensors
from trainer.monitor.measure.sample_count import count_samples

MAX_UNDECIDED = 512  # After this many fetches in a row that look like validation, the guess stands.


class Pass:
    """One pass over a DataLoader, from `iter` to its end."""

    def __init__(self, loader: Any = None) -> None:
        self.is_finished = False
        self.has_trained = False
        self.undecided = 0  # fetches since the last step
        self.iterator: Callable[[], Any] = lambda: None  # a weak reference
        self._loader = None if loader is None else ref(loader)
        sampler = getattr(loader, "batch_sampler", None)
        self._batch_size = getattr(loader, "batch_size", None) or getattr(sampler, "batch_size", None)

    @property
    def loader(self) -> Any:
        """None if it is gone, or made its iterator in a way of its own."""
        return self._loader() if self._loader else None

    @property
    def is_open(self) -> bool:
        """Whether the script can take more batches from it."""
        return not self.is_finished and self.iterator() is not None

    def measure(self, batch: Any) -> tuple[int, tuple[torch.Size, ...]]:
        """A batch's samples, and the shapes of its first tensors."""
        is_flat = type(batch) in (list, tuple) and set(map(type, batch)) == {torch.Tensor}  # as most are
        shapes = tuple([tensor.shape for tensor in (batch if is_flat else tensors(batch))[:SHAPE_TENSORS]])
        samples = shapes[0][0] if is_flat and shapes[0] else count_samples(batch, shapes, self._batch_size)
        if self._batch_size and (samples > self._batch_size or not shapes):  # A graph's first dimension is its nodes.
            samples = self._batch_size
        return samples, shapes


@dataclass(slots=True)
class Fetch:
    """One call of `iter` or `next`."""

    source: Pass
    without_gradients: bool
    in_eval_mode: bool
    looks_like_validation: bool = False
    is_settled: bool = False  # The guess stands, and the fetch isn't kept.
    starts_pass: bool = False
    ends_pass: bool = False
    samples: int = 0
    shapes: tuple[torch.Size, ...] = ()
    clocks: tuple[float, float] = (0.0, 0.0)  # the seconds that it took, and of those on the CPU
    # Positions in the timeline, before and after the call. None for a fetch by another thread.
    asked_at: int | None = None
    answered_at: int | None = None


class Fetches:
    """Holds the fetches since the last step."""

    def __init__(self) -> None:
        self.pending: list[Fetch] = []
        self._passes: WeakKeyDictionary[Any, Pass] = WeakKeyDictionary()  # by iterator
        self._training_loaders: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
        self._has_trained = False

    def pass_of(self, iterator: Any) -> Pass:
        source = self._passes.get(iterator)
        if source is None:
            source = Pass()
            self.begin_pass(iterator, source)
        return source

    def begin_pass(self, iterator: Any, source: Pass) -> None:
        if iterator in self._passes:  # Persistent workers keep their iterator.
            self._passes[iterator].is_finished = True
        self._passes[iterator] = source
        source.iterator = ref(iterator)

    def guess(self, source: Pass, in_eval_mode: bool) -> Fetch:
        """A fetch that is about to happen. Once it has, and unless it is settled, add it to `pending`."""
        without_gradients = not torch.is_grad_enabled()
        fetch = Fetch(source, without_gradients, in_eval_mode)
        if source.has_trained:
            fetch.looks_like_validation = without_gradients and in_eval_mode
        else:
            loader = source.loader
            is_another_loader = self._has_trained and (loader is None or loader not in self._training_loaders)
            # Many loops call train() only after they have asked for the epoch's first batch.
            fetch.looks_like_validation = without_gradients or is_another_loader
        source.undecided += 1
        fetch.is_settled = source.undecided > MAX_UNDECIDED and (fetch.looks_like_validation or not self._has_trained)
        return fetch

    def take_if_plain(self) -> list[Fetch] | None:
        """In place of `decide`, for the usual step: all its fetches were rightly taken for more of a training pass."""
        fetches = self.pending
        for fetch in fetches:
            if fetch.without_gradients or fetch.looks_like_validation or not fetch.source.has_trained:
                return None
        self.pending = []
        for fetch in fetches:
            fetch.source.undecided = 0
        return fetches

    def decide(self, in_eval_mode: bool) -> list[tuple[Fetch, bool]]:
        """Call this at an optimizer's step. Returns each pending fetch, and whether it was for training."""
        fetches = self.pending
        self.pending = []
        latest: dict[Pass, Fetch] = {}  # in the order of those fetches
        for fetch in fetches:
            latest.pop(fetch.source, None)
            latest[fetch.source] = fetch
        training = self._training_passes(latest, in_eval_mode)
        for source in latest:
            source.undecided = 0
        for source in training:
            if not source.has_trained and source.loader is not None:
                self._training_loaders[source.loader] = True
            source.has_trained = self._has_trained = True

        verdicts = []
        for fetch in fetches:
            # A script may score some batches of its training pass.
            is_scored = fetch.without_gradients and fetch.in_eval_mode and not in_eval_mode
            verdicts.append((fetch, fetch.source in training and not is_scored))
        return verdicts

    def _training_passes(self, latest: dict[Pass, Fetch], in_eval_mode: bool) -> set[Pass]:
        """Those that have trained before, or are still being read with gradients on. If none is, the last one read."""
        training = {source for source in latest if source.has_trained}
        if len(training) == len(latest):
            return training
        candidate = None
        for source, fetch in latest.items():
            was_scoring = fetch.without_gradients or (fetch.in_eval_mode and not in_eval_mode)
            if source.is_open and not was_scoring:
                training.add(source)
            candidate = source if source.is_open or not was_scoring else None
        if candidate and not any(source.is_open for source in training):
            training.add(candidate)
        return training
