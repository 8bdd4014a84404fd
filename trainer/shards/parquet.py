"""The rows of Parquet files, which are read a row group at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trainer.messages import UserError, suggest
from trainer.shards.dataset import BLOCK_MB, Layout, Shards
from trainer.shards.files import File
from trainer.shards.listing import Paths, find_files, in_threads

SUFFIXES = (".parquet", ".parq", ".pq", ".parquet.gzip")


class ParquetShards(Shards):
    """The rows of Parquet files, each as {column: value}. A list of numbers becomes a NumPy array.

    Args:
        paths: A file, a folder, a glob, a range such as "part-{00..15}.parquet", or a list of those. Any may be a URL.
        transform: Is called on each dict, and returns the sample.
        columns: Those to read. By default, all of the first file's.
        block_mb: How much is read in one go, if the row groups are smaller.
        window_mb: How much is shuffled together, over all ranks.
        storage_options: For fsspec, such as an endpoint.
    """

    def __init__(
        self,
        paths: Paths,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        *,
        columns: Sequence[str] | None = None,
        block_mb: float = BLOCK_MB,
        window_mb: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        files = find_files(paths, SUFFIXES, storage_options)
        self._footers = in_threads(read_footer, files)
        if columns is None:
            names = self._footers[0].schema.to_arrow_schema().names
            columns = [name for name in names if not name.startswith("__index_level_")]  # pandas' row numbers
        self.columns = [columns] if isinstance(columns, str) else list(columns)
        self._group_edges = []
        layouts = []
        for file, footer in zip(files, self._footers, strict=True):
            _check_columns(file, footer, self.columns)
            groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
            edges = np.cumsum([0, *(group.num_rows for group in groups)])
            self._group_edges.append(edges)
            layouts.append(Layout(int(edges[-1]), sum(map(self._bytes_of, groups)), edges[:-1]))
        super().__init__(files, layouts, transform, block_mb, window_mb)

    def schemas(self) -> dict[str, pa.Schema]:
        """Each file's columns and metadata, by the file's name."""
        pairs = zip(self._files, self._footers, strict=True)
        return {file.name: footer.schema.to_arrow_schema() for file, footer in pairs}

    def _bytes_of(self, group: pq.RowGroupMetaData) -> int:
        chunks = [group.column(number) for number in range(group.num_columns)]
        prefixes = tuple(f"{name}." for name in self.columns)
        return sum(chunk.total_uncompressed_size for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes))

    def _read(self, number: int, start: int, stop: int) -> Any:
        """The rows in Arrow's own format, from which one can be taken without decoding the others."""
        edges = self._group_edges[number]
        first, last = (np.searchsorted(edges, [start, stop - 1], "right") - 1).tolist()
        table = read_groups(self._files[number], self._footers[number], range(first, last + 1), self.columns)
        rows = table.slice(start - edges[first], stop - start)
        output = pa.BufferOutputStream()
        with pa.ipc.new_stream(output, rows.schema) as writer:
            writer.write_table(rows)
        return output.getvalue()

    def _sample(self, number: int, first: int, row: int, content: Any) -> dict[str, Any]:
        table = pa.ipc.open_stream(pa.py_buffer(content)).read_all()
        return {name: _value(table[name][row]) for name in self.columns}


def read_footer(file: File) -> pq.FileMetaData:
    with _naming_damage(file):
        return pq.read_metadata(file.open())


def _check_columns(file: File, footer: pq.FileMetaData, columns: list[str]) -> None:
    names = footer.schema.to_arrow_schema().names
    for name in columns:
        if name not in names:
            raise UserError(f"{file.name} has no column '{name}'. {suggest(name, names)}")


def read_groups(file: File, footer: pq.FileMetaData, groups: range, columns: list[str]) -> pa.Table:
    with _naming_damage(file):
        # With pre_buffer, neighbouring columns and row groups come in one read.
        reader = pq.ParquetFile(file.open(), metadata=footer, pre_buffer=True, page_checksum_verification=True)
        table = reader.read_row_groups(groups, columns, use_threads=False)
        table.validate(full=True)
    if len(table) != sum(footer.row_group(number).num_rows for number in groups):
        raise file.damaged("it has fewer rows than its footer says")
    return table


@contextmanager
def _naming_damage(file: File) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise file.damaged(error) from None


def _value(scalar: pa.Scalar) -> Any:
    """torch's collate would turn Python lists inside out, and stacks arrays."""
    if not scalar.is_valid:
        return math.nan if pa.types.is_floating(scalar.type) else None  # pandas stores NaN as null.
    if isinstance(scalar.type, pa.FixedShapeTensorType):
        return _value(scalar.value).reshape(scalar.type.shape)
    if isinstance(scalar, pa.ExtensionScalar) and isinstance(scalar.value, pa.ListScalar):
        return _value(scalar.value)  # such as an Array2D, once Hugging Face datasets has been imported
    if isinstance(scalar, pa.StructScalar):
        return {name: _value(field) for name, field in scalar.items()}
    if not isinstance(scalar, pa.ListScalar) or isinstance(scalar, pa.MapScalar):
        return scalar.as_py()
    value = scalar.values
    if pa.types.is_integer(value.type) or pa.types.is_floating(value.type) or pa.types.is_boolean(value.type):
        return value.to_numpy(zero_copy_only=False, writable=True).copy()
    items = [_value(item) for item in value]
    is_grid = all(isinstance(item, np.ndarray) and item.shape == items[0].shape for item in items)
    return np.stack(items) if items and is_grid else items
