"""Crops as plain numbers, so that the CPU and the GPU can apply the same one."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch.nn.functional import interpolate

MOST_ASPECT_RATIO = 16  # of what a centre crop resizes. A whole 60000 x 1 strip would take 12 GB at 256 pixels.


class Crop(NamedTuple):
    """Cut a window from the image, resize it, take the square at (x, y) of that, and maybe mirror it."""

    left: int
    top: int
    width: int
    height: int
    resized_width: int
    resized_height: int
    x: int = 0
    y: int = 0
    flip: bool = False


class Cropper(Protocol):
    @property
    def size(self) -> int: ...

    def __call__(self, width: int, height: int, rng: random.Random) -> Crop: ...


@dataclass(frozen=True)
class RandomResizedCrop:
    """The usual ImageNet augmentation: a random area and aspect ratio, and a mirror half of the time."""

    size: int
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: bool = True

    def __call__(self, width: int, height: int, rng: random.Random) -> Crop:
        flip = self.flip and rng.random() < 0.5
        for _ in range(10):
            area = width * height * rng.uniform(*self.scale)
            aspect = math.exp(rng.uniform(math.log(self.ratio[0]), math.log(self.ratio[1])))
            w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                return Crop(
                    rng.randint(0, width - w), rng.randint(0, height - h), w, h, self.size, self.size, flip=flip
                )
        w, h = min(width, max(1, round(height * self.ratio[1]))), min(height, max(1, round(width / self.ratio[0])))
        return Crop((width - w) // 2, (height - h) // 2, w, h, self.size, self.size, flip=flip)


@dataclass(frozen=True)
class CenterCrop:
    """Resize the shorter side to `resize` (by default to `size`), and take the middle."""

    size: int
    resize: int = 0

    def __call__(self, width: int, height: int, rng: random.Random) -> Crop:
        side, shorter = max(self.resize, self.size), min(width, height)
        left, top = (max(0, length - MOST_ASPECT_RATIO * shorter) // 2 for length in (width, height))
        width -= 2 * left
        height -= 2 * top
        w, h = side * width // shorter, side * height // shorter
        return Crop(left, top, width, height, w, h, round((w - self.size) / 2), round((h - self.size) / 2))


def apply_crop(pixels: np.ndarray, crop: Crop, size: int) -> np.ndarray:
    """From [H, W, 3] uint8 to [size, size, 3]. torch's uint8 resize is Pillow's filter with AVX2."""
    window = np.array(pixels[crop.top : crop.top + crop.height, crop.left : crop.left + crop.width])
    image = torch.from_numpy(window)[None].permute(0, 3, 1, 2)
    resized = interpolate(image, (crop.resized_height, crop.resized_width), mode="bilinear", antialias=True)
    square = resized[0].permute(1, 2, 0)[crop.y : crop.y + size, crop.x : crop.x + size]
    return (square.flip(1) if crop.flip else square).numpy()
