"""What a process shows of a user's own loop, which has no config: its name, its ranks and its GPUs."""

import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DataParallel

from trainer.hardware.gpu import count_gpus
from trainer.hardware.gpu_problems import why_cuda_is_unavailable
from trainer.monitor.measure.records import RunFacts


def script_name() -> str:
    """What a run is called by default: "train" for train.py."""
    return Path(sys.argv[0]).stem.lstrip("-_") or "script"


def rank_and_world_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def devices_of(model: nn.Module | None) -> list[int]:
    """The GPUs that a user's loop trains on: one at most, except under DataParallel."""
    if isinstance(model, DataParallel) and model.device_ids:
        return list(model.device_ids)
    if model is not None:
        return [parameter.device.index for parameter in model.parameters() if parameter.is_cuda][:1]
    return [torch.cuda.current_device()] if torch.cuda.is_initialized() else []


def describe_script(model: nn.Module | None, world_size: int, devices: Sequence[int], steps: int | None) -> RunFacts:
    """The facts of such a run. `steps` is its length, if that is known."""
    problem = why_cuda_is_unavailable()
    if world_size > 1:
        strategy = "ddp"
    elif len(devices) > 1:
        strategy = "dp"
    else:
        strategy = "single"
    # Other ranks may have the other GPUs. And with neither a model nor a device, it isn't known what the loop uses.
    knows_all_in_use = world_size == 1 and (bool(devices) or model is not None)
    return RunFacts(
        name=script_name(),
        strategy=strategy,
        world_size=world_size,
        total_steps=steps,
        idle_gpus=[index for index in range(count_gpus()) if knows_all_in_use and index not in devices],
        gpu_problem=problem.cause if problem else None,
        gpu_cure=problem.cure if problem else None,
    )
