"""Finds where each sample of a tar file begins. A tar has no table of contents, so the result is kept."""

import gzip
import hashlib
import io
import os
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
from filelock import FileLock

from trainer.files import replacing
from trainer.messages import UserError, notice
from trainer.shards.clutter import CLUTTER
from trainer.shards.files import File, cache_folder, is_url, retrying
from trainer.shards.listing import RETRY_SECONDS, in_threads

COMPRESSED = (".tar.gz", ".tgz")
GZIP_MARK = b"\x1f\x8b"
COMPRESSION_MARKS = (GZIP_MARK, b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh91AY", b"PK\x03\x04")  # xz, zstd, bzip2, zip
SUFFIX = ".offsets.npy"  # of an index beside its tar file. It holds the file's size, and then the offsets.
STREAM_BYTES = 4 << 20  # of a read, where it doesn't pay to jump from header to header
ANNOUNCED_BYTES = 1 << 30


def key_and_field(path: str) -> tuple[str, str] | None:
    """WebDataset's rule: the member a/b.seg.png is the field "seg.png" of the sample "a/b". None if it is no field."""
    folder, slash, name = path.rpartition("/")
    stem, _, field = name.partition(".")
    is_metadata = path.startswith("__") and path.partition("/")[0].endswith("__")
    if not stem or not field or is_metadata or not CLUTTER.isdisjoint(path.lower().split("/")):
        return None
    return folder + slash + stem, field.lower()


def is_compressed(file: File) -> bool:
    return file.ends_in(COMPRESSED)


@contextmanager
def naming_damage(file: File) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise file.damaged(error) from None


def load_offsets(files: list[File]) -> list[np.ndarray]:
    """For each file, the offset of each sample and then that of the last one's end."""
    # Each rank starts elsewhere, so the ranks of a node divide the work and then find each other's results.
    first = len(files) * int(os.environ.get("RANK", 0)) // int(os.environ.get("WORLD_SIZE", 1)) % len(files)
    unknown_bytes = sum(file.size for file in files if not _cache_path(file).exists())
    is_slow = unknown_bytes > ANNOUNCED_BYTES
    offsets = in_threads(lambda file: _offsets(file, is_slow), files[first:] + files[:first])
    return offsets[len(files) - first :] + offsets[: len(files) - first]


def save_beside(file: File, offsets: np.ndarray) -> None:
    system, path = fsspec.url_to_fs(file.name + SUFFIX, **file.storage_options)
    try:
        system.pipe_file(path, _encoded(file, offsets))
    except (OSError, NotImplementedError) as error:
        raise UserError(f"Can't write {file.name}{SUFFIX} ({error!r}). Save the index where you may write.") from None


def _offsets(file: File, is_slow: bool) -> np.ndarray:
    cached = _cache_path(file)
    with ExitStack() as stack:
        with suppress(OSError):  # Without a cache, each start reads the headers again.
            cached.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(cached.with_suffix(".lock")))
            offsets = _decoded(file, cached.read_bytes())
            if offsets is not None:
                return offsets
        offsets = _decoded(file, _read_beside(file))
        if offsets is None:
            if is_slow:
                notice("Reading through the tar files to find their samples. Later runs will find that in the cache.")
            offsets = _scan(file)
        with suppress(OSError), replacing(cached) as output:
            output.write(_encoded(file, offsets))
        return offsets


def _cache_path(file: File) -> Path:
    name = file.name if file.is_remote else os.path.realpath(file.name)
    identity = repr((name, file.size, file.version))
    return cache_folder("tar-offsets-1") / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.npy"


def _read_beside(file: File) -> bytes:
    name = file.name + SUFFIX
    system, path = fsspec.url_to_fs(name, **file.storage_options)
    try:
        return retrying(lambda: system.cat_file(path), name, RETRY_SECONDS if is_url(name) else 0)
    except UserError:  # Most files have none.
        return b""


def _encoded(file: File, offsets: np.ndarray) -> bytes:
    output = io.BytesIO()
    np.save(output, np.insert(offsets, 0, file.size))
    return output.getvalue()


def _decoded(file: File, content: bytes) -> np.ndarray | None:
    """None unless it is the whole index of a file of this size."""
    try:
        numbers = np.load(io.BytesIO(content))
    except (ValueError, EOFError):
        return None
    return numbers[1:] if numbers.ndim == 1 and len(numbers) > 1 and numbers[0] == file.size else None


def _scan(file: File) -> np.ndarray:
    head = file.read(0, tarfile.BLOCKSIZE)
    if is_compressed(file) and not head.startswith(GZIP_MARK) and tarfile.POSIX_MAGIC[:5] in head:
        raise UserError(f"{file.name} isn't compressed, as happens in a browser's download. Name it .tar.")
    if not is_compressed(file) and head.startswith(COMPRESSION_MARKS):
        raise UserError(f"{file.name} is compressed. Unpack it to a plain tar, or if it is gzip, name it .tar.gz.")
    stream: Any = file.open()
    if file.is_remote or is_compressed(file):
        stream = io.BufferedReader(stream, STREAM_BYTES)
    if is_compressed(file):
        stream = gzip.GzipFile(fileobj=stream)
    with naming_damage(file), tarfile.TarFile(fileobj=stream) as archive:
        offsets = _sample_starts(archive, file)
        end = archive.offset
        # tarfile takes a broken header, or the file's end, for the end of the archive. The real end is only zeros.
        stream.seek(end)
        rest = stream.read(STREAM_BYTES)
        if not rest:
            raise file.damaged("it is cut short")
        while rest:
            if rest.strip(b"\0"):
                raise file.damaged(f"there is no valid header at byte {end:,}")
            rest = stream.read(STREAM_BYTES)
    return np.array([*offsets, end], np.int64)


def _sample_starts(archive: tarfile.TarFile, file: File) -> list[int]:
    starts = []
    fields_of: dict[str, set[str]] = {}
    current = None
    unnamed = None
    for member in archive:
        has_content = member.isfile() or member.issym() or member.islnk()
        parts = key_and_field(member.name) if has_content else None
        if parts is None:
            unnamed = member.name if member.isfile() else unnamed
            continue
        key, field = parts
        if not member.isfile():
            raise UserError(
                f"{member.name} in {file.name} is a link. Pack it with `tar --dereference --hard-dereference`."
            )
        fields = fields_of.setdefault(key, set())
        if key == current and field in fields:
            raise UserError(f"{file.name} has {member.name} twice in a row. Give each sample a name of its own.")
        if key != current and fields and field not in fields:
            raise UserError(
                f"In {file.name}, the files of the sample {key} aren't next to each other. "
                "Pack it with `tar --sort=name`, or on macOS with `find FOLDER -type f | sort | tar -cf NAME.tar -T -`."
            )
        if key != current:
            starts.append(member.offset)
            fields.clear()
            current = key
        fields.add(field)
    if unnamed and not starts:
        raise UserError(f"{file.name} has no samples. Name its files KEY.EXTENSION, unlike {unnamed}.")
    return starts
