"""Samples the hardware in background threads. A reading that isn't available is left out."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import NamedTuple

from trainer.monitor.measure.lull import Lull
from trainer.monitor.measure.records import Tally

Read = Callable[[], dict[str, float]]
SHORTEST_INTERVAL = 0.2  # seconds between two readings
LONGEST_INTERVAL = 1.0


class Sample(NamedTuple):
    """Readings, and the span of host time that they stand for."""

    start: float
    end: float
    readings: dict[str, float]


class Sensor:
    """Takes readings often at first, so that short runs have some, and then once a second."""

    def __init__(self, open_reader: Callable[[], Read], lag: float = 0.0, lull: Lull | None = None) -> None:
        """`open_reader` is called in the sensor's thread, since it may be slow or fail, and its result is then polled.

        `lag` is how many seconds a reading looks back. Each reading waits for `lull`.
        """
        self._lag = lag
        self._lull = lull
        self._samples: deque[Sample] = deque(maxlen=1000)
        self._latest: dict[str, float] = {}
        self._stop = threading.Event()
        threading.Thread(target=self._run, args=(open_reader,), name="sensor", daemon=True).start()

    def take(self, warmup_ended_at: float, until: float) -> dict[str, list[float]]:
        """The readings since the last call, up to host time `until`, as {name: [mean, seconds covered]}.

        Those that reach back into the warm-up are left out. Where that leaves none, the latest reading is given with
        0 seconds: it can be shown, and has no weight in the run's means.
        """
        tally = Tally()
        while self._samples and self._samples[0].end <= until:
            sample = self._samples.popleft()
            self._latest = sample.readings
            if sample.start - self._lag >= warmup_ended_at:
                seconds = sample.end - sample.start
                tally.add(Tally(readings={name: [value, seconds] for name, value in sample.readings.items()}))
        weightless = {name: [value, 0.0] for name, value in self._latest.items()}
        return weightless | tally.readings

    def close(self) -> None:
        """Ask the thread to end. It isn't waited for: a driver call may be slow, or never return."""
        self._stop.set()

    def _run(self, open_reader: Callable[[], Read]) -> None:
        with suppress(Exception):  # A sensor that fails gives no more readings, and the run goes on.
            read = open_reader()
            opened_at = start = perf_counter()
            while not self._stop.wait(_interval(age=start - opened_at)):
                if self._lull:
                    self._lull.wait()
                readings = read()
                end = perf_counter()
                self._samples.append(Sample(start, end, readings))
                start = end


def _interval(age: float) -> float:
    return min(max(SHORTEST_INTERVAL, age / 8), LONGEST_INTERVAL)
