"""Hydra's config loader, taught about recipes. Hydra's sweeps, --info and completion all compose through it.

A recipe's class declares keys of its own, and the config may be what names the recipe. So the defaults list is read
first, to find the recipe, and the config is merged once its class is known.
"""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config import catalog
from trainer.config.folders import choose_hydras_folders
from trainer.config.layers import Layer, Layers, Origin, leaves
from trainer.config.locations import ConfigLocation
from trainer.config.overrides import Override, as_override, for_hydra, meant_value, several_values
from trainer.config.repository import USER_FILE, Beneath, Repository
from trainer.config.schema import TOP_LEVEL_KEYS, Config
from trainer.config.stored import as_dict
from trainer.config.typed import flatten, takes_only_text, walk
from trainer.config.yaml_files import YamlFile, check_references
from trainer.messages import UserError, suggest
from trainer.recipe import Recipe


class CompositionError(UserError, ConfigCompositionException):
    """It is of Hydra's kind too, since completion goes on after one of those."""


@contextmanager
def composing() -> Iterator[None]:
    """Turns what Hydra and OmegaConf raise for a mistake in the config into a `UserError`."""
    try:
        yield
    except UserError as error:
        raise CompositionError(str(error)) from None
    except RecursionError:
        raise CompositionError("The config is nested too deeply, or a defaults list includes its own file.") from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        if isinstance(error, MissingConfigException) and error.missing_cfg_file:
            hint = "Check the defaults list that names it, or add its folder with --config-dir."
            if error.options:
                hint = suggest(os.path.basename(error.missing_cfg_file), error.options)
            raise CompositionError(f"There is no {error.missing_cfg_file}.yaml. {hint}") from None
        causes = [error, error.__cause__] if isinstance(error.__cause__, OmegaConfBaseException) else [error]
        paragraphs = [str(cause).partition("\n\n")[0].partition("Config search path:")[0] for cause in causes]
        reason = " ".join(" ".join(paragraphs).split())
        raise CompositionError(f"The config doesn't compose: {reason}") from None


@dataclasses.dataclass(frozen=True)
class Outline:
    """What a command line comes to, before anything is merged."""

    beneath: Beneath
    overrides: list[Override]  # Those of groups are ready for Hydra, and the others are as typed.
    selections: set[str]  # the keys of the former
    choices: dict[str, Any]  # the option of each group in the defaults list
    layers: Layers  # The command line is the last.

    @property
    def recipe(self) -> str | None:
        return self.beneath.recipe


