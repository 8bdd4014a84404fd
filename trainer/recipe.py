"""The public API for describing what to train."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from torch.utils.data import Dataset, default_collate

from trainer.config.schema import Config
from trainer.messages import UserError
from trainer.optim import build_optimizer


@dataclass(frozen=True)
class Update:
    """One optimizer step within a training step: `optimizer` moves `module` to lower `loss(model, batch)`.

    `module` is the model or a part of it. The rest of the model is frozen meanwhile.
    """

    module: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[Any, Any], torch.Tensor]
    name: str = ""


class Recipe:
    """Subclass it and write `dataset`, `model` and `loss`.

    Class attributes that hold plain values are the recipe's options: `width: int = 64` is set by
    `recipe.width=128` and read as `self.width`. The whole config is `self.config`.
    """

    config: Config = Config()

    @classmethod
    def from_config(cls, config: Config) -> Self:
        # The options are in place before __init__, so a subclass's needs no arguments and no super() call.
        recipe = cls.__new__(cls)
        recipe.config = config
        vars(recipe).update({name: value for name, value in config.recipe.items() if name not in ("name", "module")})
        recipe.__init__()  # type: ignore[misc]
        return recipe

    def prepare(self) -> None:
        """Download and unpack. One rank of each node runs it, before any rank's `dataset`, so set nothing on `self`."""

    def dataset(self, split: str) -> Dataset[Any] | None:
        """The "train" or "val" data. None for "val" means no validation."""
        raise self._missing("dataset(self, split)")

    def model(self) -> nn.Module:
        """A plain module. It is called after `dataset`, so it may depend on the data."""
        raise self._missing("model(self)")

    def loss(self, model: Any, batch: Any) -> torch.Tensor:
        """The mean over the batch, which is already on the device."""
        raise self._missing("loss(self, model, batch)")

    def loss_items(self, batch: Any) -> float | torch.Tensor:
        """How many things `loss` is the mean of, such as the tokens that aren't padding. By default, the samples."""
        raise self._missing("loss_items(self, batch)")

    def metrics(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        """{name: one value per sample} for validation. Including "loss" saves a second forward pass."""
        return {}

    def score(self, metrics: dict[str, float]) -> float:
        """Ranks validations for best.pt; higher is better."""
        return metrics.get("accuracy", metrics.get("r2", -metrics.get("loss", 0.0)))

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return build_optimizer(model, self.config)

    def updates(self, model: Any) -> list[Update]:
        """What one training step does, in order. Override it for several optimizers."""
        return [Update(model, self.optimizer(model), self.loss)]

    def collate(self, samples: list[Any]) -> Any:
        return default_collate(samples)

    def pictures(self, model: Any) -> dict[str, torch.Tensor]:
        """{name: [N, C, H, W] images in 0..1} to show as grids in TensorBoard after each epoch."""
        return {}

    def metadata(self) -> dict[str, Any]:
        """Plain values to keep in checkpoints, such as class names. A resume refuses data that changes them."""
        return {}

    @classmethod
    def demo(cls, on_gpu: bool) -> dict[str, Any]:
        """{config key: value} defaults that apply when `data.path` is unset."""
        return {}

    def _missing(self, signature: str) -> UserError:
        return UserError(f"The recipe {type(self).__name__} needs a method `def {signature}`.")


def overrides(recipe: Recipe, method: str) -> bool:
    return getattr(type(recipe), method) is not getattr(Recipe, method)


def has_hook(recipe: Recipe, name: str, *parameters: str) -> bool:
    """Whether the recipe defines this optional method. An option or helper of the same name isn't one."""
    if not overrides(recipe, name):
        return False
    try:
        inspect.signature(getattr(recipe, name)).bind(*parameters)
    except TypeError:
        return False
    return True


def calls_itself(recipe: Recipe, name: str) -> bool:
    """Whether one of the recipe's own methods calls the method `name`, which makes it their helper."""
    kind: type = type(recipe)
    return _calls(kind, name)


@functools.cache
def _calls(recipe: type, name: str) -> bool:
    members = (getattr(member, "func", member) for owner in recipe.__mro__ for member in vars(owner).values())
    callers = (member for member in members if inspect.isfunction(member) and name in member.__code__.co_names)
    return any(re.search(rf"\bself\.{name}\b", inspect.getsource(caller)) for caller in callers)


def redefines(recipe: type, base: type, name: str) -> bool:
    """Whether any class of the recipe besides `base` has an attribute of that name."""
    return any(name in vars(owner) for owner in recipe.__mro__ if owner is not base)
