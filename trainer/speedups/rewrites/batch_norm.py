"""relu(batch_norm(x) + shortcut) in training, and its gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.speedups.rewrites import batch_norm_kernels as kernels
from trainer.speedups.rewrites.operators import channels_last, empty_channels_last, operator
from trainer.speedups.rewrites.tiles import MOST_PARTS, Matrix

# Values in a tile. These were the fastest on an H200.
SUMMING_TILE = 2048
MAPPING_TILE = 1024


class Norm(NamedTuple):
    """A BatchNorm that has its batch's statistics, and has yet to be applied."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    statistics: Tensor


def measure(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    momentum: float,
    eps: float,
) -> Norm:
    """Takes the batch's statistics, and updates the running ones."""
    statistics = batch_statistics(x.detach(), weight.detach(), bias.detach(), eps)
    if running_mean is not None and running_var is not None:
        count = x.numel() // x.shape[1]
        unbiased = statistics[kernels.VARIANCE.value] * count / (count - 1)
        running_mean.copy_(running_mean * (1 - momentum) + statistics[kernels.MEAN.value] * momentum)
        running_var.copy_(running_var * (1 - momentum) + unbiased * momentum)
    return Norm(x, weight, bias, statistics)


def norm_relu(norm: Norm) -> Tensor:
    return _NormRelu.apply(*norm)


def norm_add_relu(norm: Norm, shortcut: Tensor | Norm, copies: int) -> tuple[Tensor, ...]:
    """The output, once or twice. If two layers each use their own, backward adds their gradients as it reads them."""
    shortcut_fields = shortcut if isinstance(shortcut, Norm) else (shortcut, None, None, None)
    return _NormAddRelu.apply(copies, *norm, *shortcut_fields)


class _NormRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *fields: Tensor) -> Tensor:
        norm = Norm(*fields)
        ctx.save_for_backward(norm.x, norm.statistics)
        output, _ = normalize(norm.x, norm.statistics, None, None)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        *of_norm, _ = norm_gradients(channels_last(gradients[0]), None, None, *ctx.saved_tensors, True)
        return (*of_norm, None)


class _NormAddRelu(torch.autograd.Function):
    """It takes the fields of two Norms. A shortcut with no BatchNorm has only its `x`."""

    @staticmethod
    def forward(ctx: Any, copies: int, *fields: Tensor) -> tuple[Tensor, ...]:
        norm = Norm(*fields[:4])
        shortcut = Norm(*fields[4:])
        output, bits = normalize(norm.x, norm.statistics, shortcut.x, shortcut.statistics)
        of_shortcut = () if shortcut.statistics is None else (shortcut.x, shortcut.statistics)
        ctx.save_for_backward(bits, norm.x, norm.statistics, *of_shortcut)
        return (output,) if copies == 1 else (output, output.view_as(output))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        bits, x, statistics, *shortcut = ctx.saved_tensors
        second = channels_last(gradients[1]) if len(gradients) > 1 else None
        *of_norm, masked = norm_gradients(channels_last(gradients[0]), second, bits, x, statistics, False)
        of_shortcut = [masked, None, None]
        if shortcut:
            *of_shortcut, _ = norm_gradients(masked, None, None, *shortcut, False)
        return (None, *of_norm, None, *of_shortcut, None)


@operator
def batch_statistics(x: Tensor, weight: Tensor, bias: Tensor, eps: float, *, launches: bool) -> Tensor:
    matrix = Matrix.of(x, 1)
    statistics = matrix.empty(kernels.STATISTICS, matrix.channels)
    if launches:
        x = channels_last(x)
        sums = matrix.empty(2, matrix.channels, matrix.parts)
        matrix.sum(kernels.sum_moments, SUMMING_TILE, x, sums)
        _finish(kernels.finish_moments, matrix, sums, x, weight.contiguous(), bias.contiguous(), eps, statistics)
    return statistics


@operator
def normalize(
    x: Tensor, statistics: Tensor, shortcut: Tensor | None, shortcut_statistics: Tensor | None, *, launches: bool
) -> tuple[Tensor, Tensor]:
    """The output, and ReLU's mask, which is empty without a shortcut."""
    matrix = Matrix.of(x, 1)
    output = empty_channels_last(x)
    bits = x.new_empty(
        0 if shortcut is None else matrix.rows * matrix.strips * (matrix.columns // 8), dtype=torch.uint8
    )
    if launches:
        added = (None if shortcut is None else channels_last(shortcut), shortcut_statistics)
        matrix.map(kernels.normalize, MAPPING_TILE, channels_last(x), statistics, *added, output, bits)
    return output, bits


@operator
def norm_gradients(
    gradient: Tensor,
    second: Tensor | None,
    bits: Tensor | None,
    x: Tensor,
    statistics: Tensor,
    relu: bool,
    *,
    launches: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Those of x, the weight and the bias, and with `bits` that of the shortcut. See `kernels.sum_gradients`."""
    matrix = Matrix.of(x, 1)
    of_x = empty_channels_last(x)
    of_weight = matrix.empty(matrix.channels)
    of_bias = matrix.empty(matrix.channels)
    masked = x.new_empty(0) if bits is None else empty_channels_last(x)
    if launches:
        x = channels_last(x)
        gradient = channels_last(gradient)
        second = None if second is None else channels_last(second)
        sums = matrix.empty(2, matrix.channels, matrix.parts)
        correction = matrix.empty(2, matrix.channels)
        matrix.sum(kernels.sum_gradients, SUMMING_TILE, gradient, second, bits, masked, x, statistics, sums, relu)
        _finish(kernels.finish_gradients, matrix, sums, statistics, of_weight, of_bias, correction)
        gradient = gradient if bits is None else masked
        matrix.map(kernels.input_gradient, MAPPING_TILE, gradient, x, statistics, correction, of_x, relu)
    return of_x, of_weight, of_bias, masked


def _finish(function: Any, matrix: Matrix, *arguments: Any) -> None:
    """Launch a kernel with a program for each channel."""
    function[(matrix.channels,)](*arguments, matrix.rows, matrix.parts, MOST_PARTS)
