"""Picks the CPU or the GPU path, and the cache, for an ImageFolder."""

import torch

from trainer.data.order import Order
from trainer.data.sources import Source
from trainer.images.bad_files import BadFiles
from trainer.images.cache import GpuCache, HostCache
from trainer.images.cpu_source import CpuImageSource, ImageFormat
from trainer.images.dataset import ImageFolder
from trainer.plan.whole import Plan

# On a GPU the first convolution would cast to the 16-bit type anyway.
_GPU_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def image_source(dataset: ImageFolder, order: Order, plan: Plan, device: torch.device, bad: BadFiles) -> Source:
    precision, cache = plan.speed.precision.value, plan.cache.value
    dtype = torch.float64 if precision == "fp64" else torch.float32
    if device.type == "cuda":
        dtype = _GPU_DTYPES.get(precision, dtype)
    form = ImageFormat(device, dtype, plan.speed.channels_last.value)
    if plan.decode.value == "cpu":
        host = HostCache(f"training={order.training}", len(dataset), dataset.decoded_bytes()) if cache else None
        return CpuImageSource(dataset, order.seed, form, bad, host)
    from trainer.images.gpu_source import GpuImageSource  # Imports Triton, which CPU builds lack.

    return GpuImageSource(
        dataset, order.seed, form, bad, GpuCache(len(dataset), dataset.decoded_bytes(), device) if cache else None
    )