class Loader(ConfigLoaderImpl):
    """A launcher pickles it for its workers, so it keeps what a recipe's class declares, and not the class."""

    def __init__(
        self, location: ConfigLocation, fallback: str | None = None, recipe: type[Recipe] | None = None
    ) -> None:
        """`fallback` is the recipe's name if nothing gives one. `recipe` is a class to use in place of its file's."""
        version.setbase("1.3")
        setup_globals()
        self.location = location
        self.primary = location.primary_name() or USER_FILE
        self._user_file = YamlFile.read(location.file) if location.file else location.values or {}
        self._given_class = recipe
        self._given_name = catalog.name_of(recipe) if recipe else None
        self._fallback = self._given_name or fallback
        folders = self._user_folders()
        self._folders = [Path(folder) for folder in folders]
        self._declared: dict[tuple[str, str], Beneath] = {}
        with composing():
            super().__init__(_search_path(folders))
        self._use(_beneath(None))

    def outline(self, arguments: Sequence[str]) -> Outline:
        """Find the recipe and import it, and read every file that the command line selects."""
        typed = [Override.read(argument) for argument in arguments]
        name, module = self._find_recipe(typed)
        if name is None:
            return self._read(_beneath(None), typed)
        beneath = self._declared_by(name, module)
        selection = Override.read(as_override("recipe", name))
        outline = self._read(beneath, [selection if one.key == "recipe" else one for one in typed])
        return outline if outline.choices["recipe"] == name else self._read(beneath, [selection, *typed])

    def merge(self, outline: Outline, run_mode: RunMode = RunMode.RUN) -> DictConfig:
        """Hydra's config, `hydra` included, with its values neither resolved nor checked."""
        with composing():
            self._use(outline.beneath)
            merged = super().load_configuration(self.primary, self._arguments(outline), run_mode)
            unresolved: Any = OmegaConf.to_container(merged)
            check_references(flatten(unresolved))
            if outline.recipe:
                OmegaConf.update(merged, "recipe.name", outline.recipe, force_add=True)
                if outline.layers.position("hydra.job.name") < 0:
                    merged.hydra.job.name = outline.recipe
            choose_hydras_folders(merged, outline.layers)
            return merged

    def recipe_class(self, outline: Outline) -> type[Recipe]:
        if outline.recipe is None:
            raise UserError(
                f"Name a recipe, such as recipe=resnet50. Choose from: {', '.join(self.recipe_names())}. "
                "To go on with a run and all its settings, add --config RUN/config.yaml."
            )
        return self._given_class or catalog.load_recipe(outline.recipe, outline.beneath.module)

    def recipe_names(self) -> list[str]:
        return catalog.recipe_names(self._folders)

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """What Hydra calls. A sweep's config is its first job's, but lists the overrides of the whole sweep."""
        if run_mode is RunMode.RUN:
            return self.merge(self.outline(overrides))
        with composing():
            typed = [Override.read(argument) for argument in overrides]
            sweeps = {override.key: override for override in typed if override.is_sweep()}
            parsed = OverridesParser.create().parse_overrides([str(sweep) for sweep in sweeps.values()])
            self.validate_sweep_overrides_legal(parsed, run_mode, from_shell)
            first_job = [str(first) for override in typed for first in override.alternatives(self)[:1]]
        merged = self.merge(self.outline(first_job), run_mode)
        shared_keys = {override.key for override in typed} - sweeps.keys()
        listed = OmegaConf.to_container(merged.hydra.overrides.task)
        shared = [argument for argument in listed or () if Override.read(str(argument)).key in shared_keys]
        merged.hydra.overrides.task = [*shared, *map(str, sweeps.values())]
        return merged

    def compute_defaults_list(self, config_name: str | None, overrides: list[str], run_mode: RunMode) -> DefaultsList:
        arguments = self._arguments(self.outline(overrides))
        with composing():
            return super().compute_defaults_list(self.primary, arguments, run_mode)

    def get_group_options(
        self,
        group_name: str,
        results_filter: ObjectType | None = ObjectType.CONFIG,
        config_name: str | None = None,
        overrides: list[str] | None = None,
    ) -> list[str]:
        return self._with_search_path(overrides or []).get_group_options(group_name, results_filter)

    def _user_folders(self) -> list[str]:
        folders = self.location.search_path()
        if isinstance(self._user_file, YamlFile) and self._user_file.values().get("defaults"):
            folders.append(str(self._user_file.path.resolve().parent))  # for what it lists, which may lie beside it
        return list(dict.fromkeys(folders))

    def _use(self, beneath: Beneath) -> None:
        self.repository = Repository(self.config_search_path, self.primary, self._user_file, beneath)

    def _with_search_path(self, arguments: Sequence[str]) -> IConfigRepository:
        """The repository, with the folders that `hydra.searchpath` adds."""
        of_search_path = [argument for argument in arguments if argument.startswith("hydra.searchpath=")]
        return self._parse_overrides_and_create_caching_repo(self.primary, of_search_path)[1]

    def _find_recipe(self, typed: list[Override]) -> tuple[str | None, str]:
        """The recipe's name and module. Several recipes may share a module, which their YAML then names."""
        typed_name = _typed_recipe(typed)
        with composing():
            primary = self.repository.load_config(self.primary)
        in_primary = dict(leaves(OmegaConf.to_container(primary.config))) if primary else {}
        name = self._checked(typed_name or in_primary.get("recipe.name") or self._fallback)
        # What only the recipe's YAML lists can't be removed before the recipe is known.
        others = [override for override in typed if override.key != "recipe" and (name or override.prefix != "~")]
        outline = self._read_before_import(name, others)
        selected = outline.choices["recipe"]
        if typed_name is None:  # A group may name another, with `override /recipe: NAME` or with `recipe: NAME`.
            in_files = Layers(outline.layers[:-1]).value("recipe.name")
            name = self._checked(in_files if selected == name else selected) or name
        if name != selected:
            outline = self._read_before_import(name, [Override.read(as_override("recipe", name)), *others])
        return name, str(self._given_name or outline.layers.value("recipe.module") or name)

    def _read_before_import(self, name: str | None, typed: list[Override]) -> Outline:
        with suppress(CompositionError):
            return self._read(_beneath(name), typed)
        if name and Path(f"{name}.py").is_file() and not self._given_class:
            catalog.load_recipe(name, name)  # Importing it may put what is missing in Hydra's ConfigStore.
        return self._read(_beneath(name), typed)

    def _checked(self, name: object) -> str | None:
        if name in (None, "???"):
            return None
        return self._given_name if name == self._given_name else catalog.checked_name(name, self._folders)

    def _declared_by(self, name: str, module: str) -> Beneath:
        if (name, module) not in self._declared:
            recipe = self._given_class or catalog.load_recipe(name, module)
            self._declared[name, module] = _beneath(name, module, recipe)
        return self._declared[name, module]

    @composing()
    def _read(self, beneath: Beneath, typed: list[Override]) -> Outline:
        self._use(beneath)
        repository = self._with_search_path([str(override) for override in typed])
        selections = {
            override.key: override
            for override in typed
            if repository.group_exists(override.group) and not isinstance(override.value(), dict)
        }
        for selection in selections.values():
            if selection.is_sweep():
                raise several_values(selection)
        try:
            defaults = self._defaults_list(repository, list(selections.values()))
        except ConfigCompositionException:
            selections = self._with_fitting_prefixes(repository, selections)
            defaults = self._defaults_list(repository, list(selections.values()))

        of_values = [override for override in typed if override.key not in selections]
        values = dict.fromkeys(key for key in defaults.overrides.override_choices if key.startswith("hydra/"))
        for override in of_values:
            if override.prefix != "~":
                values |= leaves(meant_value(override), override.key)
        layers = Layers.read(defaults, repository)
        layers.append(Layer("the command line", Origin.COMMAND_LINE, values))
        overrides = [*selections.values(), *of_values]
        return Outline(beneath, overrides, set(selections), defaults.overrides.known_choices, layers)

    def _defaults_list(self, repository: IConfigRepository, selections: list[Override]) -> DefaultsList:
        parsed = OverridesParser.create().parse_overrides([str(selection) for selection in selections])
        return create_defaults_list(repository, self.primary, parsed, prepend_hydra=True, skip_missing=True)

    def _with_fitting_prefixes(
        self, repository: IConfigRepository, selections: dict[str, Override]
    ) -> dict[str, Override]:
        """Hydra wants a + exactly where the defaults list lacks the group. The trainer takes it with or without."""
        primary = repository.load_config(self.primary)
        assert primary
        own_keys = set(primary.config) - set(TOP_LEVEL_KEYS)
        fitted: dict[str, Override] = {}
        for key, selection in selections.items():
            defaults = self._defaults_list(repository, list(fitted.values()))
            listed_groups = {os.path.dirname(entry.config_path or "") for entry in defaults.defaults}
            listed_groups |= defaults.overrides.known_choices_per_group.keys()
            prefix = selection.prefix
            if prefix != "~" and key in defaults.overrides.known_choices:
                prefix = ""
            elif not prefix and key in own_keys:
                raise UserError(
                    f"{selection} has no choice to replace: the config has the keys of `{key}` itself, as a saved one "
                    f"does. Set them, as in {key}.NAME=VALUE, or start from a config that has `{key}` in its defaults."
                )
            elif prefix == "++" or (not prefix and selection.group not in listed_groups):
                prefix = "+"  # Beside another choice, it wouldn't be the switch that was asked for.
            fitted[key] = dataclasses.replace(selection, prefix=prefix)
        return fitted

    def _arguments(self, outline: Outline) -> list[str]:
        """The overrides as Hydra needs them."""
        known_keys = Layers(outline.layers[:-1]).all_keys()
        groups = [*outline.choices, *self.list_groups("")]
        arguments = []
        for override in outline.overrides:
            if override.key not in outline.selections:
                override = for_hydra(override, known_keys, groups, outline.beneath.text_keys)
                known_keys.append(override.key)
            arguments.append(str(override))
        return arguments


