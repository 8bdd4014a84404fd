"""Walks folders: which files are images, and which are left out."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from trainer.images.decode import is_image
from trainer.messages import UserError, notice
from trainer.shards.clutter import CLUTTER

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".jp2", ".j2k"),
    *(".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
)


class LeftOut:
    """Counts the files that a walk passes over."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, entry: os.DirEntry[str]) -> None:
        kind = _extension(entry.name) or "with no extension"
        if is_dead_link(entry):
            kind = "dead link(s)"
        self._counts[kind] += 1
        self._examples.setdefault(kind, entry.path)

    def report(self) -> None:
        """Tell the user how many files of the commonest kinds were left out, with an example of each."""
        if not self._counts:
            return
        kinds = [f"{count:,} {kind}, such as {self._examples[kind]}" for kind, count in self._counts.most_common(5)]
        listed = printable("; ".join(kinds))
        notice(
            f"{self._counts.total():,} file(s) aren't taken for images, and are left out: {listed}. "
            "To use an image among them, save it as .jpg or .png.",
            every_rank=True,
        )


def walk(root: Path, folder: str, left_out: LeftOut, above: tuple[Path, ...] = ()) -> Iterator[list[str]]:
    """Yields each folder's images, relative to `root`. Links are followed, except back to a folder above."""
    real = (root / folder).resolve()
    if real in above or (real in (root, *root.parents) and folder):
        return
    prefix = f"{folder}/" if folder else ""
    images = []
    folders = []
    for entry in entries(root / folder):
        if holds_image(entry):
            images.append(prefix + entry.name)
        elif _is_folder(entry):
            folders.append(prefix + entry.name)
        else:
            left_out.add(entry)
    yield sorted(images)
    for inner in sorted(folders):
        yield from walk(root, inner, left_out, (*above, real))


def holds_image(entry: os.DirEntry[str]) -> bool:
    """Whether `entry` is taken for an image file: by its extension, or by its header if it has none."""
    # A link with an image's name is taken for one unseen: a stat for each would be most of the time.
    if entry.name.lower().endswith(EXTENSIONS):
        return not entry.is_dir(follow_symlinks=False)
    # Other extensions are believed. A .bak or a camera's .nef would open too, and repeat the image beside it.
    return not _extension(entry.name) and os.path.isfile(entry) and is_image(entry.path)


def has_own_images(folder: Path) -> bool:
    """Whether there are images directly in `folder`."""
    return any(map(holds_image, entries(folder)))


def has_images(root: Path, folder: str) -> bool:
    """Whether there are images in `root`/`folder`, at any depth."""
    return has_own_images(root / folder) or any(walk(root, folder, LeftOut()))


def folders_with_images(root: Path) -> list[str]:
    """The sorted names of the folders in `root` that hold images, at any depth."""
    return [name for name in subfolders(root) if has_images(root, name)]


def subfolders(root: Path) -> list[str]:
    return sorted(entry.name for entry in entries(root) if _is_folder(entry))


def entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """What is in `folder`, except hidden files and CLUTTER. Raises UserError if it can't be listed."""
    try:
        with os.scandir(folder) as found:
            yield from (entry for entry in found if entry.name[0] != "." and entry.name.lower() not in CLUTTER)
    except OSError as error:
        raise UserError(f"Can't list {folder}: {error.strerror}. Check its permissions.") from None


def printable(text: str) -> str:
    """`text` with its undecodable bytes replaced. A file's name needn't be UTF-8, and printing it would raise."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def is_dead_link(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not os.path.exists(entry)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # is_dir raises for a link to itself.


def _extension(name: str) -> str:
    """The extension in lower case, with its dot. Empty for a name such as frame.0001, whose ending is no file type."""
    extension = os.path.splitext(name)[1].lower()
    return extension if re.match(r"\.\d?[a-z]", extension) else ""
