"""The GPUs that torch can use, and why it can't use the others."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainer.hardware.cpu import read_text


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    memory: int
    uuid: str = ""
    numa_node: int | None = None


def read_gpus() -> tuple[Gpu, ...]:
    return tuple(read_gpu(index) for index in range(torch.cuda.device_count())) if torch.cuda.is_available() else ()


def read_gpu(index: int) -> Gpu:
    card: Any = torch.cuda.get_device_properties(index)
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    node = read_text(Path("/sys/bus/pci/devices", address, "numa_node"))
    return Gpu(
        card.name,
        (card.major, card.minor),
        card.total_memory,
        f"GPU-{card.uuid}",
        int(node) if node.isdigit() else None,
    )


def why_gpus_are_unusable() -> str | None:
    """A sentence when the driver has cards and torch has none, unless the user hid them."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        import pynvml

        pynvml.nvmlInit()
        cards, driver = pynvml.nvmlDeviceGetCount(), pynvml.nvmlSystemGetCudaDriverVersion()
    except Exception:
        return None
    if not cards:
        return None
    if torch.version.cuda is None:
        return f"The host has {cards} GPU(s), but torch {torch.__version__} is a CPU-only build."
    if driver // 1000 >= int(torch.version.cuda.partition(".")[0]) and "CUDA_VISIBLE_DEVICES" in os.environ:
        chosen = os.environ["CUDA_VISIBLE_DEVICES"]
        return f"The host has {cards} GPU(s), but CUDA_VISIBLE_DEVICES={chosen} leaves torch none that it can open."
    return (
        f"The host has {cards} GPU(s), but torch can't open them: it was built for CUDA {torch.version.cuda}, "
        f"and the driver supports up to CUDA {driver // 1000}.{driver % 1000 // 10}."
    )
