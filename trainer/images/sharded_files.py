"""The images and labels in tar or Parquet shards, with what an ImageFolder needs of a list of files."""

import copy
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from trainer.images.decode import BadImage, read_bytes
from trainer.images.listing import EXTENSIONS
from trainer.messages import UserError
from trainer.shards import parquet, tar
from trainer.shards.dataset import BLOCK_MB, Shards
from trainer.shards.files import File
from trainer.shards.listing import Paths, find_files

SUFFIXES = (*tar.SUFFIXES, *parquet.SUFFIXES)
IMAGE_FIELDS = tuple(extension.removeprefix(".") for extension in EXTENSIONS)
SAMPLES_TRIED = 16  # for an image at the start. A README in a tar file is a sample without one.
FORMAT = (
    "A sample of a tar file is KEY.jpg and KEY.cls, with no dot in KEY. "
    "An archive of class folders must be unpacked first."
)


@dataclass(frozen=True)
class _Labels:
    """Stands in for an array of labels. Each is read with its sample, since reading all would take an epoch."""

    read: Callable[[int], int]
    dtype = np.dtype(np.int64)

    def __getitem__(self, indices: Any) -> Any:
        if isinstance(indices, int | np.integer):
            return self.read(int(indices))
        return np.array([self.read(index) for index in indices], self.dtype)


class ShardedFiles:
    """Like `ImageFiles`, for images that are stored in `shards`. `ImageShards` describes the arguments.

    Unless `labelled`, every label is 0.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        classes: Sequence[str] = (),
        image: str | None = None,
        label: str | None = None,
        labelled: bool = True,
        block_mb: float = BLOCK_MB,
        window_mb: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        files = find_files(paths, SUFFIXES, storage_options)
        self.shards: Shards
        self.classes = tuple(classes)  # Empty if they aren't known.
        if _are_parquet(files):
            schema = parquet.read_footer(files[0]).schema.to_arrow_schema()
            image = image or _only_column(files[0], schema, _image_columns(schema), "image")
            label = (label or _only_column(files[0], schema, _label_columns(schema), "label")) if labelled else None
            columns = [image, label] if label else [image]
            table = parquet.ParquetShards(files, columns=columns, block_mb=block_mb, window_mb=window_mb)
            self.shards = table
            self.classes = self.classes or _shared_classes(table.schemas(), label)
        else:
            label = (label or "cls") if labelled else None
            self.shards = tar.TarShards(files, decode=False, block_mb=block_mb, window_mb=window_mb)
        self._image_fields = (image,) if image else IMAGE_FIELDS
        self._label_field = label
        self._labels_read: dict[int, Any] = {}  # Each waits here after its image, so that a sample is parsed once.
        self._check_first_image(files[0])

    def __len__(self) -> int:
        return len(self.shards)

    @property
    def labels(self) -> _Labels:
        return _Labels(self._label)

    def path(self, index: int) -> str:
        """The image's name for the user: "a.tar#KEY", or "a.parquet#ROW (its file's name)"."""
        file, row = self.shards.origin(index)
        sample = self.shards[index]
        stored = self._stored_image(sample)
        first_name = stored.get("path") if isinstance(stored, dict) else None
        name = f"{file.name}#{sample.get(tar.KEY, row)}"
        return f"{name} ({first_name})" if first_name else name

    def read(self, index: int) -> bytes:
        """The encoded image. Raises BadImage if the sample has none."""
        sample = self.shards[index]
        stored = self._stored_image(sample)
        if isinstance(stored, dict):
            stored = stored.get("path") if stored.get("bytes") is None else stored["bytes"]
        if stored and isinstance(stored, str):
            stored = self._read_linked(index, stored)
        if not isinstance(stored, bytes):
            # cat.1.jpg and cat.2.jpg are the fields 1.jpg and 2.jpg of one sample.
            fields = ", ".join(field for field in sample if field != tar.KEY)
            raise BadImage(f"the sample has no image among its fields {fields:.80}")
        if self._label_field in sample:
            self._labels_read[index] = sample[self._label_field]
        return stored

    def hold_out(self, samples: int) -> tuple[Self, Self]:
        """All but the last `samples` images, and those."""
        rest, held_out = self.shards.hold_out(samples)
        return self._with_shards(rest), self._with_shards(held_out)

    def _with_shards(self, shards: Shards) -> Self:
        part = copy.copy(self)
        vars(part).update(shards=shards, _labels_read={})
        return part

    def _read_linked(self, index: int, path: str) -> bytes:
        """For a data set that was loaded from a folder, to_parquet writes only each image's path."""
        file, _ = self.shards.origin(index)
        if file.is_remote or not os.path.isabs(path):  # It doesn't mean a file on this machine.
            raise UserError(
                f"{self.path(index)} is only the path of an image. Write the file again with the images in it, "
                "as push_to_hub does, or train on their folder."
            )
        try:
            return read_bytes(path)
        except BadImage as error:
            raise BadImage(f"the shard holds only its path, which can't be read ({error})") from None

    def _stored_image(self, sample: dict[str, Any]) -> Any:
        return next((sample[field] for field in self._image_fields if field in sample), None)

    def _label(self, index: int) -> int:
        if self._label_field is None:
            return 0
        stored = self._labels_read.pop(index, None)
        if stored is None:
            sample = self.shards[index]
            if self._label_field not in sample:
                raise UserError(f"{self.path(index)} has no label in a .{self._label_field} file. {FORMAT}")
            stored = sample[self._label_field]
        label = _whole_number(stored)
        if label is None or label < 0:
            raise UserError(
                f"{self.path(index)} has the label {stored!r:.40}. Labels must be whole numbers from 0. "
                "Number the classes, and leave out files that have no labels, such as a test split."
            )
        if self.classes and label >= len(self.classes):
            raise UserError(
                f"{self.path(index)} has the label {label}, but {len(self.classes):,} classes have the labels 0 to "
                f"{len(self.classes) - 1}. Give the right number of classes, or repair the shard."
            )
        return label

    def _check_first_image(self, file: File) -> None:
        """Files of another kind then fail at once, and not at the first validation."""
        problem = "there are no samples"
        for index in range(min(len(self), SAMPLES_TRIED)):
            try:
                self.read(index)
            except BadImage as error:
                problem = f"for {self.path(index)}, {error}"
            else:
                self._label(index)
                return
        cure = "Check the path." if _are_parquet([file]) else FORMAT
        raise UserError(f"{file.name} doesn't begin with images: {problem}. {cure}")


