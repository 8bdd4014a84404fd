# mypy: allow-untyped-defs
"""gelu(linear(x)), with a backward that sums the bias's gradient in the pass that computes the input's."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from trainer.speedups.rewrites.operators import operator
from trainer.speedups.rewrites.tiles import STAGES, Matrix, kernel, place, store_sums, tile

TILE = 2048  # values


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _Gelu.apply(functional.linear(x, weight, bias.detach()), bias)


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        """`x` includes the bias already."""
        ctx.save_for_backward(x)
        return gelu_forward(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        return gelu_backward(gradients[0].contiguous(), *ctx.saved_tensors)


@operator
def gelu_forward(x: Tensor, *, launches: bool) -> Tensor:
    output = x.new_empty(x.shape)
    if launches:
        Matrix.of(x, -1).map(_gelu, TILE, x.contiguous(), output)
    return output


@operator
def gelu_backward(gradient: Tensor, x: Tensor, *, launches: bool) -> tuple[Tensor, Tensor]:
    matrix = Matrix.of(x, -1)
    of_x = x.new_empty(x.shape)
    sums = matrix.empty(matrix.channels, matrix.parts)
    if launches:
        matrix.sum(_gelu_gradient, TILE, gradient.contiguous(), x.contiguous(), of_x, sums)
    return of_x, sums.sum(1)


@triton.jit
def _normal(x):
    """The normal distribution's CDF and density. With erf, arithmetic and not memory would set the speed.

    This is formula 26.2.17 of Abramowitz and Stegun, whose error is under 7.5e-8.
    """
    density = 0.3989422804 * tl.exp2(-0.7213475204 * x * x)
    t = 1 / (1 + 0.2316419 * tl.abs(x))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return tl.where(x < 0, tail, 1 - tail), density


@kernel
def _gelu(x, output, rows, eighths, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    channels, number, _ = place(eighths, COLUMNS)
    offsets, exists = tile(number, channels, rows, eighths, ROWS)
    values = tl.load(x + offsets, exists).to(tl.float32)
    cdf, _density = _normal(values)
    tl.store(output + offsets, values * cdf, exists)


@kernel
def _gelu_gradient(gradient, x, output, sums, rows, eighths, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    channels, part, parts = place(eighths, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for number in tl.range(part, tl.cdiv(rows, ROWS), parts, num_stages=STAGES):
        offsets, exists = tile(number, channels, rows, eighths, ROWS)
        values = tl.load(x + offsets, exists, 0.0).to(tl.float32)
        cdf, density = _normal(values)
        result = tl.load(gradient + offsets, exists, 0.0).to(tl.float32) * (cdf + values * density)
        tl.store(output + offsets, result, exists)
        total += result
    store_sums(sums, 0, total, channels, part, parts, eighths)
