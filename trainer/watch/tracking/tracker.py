"""Turns a script's calls to torch into the phases and steps of the monitor's timeline.

    data        inside a DataLoader's `iter` and `next`
    forward     from a batch's arrival, or else from the next call of a module with weights, to backward
    backward    inside `backward`
    optimizer   inside an optimizer's `step`, and gradient clipping
    rest        from the end of those to the next of these: the loop's own code

A step ends with each step of the leading optimizer, which is the first that the script uses.
"""

import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from trainer import torch_compat
from trainer.messages import notice
from trainer.monitor.measure.records import MEETINGS
from trainer.monitor.measure.timeline import Timeline
from trainer.monitor.monitor import Monitor
from trainer.sampling.workers import sample_workers
from trainer.watch.tracking.fetches import Fetch, Fetches, Pass
from trainer.watch.tracking.forward_start import ForwardStart
from trainer.watch.tracking.losses import Losses
from trainer.watch.tracking.models import TrainedModels
from trainer.watch.tracking.probes import Probes

Function = Callable[..., Any]
PATIENCE = 300  # backward passes without a step; few loops accumulate more
_TRAINING_PHASES = ("data", "forward", "backward", "rest")
_OWN_BLOCKS = ("checkpoint", *MEETINGS)  # What is called within one of these is part of it.


class _Fetching(threading.local):
    now = False  # whether this thread is inside a loader