def _whole_number(stored: Any) -> int | None:
    """Also from text, a boolean, or the float that pandas makes of a column that once had a gap."""
    try:
        number = float(stored.decode("utf-8-sig") if isinstance(stored, bytes) else stored)
    except (TypeError, ValueError):
        return None
    return int(number) if number.is_integer() else None


def _are_parquet(files: list[File]) -> bool:
    tables = [file for file in files if file.ends_in(parquet.SUFFIXES)]
    if 0 < len(tables) < len(files):
        other = next(file for file in files if file not in tables)
        raise UserError(f"{tables[0].name} and {other.name} differ in format. Give a glob for one, such as *.tar.")
    return bool(tables)


def _image_columns(schema: pa.Schema) -> list[str]:
    """Hugging Face datasets stores an image as a struct of `bytes` and `path`."""
    if "image" in schema.names:
        return ["image"]
    return [
        field.name for field in schema if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0
    ]


def _label_columns(schema: pa.Schema) -> list[str]:
    if "label" in schema.names:
        return ["label"]
    return [name for name in schema.names if name == "labels" or _class_names(schema, name)]


def _only_column(file: File, schema: pa.Schema, candidates: list[str], role: str) -> str:
    if len(candidates) != 1:
        option = "recipe.label_column=NAME, or " if role == "label" else ""
        raise UserError(
            f"It isn't clear which column of {file.name} is the {role}: it has {', '.join(schema.names)}. "
            f'Name it with {option}ImageShards(..., {role}="NAME").'
        )
    return candidates[0]


def _class_names(schema: pa.Schema, column: str | None) -> tuple[str, ...]:
    """Those that Hugging Face datasets notes for a ClassLabel column. Empty for any other."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return tuple(map(str, features[column]["names"]))
    except (KeyError, TypeError, ValueError):
        return ()


def _shared_classes(schemas: dict[str, pa.Schema], column: str | None) -> tuple[str, ...]:
    files_by_classes = {_class_names(schema, column): name for name, schema in schemas.items()}
    files_by_classes.pop((), None)
    if len(files_by_classes) > 1:
        one, other, *_ = files_by_classes.values()
        raise UserError(f"{one} and {other} name different classes, so their labels don't agree. Leave one out.")
    return next(iter(files_by_classes), ())
