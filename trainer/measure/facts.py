"""Reads a rank's facts off the running process."""

import os
import socket
from typing import Any

import torch
from torch import nn

from trainer.hardware.cpu import read_cpu
from trainer.hardware.gpu import Gpu
from trainer.hardware.launch import read_launch
from trainer.measure.records import RankFacts


def read_rank_facts(gpus: list[Gpu], model: nn.Module | None, cores: int | None) -> RankFacts:
    cpu = read_cpu()
    return RankFacts(
        host=socket.gethostname(),
        devices=[gpu.name for gpu in gpus],
        capability=gpus[0].capability[0] + gpus[0].capability[1] / 10 if gpus else None,
        cores=cores or cpu.usable()[0],
        quota=cpu.quota,
        local_ranks=read_launch().local_size,
        gradient_bytes=sum(p.nbytes for p in model.parameters() if p.requires_grad) if model else 0,
    )


def refresh_switches(facts: RankFacts) -> None:
    """The global switches, read from within the loop: any import or recipe may have flipped them."""
    facts.threads = torch.get_num_threads()
    facts.cudnn_benchmark = bool(facts.devices) and torch.backends.cudnn.benchmark
    backends: Any = torch.backends
    backend = backends.cudnn.conv if facts.convolutions else backends.cuda.matmul
    facts.tf32 = backend.fp32_precision == "tf32"
    modes = {
        "anomaly detection": torch.is_anomaly_enabled(),
        "CUDA_LAUNCH_BLOCKING": bool(facts.devices) and os.environ.get("CUDA_LAUNCH_BLOCKING", "0") not in ("", "0"),
    }
    facts.debug_modes = [name for name, on in modes.items() if on]
