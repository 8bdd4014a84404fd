"""Sharded checkpoints. The ranks write their parts to a shards-* folder, with torch.distributed.checkpoint.

Only then is last.pt or best.pt written. It holds all the rest, and a meta tensor in place of each sharded one.
"""

import re
import secrets
import shutil
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainer import torch_compat
from trainer.checkpoint.finiteness import Finiteness
from trainer.data.trees import is_sharded, map_tensors
from trainer.distributed.group import TIMEOUT, Group
from trainer.messages import UserError, notice

SHARDED_FORMAT = 3
SHARDS_NAME = r"shards-\d{9,}-[0-9a-f]{6}"
SHARED_SECONDS = 65.0  # NFS may take a minute to show another node's file.
Place = tuple[Any, ...]  # the keys that lead to a tensor, such as ("model", "fc.weight")


class ShardWriter:
    """Every rank has one, and writes its parts in the background."""

    def __init__(self, folder: Path, group: Group, finiteness: Finiteness) -> None:
        self._folder = folder
        self._group = group
        self._finiteness = finiteness
        # Its own, since the writing threads talk to each other while the training threads do.
        self._process_group: Any = dist.new_group(backend="gloo", timeout=TIMEOUT)
        self._pending: Any = None
        # torch 2.8 warns of its own writer's code.
        warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="torch.distributed.checkpoint")
        _require_shared(folder.parent, group)

    def first_non_finite(self, checkpoint: dict[str, Any]) -> str | None:
        """The name of a weight that isn't finite on some rank."""
        own = self._finiteness.first_non_finite(map_tensors(torch_compat.local_part, checkpoint["model"]))
        return next(filter(None, self._group.gather(own)), None)

    def start(self, checkpoint: dict[str, Any]) -> tuple[dict[str, Any], Future[Any]]:
        """Returns what goes into the .pt file, and the write that has to end before that."""
        import torch.distributed.checkpoint as dcp  # It is slow to import.

        self.wait()
        name = self._group.broadcast(f"shards-{checkpoint['step']:09d}-{secrets.token_hex(3)}")
        rest = map_tensors(lambda tensor: tensor, checkpoint)  # Its dicts are the optimizers' own.
        parts = {}
        for place, holder in _places(rest):
            tensor = holder[place[-1]]
            if is_sharded(tensor):
                # A GPU's tensors are copied to the host before async_save returns.
                parts[_key(place)] = tensor if tensor.is_cuda else tensor.clone()
                holder[place[-1]] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        # With copy-ahead, torch's thread would open a context on GPU 0, whatever this rank's device is.
        files = dcp.FileSystemWriter(self._folder / name, per_thread_copy_ahead=0)
        self._pending = dcp.async_save(parts, storage_writer=files, process_group=self._process_group)
        return rest | {"format": SHARDED_FORMAT, "shards": name}, self._pending

    def wait(self) -> None:
        """Until this rank's write has ended. It is rank 0 that reports a failure."""
        if self._pending:
            self._pending.exception()


def _require_shared(run_folder: Path, group: Group) -> None:
    """Otherwise each node would keep its own shards, and no checkpoint could be read."""
    token = run_folder / group.broadcast(f".shared-{secrets.token_hex(4)}")
    if group.rank == 0:
        token.touch()
    group.barrier()
    deadline = time.monotonic() + SHARED_SECONDS
    while not token.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    sees_it = group.gather(token.exists())
    if group.rank == 0:
        token.unlink()
    if not all(sees_it):
        raise UserError(
            f"Rank {sees_it.index(False)} doesn't see rank 0's files in {run_folder}, and under FSDP all ranks write "
            "a checkpoint together. Set run.dir to a folder that all nodes share."
        )


def require_written(write: Future[Any]) -> None:
    """Wait for all ranks' parts, and raise OSError if some rank couldn't write its own."""
    error = write.exception()
    if error:
        causes = [cause for cause, _ in getattr(error, "failures", {}).values()]
        raise OSError(None, f"{(causes or [error])[0]}, in writing its shards")


def remove_unused_shards(folder: Path) -> None:
    """Delete the shards-* folders that no .pt file there names, which also spares those of a user's copy."""
    named = set()
    for path in folder.glob("*.pt"):
        try:
            content = torch.load(path, "meta", weights_only=True)
        except Exception:  # It might name any of them.
            notice(f"WARNING: old shards aren't deleted while {path} can't be read. Move it elsewhere.")
            return
        named.add(content.get("shards") if isinstance(content, dict) else None)
    for path in folder.glob("shards-*"):
        if re.fullmatch(SHARDS_NAME, path.name) and path.name not in named:
            with suppress(OSError):
                shutil.rmtree(path)


def check_shards(folder: Path) -> None:
    """Raise an error if a file is missing or cut short."""
    import torch.distributed.checkpoint as dcp

    for part in dcp.FileSystemReader(folder).read_metadata().storage_data.values():
        if (folder / part.relative_path).stat().st_size < part.offset + part.length:
            raise ValueError(f"{part.relative_path} is cut short")


def fill_in(checkpoint: dict[str, Any], live: dict[Place, torch.Tensor]) -> None:
    """Give each of the checkpoint's tensors its data: this rank's part if its `live` one is sharded, or else all.

    An optimizer's state goes by its parameter, which is under ("optimizers", number, "state", index).
    """
    folder = checkpoint.pop("shards", None)
    to_read = {}
    for place, holder in _places(checkpoint):
        saved = holder[place[-1]]
        model: Any = live.get(place, live.get(place[:-1]))
        if is_sharded(model) and model.shape == saved.shape:
            holder[place[-1]] = _own_part(saved, model)
        elif saved.is_meta and folder:
            holder[place[-1]] = torch.empty(saved.shape, dtype=saved.dtype)
        if saved.is_meta and folder:
            to_read[_key(place)] = holder[place[-1]]
    if to_read:
        import torch.distributed.checkpoint as dcp

        with warnings.catch_warnings(action="ignore"):  # that it reads in one process
            dcp.load(to_read, checkpoint_id=folder, no_dist=True)


def _own_part(saved: torch.Tensor, like: Any) -> torch.Tensor:
    from torch.distributed.tensor import distribute_tensor

    if saved.is_meta:
        return torch.empty_like(like, dtype=saved.dtype)
    return distribute_tensor(saved, like.device_mesh, like.placements, src_data_rank=None)


def _places(checkpoint: dict[str, Any]) -> Iterator[tuple[Place, dict[Any, Any]]]:
    """Each tensor that can be sharded: its place, and the dict that holds it."""
    holders: dict[Place, Any] = {(key,): checkpoint.get(key, {}) for key in ("model", "ema")}
    for number, optimizer in enumerate(checkpoint.get("optimizers", ())):
        holders |= {("optimizers", number, "state", index): state for index, state in optimizer["state"].items()}
    for place, holder in holders.items():
        if isinstance(holder, dict):
            yield from (((*place, name), holder) for name in holder if isinstance(holder[name], torch.Tensor))


def _key(place: Place) -> str:
    return ".".join(map(str, place))
