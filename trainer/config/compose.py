"""Turns a command line into the checked config of one run.

Each layer overrides those before it: the schema's defaults, the recipe's YAML, the user's config, the command line.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override, setup_globals
from omegaconf import DictConfig, OmegaConf

from trainer.config import catalog
from trainer.config.catalog import Option
from trainer.config.folders import Clock, settle_folder
from trainer.config.interpolation import escaped, resolved
from trainer.config.layers import Layers, leaves
from trainer.config.loader import Loader, Outline, composing
from trainer.config.locations import ConfigLocation
from trainer.config.own_keys import check_groups, check_own_keys, point_out_misspelt_options
from trainer.config.recipe_code import config_use
from trainer.config.schema import TOP_LEVEL_KEYS, Config
from trainer.config.stored import as_dict, from_dict, to_yaml
from trainer.config.typed import convert, flatten, spell
from trainer.hardware.gpu import start_cuda
from trainer.messages import UserError, suggest
from trainer.paths import check_run_url, refuse_url_to_read
from trainer.recipe import IDENTITY_KEYS, Recipe

__all__ = ["Composed", "IsSweep", "as_dict", "as_hydra_config", "compose", "load", "replace", "to_yaml", "uses_hydra"]

# Setting the key on the left clears the default of the key on the right.
REPLACES_DEFAULT_OF = {"train.batch_per_device": "train.batch_size", "train.max_steps": "train.epochs"}

_clock = Clock()


class IsSweep(UserError):
    """The config asks for a sweep, where one run was expected."""


@dataclasses.dataclass(frozen=True)
class Composed:
    """One run, ready to start."""

    config: Config
    recipe: type[Recipe]
    merged: DictConfig  # as Hydra made it, with its own settings under `hydra`
    uses_hydra: bool


def load(
    overrides: Sequence[str], file: Path | ConfigLocation | dict[str, Any] | None = None, fallback: str | None = None
) -> tuple[Config, type[Recipe]]:
    """The checked config and the recipe's class for a command line. Any mistake in it raises a `UserError`.

    `overrides` are its key=value arguments. `file` is what its flags gave, or the config of a checkpoint as a dict.
    `fallback` is the recipe to use if neither names one.
    """
    if isinstance(file, dict):
        location = ConfigLocation(values=escaped(file))
    else:
        location = file if isinstance(file, ConfigLocation) else ConfigLocation(file)
    composed = compose(Loader(location, fallback), overrides, from_checkpoint=isinstance(file, dict))
    return composed.config, composed.recipe


def compose(loader: Loader, overrides: Sequence[str], from_checkpoint: bool = False) -> Composed:
    """As `load`, with Hydra's side of the result too."""
    outline = loader.outline(overrides)
    layers = outline.layers
    if str(layers.value("hydra.mode")).endswith("MULTIRUN"):
        raise IsSweep("The config sets hydra.mode=MULTIRUN, and this takes one run. Add hydra.mode=RUN.")
    recipe = loader.recipe_class(outline)
    options = catalog.recipe_options(recipe)
    use = config_use(recipe)
    is_hydra_job = uses_hydra(outline, recipe)
    merged = loader.merge(outline)
    values = _resolve(merged, layers, is_hydra_job)
    check_groups(values, layers)
    config = from_dict(values)
    if not from_checkpoint:
        check_own_keys(config.own_keys, layers, use, options)
        layers.point_out_order()

    removed = {override.key for override in outline.overrides if override.prefix == "~"}
    chosen = layers.chosen_keys() - removed
    _check_data_path(config, recipe, is_stored=from_checkpoint and "data.path" not in layers[-1].values)
    if config.run.dir and not from_checkpoint:  # A checkpoint's run.dir isn't written to.
        check_run_url(config.run.dir)
    if config.data.path is None:
        with composing(), as_hydra_config(merged), env_override(merged.hydra.job.env_set):  # It may hide GPUs.
            on_gpu = start_cuda()
        demo = recipe.demo(on_gpu)
        config = replace(config, {key: value for key, value in demo.items() if key not in chosen})
    _check_trial(config)

    config = dataclasses.replace(config, recipe=_recipe_values(config, outline, options, from_checkpoint))
    if not from_checkpoint:
        point_out_misspelt_options(config.recipe, use, options)
    # A checkpoint's config is complete: nothing may be implied that its run wasn't trained with.
    if hasattr(recipe, "_implied_options") and not from_checkpoint:
        config = dataclasses.replace(config, recipe=config.recipe | recipe._implied_options(config, chosen))
    return Composed(_settle_batch_and_length(config, chosen), recipe, merged, is_hydra_job)


def uses_hydra(outline: Outline, recipe: type[Recipe]) -> bool:
    """Whether the run sets or reads Hydra's own settings. Hydra then runs it, with its logging and callbacks."""
    return outline.layers.use_hydra() or "HydraConfig" in config_use(recipe).words


