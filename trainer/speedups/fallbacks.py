"""Gives up an automatic setting when a step fails because of it, so that the step can be tried again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from trainer import torch_compat
from trainer.config.schema import Config
from trainer.data.batches import Batch, samples_in
from trainer.data.plain_objects import PlainObjects
from trainer.data.trees import map_tensors
from trainer.distributed.group import Group
from trainer.messages import UserError, notice
from trainer.monitor import Monitor
from trainer.optim import match_state_layout
from trainer.plan.facts import Setting
from trainer.plan.plan import Plan
from trainer.speedups.compiler import Compiler
from trainer.speedups.recomputation import recompute
from trainer.speedups.replay import Replay
from trainer.step.model import set_layout
from trainer.step.step import Step


class Fallbacks:
    """The cure for each kind of failure.

    Out of memory: more micro-batches, and then activation checkpointing. A failed compile: no rewrites, and then eager.
    A model that calls .view(): the default layout.
    """

    def __init__(
        self,
        step: Step,
        config: Config,
        plan: Plan,
        compiler: Compiler,
        replay: Replay,
        monitor: Monitor,
        settle: Callable[[str, Setting[Any]], None],
        blocks: list[nn.Module],
    ) -> None:
        """`settle` announces a setting's new value."""
        self._step = step
        self._config = config
        self._plan = plan
        self._compiler = compiler
        self._replay = replay
        self._monitor = monitor
        self._settle = settle
        self._plain_objects = PlainObjects()
        self._is_contiguous = False  # after channels_last was given up
        self._compile_error: str | None = None  # this rank's first, under FSDP
        self._has_agreed = False  # on whether the compile worked
        self._blocks = blocks
        self._may_recompute = config.speed.activation_checkpointing == "auto"
        if config.speed.activation_checkpointing is True and not recompute(step.model, blocks):
            raise UserError(
                "speed.activation_checkpointing finds no repeated blocks in the model. "
                "Name the modules' classes, as in speed.blocks=[Encoder,Decoder]."
            )

    def recover(self, error: Exception, batch: Batch, step_number: int) -> Batch | None:
        """Return the batch to try again with, or None if no setting explains `error`."""
        if isinstance(error, torch.OutOfMemoryError):
            recovered = self._replay.make_room() or self._accumulate_more(batch) or self._recompute()
        elif self._compiler.may_have_caused(error, step_number):
            if self._compiler.drop_rewrites(step_number):
                reason = f"the compile failed, and is tried without them: {_first_line(error)}"
                self._settle("rewrites", Setting(False, reason))
            else:
                self._give_up_compile(_first_line(error))
            recovered = True
        else:
            recovered = self.change_batches(error, batch)
        if not recovered:
            return None
        self._monitor.restart_step()
        return self.adapt(batch)

    @contextmanager
    def surviving_compile_errors(self) -> Iterator[None]:
        """Under FSDP a step can't be tried again, so what fails to compile runs eagerly, there and then."""
        if not (self._compiler.on and self._plan.placement.strategy.value == "fsdp"):
            yield
            return
        try:
            with torch_compat.eager_where_compile_fails(self._note_compile_error):
                yield
        except RuntimeError as error:
            if not self._has_agreed:
                error.add_note("This was one of the first compiled steps. To rule that out, set speed.compile=false.")
            raise

    def agree_on_compile(self, group: Group) -> None:
        """After the first compiled steps under FSDP: if any rank's compile has failed, all of them go on eagerly."""
        errors = [error for error in group.gather(self._compile_error) if error]
        self._has_agreed = True
        if errors:
            self._give_up_compile(errors[0])

    def _note_compile_error(self, error: BaseException) -> None:
        self._compile_error = self._compile_error or _first_line(error)
        if self._has_agreed:
            notice(f"A new compile failed, so that part runs eagerly: {_first_line(error)}", every_rank=True)

    def _give_up_compile(self, error: str) -> None:
        self._compiler.switch(False)
        self._settle("compile", Setting(False, f"it failed, so the run is eager: {error}"))

    def accumulate_at_least(self, count: int, why: str) -> None:
        if count > self._step.accumulate:
            self._step.accumulate = count
            self._settle("accumulate", Setting(count, f"{why}; the global batch is unchanged"))

    def change_batches(self, error: Exception, batch: Batch) -> bool:
        """Whether `adapt` now gives batches a form that avoids `error`. Validation can meet such errors first."""
        return self._plain_objects.recover(error, batch) or self._give_up_channels_last(error)

    def adapt(self, batch: Batch) -> Batch:
        """The feed goes on making batches as it was planned to, whatever has been given up since."""
        batch = self._plain_objects.place(batch)
        if not self._is_contiguous:
            return batch
        return [part._replace(data=map_tensors(torch.Tensor.contiguous, part.data)) for part in batch]

    def _give_up_channels_last(self, error: Exception) -> bool:
        layout = self._plan.speed.channels_last
        may_change = layout.value and not layout.is_users and not self._is_contiguous
        if not (may_change and "view size is not compatible" in str(error)):  # torch has no class for this error.
            return False
        self._is_contiguous = True
        set_layout(self._step.model, channels_last=False)
        if self._step.ema:
            set_layout(self._step.ema.model, channels_last=False)
        for update in self._step.updates:
            match_state_layout(update.optimizer)
        self._settle("channels_last", Setting(False, "the model calls .view(); .reshape() would allow it"))
        return True

    def _accumulate_more(self, batch: Batch) -> bool:
        per_device = samples_in(batch) // self._step.updates[0].strategy.width
        if self._config.train.accumulate != "auto" or self._step.accumulate >= per_device:
            return False
        self.accumulate_at_least(min(2 * self._step.accumulate, per_device), "memory ran out")
        return True

    def _recompute(self) -> bool:
        may_recompute, self._may_recompute = self._may_recompute, False
        if not (may_recompute and not self._compiler.on and recompute(self._step.model, self._blocks)):
            return False
        self._settle("activation_checkpointing", Setting(True, "memory ran out; each block now runs again in backward"))
        return True


def _first_line(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:200]}"
