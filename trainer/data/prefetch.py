"""Finishes batches on a side stream, in a thread, while the step runs."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trainer.data.batches import Batch, is_dense, leaves

AHEAD = 3


class Prefetcher(Iterator[Batch | None]):
    def __init__(self, loaded: Iterator[Any], finish: Callable[[Any], Batch], device: torch.device) -> None:
        self.busy_seconds = 0.0
        self.ahead_seconds = 0.0  # spent waiting for the step to take a batch, which shows that it keeps up
        self._device = device
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # A slot comes back with the event that ends its batch's step, so the host can't run far ahead of the GPU.
        self._slots: queue.SimpleQueue[tuple[torch.cuda.Event, list[Any]] | bool] = queue.SimpleQueue()
        self._holding = False
        # What record_stream can't protect, such as a graph batch, stays alive until then. Freed earlier, its memory
        # could be given to the next batch while the step still reads it.
        self._kept: list[Any] = []
        for _ in range(AHEAD):
            self._slots.put(True)
        self._thread = threading.Thread(target=self._run, args=(loaded, finish), name="prefetch", daemon=True)

    def __next__(self) -> Batch | None:
        # Started only now: a worker forked while it runs would inherit its locks and pipes, and hang the run.
        if self._thread.ident is None:
            self._thread.start()
        stream = torch.cuda.current_stream(self._device)
        if self._holding:
            self._slots.put((stream.record_event(torch.cuda.Event(blocking=True)), self._kept))
        item = self._ready.get()
        if isinstance(item, BaseException):
            self._ready.put(item)
            raise item
        self._holding = item is not None
        if item is None:
            return None
        batch, finished = item
        stream.wait_event(finished)
        self._kept = []
        for leaf in leaves(batch):
            if not is_dense(leaf):
                self._kept.append(leaf)
            elif leaf.is_cuda:
                leaf.record_stream(stream)
        return batch

    def close(self) -> None:
        self._slots.put(False)
        if self._thread.is_alive():
            self._thread.join(timeout=5)

    def _run(self, loaded: Iterator[Any], finish: Callable[[Any], Batch]) -> None:
        try:
            torch.cuda.set_device(self._device)
            # High priority: its small kernels then slip in between the step's large ones.
            with torch.cuda.stream(stream := torch.cuda.Stream(priority=-1)):
                for item in loaded:
                    if item is None:
                        self._ready.put(None)
                        continue
                    ready = time.perf_counter()
                    if (slot := self._slots.get()) is False:
                        return
                    if slot is not True:
                        slot[0].synchronize()
                    started = time.perf_counter()
                    self.ahead_seconds += started - ready
                    self._ready.put((finish(item), stream.record_event()))
                    self.busy_seconds += time.perf_counter() - started
            self._ready.put(StopIteration())
        except BaseException as error:
            self._ready.put(error)
