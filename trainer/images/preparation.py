"""How our ImageFolder takes a decoded image to a model's input, and doing that on the CPU."""

import inspect
import random
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from trainer.images.augment.pipeline import flatten
from trainer.images.crops import Cropper, apply_crop
from trainer.messages import UserError

_MAKE_FLOATS = (v1.ToTensor, v2.ToTensor, v1.ConvertImageDtype, v2.ConvertImageDtype, v1.Normalize, v2.Normalize)
_CANT_NORMALIZE = (
    "ImageFolder's mean and std don't apply after transforms that make floats, such as ToTensor. "
    "Leave that transform out, or give the mean and std to a Normalize after it."
)


@dataclass(frozen=True)
class Preparation:
    """What an ImageFolder does to each decoded image. Calling it does that on the CPU."""

    cropper: Cropper | None  # It comes first.
    transforms: list[Any]  # torchvision's, `normalize` included
    normalize: v2.Compose | None  # for an image that the other transforms don't turn into floats
    only_crops: bool  # whether there is nothing but the cropper and `normalize`
    must_normalize: bool = False  # The user chose the mean and std.

    def __call__(self, pixels: np.ndarray, rng: random.Random) -> torch.Tensor:
        """One image as [H, W, C]. If `only_crops` it stays uint8, so that a batch can be normalized on the device."""
        if self.cropper is not None:
            height, width = pixels.shape[:2]
            crop = self.cropper(width, height, rng)
            pixels = apply_crop(pixels, crop, self.cropper.size)
        if self.only_crops:
            return torch.from_numpy(pixels)
        image: Any = Image.fromarray(pixels)
        for transform in self.transforms:
            # Only now does it show what a transform of the user's own returns.
            is_float = isinstance(image, torch.Tensor) and image.is_floating_point()
            if not (is_float and transform is self.normalize):
                image = transform(image)
            elif self.must_normalize:
                raise UserError(_CANT_NORMALIZE)
        return image.permute(1, 2, 0)


def read_preparation(crop: Any, gain: torch.Tensor, bias: torch.Tensor, must_normalize: bool) -> Preparation:
    """Make sense of ImageFolder's `crop`, which is a crop, a transform or a list of them.

    A normalization by `gain` and `bias` is added, unless the transforms make floats themselves. That is a UserError
    if it `must_normalize`.
    """
    transforms = list(flatten(crop))
    cropper = transforms.pop(0) if transforms and _is_cropper(transforms[0]) else None
    if any(map(_makes_floats, transforms)):
        if must_normalize:
            raise UserError(_CANT_NORMALIZE)
        return Preparation(cropper, transforms, None, only_crops=False)

    std = 1 / (255 * gain)
    mean = -bias * std
    standardize = v2.Normalize(mean.reshape(-1).tolist(), std.reshape(-1).tolist())
    normalize = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), standardize])
    # torchvision's recipes erase last, so that the value 0 is the mean colour.
    before = list(takewhile(lambda transform: not _erases(transform), transforms))
    after = transforms[len(before) :]
    only_crops = cropper is not None and not transforms
    return Preparation(cropper, [*before, normalize, *after], normalize, only_crops, must_normalize)


def _is_cropper(transform: Any) -> bool:
    """A transform may have a size too, but it takes one image, where a Cropper takes three arguments."""
    if not hasattr(transform, "size") or isinstance(transform, v2.Transform):
        return False
    try:
        function = transform.forward if isinstance(transform, torch.nn.Module) else transform
        inspect.signature(function).bind("width", "height", "rng")
    except TypeError:
        return False
    return True


def _makes_floats(transform: Any) -> bool:
    return isinstance(transform, _MAKE_FLOATS) or (isinstance(transform, v2.ToDtype) and transform.dtype != torch.uint8)


def _erases(transform: Any) -> bool:
    """Whether it is a RandomErasing, or a container such as RandomApply that holds one."""
    inner = getattr(transform, "transforms", ())
    is_container = isinstance(inner, list | tuple | torch.nn.ModuleList)
    return isinstance(transform, v1.RandomErasing | v2.RandomErasing) or (is_container and any(map(_erases, inner)))
