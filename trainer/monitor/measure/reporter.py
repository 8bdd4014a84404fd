"""The background thread that reads finished steps, cuts them into windows and gets those to rank 0's outputs."""

import copy
import math
import queue
import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter, sleep

import torch

from trainer.messages import notice
from trainer.monitor.measure.collect import add_windows
from trainer.monitor.measure.records import RankFacts, RunRecord, Window, add_into
from trainer.monitor.measure.relay import Relay
from trainer.monitor.measure.sensors import Sensor
from trainer.monitor.measure.spans import Span
from trainer.monitor.measure.stacks import StackRecorder
from trainer.monitor.measure.timeline import StepNotes, Timeline
from trainer.monitor.measure.windows import WindowBuilder

SHORTEST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 1.5
SHORT_RUN_SECONDS = 60.0  # The windows of a shorter run end by its steps, before they are full.
MAX_STEPS_PER_PAUSE = 100  # Each unread step holds on to its CUDA events.
PATIENCE_SECONDS = 10.0  # for other ranks, at the end
IDLE_SECONDS = 2.0  # With no step for this long, as in a validation, the steps so far are shown.
SHORTEST_WINDOW_SECONDS = 1.0
LONGEST_WINDOW_SECONDS = 10.0
MAX_STEPS_WITH_MEETINGS = 256  # A window carries a row per meeting.


