"""How our ImageFolder takes a decoded image to a model's input, and doing that on the CPU."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from trainer.images.augment.pipeline import flatten
from trainer.images.crops import CenterCrop, Cropper, RandomResizedCrop, apply_crop


@dataclass(frozen=True)
class Preparation:
    cropper: Cropper | None  # one of our crops, which comes first
    transforms: list[Any]  # torchvision's, the normalization included
    only_crops: bool

    def __call__(self, pixels: np.ndarray, rng: random.Random) -> torch.Tensor:
        """One image as [H, W, C]. If `only_crops` it stays uint8, so that a batch can be normalized on the device."""
        if self.cropper:
            pixels = apply_crop(pixels, self.cropper(pixels.shape[1], pixels.shape[0], rng), self.cropper.size)
        if self.only_crops:
            return torch.from_numpy(pixels)
        image: Any = Image.fromarray(pixels)
        for transform in self.transforms:
            image = transform(image)
        return image.permute(1, 2, 0)


def read_preparation(given: Any, gain: torch.Tensor, bias: torch.Tensor) -> Preparation:
    """`given` is a crop, a transform or a list of them. `gain` and `bias` apply unless it has its own Normalize."""
    transforms = list(flatten(given))
    cropper = None
    if not isinstance(given, list | tuple | v1.Compose | torch.nn.Module) or _starts_with_our_crop(transforms):
        cropper = transforms.pop(0)
    only_crops = cropper is not None and not transforms

    if not any(isinstance(transform, v1.Normalize | v2.Normalize) for transform in transforms):
        std = 1 / (255 * gain)
        normalize = v2.Normalize((-bias * std).reshape(-1).tolist(), std.reshape(-1).tolist())
        # torchvision's recipes erase last, so that the value 0 is the mean colour.
        erases = [isinstance(transform, v1.RandomErasing | v2.RandomErasing) for transform in transforms]
        at = erases.index(True) if any(erases) else len(transforms)
        transforms[at:at] = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), normalize]
    return Preparation(cropper, transforms, only_crops)


def _starts_with_our_crop(transforms: list[Any]) -> bool:
    return bool(transforms) and isinstance(transforms[0], RandomResizedCrop | CenterCrop)
