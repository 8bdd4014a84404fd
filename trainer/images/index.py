"""Lists the images under a folder, with their classes and split."""

import os
import re
import unicodedata
from pathlib import Path

import numpy as np

from trainer.hardware.launch import once_per_node
from trainer.images.files import ImageFiles, spans_of
from trainer.images.hold_out import SHARE, choose_rows, split
from trainer.images.listing import (
    EXTENSIONS,
    LeftOut,
    entries,
    folders_with_images,
    has_own_images,
    holds_image,
    is_dead_link,
    printable,
    subfolders,
    walk,
)
from trainer.messages import UserError, notice, suggest

TRAIN_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation", "test")
MAX_NAMED = 10


def find_images(path: str | os.PathLike[str]) -> ImageFiles:
    """Every image in a flat or nested folder, or the one that `path` names, all with label 0."""
    file = Path(path).expanduser().absolute()
    if file.suffix.lower() in EXTENSIONS and file.is_file():
        return ImageFiles.of(os.fsencode(file.parent), [os.fsencode(file.name)], np.zeros(1, np.int64))
    root = _existing_folder(path)
    files = once_per_node(f"images {root}", lambda: _scan(root, {"": 0}, ()))
    if not len(files):
        raise UserError(f"There are no images in {root}. Files must end in {', '.join(EXTENSIONS)}.")
    return files


def find_classes(path: str | os.PathLike[str], seed: int = 0) -> tuple[ImageFiles, ImageFiles | None]:
    """The training and validation images of PATH/train/CLASS and PATH/val/CLASS, or of PATH/CLASS with a hold-out."""
    train, val = scan_classes(path)
    if val is not None:
        return train, val
    held = choose_rows(train, seed)
    notice(
        f"There is no validation folder, so {held.sum():,} of {len(train):,} images are held out: "
        f"{SHARE:.0%} of each class, chosen by seed={seed}."
    )
    return split(train, held)


def scan_classes(path: str | os.PathLike[str], known: tuple[str, ...] = ()) -> tuple[ImageFiles, ImageFiles | None]:
    """As `find_classes`, but nothing is held out. If the classes are the `known` ones, they keep their labels."""
    train_root, val_root = _split_folders(_existing_folder(path))
    train = once_per_node(f"classes {train_root}", lambda: _scan_training(train_root, known))
    if val_root is None:
        return train, None
    if val_root.name.lower() == "test":
        notice(f"There is no val folder, so {val_root} is used for validation and picks best.pt.")
    return train, once_per_node(f"classes {val_root}", lambda: _scan_validation(val_root, train.classes))


def scan_for_scoring(path: str | os.PathLike[str], classes: tuple[str, ...]) -> ImageFiles:
    """The validation folder in `path`, or else all of it, labelled as a trained model's `classes` are."""
    train_root, val_root = _split_folders(_existing_folder(path))
    root = val_root or train_root
    return once_per_node(f"scored {root}", lambda: _scan_validation(root, classes))


def _split_folders(root: Path) -> tuple[Path, Path | None]:
    """The folder of training classes, and that of validation classes if there is one."""
    for entry in entries(root):
        if entry.name.lower() in (*TRAIN_NAMES, *VALIDATION_NAMES) and is_dead_link(entry):
            raise UserError(f"{entry.path} is a link to {os.readlink(entry)}, which is missing. Repair or remove it.")
    names = subfolders(root)
    folders = {name.lower(): root / name for name in names}
    train_root = _first_present(TRAIN_NAMES, folders)
    val_root = _first_present(VALIDATION_NAMES, folders)

    if train_root is None or _is_a_class(train_root, names):
        if val_root and subfolders(val_root):
            raise UserError(
                f"{root} has {val_root.name}/ but no train/ with a folder for each class. "
                f"Put the training classes in {root / 'train'}."
            )
        _refuse_splits_as_classes(root, names)
        return root, None  # A val_root is a class that happens to be called "test" or "valid".
    unused = [name for name in names if root / name not in (train_root, val_root)]
    if unused:
        notice(f"There is a {train_root.name}/ folder, so those beside it aren't used: {_list_names(unused)}.")
    return train_root, val_root


def _first_present(names: tuple[str, ...], folders: dict[str, Path]) -> Path | None:
    for name in names:
        if name in folders:
            return folders[name]
    return None


def _is_a_class(folder: Path, names: list[str]) -> bool:
    """Whether train/ is a class like car/ beside it. Beside test1/ or train_masks/ it is a split without classes."""
    if not has_own_images(folder) or len(folders_with_images(folder)) > 1:
        return False
    others = [name for name in names if name != folder.name]
    splits = sum(map(_is_named_like_a_split, others))
    classes = len(others) - splits
    return classes > splits


def _refuse_splits_as_classes(root: Path, names: list[str]) -> None:
    """Raise UserError for folders such as seg_train and seg_test, which would otherwise be learnt as two classes."""
    training = [name for name in names if _is_named_like(name, TRAIN_NAMES)]
    validation = [name for name in names if _is_named_like(name, VALIDATION_NAMES)]
    if training and validation and set(names) == {*training, *validation}:
        raise UserError(
            f"The folders in {root} look like splits and not classes: {_list_names(names)}. "
            "Name them train and val, each with a folder for each class."
        )


