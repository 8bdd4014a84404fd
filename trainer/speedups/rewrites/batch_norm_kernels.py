# mypy: allow-untyped-defs
"""BatchNorm's four passes over a channels_last tensor, each of which moves as few bytes as it can.

The kernels that sum go from the tensor's end, which the kernel before has left in the cache, to its start, where the
next one begins.
"""

import triton
import triton.language as tl

from trainer.speedups.rewrites.tiles import STAGES, kernel, load_row, place, store_sums, tile

# The rows of `statistics`, which has a column for each channel. The output is x * SCALE + SHIFT.
MEAN = tl.constexpr(0)
VARIANCE = tl.constexpr(1)
INVERSE_STD = tl.constexpr(2)
SCALE = tl.constexpr(3)
SHIFT = tl.constexpr(4)
STATISTICS = 5
# The rows of `correction`. What reaches x through the statistics is x * SLOPE + OFFSET.
SLOPE = tl.constexpr(0)
OFFSET = tl.constexpr(1)

finishing_kernel = triton.jit(do_not_specialize=["rows", "parts"])


@kernel
def sum_moments(x, sums, rows, eighths, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Sums the differences from the first pixel, and their squares. Squares of x itself could cancel."""
    channels, part, parts = place(eighths, COLUMNS)
    first_pixel = load_row(x, 0, channels, eighths)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    tiles = tl.cdiv(rows, ROWS)
    for count in tl.range(part, tiles, parts, num_stages=STAGES):
        offsets, exists = tile(tiles - 1 - count, channels, rows, eighths, ROWS)
        difference = tl.where(exists, tl.load(x + offsets, exists).to(tl.float32) - first_pixel, 0.0)
        total += difference
        squares += difference * difference
    store_sums(sums, 0, total, channels, part, parts, eighths)
    store_sums(sums, 1, squares, channels, part, parts, eighths)


@triton.jit
def _total(sums, row, parts, MOST_PARTS: tl.constexpr):
    """Of this program's channel."""
    part = tl.arange(0, MOST_PARTS)
    return tl.sum(tl.load(sums + (row * tl.num_programs(0) + tl.program_id(0)) * parts + part, part < parts, 0.0))


@finishing_kernel
def finish_moments(sums, x, weight, bias, eps, statistics, rows, parts, MOST_PARTS: tl.constexpr):
    channel = tl.program_id(0)
    width = tl.num_programs(0)
    from_first_pixel = _total(sums, 0, parts, MOST_PARTS) / rows
    mean = tl.load(x + channel).to(tl.float32) + from_first_pixel
    variance = _total(sums, 1, parts, MOST_PARTS) / rows - from_first_pixel * from_first_pixel
    variance = tl.where(variance < 0, 0.0, variance)
    inverse_std = tl.rsqrt(variance + eps)
    scale = tl.load(weight + channel) * inverse_std
    tl.store(statistics + MEAN * width + channel, mean)
    tl.store(statistics + VARIANCE * width + channel, variance)
    tl.store(statistics + INVERSE_STD * width + channel, inverse_std)
    tl.store(statistics + SCALE * width + channel, scale)
    tl.store(statistics + SHIFT * width + channel, tl.load(bias + channel) - mean * scale)


@triton.jit
def _normalized(values, statistics, channels, eighths):
    return values * load_row(statistics, SCALE, channels, eighths) + load_row(statistics, SHIFT, channels, eighths)


@triton.jit
def _bit_offsets(number, rows, eighths, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Where a tile's ReLU mask is, at one bit a value. Each tile's bytes lie together."""
    strip = tl.program_id(0) % tl.cdiv(eighths * 8, COLUMNS)
    row = number * ROWS + tl.arange(0, ROWS)
    starts = (strip.to(tl.int64) * rows + row) * (COLUMNS // 8)
    return starts[:, None] + tl.arange(0, COLUMNS // 8)[None, :], (row < rows)[:, None]


@kernel
def normalize(
    x, statistics, shortcut, shortcut_statistics, output, bits, rows, eighths, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Normalizes, adds the shortcut if there is one, and applies ReLU. With a shortcut, the mask goes into `bits`."""
    channels, number, _ = place(eighths, COLUMNS)
    offsets, exists = tile(number, channels, rows, eighths, ROWS)
    values = _normalized(tl.load(x + offsets, exists).to(tl.float32), statistics, channels, eighths)
    if shortcut is not None:
        added = tl.load(shortcut + offsets, exists).to(tl.float32)
        if shortcut_statistics is not None:
            added = _normalized(added, shortcut_statistics, channels, eighths)
        values += added
    tl.store(output + offsets, tl.where(values <= 0, 0.0, values), exists)  # A NaN stays one.
    if shortcut is not None:
        passes = tl.reshape(tl.where(values <= 0, 0, 1), (ROWS, COLUMNS // 8, 8))
        bit_offsets, has_bits = _bit_offsets(number, rows, eighths, ROWS, COLUMNS)
        tl.store(bits + bit_offsets, tl.sum(passes << tl.arange(0, 8)[None, None, :], 2).to(tl.uint8), has_bits)


@kernel
def sum_gradients(
    gradient,
    second_gradient,
    bits,
    masked,
    x,
    statistics,
    sums,
    RELU: tl.constexpr,
    rows,
    eighths,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Sums the gradient before ReLU, and its product with x - mean.

    With `RELU`, the mask follows from x, which is being read anyway. With `bits`, the gradient before ReLU goes into
    `masked`, since it is also the shortcut's. With neither, the gradient has been masked already.
    """
    channels, part, parts = place(eighths, COLUMNS)
    mean = load_row(statistics, MEAN, channels, eighths)
    scale = load_row(statistics, SCALE, channels, eighths)
    shift = load_row(statistics, SHIFT, channels, eighths)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    tiles = tl.cdiv(rows, ROWS)
    for count in tl.range(part, tiles, parts, num_stages=STAGES):
        number = tiles - 1 - count
        offsets, exists = tile(number, channels, rows, eighths, ROWS)
        values = tl.load(x + offsets, exists, 0.0).to(tl.float32)
        incoming = tl.load(gradient + offsets, exists, 0.0).to(tl.float32)
        if second_gradient is not None:
            incoming += tl.load(second_gradient + offsets, exists, 0.0).to(tl.float32)
        if bits is not None:
            bit_offsets, has_bits = _bit_offsets(number, rows, eighths, ROWS, COLUMNS)
            packed = tl.load(bits + bit_offsets, has_bits, 0).to(tl.int32)
            passes = tl.reshape(packed[:, :, None] >> tl.arange(0, 8)[None, None, :], (ROWS, COLUMNS)) & 1
            rounded = tl.where(passes != 0, incoming, 0.0).to(masked.dtype.element_ty)
            tl.store(masked + offsets, rounded, exists)
            incoming = rounded.to(tl.float32)  # The sums must be those of what the next pass reads.
        if RELU:
            incoming = tl.where(values * scale + shift <= 0, 0.0, incoming)
        total += incoming
        products += incoming * (values - mean)
    store_sums(sums, 0, total, channels, part, parts, eighths)
    store_sums(sums, 1, products, channels, part, parts, eighths)


@finishing_kernel
def finish_gradients(
    sums, statistics, weight_gradient, bias_gradient, correction, rows, parts, MOST_PARTS: tl.constexpr
):
    channel = tl.program_id(0)
    width = tl.num_programs(0)
    inverse_std = tl.load(statistics + INVERSE_STD * width + channel)
    scale = tl.load(statistics + SCALE * width + channel)
    of_bias = _total(sums, 0, parts, MOST_PARTS)
    of_weight = _total(sums, 1, parts, MOST_PARTS) * inverse_std
    slope = -scale * inverse_std * of_weight / rows
    offset = -scale * of_bias / rows - slope * tl.load(statistics + MEAN * width + channel)
    tl.store(weight_gradient + channel, of_weight)
    tl.store(bias_gradient + channel, of_bias)
    tl.store(correction + SLOPE * width + channel, slope)
    tl.store(correction + OFFSET * width + channel, offset)


@kernel
def input_gradient(
    gradient,
    x,
    statistics,
    correction,
    output,
    RELU: tl.constexpr,
    rows,
    eighths,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """With `RELU`, the gradient has yet to be masked."""
    channels, number, _ = place(eighths, COLUMNS)
    offsets, exists = tile(number, channels, rows, eighths, ROWS)
    values = tl.load(x + offsets, exists).to(tl.float32)
    incoming = tl.load(gradient + offsets, exists).to(tl.float32)
    scale = load_row(statistics, SCALE, channels, eighths)
    if RELU:
        incoming = tl.where(values * scale + load_row(statistics, SHIFT, channels, eighths) <= 0, 0.0, incoming)
    slope = load_row(correction, SLOPE, channels, eighths)
    offset = load_row(correction, OFFSET, channels, eighths)
    tl.store(output + offsets, incoming * scale + values * slope + offset, exists)
