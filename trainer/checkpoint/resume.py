"""Locks the run folder, and decides whether and from where a run goes on."""

import socket
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from trainer.checkpoint.folder_lock import FolderLock
from trainer.checkpoint.reader import DamagedCheckpoint, load_checkpoint, load_newest
from trainer.checkpoint.remote import local_folder
from trainer.config.schema import Config
from trainer.config.typed import flatten, spell
from trainer.distributed.group import Group
from trainer.files import replacing, write_text
from trainer.hardware.cpu import read_text
from trainer.hardware.launch import attempt_folder, read_launch
from trainer.messages import UserError, notice
from trainer.monitor.reports.folder import make_folder, new_run_folder

# Each of these would make the saved position or optimizer state mean something else.
FIXED_KEYS = ("seed", "optim.name")
# A change in these doesn't affect training, and so isn't mentioned.
_UNREPORTED_KEYS = ("run.", "scale.", "tune.")


def open_folder(
    config: Config, group: Group, stack: ExitStack
) -> tuple[Path, FolderLock | None, dict[str, Any] | None]:
    """Returns the run folder, rank 0's lock on it, and the checkpoint to go on from, if there is one.

    Every rank must call it, and all get the same checkpoint. Nodes need no shared files. `stack` releases the lock.
    """
    is_first_on_node = read_launch().local_rank == 0
    attempt = attempt_folder()
    # This file outlives torchrun's restarts, so that a job without a run.dir finds its folder again.
    name_file = attempt.parent / "run-folder" if attempt and is_first_on_node else None
    folder_name = config.run.dir or _folder_before_restart(name_file, group)

    folder = None
    lock = None
    first_listing = None
    if group.rank == 0:
        folder = make_folder(local_folder(folder_name)) if folder_name else new_run_folder(config.recipe["name"])
        lock = stack.enter_context(closing(FolderLock(folder)))
        first_listing = _listing(folder)
    folder, first_listing = group.broadcast((folder, first_listing))
    assert folder
    if name_file:
        write_text(name_file, str(folder))

    # torchrun may number the nodes differently at each start, so any of them may hold the newest.
    should_look = group.rank == 0 or (is_first_on_node and _listing(folder) != first_listing)
    found = _checkpoint_to_resume(folder, config) if should_look else None
    return folder, lock, _newest_of_all_nodes(found, folder, config, group)


def _folder_before_restart(name_file: Path | None, group: Group) -> str | None:
    """The run folder that any node remembers from before torchrun restarted the job."""
    own = read_text(name_file) if name_file else None
    for name in group.gather(own):
        if name:
            return name
    return None


def _newest_of_all_nodes(
    found: dict[str, Any] | None, folder: Path, config: Config, group: Group
) -> dict[str, Any] | None:
    """Give every rank the newest checkpoint that any has `found`, and give rank 0 the best of the best.pt files."""
    own = (found["step"], found["best_score"], found.get("best_step")) if found else (-1, None, None)
    steps, scores, best_steps = zip(*group.gather(own), strict=True)
    newest_rank = steps.index(max(steps))
    if found and newest_rank != 0:
        found["file"] += f" on {socket.gethostname()}"
    checkpoint = group.broadcast(found, newest_rank)
    if checkpoint and config.trial.seconds:
        raise UserError(f"{folder} holds a run, whose reports a trial would replace. Use a new run.dir.")

    known_scores = [score for score in scores if score is not None]
    if known_scores:
        assert checkpoint
        best_rank = scores.index(max(known_scores))
        checkpoint["best_score"] = scores[best_rank]
        checkpoint["best_step"] = best_steps[best_rank]
        _copy_to_first_rank(folder / "checkpoints" / "best.pt", best_rank, group)
    return checkpoint


def _copy_to_first_rank(path: Path, source: int, group: Group) -> None:
    """Copy the file at `path` from the disk of rank `source` to rank 0's."""
    if source == 0:
        return
    own_content = path.read_bytes() if group.rank == source else b""
    content = group.broadcast(own_content, source)
    if content and group.rank == 0:
        folder = make_folder(path.parent)
        with replacing(folder / path.name, durable=True) as file:
            file.write(content)


def _listing(folder: Path) -> list[tuple[str, int, int]]:
    """Each checkpoint's name, size and time, which tell a shared folder from a node's own without reading a file."""
    listing = []
    for path in folder.glob("checkpoints/*.pt"):
        stat = path.stat()
        listing.append((path.name, stat.st_size, stat.st_mtime_ns))
    return sorted(listing)


