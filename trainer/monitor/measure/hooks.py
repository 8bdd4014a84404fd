"""Hooks that mark the phases which a loop can't mark itself."""

import gc
import os
import pkgutil
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel

from trainer import torch_compat
from trainer.monitor.measure.opening import Usual
from trainer.monitor.measure.records import MEETINGS
from trainer.monitor.measure.timeline import Timeline

_IN_STEP = ("unsplit", "forward", "backward", "optimizer", "exchange", "rest")


class ExchangeTimer:
    """Marks DDP's exposed communication: from the last gradient to the end of backward, and the buffer broadcast.

    It uses no communication hook, so DDP keeps its C++ fast path and the user keeps theirs.
    """

    def __init__(self, ddp: DistributedDataParallel, timeline: Timeline) -> None:
        self._timeline = timeline
        self._exchange_is_due = False  # in the next backward pass; not so under no_sync()
        self._hooks = [
            ddp.register_forward_pre_hook(torch.compiler.disable(self._before_wrapper)),
            ddp.module.register_forward_pre_hook(torch.compiler.disable(self._before_module)),
            ddp.register_forward_hook(torch.compiler.disable(self._after_wrapper)),
        ]

    def remove(self) -> None:
        """Leave the model as it was found."""
        for hook in self._hooks:
            hook.remove()

    def _before_wrapper(self, ddp: Any, _: Any) -> None:
        # DDP broadcasts the buffers between its own forward and the model's.
        if torch.is_grad_enabled() and self._timeline.phase in _IN_STEP and ddp.will_sync_module_buffers():
            self._timeline.mark("exchange")

    def _before_module(self, *_: Any) -> None:
        if self._timeline.phase == "exchange":
            self._timeline.mark("forward")

    def _after_wrapper(self, ddp: Any, _: Any, output: Any) -> None:
        self._exchange_is_due = ddp.require_backward_grad_sync
        for tensor in torch_compat.tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and tensor.grad_fn is not None:
                tensor.register_hook(self._when_backward_starts)

    def _when_backward_starts(self, _: torch.Tensor) -> None:
        if self._exchange_is_due:
            self._exchange_is_due = False
            torch_compat.after_backward(self._after_gradients)

    def _after_gradients(self) -> None:
        # Callbacks run in order once the last gradient is out. DDP's, which waits for the exchange, comes next.
        self._timeline.mark("exchange")
        torch_compat.after_backward(lambda: self._timeline.mark("backward"))


class PhaseHooks:
    """Tells forward, backward and optimizer apart in a loop that marks nothing itself.

    Backward is all that lies between the model's return and the optimizer's step, so it includes the loss.
    """

    def __init__(self, model: nn.Module | None, optimizers: list[torch.optim.Optimizer], timeline: Timeline) -> None:
        self._model = model
        self._optimizers = optimizers
        self._timeline = timeline
        self._end_hooks = [optimizer.register_step_post_hook(self._hook_for("rest")) for optimizer in optimizers]
        self._split_hooks: list[Any] = []
        self.split(True)

    def split(self, on: bool) -> None:
        """Turn the marks within a step's compute on or off. Its end is marked either way."""
        for hook in self._split_hooks:
            hook.remove()
        self._split_hooks = []
        if not on:
            return
        for optimizer in self._optimizers:
            self._split_hooks.append(optimizer.register_step_pre_hook(self._hook_for("optimizer")))
        if self._model is not None:
            self._split_hooks.append(self._model.register_forward_pre_hook(self._hook_for("forward")))
            self._split_hooks.append(self._model.register_forward_hook(self._hook_for("backward")))

    def remove(self) -> None:
        """Leave the model and the optimizers as they were found."""
        for hook in self._end_hooks + self._split_hooks:
            hook.remove()

    def _hook_for(self, phase: str) -> Callable[..., None]:
        """A hook that begins `phase`, but only within a step: a validation runs the model too."""
        timeline = self._timeline
        may_follow = frozenset(_IN_STEP) - {phase, "exchange"}

        def hook(*_: Any) -> None:
            if not is_compiling() and timeline.phase in may_follow:
                timeline.mark(phase)

        return hook


def time_recomputation(timeline: Timeline) -> Callable[[], None]:
    """Mark the blocks that activation checkpointing runs again in backward. Returns a function that stops this."""
    context: Any = pkgutil.resolve_name(torch_compat.RECOMPUTATION)
    enter = context.__enter__
    leave = context.__exit__

    def begin(recomputation: Any) -> None:
        if timeline.phase == "backward" and not (timeline.on_gpu and timeline.light):
            timeline.mark("recompute")
        enter(recomputation)

    def end(recomputation: Any, *error: Any) -> None:
        leave(recomputation, *error)
        if timeline.phase == "recompute":
            timeline.mark("backward")

    def remove() -> None:
        context.__enter__ = enter
        context.__exit__ = leave

    for function in (begin, end):  # Backward can be called from within compiled code.
        torch_compat.never_compile(function.__code__)
    context.__enter__ = begin
    context.__exit__ = end
    return remove


def time_pauses(timeline: Timeline) -> Callable[[], None]:
    """Mark the garbage collector's passes and torch.compile's work, wherever they interrupt the calling thread.

    Returns a function that stops this.
    """
    training_process = os.getpid()
    training_thread = threading.get_ident()
    to_resume: list[str | None] = []  # for each open pause, the phase that it interrupted; None if it isn't marked

    def begin(pause: str) -> None:
        if threading.get_ident() != training_thread:
            return
        # Within a meeting a mark would make two of it on this rank alone.
        if timeline.phase in (*MEETINGS, "compile"):
            to_resume.append(None)
        else:
            to_resume.append(timeline.phase)
            timeline.mark(pause)

    def end(*_: Any) -> None:
        if threading.get_ident() != training_thread or not to_resume:
            return
        phase = to_resume.pop()
        if phase:
            timeline.mark(phase, exact=True)

    def on_collection(event: str, info: dict[str, int]) -> None:
        if os.getpid() != training_process:  # A forked loader worker inherits the callback, and must not touch CUDA.
            return
        # The youngest generation's passes are shorter than the two CUDA events that would time them.
        too_short = timeline.on_gpu and info["generation"] == 0
        if timeline.phase == "setup" or too_short:
            return
        if event == "start":
            begin("gc")
        else:
            end()

    def on_compile(*_: Any) -> None:
        begin("compile")

    # A collection can start inside compiled code, where dynamo would take the callback for part of the model.
    marking = (Timeline.mark, Timeline._record, Timeline._can_skip_event, Usual.continues)
    for function in (on_collection, begin, end, *marking):
        torch_compat.never_compile(function.__code__)
    compile_callbacks = torch_compat.compile_callbacks
    compile_callbacks.register_start_callback(on_compile)
    compile_callbacks.register_end_callback(end)
    gc.callbacks.append(on_collection)

    def remove() -> None:
        gc.callbacks.remove(on_collection)
        with suppress(ValueError):  # torch.compiler.reset() drops them.
            compile_callbacks.remove_start_callback(on_compile)
            compile_callbacks.remove_end_callback(end)

    return remove
