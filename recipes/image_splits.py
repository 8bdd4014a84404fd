"""The image recipe's training and validation images, which stay the same for the whole life of a run."""

from functools import partial
from typing import Any

import numpy as np

from trainer import notice
from trainer.images import ImageFiles
from trainer.images.hold_out import choose_rows, recorded_rows, split
from trainer.images.index import scan_classes
from trainer.images.listing import printable

Splits = tuple[ImageFiles, ImageFiles | None]

HELD_OUT = "held-out images"  # the record's name in the metadata
MOST_CLASSES_SHOWN = 20
# Runs of the first release saw only these files.
FIRST_EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")


def splits_of_run(path: str, seed: int, checkpoint: dict[str, Any]) -> Splits:
    """The splits that a checkpoint was trained with, as far as the files in `path` allow."""
    record = checkpoint["metadata"].get(HELD_OUT)
    found = scan_classes(path, tuple(checkpoint["metadata"].get("classes", ())))
    train, val = _held_out(found, seed, record)
    # The size of the training set tells whether the run began with the first release's listing.
    if not record or len(train) != checkpoint["samples"]:
        narrower = (_with_first_extensions(found[0]), found[1] and _with_first_extensions(found[1]))
        earlier = _held_out(narrower, seed, record)
        if len(earlier[0]) == checkpoint["samples"]:
            train, val = earlier

    if unused := len(found[0]) + len(found[1] or ()) - len(train) - len(val or ()):
        notice(f"{unused:,} image(s) with a rare extension or none stay left out, as this run began without them.")
    if found[1] is None and record:
        notice(f"{len(val or ()):,} images that this run held out are found, and stay held out.")
    elif found[1] is None:
        notice(
            f"The checkpoint doesn't name its held-out images, so seed={seed} chooses them again. "
            "They are the same ones unless files were moved or renamed."
        )
    return train, val


def is_held_out(train: ImageFiles, val: ImageFiles | None) -> bool:
    """Whether the two are parts of one listing."""
    return val is not None and val is not train and val.names is train.names


def describe_classes(train: ImageFiles, val: ImageFiles | None) -> str:
    counts = np.bincount(train.labels, minlength=len(train.classes))
    shown = [f"{name} ({count:,})" for name, count in zip(train.classes[:MOST_CLASSES_SHOWN], counts, strict=False)]
    if len(counts) > MOST_CLASSES_SHOWN:
        shown.append(f"and more, with {counts.min():,} to {counts.max():,} each")
    return (
        f"Found {len(train):,} training and {len(val or ()):,} validation images in {len(counts):,} class(es). "
        f"Training has {printable(', '.join(shown))}."
    )


def _held_out(listing: Splits, seed: int, record: str | None) -> Splits:
    train, val = listing
    if val is not None:
        return listing
    return split(train, recorded_rows(train, record) if record else choose_rows(train, seed))


def _with_first_extensions(files: ImageFiles) -> ImageFiles:
    endings = tuple(extension.encode() for extension in FIRST_EXTENSIONS)
    names = files.names.lower()
    starts, ends = files.spans.T.tolist()
    return files.select(np.fromiter(map(partial(names.endswith, endings), starts, ends), bool))
