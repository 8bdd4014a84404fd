"""One training step: for each update, gradients over the micro-batches and then the optimizer."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from trainer.data.batches import Batch, divide
from trainer.recipe import Update
from trainer.training.ema import MovingAverage
from trainer.training.objective import NOTHING
from trainer.training.pitfalls import point_out_loss
from trainer.training.strategies import Single
from trainer.training.weighting import Weighed, Weighting

Losses = dict[str, torch.Tensor]


@dataclass
class Stage:
    """An update, with what it needs to run."""

    update: Update
    strategy: Single
    scaler: torch.amp.GradScaler
    frozen: list[nn.Parameter]  # the rest of the model


class Step:
    def __init__(
        self,
        stages: list[Stage],
        weighting: Weighting,
        accumulate: int,
        clip_norm: float | None,
        ema: MovingAverage | None,
        mark: Callable[[str], None],
    ) -> None:
        self.stages, self.accumulate, self.ema = stages, accumulate, ema
        self.remedy: Callable[[Exception, Batch], Batch | None] = lambda error, batch: None
        self.weighting, self._clip_norm, self._mark = weighting, clip_norm, mark
        self._weight_per_rank = 0.0
        self._inspected: set[str] = set()
        self._in_last_backward = False

    def __call__(self, batch: Batch, run_exchange: Callable[[Callable[[], None]], None] = operator.call) -> Losses:
        """Returns each update's loss, still on the device. Their mean over ranks is the global batch's."""
        losses = {}
        self._weight_per_rank = self.weighting.per_rank(batch) or 1
        for number, stage in enumerate(self.stages):
            if number:
                self._mark("forward")
            with _frozen(stage.frozen):
                losses[stage.update.name] = self._gradients_with_retries(stage, batch)
                if exchange := stage.strategy.finish():
                    run_exchange(exchange)
            self._mark("optimizer")
            self._apply(stage)
        if self.ema:
            self.ema.update()
        return losses

    def _gradients_with_retries(self, stage: Stage, batch: Batch) -> torch.Tensor:
        while True:
            try:
                return self._gradients(stage, batch)
            except Exception as error:
                if not stage.strategy.can_retry(self._in_last_backward):
                    raise
                if (mended := self.remedy(error, batch)) is None:
                    raise
                batch = mended
            self._mark("forward")

    def _gradients(self, stage: Stage, batch: Batch) -> torch.Tensor:
        strategy, losses, self._in_last_backward = stage.strategy, [], False
        stage.update.optimizer.zero_grad()
        parts = self._weighed(divide(batch, self.accumulate * strategy.width))
        for start in range(0, len(parts), strategy.width):
            micro_batch, last = parts[start : start + strategy.width], start + strategy.width >= len(parts)
            if start:
                self._mark("forward")
            with nullcontext() if last else strategy.accumulating():
                loss = strategy.loss(micro_batch)
                if stage.update.name not in self._inspected:
                    self._inspect(stage, loss, is_split=len(parts) * self.weighting.ranks > 1)
                weight = sum(part.weight for part in micro_batch) / self._weight_per_rank
                loss = loss if weight == 1 else loss * weight
                self._mark("backward")
                self._in_last_backward = last
                stage.scaler.scale(loss).backward()
            losses.append(loss.detach())
        return sum(losses[1:], losses[0])

    def _weighed(self, parts: Batch) -> list[Weighed]:
        """A mean over nothing is NaN, so such parts are left out. The rank must still join the exchange."""
        weighed = [Weighed(part.data, self.weighting.of(part)) for part in parts]
        return [part for part in weighed if part.weight] or [Weighed(NOTHING, 0)]

    def _inspect(self, stage: Stage, loss: torch.Tensor, is_split: bool) -> None:
        self._inspected.add(stage.update.name)
        point_out_loss(loss, stage.strategy.objective.model, is_split and not self.weighting.counts_items)

    def _apply(self, stage: Stage) -> None:
        optimizer = stage.update.optimizer
        if self._clip_norm:
            stage.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], self._clip_norm)
        stage.scaler.step(optimizer)
        stage.scaler.update()


@contextmanager
def _frozen(parameters: list[nn.Parameter]) -> Iterator[None]:
    parameters = [parameter for parameter in parameters if parameter.requires_grad]  # The recipe may have frozen some.
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)