class Reporter:
    """Does all of a rank's measuring and output that needn't be in the training thread.

    Rank 0 decides at which step each window ends, and the other ranks cut theirs at the same step and send them.
    Once rank 0 has them all, it adds them to `run` and passes them to `publish`, with the means of the logged values.
    `relay` is None with one rank. `every_steps` fixes a window's length, which otherwise goes by the clock.
    `counters` returns running totals that the loop's owner keeps, and each window gets their growth.
    Create it in the training thread, whose stack it samples.
    """

    def __init__(
        self,
        rank: int,
        run: RunRecord,
        facts: RankFacts,
        timeline: Timeline,
        sensors: list[Sensor],
        relay: Relay | None,
        device: torch.device,
        every_steps: int | None,
        publish: Callable[[list[Window], dict[str, float]], None],
        counters: Callable[[], dict[str, float]] = dict,
    ) -> None:
        self._rank = rank
        self._run = run
        self._facts = facts
        self._timeline = timeline
        self._sensors = sensors
        self._relay = relay
        self._device = device
        self._every_steps = every_steps
        self._publish = publish
        self._counters = counters

        self._builder = WindowBuilder(rank)
        self._stacks = StackRecorder(lambda: timeline.phase)
        self._window_number = 0
        self._window_seconds = SHORTEST_WINDOW_SECONDS
        self._step_seconds = 0.0
        self._last_cut_step = run.facts.first_step
        self._drain_to_step = 0
        self._sent_facts: RankFacts | None = None
        self._totals_at_last_cut: dict[str, float] = {}
        self._has_validated = False  # since the warm-up

        # Host times. That of a step is when the training thread issued its end.
        self._started_at = self._window_opened_at = self._last_step_at = perf_counter()
        self._warmup_ended_at = math.inf

        self._unpublished: deque[tuple[int, Window]] = deque()  # rank 0's windows by number, until the others' come
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._work, name="reporter", daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], None]) -> None:
        """Run `task` in the reporter's thread, so that the training thread doesn't wait for its output."""
        self._tasks.put(task)
        self._wake.set()

    def wait_for_lull(self) -> None:
        """In the reporter's thread, before a few milliseconds of work. Not while the training thread waits for it."""
        if not self._closing and self._last_cut_step >= self._drain_to_step:
            self._timeline.lull.wait()

    def drain(self, step: int, patience: float = PATIENCE_SECONDS) -> None:
        """Wait until every step up to `step` is in a window, for `patience` seconds at most."""
        deadline = perf_counter() + patience
        self._drain_to_step = step
        while self._last_cut_step < step and self._thread.is_alive() and perf_counter() < deadline:
            self._wake.set()
            self._timeline.lull.begin()
            sleep(0.005)

    def close(self, tail: list[Span], patience: float) -> None:
        """End the thread, and get a final window to rank 0, with the rank's latest facts.

        `tail` is what followed the last step. Rank 0 waits `patience` seconds at most for the other ranks.
        """
        self._closing = True
        self._wake.set()
        self._timeline.lull.begin()
        self._thread.join()
        self._stacks.close()
        for sensor in self._sensors:
            sensor.close()

        final = Window(self._rank, facts=self._facts)
        validation_seconds = sum(seconds for phase, seconds in tail if phase == "validation")
        # The last validation counts when it is one of a series. Alone, it is no cost that grows with the run.
        if validation_seconds and self._has_validated:
            final.tally.seconds["validation"] = validation_seconds
        self._guarded(lambda: self._finish(final, patience))

    def _finish(self, final: Window, patience: float) -> None:
        if self._relay and self._rank != 0:
            self._relay.send_final(final)
            return
        others = self._wait_for_final_windows(patience)
        self._deliver()
        add_windows(self._run, [final, *others])

    def _wait_for_final_windows(self, patience: float) -> list[Window]:
        if not self._relay:
            return []
        deadline = perf_counter() + patience
        while True:
            windows = self._relay.receive_final()
            if len(windows) >= len(self._run.ranks) - 1 or perf_counter() > deadline:
                return windows
            sleep(0.01)

    def _work(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(torch.cuda.Stream(priority=-1))  # Reading a loss mustn't queue behind the training.
        while not self._closing:
            self._wake.wait(self._pause_seconds())
            self._wake.clear()
            self.wait_for_lull()
            self._guarded(self._lead if self._rank == 0 else self._follow)
            if self._unpublished:
                self.wait_for_lull()
            self._guarded(self._deliver)
            self._note_pace(self._builder.window)

    def _note_pace(self, window: Window) -> None:
        if window.tally.steps:
            self._step_seconds = window.tally.wall / window.tally.steps
            self._timeline.adapt_to(self._step_seconds)

    def _pause_seconds(self) -> float:
        """Until the open window can be full, if that is known. Each waking takes the GIL from the training."""
        is_short_run = (self._run.facts.total_steps or math.inf) * self._step_seconds < SHORT_RUN_SECONDS
        is_warming_up = self._warmup_ended_at == math.inf
        if is_short_run or is_warming_up or self._every_steps or self._unpublished:
            return SHORTEST_PAUSE_SECONDS
        # The step that fills it has to end first.
        full_at = self._window_opened_at + self._window_seconds + 1.5 * self._step_seconds
        pause = min(full_at - perf_counter(), MAX_STEPS_PER_PAUSE * self._step_seconds, LONGEST_PAUSE_SECONDS)
        return max(pause, SHORTEST_PAUSE_SECONDS)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # A full disk or a lost peer must not end the training.
            if not self._closing:
                notice(f"Reporting failed, and training goes on: {type(error).__name__}: {error}".splitlines()[0])

    def _lead(self) -> None:
        """On rank 0: read the finished steps, and decide where windows end."""
        while notes := self._timeline.peek():
            window = self._builder.window
            if window.tally.steps and notes.warmup != window.warmup:  # A window is all warm-up, or all measured.
                self._cut()
            self._read_step(notes)
            if self._is_full():
                self._cut()

        window = self._builder.window
        is_idle = perf_counter() - self._last_step_at > IDLE_SECONDS and not self._every_steps
        is_drained = self._last_cut_step < self._drain_to_step <= window.last_step
        if window.tally.steps and (is_idle or is_drained):
            self._cut()

    def _follow(self) -> None:
        """On the other ranks: read the finished steps as far as rank 0 has said where their windows end."""
        assert self._relay
        while self._timeline.peek():
            last_step = self._relay.end_of(self._window_number)
            if last_step is None:
                return
            while self._builder.window.last_step < last_step:
                notes = self._timeline.peek()
                if notes is None:
                    return
                self._read_step(notes)
            self._cut()

    def _read_step(self, notes: StepNotes) -> None:
        spans, issued_at = self._timeline.pop()
        if notes.warmup:
            self._warmup_ended_at = math.inf
        else:
            self._warmup_ended_at = min(self._warmup_ended_at, self._last_step_at)
        if notes.starts_epoch:
            self._stacks.note_epoch_start(self._last_step_at, issued_at)
        elif notes.number > self._run.facts.first_step + 1:  # The first may have begun before the monitor.
            self._note_issue_time(issued_at - self._last_step_at)
        self._last_step_at = issued_at
        self._builder.add(notes, spans)

    def _note_issue_time(self, seconds: float) -> None:
        """A host that runs ahead of its GPU soon has to wait for it. So its own speed shows in its quickest step."""
        quickest = self._facts.issue_seconds or math.inf
        if self._facts.devices and seconds < 0.95 * quickest:  # Each change has the facts sent again.
            self._facts.issue_seconds = seconds

    def _is_full(self) -> bool:
        window = self._builder.window
        if self._every_steps:
            return window.last_step % self._every_steps == 0
        seconds = self._last_step_at - self._window_opened_at
        if seconds >= self._window_seconds:
            return True
        if self._relay is not None and window.tally.steps >= MAX_STEPS_WITH_MEETINGS:
            return True
        # A short run still gets curves: 50 points, or 5 if it is over in a blink.
        share_of_run = window.tally.steps / (self._run.facts.total_steps or math.inf)
        return share_of_run >= 0.2 or (share_of_run >= 0.02 and seconds >= 0.2)

    def _cut(self) -> None:
        """End the open window, and send it on its way."""
        window = self._builder.take()
        self._note_pace(window)
        self._add_readings_and_facts(window)
        if "validation" in window.tally.seconds and not window.warmup:
            self._has_validated = True

        number = self._window_number
        self._window_number += 1
        self._window_seconds = self._next_window_seconds()
        self._window_opened_at = self._last_step_at
        self._last_cut_step = window.last_step

        if self._relay and self._rank != 0:
            self._relay.send(number, window)
            return
        self._unpublished.append((number, window))
        if self._relay:
            self._relay.announce_end(number, window.last_step)

    def _add_readings_and_facts(self, window: Window) -> None:
        for sensor in self._sensors:
            window.tally.readings |= sensor.take(self._warmup_ended_at, self._last_step_at)
        window.tally.add(self._stacks.take(self._warmup_ended_at, self._last_step_at))
        self._stacks.adapt_to(window, alone=self._relay is None, on_gpu=self._timeline.on_gpu)
        totals = self._counters()
        growth = {name: total - self._totals_at_last_cut.get(name, 0.0) for name, total in totals.items()}
        add_into(window.tally.counts, growth)
        if self._facts != self._sent_facts:
            self._sent_facts = copy.deepcopy(self._facts)
            window.facts = self._sent_facts
        self._totals_at_last_cut = totals

    def _next_window_seconds(self) -> float:
        """Longer with many ranks, so that rank 0 gets about 32 windows a second at most, and as the run goes on."""
        for_the_ranks = len(self._run.ranks) / 32
        for_the_age = (self._last_step_at - self._started_at) / 120
        return min(max(SHORTEST_WINDOW_SECONDS, for_the_ranks, for_the_age), LONGEST_WINDOW_SECONDS)

    def _deliver(self) -> None:
        """Publish the windows that every rank has sent, in order, and then run the submitted tasks."""
        while self._unpublished:
            number, window = self._unpublished[0]
            others = self._relay.receive(number) if self._relay else []
            if others is None:
                break
            self._unpublished.popleft()
            windows = [window, *others]
            values = add_windows(self._run, windows)
            self._publish(windows, values)
        while not self._tasks.empty():
            task = self._tasks.get()
            task()