def _search_path(folders: list[str]) -> ConfigSearchPath:
    """Hydra's, with its plug-ins' folders, as for an app with --config-path and --config-dir."""
    search_path = create_config_search_path(folders[0] if folders else None)
    for folder in folders[1:]:
        search_path.prepend("command-line", folder, SearchPathQuery(provider="schema"))
    return search_path


def _typed_recipe(typed: list[Override]) -> str | None:
    name = None
    for override in typed:
        if override.key == "recipe" and override.prefix == "~":
            raise UserError("A run needs a recipe, so it can't be removed. Choose another with recipe=NAME.")
        if override.key == "recipe" and override.is_sweep():
            raise several_values(override)
        if override.key == "recipe":
            value = override.value()
            name = value if isinstance(value, str) else override.text
    return name or None


def _beneath(name: str | None, module: str = "", recipe: type[Recipe] = Recipe) -> Beneath:
    options = catalog.recipe_options(recipe)
    defaults = {option: declared.default for option, declared in options.items()}
    annotations = {key: field.type for key, field in walk(Config)}
    annotations |= {f"recipe.{option}": declared.annotation for option, declared in options.items()}
    # Their values are text even if they look like numbers.
    text_keys = {key for key, annotation in annotations.items() if takes_only_text(annotation)}
    text_keys |= {"hydra.run.dir", "hydra.sweep.dir"}
    return Beneath(as_dict(Config(recipe={"name": name, **defaults})), name, module, text_keys)
