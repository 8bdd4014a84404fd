"""Marks where each phase begins, on the clock of the device that does the work.

On a GPU a mark is a CUDA event, read later by another thread. Host time that overlaps queued kernels therefore
costs nothing on this clock, and a phase is charged only for what it made the GPU wait.
"""

from collections import deque
from collections.abc import Callable
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

import torch

from trainer.monitor.measure.lull import Lull
from trainer.monitor.measure.opening import PHASES, STEPS_PER_TIMING, Openings, Usual
from trainer.monitor.measure.spans import Divide, Mark, Span, spans_between

SHORT_STEP_SECONDS = 5e-3  # In a shorter step, an event for each phase costs more than it tells.
# A batch that came this fast, in seconds or as a share of the step, is prompt: its wait needs no event of its own.
PROMPT_SECONDS = 15e-6
PROMPT_SHARE = 0.03
# After a long run of prompt batches, steps share an event. One wait can then be overstated by that many steps.
PROMPT_BATCHES_TO_SHARE = 200
STEPS_PER_EVENT = 8

_LATER_IN_STEP = frozenset(("backward", "optimizer", "rest"))
_IN_STEP = _LATER_IN_STEP | {"forward", "unsplit"}


class StepNotes(NamedTuple):
    """What is known about a step apart from the times of its phases."""

    number: int  # from 1
    samples: int
    warmup: bool
    starts_epoch: bool
    new_shape: bool  # No earlier batch had this one's shapes.
    data_clocks: tuple[float, float]  # seconds that fetching the batch took on the host, and of that on the CPU
    values: dict[str, Any]  # what the loop logged
    items: float = 0.0  # such as tokens, if they are counted


