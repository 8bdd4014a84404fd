"""Finds what a relative path in a checkpoint's config names, from another folder."""

import glob
import os
from pathlib import Path
from typing import Any

from trainer.shards.listing import expand_ranges


def find_stored(path: Any, checkpoint: dict[str, Any]) -> Any:
    """A relative path starts where the run was started, unless that is unknown or the file has moved from there."""
    working_folder = checkpoint.get("working_folder")
    is_relative = isinstance(path, str) and path and not Path(path).is_absolute()
    if not is_relative or not working_folder or Path(working_folder) == Path.cwd():
        return path
    from_there = Path(working_folder, path)
    is_there = os.path.exists(from_there) or glob.glob(expand_ranges(path)[0], root_dir=working_folder)
    return str(from_there) if is_there else path
