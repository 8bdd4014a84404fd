# mypy: allow-untyped-defs
"""A transformer's residual addition and the LayerNorm after it, with one pass over memory in each direction.

The residual and the sum have 32 bits. The branch and the norm's output have the type of the linear layers beside them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.speedups.rewrites.operators import operator
from trainer.speedups.rewrites.tiles import STAGES, Matrix, kernel, load_row, place, store_sums, tile

MOST_CHANNELS = 2048
MOST_COPIES = 3  # for a query, a key and a value
# Values in a tile, which is never less than a row. These were the fastest on an H200.
FORWARD_TILE = 2048
BACKWARD_TILE = 1024


def add_norm(
    residual: Tensor,
    branch: Tensor,
    branch_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    copies: int,
) -> tuple[Tensor, ...]:
    """residual + branch + branch_bias, and copies of its LayerNorm, whose gradients backward adds as it reads them."""
    return _AddNorm.apply(residual, branch, branch_bias, weight, bias, eps, copies)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        residual, branch, branch_bias, weight, bias, eps, copies = arguments
        total, output, statistics = add_norm_forward(residual, branch, branch_bias, weight, bias, eps)
        ctx.save_for_backward(total, statistics, weight)
        return (total, output, *(output.view_as(output) for _ in range(copies - 1)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        missing = [None] * (1 + MOST_COPIES - len(gradients))
        of_residual, of_branch, sums = add_norm_backward(*ctx.saved_tensors, *gradients, *missing)
        found = (of_residual, of_branch, *(parts.sum(1) for parts in sums), None, None)
        return tuple(gradient if needed else None for gradient, needed in zip(found, ctx.needs_input_grad, strict=True))


class WholeRows(Matrix):
    """Its tiles span all the channels, over which a LayerNorm sums."""

    @property
    def columns(self) -> int:
        return 1 << (self.channels - 1).bit_length()

    @property
    def parts(self) -> int:
        """Backward reads up to five tensors ahead, so fewer of its programs fit on a multiprocessor."""
        return super().parts // 2


@operator
def add_norm_forward(
    residual: Tensor,
    branch: Tensor,
    branch_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    *,
    launches: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The sum, its LayerNorm, and each row's mean and inverse standard deviation."""
    matrix = WholeRows.of(residual, -1)
    total = residual.new_empty(residual.shape)
    output = branch.new_empty(branch.shape)
    statistics = matrix.empty(matrix.rows, 2)
    if launches:
        inputs = _contiguous(residual, branch, branch_bias, weight, bias)
        matrix.map(_add_layer_norm, max(FORWARD_TILE, matrix.columns), *inputs, eps, total, output, statistics)
    return total, output, statistics


@operator
def add_norm_backward(
    total: Tensor,
    statistics: Tensor,
    weight: Tensor,
    of_total: Tensor,
    first: Tensor,
    second: Tensor | None,
    third: Tensor | None,
    *,
    launches: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the residual and the branch, and in parts those of the branch's bias, the weight and the bias.

    `first`, `second` and `third` are the gradients of the output's copies.
    """
    matrix = WholeRows.of(total, -1)
    of_residual = total.new_empty(total.shape)
    of_branch = first.new_empty(total.shape)
    sums = matrix.empty(3, matrix.channels, matrix.parts)
    if launches:
        inputs = _contiguous(total, statistics, weight, of_total, first, second, third)
        matrix.sum(_add_layer_norm_gradients, max(BACKWARD_TILE, matrix.columns), *inputs, of_residual, of_branch, sums)
    return of_residual, of_branch, sums


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


@triton.jit
def _row_means(values, eighths):
    return tl.sum(values, 1, keep_dims=True) / (eighths * 8)


@triton.jit
def _row_statistics(statistics, number, rows, ROWS: tl.constexpr):
    """Where the means of a tile's rows are, each followed by the inverse deviation, and which of them exist."""
    row = number * ROWS + tl.arange(0, ROWS)[:, None]
    return statistics + 2 * row, row < rows


@kernel
def _add_layer_norm(
    residual, branch, branch_bias, weight, bias, eps, total, output, statistics,
    rows, eighths, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    channels, number, _ = place(eighths, COLUMNS)
    offsets, exists = tile(number, channels, rows, eighths, ROWS)
    added = tl.load(branch + offsets, exists, 0.0).to(tl.float32)
    if branch_bias is not None:
        added += load_row(branch_bias, 0, channels, eighths)
    values = tl.load(residual + offsets, exists, 0.0) + added
    tl.store(total + offsets, values, exists)

    mean = _row_means(values, eighths)
    centred = tl.where(exists, values - mean, 0.0)
    inverse_deviation = tl.rsqrt(_row_means(centred * centred, eighths) + eps)
    result = centred * inverse_deviation * load_row(weight, 0, channels, eighths)
    if bias is not None:
        result += load_row(bias, 0, channels, eighths)
    tl.store(output + offsets, result, exists)

    of_rows, row_exists = _row_statistics(statistics, number, rows, ROWS)
    tl.store(of_rows, mean, row_exists)
    tl.store(of_rows + 1, inverse_deviation, row_exists)


@kernel
def _add_layer_norm_gradients(
    total, statistics, weight, of_total, first, second, third, of_residual, of_branch, sums,
    rows, eighths, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    channels, part, parts = place(eighths, COLUMNS)
    scale = load_row(weight, 0, channels, eighths)
    of_branch_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    of_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    of_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for number in tl.range(part, tl.cdiv(rows, ROWS), parts, num_stages=STAGES):
        offsets, exists = tile(number, channels, rows, eighths, ROWS)
        gradient = tl.load(first + offsets, exists, 0.0).to(tl.float32)
        if second is not None:
            gradient += tl.load(second + offsets, exists, 0.0).to(tl.float32)
        if third is not None:
            gradient += tl.load(third + offsets, exists, 0.0).to(tl.float32)
        of_rows, row_exists = _row_statistics(statistics, number, rows, ROWS)
        mean = tl.load(of_rows, row_exists, 0.0)
        inverse_deviation = tl.load(of_rows + 1, row_exists, 0.0)
        normalized = (tl.load(total + offsets, exists, 0.0) - mean) * inverse_deviation

        scaled = gradient * scale
        correction = _row_means(scaled, eighths) + normalized * _row_means(scaled * normalized, eighths)
        result = tl.load(of_total + offsets, exists, 0.0) + (scaled - correction) * inverse_deviation
        tl.store(of_residual + offsets, result, exists)
        tl.store(of_branch + offsets, result, exists)
        of_branch_bias += result
        of_weight += gradient * normalized
        of_bias += gradient
    store_sums(sums, 0, of_branch_bias, channels, part, parts, eighths)
    store_sums(sums, 1, of_weight, channels, part, parts, eighths)
    store_sums(sums, 2, of_bias, channels, part, parts, eighths)
