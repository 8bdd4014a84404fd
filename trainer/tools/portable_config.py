"""A checkpoint's config, for `evaluate`, `predict` and `export` on another host or from another folder."""

import re
from collections.abc import Collection
from typing import Any

from trainer.checkpoint.stored_paths import find_stored
from trainer.messages import notice

PATH_OPTION = re.compile(r"(.*_)?(path|dir|folder|file)|targets|weights")  # the recipe's options that name files


def portable_config(checkpoint: dict[str, Any], overridden: Collection[str]) -> dict[str, Any]:
    """The run's config without what ties it to its hardware and its working folder, which needn't be these."""
    config = {key: value for key, value in checkpoint["config"].items() if key not in ("strategy", "devices")}
    config["data"] = config["data"] | {"decode": "auto", "cache": False}
    config["recipe"] = dict(config["recipe"])
    options = [("recipe", name) for name in config["recipe"] if PATH_OPTION.fullmatch(name)]
    for section, name in [("data", "path"), *options]:
        stored_path = config[section][name]
        path = config[section][name] = find_stored(stored_path, checkpoint)
        if path != stored_path and f"{section}.{name}" not in overridden:
            notice(f"The run was started in another folder, so its {section}.{name}={stored_path} is {path}.")
    # Only if the user chose it: a model's .view() can refuse that layout.
    config["speed"] = config["speed"] | {"channels_last": config["speed"]["channels_last"] is True}
    return config
