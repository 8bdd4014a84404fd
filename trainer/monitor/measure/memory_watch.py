"""A rank's memory readings, and the search for the variables that make it grow."""

import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import ClassVar

import torch

from trainer import torch_compat
from trainer.monitor.measure.gpu_memory import GpuMemoryReader
from trainer.monitor.measure.host_memory import HostMemoryReader
from trainer.monitor.measure.inventory import Inventory, take_inventory
from trainer.monitor.measure.lull import Lull
from trainer.monitor.measure.records import Holder, RankFacts
from trainer.monitor.measure.sensors import Read, Sensor

SECONDS_BETWEEN_LOOKS = 0.2
# Between the two inventories that show what grows.
SEARCH_SECONDS = 2.0
SEARCH_STEPS = 10
MAX_HOLDERS = 5
RESERVE_BYTES = 32 << 20


class MemoryWatch(Sensor):
    """A sensor for host and GPU memory. The training thread calls `after_step`, and `close` at the end."""

    latest: ClassVar["MemoryWatch | None"] = None  # the open one, which is told when memory runs out

    def __init__(self, devices: Sequence[int], facts: RankFacts, lull: Lull | None = None) -> None:
        """Call this in the training thread. What is found goes into `facts`."""
        self.facts = facts
        self.devices = list(devices)
        self.steps = 0
        # Never touched, so it takes no memory. Under `ulimit -v`, giving it up leaves room to write the reports.
        self.reserve = bytes(RESERVE_BYTES)
        self._step_start = torch_compat.next_node_number()
        self._read_gpus = GpuMemoryReader(self.devices)
        self._gpu_readings: dict[str, float] = {}
        self._next_look_at = 0.0
        self._searches: dict[str, _Search] = {}  # by "host" or "gpu"
        super().__init__(partial(self._open_reader, threading.get_native_id()), lull=lull)
        MemoryWatch.latest = self

    @property
    def step_start(self) -> int | None:
        """As `take_inventory` wants it. DataParallel's threads each number their own nodes."""
        return self._step_start if len(self.devices) < 2 else None

    def after_step(self) -> None:
        """This runs at every step, and mostly only reads the clock."""
        if isinstance(sys.exception(), GeneratorExit):  # The loop was left, perhaps by an error within this step.
            return
        self.steps += 1
        if perf_counter() >= self._next_look_at:
            with suppress(Exception):  # Without these readings, the run goes on.
                self._look()
            self._next_look_at = perf_counter() + SECONDS_BETWEEN_LOOKS
        self._step_start = torch_compat.next_node_number()

    def search_for_growth(self, memory: str) -> None:
        """Have the training thread find out, once, what grows in "host" or "gpu" memory. Any thread may ask."""
        device = torch.device("cuda", self.devices[0]) if memory == "gpu" else torch.device("cpu")
        self._searches.setdefault(memory, _Search(device))

    def take(self, warmup_ended_at: float, until: float) -> dict[str, list[float]]:
        weightless = {name: [value, 0.0] for name, value in self._gpu_readings.items()}
        return weightless | super().take(warmup_ended_at, until)

    def close(self) -> None:
        super().close()
        if MemoryWatch.latest is self:
            MemoryWatch.latest = None
        self.reserve = b""
        with suppress(Exception):
            self._advance_searches(is_last_chance=True)

    def _open_reader(self, training_thread: int) -> Read:
        read_host = HostMemoryReader(training_thread)
        self._latest = read_host()  # for a run that is over before the first sample
        return lambda: read_host() | self._gpu_readings

    def _look(self) -> None:
        self._gpu_readings = self._read_gpus()
        self._advance_searches(is_last_chance=False)

    def _advance_searches(self, is_last_chance: bool) -> None:
        for memory, search in list(self._searches.items()):
            if search.is_due(self.steps, is_last_chance):
                growing = search.advance(self.steps, self.step_start)
                self.facts.growing = self.facts.growing | {memory: growing}


class _Search:
    """Two inventories, some steps apart. One alone couldn't tell a leak from a data set that is kept in a list."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._first: Inventory | None = None
        self._first_step = 0
        self._first_at = 0.0
        self._is_done = False

    def is_due(self, step: int, is_last_chance: bool) -> bool:
        if self._is_done:
            return False
        if self._first is None:
            return not is_last_chance
        if is_last_chance:
            return step > self._first_step
        return step >= self._first_step + SEARCH_STEPS and perf_counter() >= self._first_at + SEARCH_SECONDS

    def advance(self, step: int, step_start: int | None) -> list[Holder]:
        """Take an inventory. After the second, returns the holders that have grown, the fastest first."""
        self._is_done = True  # One that fails isn't tried again.
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        inventory = take_inventory(frames[::-1], self._device, step_start)
        if self._first is None:
            self._first = inventory
            self._first_step = step
            self._first_at = perf_counter()
            self._is_done = False
            return []

        growing = []
        for name, holder in inventory.holders.items():
            before = self._first.holders.get(name, holder)
            holder["bytes_per_step"] = (holder["bytes"] - before["bytes"]) // (step - self._first_step)
            has_more_items = holder["items"] > before["items"] or not holder["items"]
            if (holder["bytes_per_step"] > 0 and has_more_items) or name in inventory.endless:
                growing.append(holder)
        return sorted(growing, key=lambda holder: -holder["bytes_per_step"])[:MAX_HOLDERS]
