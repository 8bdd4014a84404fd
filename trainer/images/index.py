"""Lists the images under a folder, with their classes and split."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainer.hardware.launch import once_per_node
from trainer.messages import UserError, notice, suggest

EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")
TRAIN_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation", "test")
HOLD_OUT = 0.1


@dataclass(frozen=True)
class ImageFiles:
    """Paths and labels in flat arrays. A list of strings would be copied page by page into every worker."""

    root: bytes
    names: bytes
    spans: np.ndarray  # [N, 2]: each name's start and end
    labels: np.ndarray
    classes: tuple[str, ...] = ()

    @classmethod
    def of(cls, root: bytes, names: list[bytes], labels: np.ndarray) -> "ImageFiles":
        return cls(root, b"".join(names), _spans(np.fromiter(map(len, names), np.int64)), labels)

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, index: int) -> str:
        start, end = self.spans[index]
        return os.fsdecode(os.path.join(self.root, self.names[start:end]))

    def select(self, rows: np.ndarray) -> "ImageFiles":
        return ImageFiles(self.root, self.names, self.spans[rows], self.labels[rows], self.classes)


def find_images(path: str | os.PathLike[str]) -> ImageFiles:
    """Every image in a flat or nested folder, all with label 0."""
    root = _existing_folder(path)
    files = once_per_node(f"images {root}", lambda: _scan(root, {"": 0}, ()))
    if not len(files):
        raise UserError(f"There are no images in {root}. Files must end in {', '.join(EXTENSIONS)}.")
    return files


def find_classes(path: str | os.PathLike[str], seed: int = 0) -> tuple[ImageFiles, ImageFiles | None]:
    """The training and validation images of PATH/train/CLASS and PATH/val/CLASS, or of PATH/CLASS with a hold-out."""
    root = _existing_folder(path)
    folders = {name.lower(): root / name for name in _subfolders(root)}
    train_root = next((folders[name] for name in TRAIN_NAMES if name in folders), root)
    val_root = next((folders[name] for name in VALIDATION_NAMES if name in folders), None)
    if val_root and train_root == root:
        if _subfolders(val_root):
            raise UserError(f"{root} has {val_root.name}/ but no train/. Put the training classes in {root / 'train'}.")
        val_root = None  # It is a class that happens to be called "test" or "valid".

    train = once_per_node(f"classes {train_root}", lambda: _scan_training(train_root))
    if val_root is None:
        return _hold_out(train, seed)
    if val_root.name.lower() == "test":
        notice(f"There is no val folder, so {val_root} is used for validation and picks best.pt.")
    return train, once_per_node(f"classes {val_root}", lambda: _scan_validation(val_root, train.classes))


def _scan_training(root: Path) -> ImageFiles:
    classes = tuple(name for name in _subfolders(root) if _has_images(root, name))
    if not classes:
        raise UserError(f"{root} has no class folders with images. The layout is {root}/CLASS/picture.jpg.")
    if loose := [entry.name for entry in _entries(root) if entry.name.lower().endswith(EXTENSIONS) and entry.is_file()]:
        notice(
            f"{len(loose)} image(s) in {root} are in no class folder and are left out, such as {loose[0]}.",
            every_rank=True,
        )
    return _scan(root, {name: label for label, name in enumerate(classes)}, classes)


def _scan_validation(root: Path, classes: tuple[str, ...]) -> ImageFiles:
    labels = {name: label for label, name in enumerate(classes)}
    present = [name for name in _subfolders(root) if _has_images(root, name)]
    for name in present:
        if name not in labels:
            raise UserError(
                f"{root / name} is a class that the training set lacks. Rename or remove it. {suggest(name, classes)}"
            )
    if not present:
        raise UserError(f"{root} has no class folders with images. Sort it into {root}/CLASS/, or move it away.")
    return _scan(root, {name: labels[name] for name in present}, classes)


def _hold_out(files: ImageFiles, seed: int) -> tuple[ImageFiles, ImageFiles | None]:
    rng, held = np.random.default_rng(seed), np.zeros(len(files), dtype=bool)
    for rows in np.split(np.arange(len(files)), np.flatnonzero(np.diff(files.labels)) + 1):
        held[rng.permutation(rows)[: max(1, round(len(rows) * HOLD_OUT)) if len(rows) > 1 else 0]] = True
    notice(
        f"There is no validation folder, so {held.sum():,} of {len(files):,} images are held out: "
        f"{HOLD_OUT:.0%} of each class, chosen by seed={seed}."
    )
    return files.select(~held), files.select(held) if held.any() else None


def _scan(root: Path, labels: dict[str, int], classes: tuple[str, ...]) -> ImageFiles:
    chunks, lengths, rows = [], [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for folder, label in labels.items():
        for names in _walk(root, folder):
            encoded = list(map(os.fsencode, names))
            chunks.append(b"".join(encoded))
            lengths.append(np.fromiter(map(len, encoded), np.int64))
            rows.append(np.full(len(encoded), label))
    spans = _spans(np.concatenate(lengths))
    return ImageFiles(os.fsencode(root), b"".join(chunks), spans, np.concatenate(rows), classes)


def _spans(lengths: np.ndarray) -> np.ndarray:
    ends = lengths.cumsum()
    return np.stack([ends - lengths, ends], 1)


def _walk(root: Path, folder: str, above: tuple[Path, ...] = ()) -> Iterator[list[str]]:
    """Yields each folder's images, relative to `root`. Links are followed, except back to a folder above."""
    real = (root / folder).resolve()
    if real in above or (real in (root, *root.parents) and folder):
        return
    prefix = f"{folder}/" if folder else ""
    images, folders = [], []
    for entry in _entries(root / folder):
        # A link with an image's name is taken for one unseen: a stat for each would be most of the time.
        if entry.name.lower().endswith(EXTENSIONS) and not entry.is_dir(follow_symlinks=False):
            images.append(prefix + entry.name)
        elif entry.is_dir():
            folders.append(prefix + entry.name)
    yield sorted(images)
    for inner in sorted(folders):
        yield from _walk(root, inner, (*above, real))


def _has_images(root: Path, folder: str) -> bool:
    return any(entry.name.lower().endswith(EXTENSIONS) for entry in _entries(root / folder)) or any(_walk(root, folder))


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            yield from (entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX")
    except OSError as error:
        raise UserError(f"Can't list {folder}: {error.strerror}. Check its permissions.") from None


def _subfolders(root: Path) -> list[str]:
    return sorted(entry.name for entry in _entries(root) if entry.is_dir())


def _existing_folder(path: str | os.PathLike[str]) -> Path:
    root = Path(path).expanduser().resolve()
    if not root.is_dir():
        problem = "is a file" if root.exists() else "doesn't exist"
        raise UserError(f"{root} {problem}. Point data.path at a folder of images.")
    return root
