"""`train.init_from`: a new run takes its first weights from another run's checkpoint."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.checkpoint.reader import find_checkpoint, load_checkpoint
from trainer.distributed.group import Group
from trainer.messages import UserError, first_few, notice
from trainer.paths import refuse_url_to_read


def start_from(source: str, model: nn.Module, metadata: dict[str, Any], group: Group) -> None:
    """Load the weights that fit by name and shape, and say which don't. Only rank 0 needs the file."""
    refuse_url_to_read(source)
    found = None
    if group.rank == 0:
        path = find_checkpoint(Path(source).expanduser())
        checkpoint = load_checkpoint(path)
        found = (f"{path}, step {checkpoint['step']:,}", checkpoint["model"], checkpoint["metadata"])
    shared = group.broadcast(found)
    assert shared
    origin, weights, their_metadata = shared

    own = model.state_dict()
    fitting = {name: value for name, value in weights.items() if name in own and _shape(value) == _shape(own[name])}
    fresh = [name for name in own if name not in fitting]
    unused = [name for name in weights if name not in own]
    if 2 * len(fitting) < min(len(own), len(weights)):
        raise UserError(
            f"train.init_from: only {len(fitting)} of the model's {len(own)} tensors are in {origin} with the same "
            f"name and shape, and {first_few(fresh)} aren't. Use a run of the same architecture."
        )
    model.load_state_dict(own | fitting)

    notice(f"Starting from the weights of {origin}.")
    if fresh:
        notice(f"These start anew, since that checkpoint lacks them or has other shapes: {first_few(fresh)}.")
    if unused:
        notice(f"The model has no place for that checkpoint's {first_few(unused)}.")
    changed = [name for name, value in their_metadata.items() if metadata.get(name, value) != value]
    if changed and not fresh:
        notice(
            f"The data's {first_few(changed)} differ from that run's, and all its weights are kept, "
            "the last layer's too."
        )


def _shape(value: Any) -> torch.Size | None:
    return value.shape if isinstance(value, torch.Tensor) else None
