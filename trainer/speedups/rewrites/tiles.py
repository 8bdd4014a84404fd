# mypy: allow-untyped-defs
"""What the kernels share that see a tensor as a matrix, with a column for each channel.

A program works on tiles of ROWS x COLUMNS. The number of channels is passed in eighths, which tells Triton that a row
can be read in vectors of eight.
"""

from functools import cache
from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

WARPS = 4
# Of the kernels that sum over the rows:
PROGRAMS = 4  # for each multiprocessor
MOST_PARTS = 1024
STAGES = tl.constexpr(4)  # tiles that a program reads ahead

# Triton would otherwise compile each kernel again for sizes that are multiples of 16.
kernel = triton.jit(do_not_specialize=["rows", "eighths"])


def suits_kernels(tensor: Tensor, channel_dim: int) -> bool:
    """Whether they can take it, and it has a backward pass, in which most of their gain lies."""
    channels = tensor.shape[channel_dim]
    return (
        (tensor.is_cuda or triton.knobs.runtime.interpret)
        and tensor.requires_grad
        and tensor.dtype in (torch.bfloat16, torch.float16, torch.float32)
        and isinstance(channels, int)  # and not symbolic
        and channels % 8 == 0
        and tensor.numel() > 0
    )


class Matrix(NamedTuple):
    rows: int
    channels: int
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor, channel_dim: int) -> Self:
        channels = tensor.shape[channel_dim]
        return cls(tensor.numel() // channels, channels, tensor.device)

    @property
    def columns(self) -> int:
        """In a tile."""
        return 64 if self.channels % 128 else 128

    @property
    def strips(self) -> int:
        """Tiles in a row."""
        return (self.channels + self.columns - 1) // self.columns

    @property
    def parts(self) -> int:
        """How many programs share the sum of each channel. They all fit on the GPU at once."""
        return max(1, min(PROGRAMS * _multiprocessors(self.device), MOST_PARTS) // self.strips)

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def map(self, function: Any, tile_size: int, *arguments: Any) -> None:
        """Launch a kernel with a program for each tile of `tile_size` values."""
        tile_rows = tile_size // self.columns
        self._launch(function, (self.rows + tile_rows - 1) // tile_rows, tile_rows, arguments)

    def sum(self, function: Any, tile_size: int, *arguments: Any) -> None:
        """Launch a kernel in which each program goes through many tiles."""
        self._launch(function, self.parts, tile_size // self.columns, arguments)

    def _launch(self, function: Any, programs_a_strip: int, tile_rows: int, arguments: tuple[Any, ...]) -> None:
        sizes = (self.rows, self.channels // 8, tile_rows, self.columns)
        function[(programs_a_strip * self.strips,)](*arguments, *sizes, num_warps=WARPS)


@cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


@triton.jit
def place(eighths, COLUMNS: tl.constexpr):
    """This program's channels, and its number and their count among the programs that have the same channels."""
    strips = tl.cdiv(eighths * 8, COLUMNS)
    channels = tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS)
    return channels, tl.program_id(0) // strips, tl.num_programs(0) // strips


@triton.jit
def tile(number, channels, rows, eighths, ROWS: tl.constexpr):
    """The offsets of a tile's values, and which of them exist."""
    row = number * ROWS + tl.arange(0, ROWS)
    offsets = row.to(tl.int64)[:, None] * (eighths * 8) + channels[None, :]
    return offsets, (row < rows)[:, None] & (channels < eighths * 8)[None, :]


@triton.jit
def load_row(table, row, channels, eighths):
    return tl.load(table + row * eighths * 8 + channels, channels < eighths * 8, 0.0).to(tl.float32)[None, :]


@triton.jit
def store_sums(sums, row, values, channels, part, parts, eighths):
    """Into [row, channel, part]. Adding the parts up later, and not atomically, gives the same bits in every run."""
    tl.store(sums + (row * eighths * 8 + channels) * parts + part, tl.sum(values, 0), channels < eighths * 8)
