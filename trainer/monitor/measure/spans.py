"""Turns a timeline's marks, which say when each phase began, into the seconds that each phase took."""

from collections.abc import Callable
from typing import Any

from trainer.monitor.measure.records import GROUPS

# Plain tuples, since several are made at every step.
Mark = tuple[str, float, Any]  # phase, host time, CUDA event or None
Span = tuple[str, float]  # phase, seconds
Divide = Callable[[list[Span], float], list[Span]]  # shares the device's seconds among spans of host time

_COMPUTE = frozenset(GROUPS["compute"])
_UNSPLIT = dict.fromkeys(("forward", "backward", "optimizer"), "unsplit")


def spans_between(marks: list[Mark], divide_first: Divide | None = None) -> list[Span]:
    """One span for each mark but the last. On a GPU the first mark must have an event, and all events must be done.

    The seconds are the host's at first. At each event, those since the event before are corrected to the device's.
    `divide_first` does that for the spans up to the second event, where more is known of them than the host's times.
    """
    spans: list[Span] = []
    phase, start, previous_event = marks[0]
    corrected = 0  # how many of the spans are in the device's time already
    for next_phase, end, event in marks[1:]:
        spans.append((phase, end - start))
        if event is not None:
            device_seconds = previous_event.elapsed_time(event) / 1e3
            divide = divide_first if divide_first and not corrected else _in_device_time
            spans[corrected:] = divide(spans[corrected:], device_seconds)
            previous_event = event
            corrected = len(spans)
        phase = next_phase
        start = end
    return spans


def _in_device_time(spans: list[Span], device_seconds: float) -> list[Span]:
    """Share the device's time between two events among the phases in between, as the host's time was.

    That is too rough to tell forward from backward, so those are reported together, as "unsplit".
    """
    if len(spans) == 1:
        phase, _ = spans[0]
        return [(phase, device_seconds)]
    host_seconds = sum([seconds for _, seconds in spans]) or 1e-9
    compute_seconds = sum([seconds for phase, seconds in spans if phase in _COMPUTE])
    compute_scale = other_scale = device_seconds / host_seconds
    if other_scale > 1 and compute_seconds:  # The device outlasted the host, which only its work can make it do.
        other_scale = 1.0
        compute_scale = (device_seconds - host_seconds + compute_seconds) / compute_seconds

    scaled = []
    for phase, seconds in spans:
        scale = compute_scale if phase in _COMPUTE else other_scale
        scaled.append((_UNSPLIT.get(phase, phase), seconds * scale))
    return scaled
