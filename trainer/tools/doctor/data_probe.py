"""Times the reading of the user's data. To be run in a child process, since storage can hang."""

import os
import random
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from time import perf_counter

from trainer.images.decode import BadImage, open_image, read_bytes, to_rgb
from trainer.images.index import find_images
from trainer.messages import UserError
from trainer.shards.listing import find_files
from trainer.tools.doctor.readings import DataReading

MAX_SECONDS = 3.0
MAX_FILES = 200
MAX_BYTES = 256 << 20
CHUNK_BYTES = 4 << 20


def read_data(data_path: str) -> DataReading:
    """Read a sample of the files at `data_path` for a few seconds. Images are also decoded."""
    path = Path(data_path).expanduser()
    if not path.exists():  # It may be a glob or a numbered range.
        files = find_files(path, ("", path.suffix))  # Any file counts. An error names the suffix.
        return _read_other_files(path, [Path(file.name) for file in files])
    try:
        images = find_images(path)
    except UserError:
        names = [path] if path.is_file() else filter(Path.is_file, path.rglob("*"))
        return _read_other_files(path, names)
    indices = random.sample(range(len(images)), min(len(images), MAX_FILES))
    return _read_images(path, map(images.path, indices))


def _read_images(folder: Path, names: Iterable[str]) -> DataReading:
    files = 0
    total_bytes = 0
    read_seconds = 0.0
    decode_seconds = 0.0
    unreadable = []
    for name in names:
        _drop_from_page_cache(name)
        files += 1
        start = perf_counter()
        try:
            content = read_bytes(name)
            total_bytes += len(content)
            read_at = perf_counter()
            read_seconds += read_at - start
            to_rgb(open_image(content))
            decode_seconds += perf_counter() - read_at
        except BadImage as error:
            unreadable.append(f"{name}: {error}")
        if read_seconds + decode_seconds > MAX_SECONDS:
            break
    decoded_per_second = (files - len(unreadable)) / (decode_seconds or 1)
    return DataReading(str(folder), files, total_bytes, read_seconds, decoded_per_second, unreadable)


def _read_other_files(path: Path, names: Iterable[Path]) -> DataReading:
    """These may be huge, so they are read in chunks, and only until a limit is reached."""
    files = 0
    total_bytes = 0
    seconds = 0.0
    for name in islice(names, MAX_FILES):
        _drop_from_page_cache(name)
        files += 1
        start = perf_counter() - seconds  # The clock stands still between files.
        with name.open("rb", buffering=0) as file:
            while total_bytes < MAX_BYTES and perf_counter() - start < MAX_SECONDS:
                chunk = file.read(CHUNK_BYTES)
                if not chunk:
                    break
                total_bytes += len(chunk)
        seconds = perf_counter() - start
        if total_bytes >= MAX_BYTES or seconds >= MAX_SECONDS:
            break
    if not total_bytes:
        raise UserError(f"{path} holds no data")
    return DataReading(str(path), files, total_bytes, seconds)


def _drop_from_page_cache(name: str | Path) -> None:
    """Otherwise memory would be timed, and not the storage. macOS lacks the call."""
    with suppress(OSError, AttributeError), open(name, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