def replace(config: Config, changes: dict[str, Any]) -> Config:
    """A checked copy of `config` with some dotted keys changed, such as {"optim.lr": 0.1}."""
    values = as_dict(config)
    for key, value in changes.items():
        *groups, name = key.split(".")
        inner = values
        for group in groups:
            inner = inner.get(group, {})
        is_own = key.partition(".")[0] not in TOP_LEVEL_KEYS
        if is_own and name not in inner:
            raise UserError(f"Unknown key {key}. {suggest(key, dict(leaves(values)))}")
        inner[name] = value
    return from_dict(values)


@contextmanager
def as_hydra_config(merged: DictConfig) -> Iterator[None]:
    """Within the block, ${hydra:...} and `HydraConfig.get()` read `merged`. The caller may be a Hydra app itself."""
    callers = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(merged)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = callers


def _resolve(merged: DictConfig, layers: Layers, is_hydra_job: bool) -> dict[str, Any]:
    """The job's plain values. For a job that uses Hydra's settings, this also settles the folder in `merged`."""
    start = functools.cache(_clock.start_of_run)
    OmegaConf.register_new_resolver("now", lambda pattern: start().strftime(pattern), use_cache=True, replace=True)
    try:
        with composing():
            if is_hydra_job:
                with as_hydra_config(merged):
                    folder = resolved(merged.hydra.run, "dir", "hydra.run.dir", is_optional=False)
                settle_folder(merged, layers, str(folder))
            with as_hydra_config(merged):
                names = [str(name) for name in merged if name != "hydra"]
                return {name: resolved(merged, name, name, is_optional=name not in TOP_LEVEL_KEYS) for name in names}
    finally:
        setup_globals()  # Puts Hydra's own ${now:...} back.


def _check_trial(config: Config) -> None:
    if config.trial.what_if != "none" and not config.trial.seconds:
        raise UserError(f"trial.what_if={config.trial.what_if} would spoil a real run. Add trial.seconds=4.")
    if config.trial.rehearse and not config.trial.seconds:
        raise UserError(
            f"trial.rehearse={config.trial.rehearse} would spoil a real run, since it trains on one rank's samples. "
            f"Use `python -m trainer scale` with scale.rehearse=[{config.trial.rehearse}], or add trial.seconds=4."
        )


def _check_data_path(config: Config, recipe: type[Recipe], is_stored: bool) -> None:
    """`is_stored` says that the path is a checkpoint's, which must still load if it is empty."""
    path = config.data.path
    if path is not None and not path.strip() and not is_stored:
        raise UserError(
            "data.path is empty, as it is when a shell variable isn't set. "
            "Give the data's path, or data.path=null to run without one."
        )
    reads_urls = not catalog.is_built_in(recipe) or getattr(recipe, "reads_urls", False)  # A user's recipe may.
    if path and not reads_urls:
        refuse_url_to_read(path, "data.path")


def _recipe_values(config: Config, outline: Outline, options: dict[str, Option], is_stored: bool) -> dict[str, Any]:
    """The `recipe.*` values, converted to their declared types. Only those added with a + may be undeclared."""
    values = outline.beneath.schema["recipe"] | config.recipe  # One that ~key removed has its default.
    if outline.beneath.module != outline.recipe or "module" in values:
        values["module"] = outline.beneath.module
    added = {override.key for override in outline.overrides if override.prefix.startswith("+")}
    for name in values:
        is_added = is_stored or f"recipe.{name}" in added
        if name not in options and name not in IDENTITY_KEYS and not is_added:
            raise _unknown_option(name, options)
    checked = {}
    for name, value in values.items():
        annotation = options[name].annotation if name in options else Any
        checked[name] = convert(value, annotation, f"recipe.{name}")
    return checked


def _unknown_option(name: str, options: dict[str, Option]) -> UserError:
    if name in TOP_LEVEL_KEYS:
        return UserError(f"To set {name} from a recipe's YAML, make its first line `# @package _global_`.")
    hint = suggest(f"recipe.{name}", [f"recipe.{option}" for option in options]) if options else ""
    return UserError(f"Unknown key recipe.{name}. {hint} A recipe declares an option as a class attribute.")


def _settle_batch_and_length(config: Config, chosen: set[str]) -> Config:
    """Leave exactly one of the two batch sizes set, and at least one limit on the run's length.

    A key that the user chose replaces the default of its alternative: train.max_steps=100 isn't cut short by epochs.
    """
    values = flatten(as_dict(config))
    cleared: dict[str, Any] = {}
    for key, alternative in REPLACES_DEFAULT_OF.items():
        if key in chosen and values[key] and alternative not in chosen:
            cleared[alternative] = None
    train = replace(config, cleared).train
    if train.batch_size and train.batch_per_device:
        if "train.batch_per_device" in chosen:
            raise UserError(
                f"train.batch_size={spell(train.batch_size)} and train.batch_per_device="
                f"{spell(train.batch_per_device)} are alternatives. Give one, or set the other to null."
            )
        if "train.batch_size" in chosen:
            train = dataclasses.replace(train, batch_per_device=None)
        else:
            train = dataclasses.replace(train, batch_size=None)
    if not (train.batch_size or train.batch_per_device):
        raise UserError("Set train.batch_size or train.batch_per_device.")
    if not (train.epochs or train.max_steps):
        raise UserError("Set train.epochs or train.max_steps.")
    return dataclasses.replace(config, train=train)
