"""Learns how a watched script's steps open, so that most of them need no CUDA events up to the end of backward.

A script that reads its loss has an idle GPU from then to the next launch, and every event on the way delays it.
Where the loop's own code and the fetch hardly hold the GPU up, an estimate of them does as well as an event.
"""

from collections import deque
from statistics import median
from typing import NamedTuple

from trainer.monitor.measure.spans import Mark, Span

PHASES = ("rest", "data", "forward", "backward")
STEPS_PER_TIMING = 7  # A prime, so that it doesn't fall in with what a script does every 2, 10 or 100 steps.
KEPT_TIMINGS = 12
FEWEST_TIMINGS = 6
# As shares of forward and backward together:
NEGLIGIBLE = 0.03
JITTER = 0.05  # of the host's time in the loop's own code, where it may be waiting for the GPU


class Usual(NamedTuple):
    """How steps open of late."""

    host_limits: tuple[float, float]  # of "rest" and "data". One that takes longer is timed.
    device_seconds: tuple[float, ...]  # for each of PHASES

    def continues(self, position: int, phase: str, host_seconds: float) -> bool:
        """Whether a step is still as usual, if its mark at `position` begins `phase` so long after the mark before."""
        if position >= len(PHASES) or phase != PHASES[position]:
            return False
        return position > len(self.host_limits) or host_seconds <= self.host_limits[position - 1]

    def divide(self, spans: list[Span], device_seconds: float) -> list[Span]:
        """Share the device's time among a step's first spans. What is unusual goes to the last, or to the compute."""
        shares: list[float] = []
        for usual in self.device_seconds[: min(len(spans) - 1, len(self.host_limits))]:
            shares.append(min(usual, device_seconds - sum(shares)))
        if len(spans) == len(PHASES):
            _, _, forward, backward = self.device_seconds
            shares.append((device_seconds - sum(shares)) * forward / (forward + backward))
        shares.append(device_seconds - sum(shares))
        return [(phase, seconds) for (phase, _), seconds in zip(spans, shares, strict=True)]


class _Timing(NamedTuple):
    host_rest: float
    host_data: float
    device_seconds: tuple[float, ...]


class Openings:
    """The latest steps that had all their events. It runs in the reporter's thread."""

    def __init__(self) -> None:
        self._timings: deque[_Timing] = deque(maxlen=KEPT_TIMINGS)

    def add(self, marks: list[Mark], spans: list[Span]) -> None:
        """Learn from a step, if it opened in the usual order."""
        first_spans = spans[: len(PHASES)]
        has_all_events = all(event is not None for _, _, event in marks[: len(PHASES) + 1])
        if has_all_events and tuple(phase for phase, _ in first_spans) == PHASES:
            began_at, asked_at, answered_at = (at for _, at, _ in marks[:3])
            device_seconds = tuple(seconds for _, seconds in first_spans)
            self._timings.append(_Timing(asked_at - began_at, answered_at - asked_at, device_seconds))

    def usual(self) -> Usual | None:
        """None unless an estimate would have been close for each kept step that looked usual on the host."""
        if len(self._timings) < FEWEST_TIMINGS:
            return None
        compute = median(sum(timing.device_seconds[2:]) for timing in self._timings)
        rest_limit = median(timing.host_rest for timing in self._timings) + JITTER * compute
        data_limit = NEGLIGIBLE * compute
        plain = [
            timing.device_seconds
            for timing in self._timings
            if timing.host_rest <= rest_limit and timing.host_data <= data_limit
        ]
        if len(plain) < FEWEST_TIMINGS or any(max(rest, data) >= data_limit for rest, data, _, _ in plain):
            return None
        return Usual((rest_limit, data_limit), tuple(map(median, zip(*plain, strict=True))))
