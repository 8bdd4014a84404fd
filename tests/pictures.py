"""Image files for tests."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from trainer.data.order import Ticket
from trainer.images import ImageFolder, find_images
from trainer.images.bad_files import BadFiles
from trainer.images.cache import GpuCache, HostCache
from trainer.images.cpu_source import CpuImageSource, ImageFormat


def picture(seed=0, size=(96, 64)):
    """Smooth, colourful and different in every corner, so that a wrong turn or channel shows."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)).resize(
        size, Image.BICUBIC
    )


def save(path, image=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (image or picture()).save(path, **options)


def class_tree(root, count=10, classes=("ant", "bee"), size=(48, 40)):
    for label, name in enumerate(classes):
        for index in range(count):
            tint = Image.new("RGB", size, ("red", "blue", "green")[label])
            save(f"{root}/{name}/{index}.jpg", Image.blend(picture(index, size), tint, 0.6))


def batches(folder, crop, path, cache=False, epochs=1):
    """The folder as one [N, H, W, 3] batch in 0..255 per epoch, by the "cpu" or the "gpu" path, and its bad files."""
    dataset = ImageFolder(find_images(folder), crop, mean=(0, 0, 0), std=(1 / 255,) * 3)
    form = ImageFormat(torch.device("cuda:0" if path == "gpu" else "cpu"), torch.float32, True)
    bad, size = BadFiles(len(dataset), 0.5, True, {}), dataset.decoded_bytes()
    if path == "gpu":
        from trainer.images.gpu_source import GpuImageSource

        source = GpuImageSource(dataset, 0, form, bad, GpuCache(len(dataset), size, form.device) if cache else None)
    else:
        source = CpuImageSource(dataset, 0, form, bad, HostCache("test", len(dataset), size) if cache else None)
    for epoch in range(epochs):
        (part,) = source.finish(source.load(Ticket(epoch, np.arange(len(dataset)))))
        yield part.data[0].permute(0, 2, 3, 1).cpu().numpy(), bad.found
