"""The public image data set."""

import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from trainer.images.crops import Cropper, apply_crop
from trainer.images.decode import BadImage, open_image, read_bytes, read_rgb, to_rgb
from trainer.images.index import ImageFiles
from trainer.messages import UserError

SIZE_SAMPLES = 64


@dataclass(frozen=True)
class ImageFolder(Dataset[tuple[torch.Tensor, int]]):
    """Yields (a normalized [3, size, size] image, its label).

    It works as an ordinary data set. The trainer recognizes it and makes whole batches by a faster route.
    """

    files: ImageFiles
    crop: Cropper
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        try:
            pixels = read_rgb(self.files.path(index))
        except BadImage as error:
            raise UserError(f"{self.files.path(index)} can't be used: {error}. Replace or remove it.") from None
        crop = self.crop(pixels.shape[1], pixels.shape[0], random.Random(random.getrandbits(64)))
        gain, bias = self.normalization(torch.device("cpu"))
        image = torch.from_numpy(apply_crop(pixels, crop, self.crop.size)) * gain + bias
        return image.permute(2, 0, 1).contiguous(), int(self.files.labels[index])

    def normalization(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """(gain, bias) that take a pixel in 0..255 to the model's input."""
        mean, std = torch.tensor(self.mean, device=device), torch.tensor(self.std, device=device)
        return 1 / (255 * std), -mean / std

    def decoded_bytes(self) -> int:
        """An estimate, from the headers of a few files."""
        sizes = [image.width * image.height * 3 for image in self._some_images()]
        return int(np.mean(sizes or [0]) * len(self))

    def looks_gray(self) -> bool:
        """Whether a sample of the files has no colour."""
        for image in self._some_images():
            with suppress(BadImage):
                if Image.getmodebase(image.mode) != "L" and np.ptp(to_rgb(image), axis=2).max() > 2:
                    return False
        return True

    def _some_images(self) -> Iterator[Image.Image]:
        for index in np.unique(np.linspace(0, len(self) - 1, SIZE_SAMPLES).astype(int)):
            with suppress(BadImage):
                yield open_image(read_bytes(self.files.path(index)))
