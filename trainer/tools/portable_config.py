"""A checkpoint's config, for `evaluate`, `predict` and `export` on another host or from another folder."""

import glob
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trainer.messages import notice
from trainer.shards.listing import expand_ranges

PATH_OPTION = re.compile(r"(.*_)?(path|dir|folder|file)|targets")  # the recipe's options that name more data


def portable_config(checkpoint: dict[str, Any], overridden: Collection[str]) -> dict[str, Any]:
    """The run's config without what ties it to its hardware and its working folder, which needn't be these."""
    config = {key: value for key, value in checkpoint["config"].items() if key not in ("strategy", "devices")}
    config["data"] = config["data"] | {"decode": "auto", "cache": False}
    config["recipe"] = dict(config["recipe"])
    options = [("recipe", name) for name in config["recipe"] if PATH_OPTION.fullmatch(name)]
    for section, name in [("data", "path"), *options]:
        stored_path = config[section][name]
        path = config[section][name] = _find_data(stored_path, checkpoint.get("working_folder"))
        if path != stored_path and f"{section}.{name}" not in overridden:
            notice(f"The run was started in another folder, so its {section}.{name}={stored_path} is {path}.")
    # Only if the user chose it: a model's .view() can refuse that layout.
    config["speed"] = config["speed"] | {"channels_last": config["speed"]["channels_last"] is True}
    return config


def _find_data(path: Any, working_folder: str | None) -> Any:
    """A relative path starts where the run was started, unless that is unknown or the data has moved from there."""
    is_relative = isinstance(path, str) and path and not Path(path).is_absolute()
    if not is_relative or not working_folder or Path(working_folder) == Path.cwd():
        return path
    from_there = Path(working_folder, path)
    is_there = os.path.exists(from_there) or glob.glob(expand_ranges(path)[0], root_dir=working_folder)
    return str(from_there) if is_there else path
