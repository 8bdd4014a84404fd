"""Opens a stored run, and builds its recipe, samples and model again with the checkpoint's weights."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

from trainer.checkpoint.evaluated_run import StoredRun, evaluating_run
from trainer.checkpoint.reader import find_checkpoint, load_checkpoint
from trainer.checkpoint.recipe_state import restore_recipe_state
from trainer.checkpoint.resume import changed_metadata
from trainer.checkpoint.state import load_weights
from trainer.config import compose
from trainer.config.overrides import keys_of
from trainer.config.schema import Config
from trainer.data.order import seed_cpu_generators
from trainer.data.sources import Collator
from trainer.distributed.group import Group
from trainer.hardware.launch import read_launch
from trainer.messages import UserError, notice
from trainer.paths import refuse_url_to_read
from trainer.recipe import Recipe
from trainer.recipe_hooks import overrides
from trainer.step.model import is_float64
from trainer.tools.portable_config import portable_config
from trainer.training.job import prepare_data


@dataclass(frozen=True)
class Source:
    """A checkpoint, the weights in it that the user chose, and the command line's changes to its config."""

    path: Path
    checkpoint: dict[str, Any]
    weights: dict[str, Any]
    overrides: Sequence[str]

    @property
    def overridden_keys(self) -> frozenset[str]:
        return keys_of(self.overrides)

    def __str__(self) -> str:
        return f"{self.path}, step {self.checkpoint['step']:,}"


def open_source(run: str, changes: Sequence[str], ema: bool) -> Source:
    """`run` is a checkpoint, or a run folder, which stands for its best.pt. `ema` chooses the moving average."""
    refuse_url_to_read(run)
    path = find_checkpoint(Path(run).expanduser())
    checkpoint = load_checkpoint(path)
    if ema and "ema" not in checkpoint:
        raise UserError(f"{path} has no moving average of the weights. Leave out --ema.")
    if "ema" in checkpoint and not ema:
        notice("The run also kept a moving average of the weights. Add --ema to use that.")
    return Source(path, checkpoint, checkpoint["ema" if ema else "model"], changes)


def load_config(source: Source) -> tuple[Config, type[Recipe]]:
    """The run's config with the overrides, and its recipe's class."""
    return compose.load(source.overrides, portable_config(source.checkpoint, source.overridden_keys))


@dataclass(frozen=True)
class Trained:
    """A run's recipe and its trained model, which is on `device` and in eval mode."""

    recipe: Recipe
    model: nn.Module
    device: torch.device
    train: Dataset[Any] | None
    val: Dataset[Any] | None

    @property
    def collator(self) -> Collator:
        own_collate = overrides(self.recipe, "collate")
        return Collator(self.recipe.collate, 1, self.device, is_float64(self.model), own_collate)


def rebuild(
    source: Source,
    config: Config,
    recipe_class: type[Recipe],
    unlabelled: bool,
    group: Group,
    device: torch.device,
    stack: ExitStack,
) -> Trained:
    """Call the recipe as training does, and load the weights. The result can be used until `stack` closes.

    With `unlabelled`, a built-in recipe's "val" is all of data.path, which needs no labels.
    """
    stored = StoredRun(source.checkpoint, unlabelled, source.overridden_keys, unlabelled)
    stack.enter_context(evaluating_run(recipe_class, stored))
    # A recipe may split its data or make fixed weights by the seed, so it gets the run's.
    config = compose.replace(config, {"seed": source.checkpoint["config"]["seed"]})
    seed_everything(config.seed)
    recipe = recipe_class.from_config(config)
    prepare_data(recipe, read_launch(), group)
    train = _training_set(recipe, may_be_missing="data.path" in source.overridden_keys)
    val = recipe.dataset("val")
    model = build_model(recipe, config.seed)
    _check_metadata(recipe, source.checkpoint)
    load_weights(model, source.weights)
    restore_recipe_state(recipe, source.checkpoint)
    return Trained(recipe, model.to(device), device, train, val)


def build_model(recipe: Recipe, seed: int) -> nn.Module:
    """The recipe's model before any training, in eval mode and in the type that it trains in."""
    seed_everything(seed)
    model = recipe.model()
    precision = recipe.config.speed.precision
    if precision == "fp64":
        model.double()
    elif precision != "auto" and is_float64(model):
        model.float()
    model.eval()
    return model


def seed_everything(seed: int) -> None:
    seed_cpu_generators(seed)
    torch.manual_seed(seed)


def _training_set(recipe: Recipe, may_be_missing: bool) -> Dataset[Any] | None:
    """It is built because `model()` may depend on it. A folder of new samples needn't have one."""
    try:
        return recipe.dataset("train")
    except FileNotFoundError as error:
        if not may_be_missing:
            raise
        notice(f'WARNING: dataset("train") found no data ({error}), so whatever it sets on the recipe isn\'t set.')
        return None


def _check_metadata(recipe: Recipe, checkpoint: dict[str, Any]) -> None:
    """Other classes would give wrong names. A single value may only be a count or a date."""
    metadata = json.loads(json.dumps(recipe.metadata()))
    collections = {name: value for name, value in metadata.items() if isinstance(value, list | dict)}
    changed = changed_metadata(checkpoint, {"metadata": collections})
    if changed:
        raise UserError(
            f"The recipe's '{changed}' differ from the checkpoint's, so the model's outputs would be misread. "
            "Use a data.path with the same ones, or have the recipe take them from elsewhere."
        )
    changed = changed_metadata(checkpoint, {"metadata": metadata})
    if changed:
        notice(f"WARNING: the recipe's '{changed}' is {metadata[changed]}, and was {checkpoint['metadata'][changed]}.")