def _checkpoint_to_resume(folder: Path, config: Config) -> dict[str, Any] | None:
    """The checkpoint to go on from, with "file" added and with the score that best.pt really holds."""
    found = load_newest(folder / "checkpoints")
    if found is None:
        return None
    path, checkpoint = found
    saved_recipe = checkpoint["config"]["recipe"]["name"]
    recipe = config.recipe["name"]
    if saved_recipe != recipe:
        raise UserError(f"{folder} holds a run of recipe={saved_recipe}, not recipe={recipe}. Use a new run.dir.")
    # best.pt may be newer than the checkpoint, and a worse model must not replace it.
    reached = checkpoint["best_score"]
    checkpoint["best_score"] = None
    with suppress(DamagedCheckpoint):
        best = load_checkpoint(path.with_name("best.pt"), read_shards=False)
        checkpoint |= {"best_score": best["best_score"], "best_step": best["step"]}
    held = checkpoint["best_score"]
    if reached is not None and held is not None and held < reached:
        notice(f"WARNING: the run's best score, {reached:.6g}, was never written. best.pt holds one of {held:.6g}.")
    return checkpoint | {"file": path.name}


def changed_settings(checkpoint: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    """Describe each setting that differs from the checkpoint's, such as "optim.lr=0.1 (was 0.2)".

    `identity` is this run's, as in TrainingState. Raises UserError if a difference rules out resuming.
    """
    obstacle = _obstacle_to_resuming(checkpoint, identity)
    if obstacle:
        raise UserError(
            f"This run can't be resumed. {obstacle}, or use a new run.dir. "
            "--config RUN/config.yaml gives a run all its earlier settings."
        )
    before = flatten(checkpoint["config"])
    changes = []
    for key, value in flatten(identity["config"]).items():
        if key in before and before[key] != value and not key.startswith(_UNREPORTED_KEYS):
            changes.append(f"{key}={spell(value)} (was {spell(before[key])})")
    return changes


def _obstacle_to_resuming(checkpoint: dict[str, Any], identity: dict[str, Any]) -> str | None:
    """The first difference that can't be applied to a run in progress, with its cure."""
    before = flatten(checkpoint["config"])
    now = flatten(identity["config"])
    for key in FIXED_KEYS:
        if before[key] != now[key]:
            return f"{key} was {spell(before[key])} and is now {spell(now[key])}. Set {key}={spell(before[key])}"
    size = checkpoint["batch_size"]
    if size != identity["batch_size"]:
        return f"The global batch was {size} and is now {identity['batch_size']}. Set train.batch_size={size}"
    samples = checkpoint["samples"]
    if samples != identity["samples"]:
        return f"The training set had {samples} samples and now has {identity['samples']}. Restore data.path"
    if checkpoint.get("block_order") != identity.get("block_order"):
        return "The shards' files, block_mb or window_mb have changed, and with them the order. Restore them"
    entry = changed_metadata(checkpoint, identity)
    if entry:
        return f"The data's '{entry}' differ from the checkpoint's. Restore data.path"
    return None


def changed_metadata(checkpoint: dict[str, Any], identity: dict[str, Any]) -> str | None:
    """The name of the first metadata entry, such as the classes, that isn't what the checkpoint was trained with."""
    for name, saved in checkpoint["metadata"].items():
        now = identity["metadata"].get(name, saved)
        if name == "encoding" and isinstance(saved, dict) and isinstance(now, dict):
            now = {key: now.get(key) for key in saved}  # The first release stored fewer of a table encoding's fields.
        if now != saved:
            return name
    return None


def is_complete(checkpoint: dict[str, Any], config: Config, total_steps: int | None, known_length: bool) -> bool:
    """Whether the run has finished, and today's limits leave it nothing more to do.

    Without a `known_length` of an epoch, as for a stream, the epochs can't be turned into steps, and are compared too.
    """
    if not checkpoint["finished"]:
        return False
    if total_steps is not None and checkpoint["step"] >= total_steps:
        return True
    if checkpoint.get("stopped_early"):
        before = checkpoint["config"]["train"]
        return all(getattr(config.train, key) == before[key] for key in ("patience", "epochs", "max_steps"))
    if known_length:
        return False
    was_cut_short = checkpoint["step"] == checkpoint["config"]["train"]["max_steps"]
    epochs = config.train.epochs
    return not was_cut_short and epochs is not None and checkpoint["epoch"] + 1 >= epochs
