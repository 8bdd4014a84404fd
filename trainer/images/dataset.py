"""The public image data sets."""

import copy
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from trainer.images.decode import BadImage, decoded_bytes, open_image, some_images, to_rgb
from trainer.images.files import ImageFiles
from trainer.images.preparation import Preparation, read_preparation
from trainer.images.sharded_files import ShardedFiles
from trainer.messages import UserError
from trainer.shards.dataset import BLOCK_MB, MayBeSharded, Shards
from trainer.shards.listing import Paths


@dataclass(frozen=True)
class ImageFolder(MayBeSharded, Dataset[tuple[torch.Tensor, int]]):
    """Yields (a normalized [3, size, size] image, its label).

    `crop` is a crop of `trainer.images`, or a list or Compose of torchvision transforms, which may start with such a
    crop. `mean` and `std` are applied after them, but before a RandomErasing. Transforms that make floats themselves,
    as ToTensor does, are followed as they are, and need their own Normalize.

    It works as an ordinary data set. The trainer recognizes it and makes whole batches by a faster route.
    """

    files: ImageFiles | ShardedFiles
    crop: Any
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        try:
            pixels = to_rgb(open_image(self.files.read(index)))
        except BadImage as error:
            raise UserError(f"{self.files.path(index)} can't be used: {error}. Replace or remove it.") from None
        prepare = self.preparation
        image = prepare(pixels, random.Random(random.getrandbits(64)))
        if prepare.only_crops:
            gain, bias = self.normalization(torch.device("cpu"))
            image = image * gain + bias
        return image.permute(2, 0, 1).contiguous(), int(self.files.labels[index])

    def own_shards(self) -> Shards | None:
        if isinstance(self.files, ShardedFiles) and type(self).__len__ is ImageFolder.__len__:
            return self.files.shards
        return None

    @property
    def preparation(self) -> Preparation:
        """What `crop`, `mean` and `std` do to a decoded image. Raises UserError if the last two would be ignored."""
        gain, bias = self.normalization(torch.device("cpu"))
        return read_preparation(self.crop, gain, bias, must_normalize=self._has_own_normalization())

    def normalization(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """(gain, bias) that take a pixel in 0..255 to the model's input."""
        mean = torch.tensor(self.mean, device=device)
        std = torch.tensor(self.std, device=device)
        return 1 / (255 * std), -mean / std

    def decoded_bytes(self) -> int:
        """The memory that all the images would take when decoded, estimated from the headers of a few files."""
        return decoded_bytes(self.files)

    def looks_gray(self) -> bool:
        """Whether a sample of the files has no colour."""
        for image in some_images(self.files):
            with suppress(BadImage):
                if Image.getmodebase(image.mode) != "L" and np.ptp(to_rgb(image), axis=2).max() > 2:
                    return False
        return True

    def _has_own_normalization(self) -> bool:
        """Neither the default, nor one that changes nothing."""
        others = ([ImageFolder.mean, ImageFolder.std], [(0, 0, 0), (1, 1, 1)])
        return not any(np.array_equal([self.mean, self.std], other) for other in others)


class ImageShards(ImageFolder):
    """An ImageFolder whose images and labels are in WebDataset's tar files, or in Hugging Face's Parquet files.

    Args:
        paths: A file, a folder, a glob, a range such as "train-{000..146}.tar", or a list of those. Any may be a URL.
        transform: As ImageFolder's `crop`, with its `mean` and `std`.
        classes: Their names, by default those that Parquet files give. A label beyond them is an error.
        image: The column or the extension that holds the image, if that isn't clear.
        label: Likewise, by default "label" or "cls".
        block_mb: How much is read in one go.
        window_mb: How much is shuffled together, over all ranks.
        storage_options: For fsspec, such as an endpoint.
    """

    files: ShardedFiles

    def __init__(
        self,
        paths: Paths,
        transform: Any,
        mean: tuple[float, float, float] = ImageFolder.mean,
        std: tuple[float, float, float] = ImageFolder.std,
        *,
        classes: Sequence[str] = (),
        image: str | None = None,
        label: str | None = None,
        block_mb: float = BLOCK_MB,
        window_mb: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        files = ShardedFiles(
            paths,
            classes=classes,
            image=image,
            label=label,
            block_mb=block_mb,
            window_mb=window_mb,
            storage_options=storage_options,
        )
        super().__init__(files, transform, mean, std)

    @property
    def classes(self) -> tuple[str, ...]:
        """Their names. Empty if neither the files nor the caller gave any."""
        return self.files.classes

    def hold_out(self, samples: int) -> tuple[Self, Self]:
        """Two data sets with this one's transform: all but the last `samples` images, and those."""
        rest, held_out = self.files.hold_out(samples)
        return self._with_files(rest), self._with_files(held_out)

    def _with_files(self, files: ShardedFiles) -> Self:
        part = copy.copy(self)
        vars(part).update(files=files)
        return part
