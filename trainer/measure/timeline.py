"""Marks where each phase begins, on the clock of the device that does the work.

On a GPU a mark is a CUDA event, read later by another thread. Host time that overlaps queued kernels therefore
costs nothing on this clock, and a phase is charged only for what it made the GPU wait.
"""

from collections import deque
from time import perf_counter
from typing import Any, NamedTuple

import torch

Mark = tuple[str, float, Any]  # phase, host time, CUDA event or None
_INNER = frozenset(("backward", "optimizer", "rest"))
_WITHIN = _INNER | {"forward", "unsplit"}
_UNSPLIT = dict.fromkeys(("forward", "backward", "optimizer"), "unsplit")
_INSTANT = 15e-6  # A batch that came this fast kept nobody waiting.


class StepNotes(NamedTuple):
    number: int
    samples: int
    warmup: bool
    starts_epoch: bool
    new_shape: bool
    data_clocks: tuple[float, float]  # seconds that fetching the batch took on the host, and of that on the CPU
    values: dict[str, Any]


class Timeline:
    def __init__(self, device: torch.device) -> None:
        self.phase, self.moved_at = "setup", perf_counter()
        self.paused = False  # while a CUDA graph is captured
        self.light = False  # For very short steps, where an event costs more than it tells: none within the step.
        self.on_mark: Any = None
        self.on_gpu = device.type == "cuda"
        self._stream = torch.cuda.current_stream(device) if self.on_gpu else None
        self._marks: list[Mark] = []
        self._steps: deque[tuple[list[Mark], StepNotes]] = deque()
        self._spare_events: list[Any] = []

    def mark(self, phase: str, exact: bool = False) -> None:
        if self.paused:
            return
        event = None
        if self._stream is not None and (exact or not (self.light and self._can_skip_event(phase))):
            event = self._spare_events.pop() if self._spare_events else torch.cuda.Event(enable_timing=True)
            event.record(self._stream)
        self.phase, self.moved_at = phase, perf_counter()
        self._marks.append((phase, self.moved_at, event))
        if self.on_mark:
            self.on_mark(phase)

    def _can_skip_event(self, phase: str) -> bool:
        if self.phase == "data":
            return perf_counter() - self.moved_at < _INSTANT
        return phase in _INNER and self.phase in _WITHIN

    def beat(self) -> None:
        """Show that a long phase is still moving."""
        self.moved_at = perf_counter()

    def has_queued_work(self) -> bool:
        return self._stream is not None and not self.paused and not self._stream.query()

    def rename(self, phase: str) -> None:
        """Change what the current phase counts as, which is cheaper than a new mark."""
        last = len(self._marks) - 1  # A garbage collection within the next line would add marks.
        self.phase, self._marks[last] = phase, (phase, *self._marks[last][1:])

    def end_step(self, notes: StepNotes, next_phase: str) -> None:
        """A step owns all the time since the step before it, so no time is left out."""
        self.mark(next_phase, exact=True)
        marks, self._marks = self._marks, self._marks[-1:]
        self._steps.append((marks, notes))

    def forget_marks(self) -> None:
        self._marks = []

    def peek(self) -> StepNotes | None:
        """The oldest unread step, if the device has finished it."""
        if not self._steps:
            return None
        marks, notes = self._steps[0]
        return notes if marks[-1][2] is None or marks[-1][2].query() else None

    def pop(self) -> tuple[list[tuple[str, float]], float]:
        """That step's (phase, seconds) in order, and the host time at which it was issued."""
        marks, _ = self._steps.popleft()
        spans = _spans(marks)
        if self._stream is not None:
            self._spare_events += [event for _, _, event in marks[:-1] if event is not None]
        return spans, marks[-1][1]

    def tail(self) -> list[tuple[str, float]]:
        """What followed the last step."""
        self.mark("rest", exact=True)
        if self._stream is not None:
            self._marks[-1][2].synchronize()
        return _spans(self._marks)


def _spans(marks: list[Mark]) -> list[tuple[str, float]]:
    spans: list[tuple[str, float]] = []
    phase, start, anchor = marks[0]
    anchored_at, first = start, 0
    for following, end, event in marks[1:]:
        spans.append((phase, end - start))
        if event is not None:
            # The device's time between two events is shared among the phases in between as the host's time was.
            # That is too rough to tell forward from backward, so those are then reported together.
            scale = anchor.elapsed_time(event) / 1e3 / (end - anchored_at or 1e-9)
            names = _UNSPLIT if len(spans) - first > 1 else {}
            spans[first:] = [(names.get(name, name), seconds * scale) for name, seconds in spans[first:]]
            anchor, anchored_at, first = event, end, len(spans)
        phase, start = following, end
    return spans
