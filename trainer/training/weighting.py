"""How much each part of a batch counts, so that the parts' mean losses add up to the global batch's mean."""

from typing import Any, NamedTuple

import torch

from trainer.data.batches import Batch, Part
from trainer.messages import UserError
from trainer.recipe import Recipe, calls_itself, has_hook, overrides
from trainer.training.group import Group


class Weighed(NamedTuple):
    """What a recipe's loss receives, and the number of samples or items that the loss is the mean of."""

    data: Any
    weight: float


class Weighting:
    def __init__(self, recipe: Recipe, batch_size: int, group: Group) -> None:
        self.counts_items = has_hook(recipe, "loss_items", "batch")
        # A collate may drop samples. Otherwise the total is known, and the ranks needn't meet for it.
        self.varies = self.counts_items or overrides(recipe, "collate")
        self.ranks = group.size
        self._recipe, self._batch_size, self._group = recipe, batch_size, group

    def of(self, part: Part) -> float:
        return count_items(self._recipe, part) if self.counts_items else part.size

    def per_rank(self, batch: Batch) -> float:
        """The mean over the ranks of their batches' weights. Every rank calls it, once a step."""
        total = self._group.total(sum(map(self.of, batch))) if self.varies else self._batch_size
        return total / self._group.size


def count_items(recipe: Recipe, part: Part) -> float:
    count: Any = recipe.loss_items(part.data)
    try:
        items = float(count)
    except (TypeError, ValueError, RuntimeError):
        items = -1
    if items < 0 and calls_itself(recipe, "loss_items"):  # It is a helper of the recipe's, with another meaning.
        return part.size
    if not items >= 0:
        got = f"shape {list(count.shape)}" if isinstance(count, torch.Tensor) and count.ndim else repr(count)[:80]
        raise UserError(f"The recipe's loss_items must return one number, 0 or more, not {got}.")
    return items
