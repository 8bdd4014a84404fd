"""Crop, resize, flip and normalize a batch of differently sized images in one Triton kernel.

The filter is Pillow's antialiased triangle, so the GPU and CPU paths show a model the same picture.
"""

import torch
import triton
import triton.language as tl

BLOCK = 256


@triton.jit
def _taps(position, window, resized):  # type: ignore[no-untyped-def]
    scale = window.to(tl.float32) / resized.to(tl.float32)
    reach = tl.maximum(scale, 1.0)
    center = (position.to(tl.float32) + 0.5) * scale
    first = tl.floor(center - reach + 0.5).to(tl.int32)
    return first, center, 1.0 / reach, tl.ceil(2.0 * reach).to(tl.int32)


@triton.jit
def _weight(source, center, slope, window):  # type: ignore[no-untyped-def]
    weight = 1.0 - tl.abs((source.to(tl.float32) + 0.5 - center) * slope)
    return tl.where((source >= 0) & (source < window), tl.maximum(weight, 0.0), 0.0)


@triton.jit
def _crop(table, out, gain, bias, SIZE: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    image = tl.program_id(0)
    row = table + image * 11
    pitch = tl.load(row + 1).to(tl.int32)
    pixels = tl.load(row).to(tl.pointer_type(tl.uint8)) + tl.load(row + 3) * pitch + tl.load(row + 2) * 3
    width, height = tl.load(row + 4).to(tl.int32), tl.load(row + 5).to(tl.int32)

    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.where(tl.load(row + 10) != 0, SIZE - 1 - at % SIZE, at % SIZE)
    left, center_x, slope_x, columns = _taps(x + tl.load(row + 8).to(tl.int32), width, tl.load(row + 6))
    top, center_y, slope_y, rows = _taps(at // SIZE + tl.load(row + 9).to(tl.int32), height, tl.load(row + 7))

    red = tl.zeros([BLOCK], tl.float32)
    green = tl.zeros([BLOCK], tl.float32)
    blue = tl.zeros([BLOCK], tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    for j in range(rows):
        weight_y = _weight(top + j, center_y, slope_y, height)
        for i in range(columns):
            weight = weight_y * _weight(left + i, center_x, slope_x, width)
            source = pixels + (top + j) * pitch + (left + i) * 3
            red += weight * tl.load(source, weight > 0, 0).to(tl.float32)
            green += weight * tl.load(source + 1, weight > 0, 0).to(tl.float32)
            blue += weight * tl.load(source + 2, weight > 0, 0).to(tl.float32)
            total += weight

    target = out + (image.to(tl.int64) * SIZE * SIZE + at) * 3
    inside = at < SIZE * SIZE
    tl.store(target, red / total * tl.load(gain) + tl.load(bias), inside)
    tl.store(target + 1, green / total * tl.load(gain + 1) + tl.load(bias + 1), inside)
    tl.store(target + 2, blue / total * tl.load(gain + 2) + tl.load(bias + 2), inside)


def crop_batch(
    table: torch.Tensor, size: int, gain: torch.Tensor, bias: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Return `pixel * gain + bias` as a channels-last [N, 3, size, size] batch.

    A row of `table` (int64) is the address of an interleaved RGB image, its bytes per line, and then
    the fields of a `Crop`.
    """
    out = torch.empty((len(table), size, size, 3), dtype=dtype, device=table.device)
    _crop[(len(table), triton.cdiv(size * size, BLOCK))](table, out, gain, bias, size, BLOCK)
    return out.permute(0, 3, 1, 2)
