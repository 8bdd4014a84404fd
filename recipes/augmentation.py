"""The image recipe's options for augmentation, and the transforms that they stand for."""

from typing import Any, Literal

from torchvision.transforms import v2

from trainer import UserError
from trainer.images import RandomResizedCrop

LARGEST = {
    "min_crop_area": 1,
    "rand_magnitude": 30,
    "random_grayscale": 1,
    "random_blur": 1,
    "random_erase": 1,
    "max_rotation": 180,
    "max_shear": 60,
    "max_shift": 1,
}
BILINEAR = v2.InterpolationMode.BILINEAR


class Augmentation:
    """A recipe that inherits from this gets these options."""

    min_crop_area: float = 0.08  # the least share of an image that a crop shows
    horizontal_flip: bool = True
    vertical_flip: bool = False
    max_rotation: float = 0.0  # in degrees either way
    max_shear: float = 0.0  # likewise
    max_shift: float = 0.0  # as a share of the side
    auto_augment: Literal["trivial_wide", "rand", "imagenet"] | None = None
    rand_magnitude: int = 9
    color_jitter: tuple[float, ...] = ()  # brightness, contrast, saturation and hue, or one value for the first three
    random_grayscale: float = 0.0  # a probability, as are the next two
    random_blur: float = 0.0
    random_erase: float = 0.0

    def training_transforms(self, size: int) -> list[Any]:
        """For `trainer.images.ImageFolder`, in the order of the options."""
        for name, most in LARGEST.items():
            if not 0 <= getattr(self, name) <= most:
                raise UserError(f"recipe.{name}={getattr(self, name)} is out of range. It takes 0 to {most}.")
        transforms: list[Any] = [RandomResizedCrop(size, (self.min_crop_area, 1.0), flip=self.horizontal_flip)]
        if self.vertical_flip:
            transforms.append(v2.RandomVerticalFlip())
        if self.max_rotation or self.max_shear or self.max_shift:
            shift = (self.max_shift, self.max_shift)
            transforms.append(v2.RandomAffine(self.max_rotation, shift, shear=self.max_shear, interpolation=BILINEAR))
        if self.auto_augment == "trivial_wide":
            transforms.append(v2.TrivialAugmentWide(interpolation=BILINEAR))
        elif self.auto_augment == "rand":
            transforms.append(v2.RandAugment(magnitude=self.rand_magnitude, interpolation=BILINEAR))
        elif self.auto_augment == "imagenet":
            transforms.append(v2.AutoAugment(interpolation=BILINEAR))
        if self.color_jitter:
            transforms.append(_color_jitter(self.color_jitter))
        if self.random_grayscale:
            transforms.append(v2.RandomGrayscale(self.random_grayscale))
        if self.random_blur:
            tenth_of_the_side = size // 20 * 2 + 1  # as in SimCLR
            transforms.append(v2.RandomApply([v2.GaussianBlur(tenth_of_the_side)], self.random_blur))
        if self.random_erase:
            transforms.append(v2.RandomErasing(self.random_erase))
        return transforms


def _color_jitter(strengths: tuple[float, ...]) -> v2.ColorJitter:
    hue = strengths[3] if len(strengths) == 4 else 0
    if len(strengths) not in (1, 3, 4) or min(strengths) < 0 or hue > 0.5:
        raise UserError(
            "recipe.color_jitter takes one strength such as 0.4, or [brightness,contrast,saturation,hue]. "
            "None can be negative, and hue is at most 0.5."
        )
    return v2.ColorJitter(*(strengths * 3 if len(strengths) == 1 else strengths))
