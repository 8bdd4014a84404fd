"""Tells a key of the user's own, such as `model`, from a misspelt or misplaced key of the trainer's."""

import difflib
import re
from collections.abc import Iterator
from typing import Any

from trainer.config.catalog import Option
from trainer.config.layers import Layer, Layers, Origin, leaves
from trainer.config.recipe_code import ConfigUse
from trainer.config.schema import GROUPS, TOP_LEVEL_KEYS, Config
from trainer.config.typed import convert, walk
from trainer.messages import UserError, nearest_name, notice, suggest
from trainer.recipe import IDENTITY_KEYS

SIMILAR = 0.7  # optimizer and optim
MISSPELT = 0.8  # trian and train


def check_own_keys(own_keys: dict[str, Any], layers: Layers, use: ConfigUse, options: dict[str, Option]) -> None:
    """Point out a key that nothing seems to read, and whose value would fit a key of the trainer's of a like name.

    It is refused if surely nothing reads it, and it is misspelt or was just typed. Otherwise it gets a warning.
    """
    annotations = {key: field.type for key, field in walk(Config)}
    annotations |= {f"recipe.{name}": option.annotation for name, option in options.items()}
    for name, value in own_keys.items():
        if use.may_read(name) or layers.refer_to(re.compile(rf"\$\{{[^}}]*\b{re.escape(str(name))}\b")):
            continue
        values = dict(leaves(value, name))
        meant = {key: other for key in values for other in _fitting_keys(key, values[key], annotations)}
        for key, other in meant.items():
            layer = layers[layers.position(key)]
            if other in layer.values:  # as in a saved config, whose references are resolved
                continue
            if not use.passes_it_on and len(meant) == len(values) and _is_slip(name, other, layer):
                raise UserError(f"Unknown key {key}. Did you mean {other}? The recipe doesn't read config.{name}.")
            notice(f"WARNING: nothing seems to read {key}. Did you mean {other}?")
            break


def point_out_misspelt_options(values: dict[str, Any], use: ConfigUse, options: dict[str, Option]) -> None:
    """+recipe.NAME adds any name, so a misspelt option would change nothing, in silence."""
    for name in values.keys() - options.keys() - use.words - set(IDENTITY_KEYS):
        for meant in difflib.get_close_matches(str(name), options, n=1, cutoff=MISSPELT):
            notice(f"WARNING: nothing seems to read recipe.{name}. Did you mean recipe.{meant}?")


def check_groups(values: dict[str, Any], layers: Layers) -> None:
    """The trainer's groups take no keys of the user's. Another project's config may have such a `data` or `optim`."""
    known = [key for key, _ in walk(Config)]
    for group in GROUPS:
        if group == "recipe" or not isinstance(values.get(group), dict):
            continue
        unknown = [key for key in (f"{group}.{name}" for name in values[group]) if key not in known]
        if not unknown:
            continue
        key = unknown[0]
        in_group = [other for other in known if other.startswith(f"{group}.")]
        message = f"Unknown key {key}. {suggest(key, known if nearest_name(key, known) else in_group)}"
        if len(unknown) > 1 or key.endswith("._target_"):
            message = f"Unknown key {key}. `{group}` is the trainer's, so put your own keys under another name."
            if any(layer.name.startswith(f"{group}/") for layer in layers):
                message += f" In the defaults list, write `{group}@my_{group}: NAME`."
            else:
                message += f" It takes: {', '.join(in_group)}."
        raise UserError(message)


def _fitting_keys(key: str, value: Any, annotations: dict[str, Any]) -> Iterator[str]:
    """The trainer's keys that `key` may stand for: trian.epochs and a bare epochs both give train.epochs."""
    name, dot, rest = key.partition(".")
    candidates = [near + dot + rest for near in difflib.get_close_matches(name, TOP_LEVEL_KEYS, cutoff=SIMILAR)]
    candidates += [other for other in annotations if other.rpartition(".")[2] == key]
    for candidate in candidates:
        if candidate in annotations and value is not None and _fits(value, annotations[candidate]):
            yield candidate
            return


def _fits(value: Any, annotation: Any) -> bool:
    try:
        convert(value, annotation, "")
    except UserError:
        return False
    return True


def _is_slip(name: str, meant: str, layer: Layer) -> bool:
    """A file may be shared with other programs, which read its other keys."""
    similarity = difflib.SequenceMatcher(None, name, meant.partition(".")[0]).ratio()
    return similarity >= MISSPELT or layer.origin is Origin.COMMAND_LINE
