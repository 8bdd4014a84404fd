"""Makes a function that launches a kernel into an operator, which torch.compile calls without looking inside."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

LIBRARY = torch.library.Library("trainer", "DEF")


def operator(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function allocates its results, and launches its kernel only if `launches`, a keyword that callers omit.

    torch.library.custom_op does the same, and takes several times as long for each call.
    """

    def run(first: Tensor, *others: Any) -> Any:
        with torch.cuda.device_of(first):  # Triton launches on the current device.
            return function(first, *others, launches=True)

    name = function.__name__
    schema = torch.library.infer_schema(function, mutates_args=()).replace(", *, bool launches", "")
    LIBRARY.define(name + schema)
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"trainer::{name}", partial(function, launches=False), lib=LIBRARY)
    return getattr(torch.ops.trainer, name).default


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def empty_channels_last(like: Tensor) -> Tensor:
    return torch.empty_like(like, memory_format=torch.channels_last)