class Timeline:
    """One rank's phases, in order. The training thread marks them, and the reporter's thread calls `peek` and `pop`.

    The two share only deques and lists, with no lock. `mark` and `end_step` run in steps as short as 0.15 ms, so they
    call as little as they can.
    """

    def __init__(self, device: torch.device) -> None:
        self.phase = "setup"
        self.moved_at = perf_counter()  # the last sign of progress, for the watchdog
        self.paused = False  # while a CUDA graph is captured
        self.light = False  # Steps are short, so the phases within one get no events.
        self.on_mark: Callable[[str], None] | None = None  # told of each phase while a trace is taken
        self.on_gpu = device.type == "cuda"
        self.lull = Lull(self.on_gpu)
        self._stream = torch.cuda.current_stream(device) if self.on_gpu else None
        self._marks: list[Mark] = []  # of the current step
        # Steps that the device may still be working on.
        self._issued: deque[tuple[list[Mark], StepNotes, Divide | None]] = deque()
        self._finished: deque[tuple[list[Span], float, StepNotes]] = deque()  # with the host time of their end
        self._spare_events: list[Any] = []
        self._prompt_seconds = PROMPT_SECONDS
        self._prompt_batches = 0  # in a row
        self._openings = Openings()
        self._usual: Usual | None = None  # how steps open, while that may stand in for their first events
        self._following: Usual | None = None  # the same, until the current step has had an event
        self._divide: Divide | None = None  # for the current step's first spans

    def adapt_to(self, step_seconds: float) -> None:
        """Choose how many events are worth recording, in steps that take this long."""
        self.light = step_seconds < SHORT_STEP_SECONDS
        self._prompt_seconds = max(PROMPT_SECONDS, PROMPT_SHARE * step_seconds)
        self._usual = None if self.light else self._openings.usual()

    def mark(self, phase: str, exact: bool = False) -> None:
        """Begin `phase`, which ends the one before. On a GPU, an `exact` mark gets an event however short the step."""
        # The garbage collector calls this within compiled code: hooks.time_pauses lists each method that it calls.
        if self.paused:
            return
        event = None
        if self._following:
            if exact or not self._following.continues(len(self._marks), phase, perf_counter() - self.moved_at):
                self._following = None
                event = self._record()
        elif self.on_gpu and (exact or not self.light or not self._can_skip_event(phase)):
            event = self._record()
        self.moved_at = perf_counter()
        self.phase = phase
        self._marks.append((phase, self.moved_at, event))
        if self.on_mark:
            self.on_mark(phase)

    def _record(self) -> Any:
        event = self._spare_events.pop() if self._spare_events else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def _can_skip_event(self, next_phase: str) -> bool:
        """Whether the host's clock will do for this mark in a short step. It also counts the prompt batches."""
        if self.phase != "data":
            return next_phase in _LATER_IN_STEP and self.phase in _IN_STEP
        is_prompt = perf_counter() - self.moved_at < self._prompt_seconds
        self._prompt_batches = self._prompt_batches + 1 if is_prompt else 0
        return is_prompt

    def beat(self) -> None:
        """Show the watchdog that a long phase is still moving."""
        self.moved_at = perf_counter()

    def has_queued_work(self) -> bool:
        """Whether the GPU has yet to finish what the training thread gave it."""
        return self._stream is not None and not self.paused and not self._stream.query()

    def rename(self, phase: str) -> None:
        """Change what the current phase counts as, which is cheaper than a new mark."""
        last = len(self._marks) - 1  # A garbage collection within the next lines would add marks.
        _, began_at, event = self._marks[last]
        self._marks[last] = (phase, began_at, event)
        self.phase = phase

    @property
    def position(self) -> int:
        """Where the next mark will be within the current step, for `relabel`."""
        return len(self._marks)

    def relabel(self, start: int, end: int | None, phases: tuple[str, ...], new_phase: str) -> None:
        """Within the current step, have the marks of `phases` from position `start` up to `end` count as another."""
        for index in range(len(self._marks))[start:end]:
            phase, began_at, event = self._marks[index]
            if phase in phases:
                self._marks[index] = (new_phase, began_at, event)

    def end_step(self, notes: StepNotes, next_phase: str) -> None:
        """End a step and begin `next_phase`. A step owns all the time since the step before, so none is left out."""
        shares_event = (
            self.light
            and self._prompt_batches > PROMPT_BATCHES_TO_SHARE
            and self._prompt_batches % STEPS_PER_EVENT != 0
        )
        if shares_event and next_phase == "data" and not self.on_mark:
            self.moved_at = perf_counter()
            self.phase = next_phase
            self._marks.append((next_phase, self.moved_at, None))
        else:
            self.mark(next_phase, exact=True)
        marks = self._marks
        self._marks = marks[-1:]  # The mark that ends this step also begins the next.
        self._issued.append((marks, notes, self._divide))
        usual = self._usual
        if usual and next_phase == PHASES[0] and notes.number % STEPS_PER_TIMING:
            self._following = usual
            self._divide = usual.divide
        else:
            self._following = self._divide = None
        if self.lull.waiting:
            self.lull.begin()

    def end_epoch(self) -> None:
        """Make sure that the epoch's last step ends with an event, so that it can be read without a later step."""
        self.mark("rest", exact=True)
        _, _, event_after_last_step = self._marks[0]
        if self.on_gpu and event_after_last_step is None:
            end = 1
            while self._marks[end][2] is None:
                end += 1
            last_steps_marks, _, _ = self._issued[-1]
            last_steps_marks.extend(self._marks[1 : end + 1])
            self._marks = self._marks[end:]

    def forget_marks(self) -> None:
        """Charge the time since the last step to no step."""
        self._marks = []
        self._following = self._divide = None

    def peek(self) -> StepNotes | None:
        """The oldest unread step, if the device has finished it. This never waits."""
        if not self._finished and self.on_gpu:
            self._read_up_to_next_event()
        elif not self._finished and self._issued:
            marks, notes, _ = self._issued.popleft()
            _, issued_at, _ = marks[-1]
            self._finished.append((spans_between(marks), issued_at, notes))
        if not self._finished:
            return None
        _, _, notes = self._finished[0]
        return notes

    def pop(self) -> tuple[list[Span], float]:
        """Take the step that `peek` showed. Returns its spans in order, and the host time at which it was issued."""
        spans, issued_at, _ = self._finished.popleft()
        return spans, issued_at

    def tail(self) -> list[Span]:
        """What followed the last step, such as a last validation. This waits for the GPU."""
        self.end_epoch()
        if self.on_gpu:
            _, _, last_event = self._marks[-1]
            last_event.synchronize()
        return spans_between(self._marks, self._divide)

    def _read_up_to_next_event(self) -> None:
        """Move steps from issued to finished. Those that share an event are timed together."""
        steps = [self._issued.popleft() for _ in range(self._count_readable_steps())]
        if not steps:
            return
        first_marks, _, divide_first = steps[0]
        joined = first_marks[:1]
        for marks, _, _ in steps:
            joined += marks[1:]  # A step's first mark is the last of the step before.

        spans = iter(spans_between(joined, divide_first))
        for marks, notes, divide in steps:
            own_spans = list(islice(spans, len(marks) - 1))
            _, issued_at, _ = marks[-1]
            self._finished.append((own_spans, issued_at, notes))
            if marks[0][0] == PHASES[0] and not (divide or notes.warmup or self.light):
                self._openings.add(marks, own_spans)
        # The last event is still needed, as the start of the next step.
        self._spare_events += [event for _, _, event in joined[:-1] if event is not None]

    def _count_readable_steps(self) -> int:
        """The issued steps up to the first that ends with an event, or 0 if the device hasn't reached that event."""
        for index in range(len(self._issued)):  # Not an iterator, which the training thread's appends would break.
            marks, _, _ = self._issued[index]
            _, _, event = marks[-1]
            if event is not None:
                return index + 1 if event.query() else 0
        return 0
