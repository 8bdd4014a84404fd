"""Recognizes the data sets whose samples the GPU can make: image folders, and subsets and joins of them."""

import dataclasses
import os
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torchvision
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import DatasetFolder

from trainer.data.order import seed_host
from trainer.images.augment.canvas import Backend, Canvas, PixelFormat
from trainer.images.augment.pipeline import Pipeline, Unsupported, name_of, read_pipeline
from trainer.images.crops import Cropper
from trainer.images.dataset import ImageFolder
from trainer.images.files import ImageFiles

MOST_WRAPPERS = 4


@dataclass(frozen=True)
class Folder:
    """One ImageFolder, ours or torchvision's."""

    files: ImageFiles
    cropper: Cropper | None  # It comes before the pipeline.
    pipeline: Pipeline
    as_viewed: bool  # False for torchvision's loader, which ignores EXIF rotation and transparency

    def draw(self, canvas: Canvas, rng: random.Random, seed: int) -> None:
        """Note one sample's edits. The cropper draws from `rng`, and torchvision's transforms from `seed`."""
        if self.cropper is not None:
            crop, size = self.cropper(*canvas.size, rng), self.cropper.size
            canvas.crop(crop.left, crop.top, crop.width, crop.height)
            canvas.resize(crop.resized_width, crop.resized_height)
            canvas.crop(crop.x, crop.y, size, size)
            if crop.flip:
                canvas.flip(vertically=False)
        if self.pipeline.draws:
            seed_host(seed)
        self.pipeline.apply(canvas)


@dataclass(frozen=True)
class ImageSet:
    """A data set's samples in its own order, each as a folder and a row of that folder's files."""

    folders: tuple[Folder, ...]
    folder_numbers: np.ndarray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def folder(self, index: int) -> Folder:
        return self.folders[self.folder_numbers[index]]

    def path(self, index: int) -> str:
        return self.folder(index).files.path(self.rows[index])

    def label(self, index: int) -> int:
        return self.folder(index).files.labels[self.rows[index]]

    @property
    def output(self) -> PixelFormat:
        """The backend and channels, which all folders share."""
        return self.folders[0].pipeline.output


def has_own_getitem(dataset: Any, base: Any) -> bool:
    """A subclass that leaves `__getitem__` alone still gives what its attributes say."""
    return type(dataset).__getitem__ is not base.__getitem__


def holds_image_folder(dataset: Any, depth: int = MOST_WRAPPERS) -> bool:
    """Whether it is an image folder, or wraps one in any way."""
    if isinstance(dataset, ImageFolder | DatasetFolder):
        return True
    inner = dataset.datasets if isinstance(dataset, ConcatDataset) else getattr(dataset, "__dict__", {}).values()
    return depth > 0 and any(holds_image_folder(part, depth - 1) for part in inner if hasattr(type(part), "__len__"))


def recognize(dataset: Any) -> ImageSet:
    """Raises Unsupported for anything that could make the GPU's samples differ from the data set's own."""
    base = next((base for base in _READERS if isinstance(dataset, base)), None)
    if base is None:
        raise Unsupported(f"the data set class {name_of(type(dataset))}")
    if has_own_getitem(dataset, base):
        raise Unsupported(f"the __getitem__ of {name_of(type(dataset))}")
    images = _READERS[base](dataset)
    if len(images) != len(dataset):
        raise Unsupported(f"the __len__ of {name_of(type(dataset))}")
    return images


def _whole(folder: Folder) -> ImageSet:
    return ImageSet((folder,), np.zeros(len(folder.files), np.int32), np.arange(len(folder.files), dtype=np.int32))


def _our_folder(dataset: ImageFolder) -> ImageSet:
    preparation = dataset.preparation
    return _whole(Folder(dataset.files, preparation.cropper, read_pipeline(preparation.transforms), as_viewed=True))


def _torchvision_folder(dataset: DatasetFolder) -> ImageSet:
    loader = dataset.loader
    if _is_stock(loader, "default_loader") and torchvision.get_image_backend() == "PIL":
        loader = torchvision.datasets.folder.pil_loader
    if not _is_stock(loader, "pil_loader"):
        raise Unsupported(f"the loader {name_of(getattr(loader, 'func', loader))}")
    if dataset.target_transform is not None:
        raise Unsupported(f"the target_transform {name_of(dataset.target_transform)}")
    if dataset.transform is None:
        raise Unsupported("an ImageFolder without a transform")
    pipeline = read_pipeline(dataset.transform)
    # `samples` is what __getitem__ reads. Users filter and relabel it, and leave `targets` as it was.
    if not all(type(label) in (int, np.int64) for _, label in dataset.samples):
        raise Unsupported("a label that isn't an int")
    names = [os.fsencode(path) for path, _ in dataset.samples]
    files = ImageFiles.of(b"", names, np.array([label for _, label in dataset.samples], np.int64))
    return _whole(Folder(files, None, pipeline, as_viewed=False))


def _is_stock(loader: Any, name: str) -> bool:
    """By where it was defined, since users also replace the function inside torchvision's module."""
    return getattr(loader, "__globals__", None) is vars(torchvision.datasets.folder) and loader.__name__ == name


def _subset(dataset: Subset[Any]) -> ImageSet:
    whole = recognize(dataset.dataset)
    indices = np.asarray(dataset.indices).reshape(-1)
    in_range = indices.dtype.kind in "iu" and ((-len(whole) <= indices) & (indices < len(whole))).all()
    if len(indices) and not in_range:
        raise Unsupported("a Subset whose indices aren't positions in its data set")
    indices = indices.astype(np.int64)
    return dataclasses.replace(whole, folder_numbers=whole.folder_numbers[indices], rows=whole.rows[indices])


def _joined(dataset: ConcatDataset[Any]) -> ImageSet:
    folders: list[Folder] = []
    numbers, rows = [], []
    for part in map(recognize, dataset.datasets):
        numbers.append(part.folder_numbers + len(folders))
        rows.append(part.rows)
        folders += part.folders
    outputs = [folder.pipeline.output for folder in folders]
    if len({(output.backend == Backend.FLOAT, output.channels) for output in outputs}) > 1:
        raise Unsupported("a ConcatDataset of images with different types or channels")
    return ImageSet(tuple(folders), np.concatenate(numbers), np.concatenate(rows))


_READERS: dict[type, Any] = {
    ImageFolder: _our_folder,
    DatasetFolder: _torchvision_folder,
    Subset: _subset,
    ConcatDataset: _joined,
}
