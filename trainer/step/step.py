"""One training step: forward and backward over the micro-batches, then the optimizer."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from trainer.data.batches import Batch, divide
from trainer.step.loss_parts import TOTAL, Losses, add_up, log_name
from trainer.step.moving_average import MovingAverage
from trainer.step.objective import NOTHING
from trainer.step.recipe_checks import point_out_loss
from trainer.step.strategy import Single
from trainer.step.weighting import Weighed, Weighting, Weights

Recover = Callable[[Exception, Batch], Batch | None]
RunExchange = Callable[[Callable[[], None]], None]
INSPECTED_STEPS = 2  # Reading a loss waits for the GPU, which later steps must not.


@dataclass
class BoundUpdate:
    """One of the recipe's updates, with what it needs to run. Most recipes have one, and a GAN has two."""

    name: str
    module: nn.Module
    optimizer: torch.optim.Optimizer
    strategy: Single
    scaler: torch.amp.GradScaler  # It does nothing unless the precision is fp16.
    others: list[nn.Parameter]  # the rest of the model, which is frozen during this update


class Step:
    """Trains the model on one batch. It knows nothing of compiling or graphs, which wrap it from outside."""

    def __init__(
        self,
        model: nn.Module,
        updates: list[BoundUpdate],
        weighting: Weighting,
        accumulate: int,
        clip_norm: float | None,
        ema: MovingAverage | None,
        mark: Callable[[str], None],
    ) -> None:
        """`mark` tells the monitor which phase begins."""
        self.model = model
        self.updates = updates
        self.weighting = weighting
        self.accumulate = accumulate
        self.ema = ema
        self.failed_before_updating = False  # The weights and the optimizer are then still those of the last step.
        self._clip_norm = clip_norm
        self._mark = mark
        self._inspections_left = INSPECTED_STEPS
        self._in_last_backward = False
        self._total_names = [log_name(TOTAL, update.name) for update in updates]
        self._parts_of_loss: dict[str, list[str]] = {}  # the names that each update last logged

    def __call__(
        self,
        batch: Batch,
        weights: Weights | None,
        recover: Recover | None = None,
        run_exchange: RunExchange = operator.call,
    ) -> Losses:
        """Take the step, and return each update's loss and its parts, by their names in the logs, still on the device.

        The mean of a loss over the ranks is that of the global batch. `weights` come from `weigh`, and may be None
        unless the weighting varies. After an error in forward or backward, `recover` may change a setting and return
        the batch to try again with. `run_exchange` is handed a gradient exchange that follows backward, which a CUDA
        graph has to leave out.
        """
        weights = weights or self.weigh(batch)
        self.failed_before_updating = False
        losses: Losses = {}
        for update in self.updates:
            if losses:
                self._mark("forward")
            with _frozen(update.others):
                named = self._gradients_with_retries(update, batch, weights, recover)
                losses |= {log_name(name, update.name): loss for name, loss in named.items()}
                exchange = update.strategy.finish()
                if exchange:
                    run_exchange(exchange)
            self._mark("optimizer")
            self._optimize(update)
        if self.ema:
            self.ema.update()
        self._inspections_left = max(self._inspections_left - 1, 0)
        return losses

    def totals(self, losses: Losses) -> Losses:
        """Those of a step's losses that are trained on. The rest are parts, which may be NaN with no harm."""
        return {name: losses[name] for name in self._total_names if name in losses}

    @contextmanager
    def weights_for_evaluation(self) -> Iterator[None]:
        """A schedule-free optimizer keeps other weights for evaluation, which its eval() puts into the model."""
        self.set_optimizers_mode("eval")
        try:
            yield
        finally:
            self.set_optimizers_mode("train")

    def set_optimizers_mode(self, mode: Literal["train", "eval"]) -> None:
        """Call that method of the optimizers that have both."""
        for update in self.updates:
            if all(callable(getattr(update.optimizer, name, None)) for name in ("train", "eval")):
                getattr(update.optimizer, mode)()

    @property
    def parts(self) -> int:
        """Into how many parts this rank divides a batch: one for each micro-batch and device."""
        return self.accumulate * self.updates[0].strategy.width

    def weigh(self, batch: Batch) -> Weights:
        """Count what each part's loss is the mean of. This may wait for the GPU, so a graph can't include it."""
        return self.weighting.weigh(divide(batch, self.parts))

    def state(self) -> list[torch.Tensor]:
        """What a step changes: the weights, buffers, optimizer state, loss scale and moving average."""
        values: list[object] = [*self.model.parameters(), *self.model.buffers()]
        if self.ema:
            values += [*self.ema.model.parameters(), *self.ema.model.buffers()]
        for update in self.updates:
            for state in update.optimizer.state.values():
                values += state.values()
            values += vars(update.scaler).values()
        return [value for value in values if isinstance(value, torch.Tensor)]

    def _gradients_with_retries(
        self, update: BoundUpdate, batch: Batch, weights: Weights, recover: Recover | None
    ) -> Losses:
        while True:
            try:
                return self._forward_and_backward(update, batch, weights)
            except Exception as error:
                retry = None
                if recover and update.strategy.can_retry(self._in_last_backward):
                    retry = recover(error, batch)
                if retry is None:
                    self.failed_before_updating = update is self.updates[0] and not self._in_last_backward
                    raise
                batch = retry
            self._mark("forward")

    def _forward_and_backward(self, update: BoundUpdate, batch: Batch, weights: Weights) -> Losses:
        """Accumulate the batch's gradient on the model, and return its loss."""
        strategy = update.strategy
        self._in_last_backward = False
        update.optimizer.zero_grad()
        parts = strategy.filled(self._weighed_parts(batch, weights), batch, self.parts)
        terms: list[Losses] = []
        for start in range(0, len(parts), strategy.width):
            micro_batch = parts[start : start + strategy.width]
            is_last = start + strategy.width >= len(parts)
            if terms:
                self._mark("forward")
            with nullcontext() if is_last else strategy.accumulating():
                losses = strategy.loss(micro_batch)
                if self._inspections_left:
                    self._inspect(losses[TOTAL], len(parts))
                share = sum(part.weight for part in micro_batch) / weights.per_rank
                if share != 1:
                    losses = {name: loss * share for name, loss in losses.items()}

                self._mark("backward")
                self._in_last_backward = is_last
                update.scaler.scale(losses[TOTAL]).backward()
            terms.append(losses | {TOTAL: losses[TOTAL].detach()})

        losses = add_up(terms)
        if parts[0].data is NOTHING:  # The logs take the mean over the ranks, in which this one counts as 0.
            return dict.fromkeys(self._parts_of_loss.get(update.name, [TOTAL]), losses[TOTAL])
        self._parts_of_loss[update.name] = list(losses)
        return losses

    def _optimize(self, update: BoundUpdate) -> None:
        if self._clip_norm:
            update.scaler.unscale_(update.optimizer)
            parameters = [parameter for group in update.optimizer.param_groups for parameter in group["params"]]
            update.strategy.clip(parameters, self._clip_norm)
        update.scaler.step(update.optimizer)
        update.scaler.update()

    def _weighed_parts(self, batch: Batch, weights: Weights) -> list[Weighed]:
        """A mean over nothing is NaN, so such parts are left out."""
        parts = divide(batch, self.parts)
        counts = weights.parts
        if len(counts) != len(parts):  # Memory ran out, so the batch is divided further.
            counts = [self.weighting.of(part) for part in parts]
        return [Weighed(part.data, count) for part, count in zip(parts, counts, strict=True) if count]

    def _inspect(self, loss: torch.Tensor, parts: int) -> None:
        is_split = parts * self.weighting.ranks > 1
        point_out_loss(loss, self.model, is_split and not self.weighting.counts_items)


@contextmanager
def _frozen(parameters: list[nn.Parameter]) -> Iterator[None]:
    trainable = [parameter for parameter in parameters if parameter.requires_grad]  # The recipe may have frozen some.
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
