"""Finds the image recipe's training and validation images in tar or Parquet shards, and their classes."""

import glob
from contextlib import suppress
from pathlib import Path

from trainer import Recipe, UserError, notice
from trainer.images.listing import has_images, has_own_images, subfolders
from trainer.images.sharded_files import SUFFIXES, ShardedFiles
from trainer.recipe_hooks import redefines
from trainer.shards.files import File, is_url
from trainer.shards.listing import find_files, split_by_name


class ShardOptions:
    """A recipe that inherits from this gets these options, and `read_shard_options` gives their values."""

    _yields_its_names = True  # A subclass of the image recipe may have had either first, with its own meaning.

    num_classes: int | None = None  # for shards that don't name their classes, as tar files don't
    label_column: str | None = None  # in Parquet files, or the label's extension in tar files


def read_shard_options(recipe: Recipe) -> ShardOptions:
    """The options' values. A subclass's own num_classes counts too, if it is a number."""
    options = ShardOptions()
    count = recipe.config.recipe.get("num_classes")
    options.num_classes = count if isinstance(count, int) else None
    if not redefines(type(recipe), ShardOptions, "label_column"):
        options.label_column = recipe.config.recipe.get("label_column")
    return options


def find_shards(path: str, may_be_flat: bool) -> list[File]:
    """The shards that `path` names. There are none in a folder of images, whatever else it holds.

    Such a folder has images in its subfolders, or if it `may_be_flat`, in itself.
    """
    root = Path(path).expanduser()
    if not root.is_dir():
        is_pattern = is_url(path) or glob.has_magic(path) or "{" in path
        names_shards = path.lower().endswith(SUFFIXES) or (is_pattern and not root.exists())
        return find_files(path, SUFFIXES) if names_shards else []
    root = root.resolve()
    for name in subfolders(root):
        with suppress(UserError):  # A folder that can't be listed may be one that isn't used.
            if has_images(root, name):
                return []
    if may_be_flat and has_own_images(root):
        return []
    try:
        return find_files(path, SUFFIXES)
    except UserError:  # With neither, the folder's own error says what is expected.
        return []


def shard_splits(
    files: list[File], options: ShardOptions, known: tuple[str, ...]
) -> tuple[ShardedFiles, ShardedFiles | None]:
    """The training and the validation images. `known` are the classes of a stored run, if there is one."""
    train_files, val_files = split_by_name(files)
    train = _open(train_files, options, known)
    val = _open(val_files, options, train.classes) if val_files else None
    if val is None:
        # The last samples are no fair hold-out: in shards that are sorted by class, they are whole classes.
        notice("There is no validation. For that, name some shards train and others val, as in val-000.tar.")
    elif val.classes != train.classes:
        raise UserError(
            f"{train_files[0].name} and {val_files[0].name} name different classes, so their labels don't agree. "
            "Write both with the same ones."
        )
    validation = (
        f", and {len(val):,} validation images in {len(val_files):,}, such as {val_files[0].name}" if val else ""
    )
    notice(
        f"Found {len(train):,} training images of {len(train.classes):,} classes in {len(train_files):,} shard(s)"
        f"{validation}."
    )
    return train, val


def shards_for_scoring(files: list[File], options: ShardOptions, known: tuple[str, ...]) -> ShardedFiles:
    """The validation shards among `files`, or else all of them, for a model that was trained on the `known` classes."""
    train_files, val_files = split_by_name(files)
    return _open(val_files or train_files, options, known)


def _open(files: list[File], options: ShardOptions, known: tuple[str, ...]) -> ShardedFiles:
    """The classes are those that the files name, or else the `known` ones, or else numbers. They are never guessed."""
    images = ShardedFiles(files, label=options.label_column)
    count = options.num_classes
    if count is not None and count < 2:
        raise UserError(f"recipe.num_classes={count} is too few. It must be at least 2.")
    images.classes = images.classes or known or tuple(map(str, range(count or 0)))
    if not images.classes:
        raise UserError(
            f"{files[0].name} doesn't say how many classes there are. "
            "Add recipe.num_classes=N for the labels 0 to N - 1, such as 1000 for ImageNet."
        )
    if count is not None and count != len(images.classes):
        raise UserError(
            f"recipe.num_classes={count}, but the shards or the run's checkpoint have {len(images.classes):,} classes. "
            "Give that number, or use other shards or a new run.dir."
        )
    return images
