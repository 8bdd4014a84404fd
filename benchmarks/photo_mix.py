"""Turns any folder of photos into a data set whose files vary in form and size as a real collection's do.

python -m benchmarks.photo_mix PHOTOS OUT --mix web
"""

import argparse
import io
import math
import os
import random
import tarfile
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from trainer.shards import TarShards

# Files in 1,000. The first mix follows a count of ImageNet files; the second is an assumption about web pages.
MIXES = {
    "imagenet": {"4:4:4": 761, "4:2:0": 203, "gray": 23, "4:2:2": 12, "cmyk": 1},
    "web": {"4:2:0": 640, "4:4:4": 180, "progressive": 110, "png": 30, "4:2:2": 20, "gray": 15, "rotated": 5},
}
# Likewise, by the number of pixels. Most have ImageNet's usual 500 x 375.
SIZES = {22_500: 30, 65_600: 70, 187_500: 825, 412_500: 50, 750_000: 17, 1_690_000: 6, 4_130_000: 2}
QUALITY = 95  # It gives about ImageNet's 110 KB a file.
CLASSES = 1000
SPLITS = {"train": 51_200, "val": 2_560}
SHARD_SAMPLES = 1_280  # about as in timm's ImageNet shards


def find_photos(folder: Path) -> list[Path]:
    suffixes = (".jpg", ".jpeg", ".png")
    photos = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in suffixes)
    if not photos:
        raise SystemExit(f"There are no JPEG or PNG files under {folder}.")
    return [path.resolve() for path in photos]


def save_as(photo: Path, target: Path, form: str, pixels: int) -> None:
    """Saves `photo` with about that many pixels, in one of the forms that `MIXES` names."""
    image = Image.open(photo).convert({"gray": "L", "cmyk": "CMYK"}.get(form, "RGB"))
    factor = math.sqrt(pixels / (image.width * image.height))
    image = image.resize((math.ceil(image.width * factor), math.ceil(image.height * factor)), Image.Resampling.LANCZOS)
    options: dict[str, Any] = {"format": "JPEG", "quality": QUALITY, "progressive": form == "progressive"}
    if image.mode == "RGB":
        options["subsampling"] = form if ":" in form else "4:2:0"
    if form == "rotated":
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = 6  # a quarter turn
    image.save(target, **({"format": "PNG"} if form == "png" else options))


def link_tree(files: list[Path], root: Path) -> None:
    """Fill root/train/CLASS and root/val/CLASS with links to `files`, which are repeated as often as that takes."""
    for split, count in SPLITS.items():
        for number, file in enumerate(islice(cycle(files), count)):
            folder = root / split / f"{number % CLASSES:04d}"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{number}{file.suffix}").symlink_to(file)


def pack_tree(root: Path, target: Path) -> None:
    """Write the files of a `link_tree` to tar shards in `target`, shuffled, and with their index."""
    target.mkdir(parents=True)
    for split in SPLITS:
        files = sorted(root.glob(f"{split}/*/*"))
        random.Random(0).shuffle(files)
        for shard, first in enumerate(range(0, len(files), SHARD_SAMPLES)):
            with tarfile.open(target / f"{split}-{shard:04d}.tar", "w") as archive:
                for file in files[first : first + SHARD_SAMPLES]:
                    _add(archive, file.name, file.read_bytes())
                    _add(archive, f"{file.stem}.cls", b"%d" % int(file.parent.name))
        TarShards(sorted(target.glob(f"{split}-*.tar"))).save_index()


def _add(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    member.mtime = 0.5  # As in the webdataset library's files, a fraction gives each member a second header.
    archive.addfile(member, io.BytesIO(content))


def make_mix(photos: Path, root: Path, mix: str) -> None:
    """Writes 1,000 files in the mix's proportions to root/files, and links a whole data set to them."""
    rng = random.Random(0)
    forms = rng.sample(list(MIXES[mix]), 1000, counts=list(MIXES[mix].values()))
    sizes = rng.sample(list(SIZES), 1000, counts=list(SIZES.values()))
    files = [root.resolve() / "files" / f"{number}.jpg" for number in range(1000)]
    files[0].parent.mkdir(parents=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(save_as, cycle(find_photos(photos)), files, forms, sizes))
    link_tree(files, root)
    print(f"The {mix} mix has {sum(file.stat().st_size for file in files) / len(files) / 1000:.0f} KB a file.")


def kept_mix(photos: Path, trees: Path, mix: str) -> Path:
    """The mix's folder in `trees`. It is made unless an earlier run left it there."""
    root = trees.resolve() / mix
    if not root.exists():
        make_mix(photos, root, mix)
    return root


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--mix", choices=MIXES, default="imagenet")
    args = parser.parse_args()
    make_mix(args.photos, args.out, args.mix)
