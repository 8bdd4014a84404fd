"""Folders of images as data sets that the trainer can decode, crop and cache on the GPU."""

from trainer.images.crops import CenterCrop, RandomResizedCrop
from trainer.images.dataset import ImageFolder
from trainer.images.decode import read_rgb
from trainer.images.files import ImageFiles
from trainer.images.index import find_classes, find_images

__all__ = ["CenterCrop", "ImageFiles", "ImageFolder", "RandomResizedCrop", "find_classes", "find_images", "read_rgb"]
