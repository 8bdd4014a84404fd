"""Creating a run folder."""

import time
from itertools import count
from pathlib import Path

from trainer.messages import UserError


def new_run_folder(name: str) -> Path:
    """runs/NAME/TIME, and never one that another job has just taken."""
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    make_folder(Path("runs", name))
    for attempt in count(1):
        folder = Path("runs", name, stamp + (f"_{attempt}" if attempt > 1 else ""))
        if not folder.exists():
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            return folder
    raise AssertionError


def tool_folder(given: str | None, name: str) -> Path:
    """The folder for what scale or tune writes."""
    folder = make_folder(given) if given else new_run_folder(name)
    if (folder / "records.json").exists() or (folder / "checkpoints").exists():
        raise UserError(f"{folder} holds a training run, whose reports would be replaced. Use a new run.dir.")
    return folder


def make_folder(path: str | Path) -> Path:
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Can't create {folder}: {error.strerror}. Set run.dir to a folder that you can write to."
        ) from None
    return folder
