# mypy: allow-untyped-defs
"""Max-pooling over 3x3 windows with stride 2 and padding 1, in channels_last.

Forward keeps one byte for each output: the place of the maximum in its window. In backward, the 2x2 inputs that start
at a window's centre lie in only four windows, so each gradient is read four times and not nine.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.speedups.rewrites.operators import channels_last, operator

BLOCK = 1024  # outputs for each program

kernel = triton.jit(do_not_specialize=["pixels", "height", "width", "eighths"])


@triton.jit
def _locate(pixels, height, width, eighths, BLOCK: tl.constexpr):
    """This program's outputs, in rows of eight channels: their offsets, their image, y, x and channels."""
    vectors = tl.program_id(0) * (BLOCK // 8) + tl.arange(0, BLOCK // 8)[:, None]
    lanes = tl.arange(0, 8)[None, :]
    pixel = vectors // eighths
    line = pixel // tl.cdiv(width, 2)
    image = (line // tl.cdiv(height, 2)).to(tl.int64)
    channels = vectors % eighths * 8 + lanes
    offsets = vectors.to(tl.int64) * 8 + lanes
    return offsets, pixel < pixels, image, line % tl.cdiv(height, 2), pixel % tl.cdiv(width, 2), channels


@triton.jit
def _input(image, y, x, channels, height, width, eighths):
    offsets = ((image * height + y) * width + x) * (eighths * 8) + channels
    return offsets, (y >= 0) & (y < height) & (x >= 0) & (x < width)


@kernel
def _pool(inputs, outputs, places, pixels, height, width, eighths, BLOCK: tl.constexpr):
    offsets, exists, image, y, x, channels = _locate(pixels, height, width, eighths, BLOCK)
    best = tl.full((BLOCK // 8, 8), float("-inf"), tl.float32)
    place = tl.full((BLOCK // 8, 8), 4, tl.int32)  # The centre is never padding.
    for number in tl.static_range(9):
        row = 2 * y - 1 + number // 3
        source, is_inside = _input(image, row, 2 * x - 1 + number % 3, channels, height, width, eighths)
        values = tl.load(inputs + source, exists & is_inside, float("-inf")).to(tl.float32)
        wins = (values > best) | (values != values)  # As in torch, the first maximum wins, and so does a NaN.
        best = tl.where(wins, values, best)
        place = tl.where(wins, number, place)
    tl.store(outputs + offsets, best, exists)
    tl.store(places + offsets, place.to(tl.int8), exists)


@triton.jit
def _window(gradients, places, offsets, exists):
    return tl.load(gradients + offsets, exists, 0.0).to(tl.float32), tl.load(places + offsets, exists, 0)


@kernel
def _pool_gradient(gradients, places, results, pixels, height, width, eighths, BLOCK: tl.constexpr):
    offsets, exists, image, y, x, channels = _locate(pixels, height, width, eighths, BLOCK)
    has_right = exists & (x + 1 < tl.cdiv(width, 2))
    has_below = exists & (y + 1 < tl.cdiv(height, 2))
    to_right = eighths * 8
    to_below = tl.cdiv(width, 2) * to_right
    own, own_place = _window(gradients, places, offsets, exists)
    right, right_place = _window(gradients, places, offsets + to_right, has_right)
    below, below_place = _window(gradients, places, offsets + to_below, has_below)
    corner, corner_place = _window(gradients, places, offsets + to_below + to_right, has_right & has_below)
    for down in tl.static_range(2):
        for across in tl.static_range(2):
            total = tl.where(own_place == 4 + 3 * down + across, own, 0.0)
            if across:
                total += tl.where(right_place == 3 + 3 * down, right, 0.0)
            if down:
                total += tl.where(below_place == 1 + across, below, 0.0)
            if down and across:
                total += tl.where(corner_place == 0, corner, 0.0)
            target, is_inside = _input(image, 2 * y + down, 2 * x + across, channels, height, width, eighths)
            tl.store(results + target, total, exists & is_inside)


@operator
def max_pool_forward(x: Tensor, *, launches: bool) -> tuple[Tensor, Tensor]:
    output = _empty(x, (x.shape[2] + 1) // 2, (x.shape[3] + 1) // 2)
    places = torch.empty_like(output, dtype=torch.int8)
    if launches:
        _launch(_pool, x, output, channels_last(x), output, places)
    return output, places


@operator
def max_pool_backward(gradient: Tensor, places: Tensor, height: int, width: int, *, launches: bool) -> Tensor:
    result = _empty(gradient, height, width)
    if launches:
        _launch(_pool_gradient, result, gradient, channels_last(gradient), channels_last(places), result)
    return result


def _empty(like: Tensor, height: int, width: int) -> Tensor:
    shape = (*like.shape[:2], height, width)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def _launch(function: Any, large: Tensor, small: Tensor, *tensors: Tensor) -> None:
    _, channels, height, width = large.shape
    grid = (triton.cdiv(small.numel(), BLOCK),)
    function[grid](*tensors, small.numel() // channels, height, width, channels // 8, BLOCK)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        output, places = max_pool_forward(x)
        ctx.save_for_backward(places)
        ctx.sides = x.shape[2:]
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return max_pool_backward(channels_last(gradients[0]), *ctx.saved_tensors, *ctx.sides)


def max_pool(x: Tensor) -> Tensor:
    return _MaxPool.apply(x)