class Tracker:
    """One for each training job of a process. The methods that take `call` stand in for that function of torch's.

    `open_monitor` is called at the first step, and `describe_loader` when a loader first turns out to be training's.
    """

    def __init__(
        self,
        open_monitor: Callable[[TrainedModels], Monitor],
        describe_loader: Callable[[Monitor, Any], None],
    ) -> None:
        self.monitor: Monitor | None = None
        self.losses = Losses()
        self.is_fed_by_thread = False  # Another thread reads the loader, and the loop takes batches from a queue.
        self._open_monitor = open_monitor
        self._describe_loader = describe_loader
        self._timeline = Timeline(torch.device("cpu"))  # Until there is a monitor, marks go nowhere.
        self._timeline.paused = True
        self._thread = threading.main_thread().ident  # until an optimizer shows which one trains
        self._models = TrainedModels()
        self._fetches = Fetches()
        self._described: Pass | None = None

        self._fetching = _Fetching()
        self._in_backward = False
        self._optimizer_depth = 0  # One optimizer may call another.
        self._closure_has_run = False
        self._leader: Callable[[], Optimizer | None] = lambda: None
        self._stepped_since_leader: set[int] = set()  # the other optimizers' ids
        self._step_is_due = False
        self._backwards_before_step = 0

        self._probes = Probes()
        self.forward_start = ForwardStart(self._timeline, self._models, self._probes.end)

    def iterate(self, call: Function, loader: Any) -> Any:
        """DataLoader.__iter__, which may take seconds to start workers."""
        self._probes.end()  # A forked worker would inherit them.
        source = Pass(loader)
        with sample_workers(loader):
            iterator = self._fetch(call, loader, source, starts_pass=True)
        if isinstance(iterator, torch_compat.LoaderIterator):
            self._fetches.begin_pass(iterator, source)
        return iterator

    def next_batch(self, call: Function, iterator: Any) -> Any:
        return self._fetch(call, iterator, self._fetches.pass_of(iterator), starts_pass=False)

    def backward(self, call: Function, tensors: Any, *arguments: Any, **options: Any) -> Any:
        """torch.autograd.backward. Activation checkpointing may call it again from within."""
        if self._in_backward or not self._is_training_thread() or self._fetching.now:
            return call(tensors, *arguments, **options)
        self.forward_start.saw_backward()
        self._probes.before_backward(tensors)
        hooks = self._time_exchange(tensors) if self._models.may_exchange_gradients else []

        self._timeline.mark("backward")
        self._in_backward = True
        try:
            return call(tensors, *arguments, **options)
        finally:
            self._in_backward = False
            for hook in hooks:
                hook.remove()
            self._keep_loss(tensors)  # Only now: before backward, the GPU may have nothing else to do.
            self._after_backward()

    def before_optimizer(self, optimizer: Optimizer, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> None:
        if self.monitor is None and not self._in_backward:
            self._thread = threading.get_ident()
        if self._in_backward or not self._is_training_thread():
            return
        self._optimizer_depth += 1
        self._closure_has_run = False
        # Lightning and L-BFGS run forward and backward inside the step.
        has_closure = any(map(callable, (*arguments, *options.values())))
        if self._optimizer_depth == 1 and not has_closure:
            self.forward_start.stop()
            self._timeline.mark("optimizer")

    def after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if self._in_backward:  # Each parameter has an optimizer of its own, which a gradient hook steps.
            self._leader = weakref.ref(optimizer)
            self._step_is_due = True
            return
        if not self._is_training_thread():
            return
        self._optimizer_depth = max(0, self._optimizer_depth - 1)
        if self._optimizer_depth:
            return
        self._models.meet(optimizer)
        if self._leads(optimizer):
            self._end_step()
        else:
            self.losses.assign(f"loss_{1 + len(self._stepped_since_leader)}")
            self._timeline.mark("rest")
        self.forward_start.wait()

    def block(self, phase: str, call: Function, /, *arguments: Any, **options: Any) -> Any:
        """Count a call as `phase`, and then go back to the phase before."""
        before = self._timeline.phase
        is_ours = self._is_training_thread() or self._in_backward  # On a GPU, backward has a thread of its own.
        is_within = before in _OWN_BLOCKS or before == phase or (before == "validation" and phase not in _OWN_BLOCKS)
        if not is_ours or is_within:
            return call(*arguments, **options)
        self._timeline.mark(phase)
        try:
            return call(*arguments, **options)
        finally:
            self._timeline.mark(before)

    def close(self, status: str) -> None:
        self._probes.end()
        self.forward_start.stop()
        if self.monitor:
            self.monitor.close(status)
        self._timeline.paused = True

    def abandon(self) -> None:
        """In a forked child, which must not touch the parent's GPU."""
        self._timeline.paused = True
        self.forward_start.stop()

    def _is_training_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def _fetch(self, call: Function, argument: Any, source: Pass, starts_pass: bool) -> Any:
        if self._fetching.now:  # A data set may read from a loader of its own.
            return call(argument)
        goes_on_training = source.has_trained and torch.is_grad_enabled()  # Then the models' mode decides nothing.
        fetch = self._fetches.guess(source, not goes_on_training and self._models.are_in_eval_mode)
        fetch.starts_pass = starts_pass
        is_timed = self._is_training_thread()
        if is_timed:
            self._before_fetch(fetch)
        elif not starts_pass:
            self.is_fed_by_thread = True

        asked_at = time.perf_counter()
        cpu_when_asked = time.thread_time()
        self._fetching.now = True
        try:
            result = call(argument)
        except StopIteration:
            source.is_finished = fetch.ends_pass = True
            self._keep(fetch)
            raise
        finally:
            self._fetching.now = False
            if is_timed:
                fetch.clocks = (time.perf_counter() - asked_at, time.thread_time() - cpu_when_asked)
                self._after_fetch(fetch)
        if not starts_pass and not fetch.is_settled:
            fetch.samples, fetch.shapes = source.measure(result)
        self._keep(fetch)
        return result

    def _keep(self, fetch: Fetch) -> None:
        if not fetch.is_settled:
            self._fetches.pending.append(fetch)

    def _before_fetch(self, fetch: Fetch) -> None:
        timeline = self._timeline
        self.forward_start.saw_fetch()
        self._optimizer_depth = 0  # A step that raised never ended.
        fetch.asked_at = timeline.position
        if not fetch.looks_like_validation:
            timeline.mark("data")
        elif timeline.phase != "validation" or not fetch.is_settled:
            self._probes.end()
            timeline.mark("validation")

    def _after_fetch(self, fetch: Fetch) -> None:
        fetch.answered_at = self._timeline.position
        if fetch.starts_pass or fetch.ends_pass:
            self._timeline.mark("rest")
            self.forward_start.wait()
        elif not fetch.looks_like_validation:
            self._timeline.mark("forward")
        elif not fetch.is_settled:
            self._timeline.mark("validation")

    def _keep_loss(self, loss: Any) -> None:
        if self._optimizer_depth and self._closure_has_run:
            self.losses.forget()  # L-BFGS evaluates the same loss again and again.
        self._closure_has_run = self._optimizer_depth > 0
        self.losses.add(loss)

    def _after_backward(self) -> None:
        leader = self._leader() if self._step_is_due else None
        if leader:
            self._step_is_due = False
            self._models.meet(leader)
            self._end_step()
        else:
            self._timeline.mark("optimizer" if self._optimizer_depth else "rest")
        if self.monitor is None and not self._optimizer_depth:
            self._count_backward_before_step()
        self.forward_start.wait()

    def _count_backward_before_step(self) -> None:
        """So that nobody waits for hours, only to learn that nothing was measured."""
        self._backwards_before_step += 1
        if self._backwards_before_step == PATIENCE:
            notice(
                f"watch has seen {PATIENCE} backward passes, and no step of a torch.optim optimizer yet. "
                "If the loop updates its weights by hand, nothing will be measured: use trainer.Monitor in it."
            )

    def _time_exchange(self, tensors: Any) -> list[Any]:
        """Have the time from the last gradient to the end of backward marked as DDP's exchange."""

        def after_gradients() -> None:
            if self._timeline.phase == "backward":
                self._timeline.mark("exchange")

        # Callbacks run in order once the last gradient is out. DDP queues its own, which waits for the exchange, later.
        roots = [tensor for tensor in torch_compat.tree_leaves(tensors) if getattr(tensor, "requires_grad", False)]
        return [root.register_hook(lambda _: torch_compat.after_backward(after_gradients)) for root in roots[:1]]

    def _leads(self, optimizer: Optimizer) -> bool:
        """One that steps twice while the leader rests takes over, as in the second stage of a fine-tuning."""
        leader = self._leader()
        if optimizer is leader or leader is None or id(optimizer) in self._stepped_since_leader:
            self._leader = weakref.ref(optimizer)
            self._stepped_since_leader.clear()
            return True
        self._stepped_since_leader.add(id(optimizer))
        return False

    def _end_step(self) -> None:
        training = self._fetches.take_if_plain()
        if training is None:
            verdicts = self._fetches.decide(self._models.are_in_eval_mode)
            self._correct_guesses(verdicts)
            training = [fetch for fetch, is_training in verdicts if is_training]
        samples = 0
        seconds = cpu_seconds = 0.0
        starts_epoch = False
        shapes: tuple[torch.Size, ...] = ()
        for fetch in training:
            samples += fetch.samples
            seconds += fetch.clocks[0]
            cpu_seconds += fetch.clocks[1]
            starts_epoch |= fetch.starts_pass
            shapes = shapes or fetch.shapes
        self._probes.end(samples)

        if self.monitor is None:
            self.monitor = self._open_monitor(self._models)
            self._timeline = self.monitor.timeline
            self._timeline.mark("optimizer")
            self.forward_start = ForwardStart(self._timeline, self._models, self._probes.end)
        monitor = self.monitor
        if training and training[0].source is not self._described:
            self._described = training[0].source
            self._describe_loader(monitor, self._described.loader)

        self.losses.assign("loss")
        monitor.log(**self.losses.take())
        monitor.end_step(samples, starts_epoch, shapes, (seconds, cpu_seconds), "rest")
        self._probes.start(monitor)

    def _correct_guesses(self, verdicts: list[tuple[Fetch, bool]]) -> None:
        """A fetch stands for the time up to the next one."""
        timed = [(fetch, is_training) for fetch, is_training in verdicts if fetch.answered_at is not None]
        ends = [*(fetch.asked_at for fetch, _ in timed[1:]), None]
        for (fetch, is_training), end in zip(timed, ends, strict=False):
            assert fetch.asked_at is not None and fetch.answered_at is not None
            if is_training and fetch.looks_like_validation:
                self._timeline.relabel(fetch.asked_at, fetch.answered_at, ("validation",), "data")
                self._timeline.relabel(fetch.answered_at, end, ("validation",), "forward")
            elif not is_training:
                last = fetch.answered_at if fetch.ends_pass or end is None else end
                self._timeline.relabel(fetch.asked_at, last, _TRAINING_PHASES, "validation")
