"""How our ImageFolder takes a decoded image to a model's input, and doing that on the CPU."""

import inspect
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from trainer.images.augment.pipeline import flatten
from trainer.images.crops import Cropper, apply_crop

_MAKE_FLOATS = (v1.ToTensor, v2.ToTensor, v1.ConvertImageDtype, v2.ConvertImageDtype, v1.Normalize, v2.Normalize)


@dataclass(frozen=True)
class Preparation:
    cropper: Cropper | None  # It comes first.
    transforms: list[Any]  # torchvision's, `normalize` included
    normalize: v2.Compose | None  # for an image that the other transforms don't turn into floats
    only_crops: bool

    def __call__(self, pixels: np.ndarray, rng: random.Random) -> torch.Tensor:
        """One image as [H, W, C]. If `only_crops` it stays uint8, so that a batch can be normalized on the device."""
        if self.cropper is not None:
            pixels = apply_crop(pixels, self.cropper(pixels.shape[1], pixels.shape[0], rng), self.cropper.size)
        if self.only_crops:
            return torch.from_numpy(pixels)
        image: Any = Image.fromarray(pixels)
        for transform in self.transforms:
            # Only now does it show what a transform of the user's own returns.
            is_float = isinstance(image, torch.Tensor) and image.is_floating_point()
            if not (is_float and transform is self.normalize):
                image = transform(image)
        return image.permute(1, 2, 0)


def read_preparation(given: Any, gain: torch.Tensor, bias: torch.Tensor) -> Preparation:
    """`given` is a crop, a transform or a list of them. `gain` and `bias` apply unless it makes floats itself."""
    transforms = list(flatten(given))
    cropper = transforms.pop(0) if transforms and _is_cropper(transforms[0]) else None
    if any(map(_makes_floats, transforms)):
        return Preparation(cropper, transforms, None, only_crops=False)

    std = 1 / (255 * gain)
    standardize = v2.Normalize((-bias * std).reshape(-1).tolist(), std.reshape(-1).tolist())
    normalize = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), standardize])
    # torchvision's recipes erase last, so that the value 0 is the mean colour.
    at = next((at for at, transform in enumerate(transforms) if _erases(transform)), len(transforms))
    only_crops = cropper is not None and not transforms
    return Preparation(cropper, [*transforms[:at], normalize, *transforms[at:]], normalize, only_crops)


def _is_cropper(thing: Any) -> bool:
    """A transform may have a size too, but it takes one image, where a Cropper takes three arguments."""
    if not hasattr(thing, "size") or isinstance(thing, v2.Transform):
        return False
    try:
        inspect.signature(thing.forward if isinstance(thing, torch.nn.Module) else thing).bind("width", "height", "rng")
    except TypeError:
        return False
    return True


def _makes_floats(transform: Any) -> bool:
    return isinstance(transform, _MAKE_FLOATS) or (isinstance(transform, v2.ToDtype) and transform.dtype != torch.uint8)


def _erases(transform: Any) -> bool:
    inner = getattr(transform, "transforms", ())
    is_container = isinstance(inner, list | tuple | torch.nn.ModuleList)
    return isinstance(transform, v1.RandomErasing | v2.RandomErasing) or (is_container and any(map(_erases, inner)))