def _is_named_like(name: str, splits: tuple[str, ...]) -> bool:
    """Whether a word in the folder's `name` is one of `splits`, as in seg_train, test1 and Testing."""
    words = re.findall("[a-z]+", name.lower())
    return any(word.removesuffix("ing") in splits for word in words)


def _is_named_like_a_split(name: str) -> bool:
    return _is_named_like(name, (*TRAIN_NAMES, *VALIDATION_NAMES))


def _scan_training(root: Path, known: tuple[str, ...]) -> ImageFiles:
    """List `root`'s class folders. Labels follow the sorted names, or `known` if that has the same classes."""
    folders = _class_folders(root, f"The layout is {root}/CLASS/picture.jpg.")
    spellings: dict[str, str] = {}
    for name in folders:
        spellings.setdefault(_nfc(name), name)
    nested = [name for name in folders if not has_own_images(root / name) and len(subfolders(root / name)) > 1]
    if nested:
        folder = root / nested[0]
        notice(
            f"{printable(str(folder))} is one class, with the images of {_list_names(subfolders(folder))}. "
            "If those are the classes or the splits, point data.path at it.",
            every_rank=True,
        )
    is_known = sorted(map(_nfc, known)) == sorted(spellings)
    classes = known if is_known else tuple(spellings.values())
    return _scan(root, _labels(root, folders, classes), classes)


def _scan_validation(root: Path, classes: tuple[str, ...]) -> ImageFiles:
    folders = _class_folders(root, f"Sort it into {root}/CLASS/, or move it away.")
    return _scan(root, _labels(root, folders, classes), classes)


def _class_folders(root: Path, cure: str) -> list[str]:
    """The folders in `root` that hold images. Whatever else might have been meant for use is named in a notice.

    `cure` goes into the error if there are none.
    """
    folders = folders_with_images(root)
    empty = sorted(set(subfolders(root)) - set(folders))
    if not folders:
        endings = f" Files must end in {', '.join(EXTENSIONS)}." if empty else ""
        raise UserError(f"{root} has no class folders with images. {cure}{endings}")
    left_out = {
        "folder(s) with no image that can be read": empty,
        "image(s) in no class folder": sorted(entry.name for entry in entries(root) if _is_loose_image(entry)),
        "dead link(s)": sorted(entry.name for entry in entries(root) if is_dead_link(entry)),
    }
    for what, names in left_out.items():
        if names:
            notice(
                f"{printable(str(root))} has {len(names):,} {what}, left out: {_list_names(names)}.", every_rank=True
            )
    return folders


def _is_loose_image(entry: os.DirEntry[str]) -> bool:
    return holds_image(entry) and os.path.isfile(entry)


def _labels(root: Path, folders: list[str], classes: tuple[str, ...]) -> dict[str, int]:
    """Each folder's label, in the order of the labels."""
    known = {_nfc(name): label for label, name in enumerate(classes)}
    for name in folders:
        if _nfc(name) not in known:
            raise UserError(
                f"{root / name} is a class that the training set lacks. Rename or remove it. {suggest(name, classes)}"
            )
    labels = {name: known[_nfc(name)] for name in folders}
    return dict(sorted(labels.items(), key=lambda pair: pair[1]))


def _nfc(name: str) -> str:
    """One Unicode form, for comparing names: macOS writes é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def _scan(root: Path, labels: dict[str, int], classes: tuple[str, ...]) -> ImageFiles:
    """List the images in each of the folders that `labels` names, with that folder's label."""
    chunks = []
    lengths = [np.zeros(0, np.int64)]  # np.concatenate needs one array at least.
    file_labels = [np.zeros(0, np.int64)]
    left_out = LeftOut()
    for folder, label in labels.items():
        for names in walk(root, folder, left_out):
            if not names:
                continue
            encoded = os.fsencode("\0".join(names)).split(b"\0")  # Much faster than a call for each name.
            chunks.append(b"".join(encoded))
            lengths.append(np.fromiter(map(len, encoded), np.int64))
            file_labels.append(np.full(len(encoded), label))
    if any(chunks):  # With no image at all, the caller's error says more.
        left_out.report()
    spans = spans_of(np.concatenate(lengths))
    return ImageFiles(os.fsencode(root), b"".join(chunks), spans, np.concatenate(file_labels), classes)


def _list_names(names: list[str]) -> str:
    """The first few names, for a message."""
    listed = printable(", ".join(names[:MAX_NAMED]))
    return f"{listed}, ..." if len(names) > MAX_NAMED else listed


def _existing_folder(path: str | os.PathLike[str]) -> Path:
    root = Path(path).expanduser().resolve()
    if not root.is_dir():
        problem = "is a file" if root.exists() else "doesn't exist"
        raise UserError(f"{root} {problem}. Point data.path at a folder of images.")
    return root
