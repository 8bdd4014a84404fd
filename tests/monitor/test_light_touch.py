"""What keeps the monitor out of a GPU's way: fewer events in a usual step, and threads that wait for a step's end."""

import threading
from collections import Counter

import pytest
import torch

from tests.monitor.test_measuring import MadeUpStream
from tests.starting import wait_for
from trainer.monitor.measure.lull import Lull
from trainer.monitor.measure.timeline import StepNotes, Timeline

STEPS = 700


def notes(step):
    return StepNotes(step, 1, False, False, False, (0, 0), {})


def run_script(monkeypatch, adapts, syncs=True, extra_ms=lambda step: {}):
    """Steps of 22 ms, each with `extra_ms` in some places. Returns the seconds by phase, and the events a step."""
    stream, timeline = MadeUpStream(), Timeline(torch.device("cpu"))
    monkeypatch.setattr("trainer.monitor.measure.timeline.perf_counter", lambda: stream.host)
    timeline.on_gpu, timeline._record = True, stream.record
    seconds = Counter()
    timeline.mark("rest")
    for step in range(1, STEPS + 1):
        extra = Counter(extra_ms(step))
        stream.host = max(stream.host, stream.busy_until - (0 if syncs else 0.1))  # A queue is only so long.
        stream.host += (0.1 + extra["rest"]) / 1e3
        timeline.mark("data")
        stream.host += (0.2 + extra["data"]) / 1e3
        timeline.mark("forward")
        stream.launch(1, 7 + extra["gpu"])
        if extra["gc"]:
            timeline.mark("gc")
            stream.host += extra["gc"] / 1e3
            timeline.mark("forward", exact=True)
        timeline.mark("backward")
        stream.launch(2, 14 + 2 * extra["gpu"])
        timeline.mark("optimizer")
        stream.launch(0.3, 1)
        timeline.end_step(notes(step), "rest")
        while step % 35 == 0 and timeline.peek():
            for phase, spent in timeline.pop()[0]:
                seconds[phase] += spent
            if adapts:
                timeline.adapt_to(0.022)
    return seconds, stream.events / STEPS


@pytest.mark.parametrize("syncs", [True, False])
@pytest.mark.parametrize(
    ("extra_ms", "most_events"),
    [
        (lambda step: {}, 2.6),
        (lambda step: {"data": 300 * (step % 20 == 0)}, 2.8),
        (lambda step: {"rest": 300 * (step % 50 == 0)}, 2.8),
        (lambda step: {"gc": 200 * (step % 30 == 0)}, 2.8),
        (lambda step: {"gpu": step * 37 % 11}, 4.5),
        (lambda step: {"data": 40 * (step > 400)}, 4),
        (lambda step: {"data": 10}, 5.01),
    ],
)
def test_usual_steps_get_fewer_events_and_the_same_time_breakdown(extra_ms, most_events, syncs, monkeypatch):
    exact, all_events = run_script(monkeypatch, False, syncs, extra_ms)
    seconds, events = run_script(monkeypatch, True, syncs, extra_ms)
    assert all_events >= 5 and events < most_events
    assert seconds.total() == pytest.approx(exact.total())
    assert seconds == pytest.approx(exact, abs=0.003 * exact.total())


def test_each_steps_end_wakes_one_waiting_thread(monkeypatch):
    monkeypatch.setattr("trainer.monitor.measure.lull.LONGEST_WAIT_SECONDS", 3600)
    timeline = Timeline(torch.device("cpu"))
    timeline.lull = lull = Lull(on_gpu=True)
    threads = [threading.Thread(target=lull.wait, daemon=True) for _ in range(2)]
    for count, thread in enumerate(threads, start=1):
        thread.start()
        wait_for(lambda count=count: len(lull.waiting) == count)
    for step, thread in enumerate(threads, start=1):
        assert thread.is_alive()
        timeline.end_step(notes(step), "rest")
        thread.join(60)
        assert not thread.is_alive() and len(lull.waiting) == 2 - step


def test_a_thread_doesnt_wait_for_a_step_that_never_comes(monkeypatch):
    monkeypatch.setattr("trainer.monitor.measure.lull.LONGEST_WAIT_SECONDS", 0.001)
    lull = Lull(on_gpu=True)
    lull.wait()
    assert not lull.waiting
