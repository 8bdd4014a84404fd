"""How the loss is spread over devices. A strategy is six verbs, which `Single` documents."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from trainer.data.batches import Batch
from trainer.step.loss_parts import Losses
from trainer.step.objective import NOTHING, Objective
from trainer.step.weighting import Weighed


class Single:
    """One device. The other strategies override what they do differently."""

    width = 1  # how many parts of the batch one call of `loss` takes

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def filled(self, weighed: list[Weighed], batch: Batch, count: int) -> list[Weighed]:
        """The parts to run, given those of the `count` that have something to learn from. The rank must run some."""
        return weighed or [Weighed(NOTHING, 0)]

    def loss(self, parts: list[Weighed]) -> Losses:
        """The mean of the loss, and of each value logged with it, over the parts, by their weights."""
        return self.objective(lambda: parts[0].data)

    def accumulating(self) -> AbstractContextManager[Any]:
        """Surrounds every micro-batch but the last."""
        return nullcontext()

    def finish(self) -> Callable[[], None] | None:
        """After the last backward pass: leave the whole batch's gradient on the model, or return what will."""
        return None

    def clip(self, parameters: list[nn.Parameter], max_norm: float) -> None:
        """Scale the gradients down to that norm, of all of them together."""
        nn.utils.clip_grad_norm_(parameters, max_norm)

    def can_retry(self, in_last_backward: bool) -> bool:
        """Whether this rank may start the step again, after an error, without the others knowing."""
        return True
