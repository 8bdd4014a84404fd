"""One file of a data set, local or remote. All reading goes through here, and is retried if the file is remote."""

import io
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from trainer.messages import UserError, notice

T = TypeVar("T")
RETRY_SECONDS = 300.0  # long enough for a server's restart, and shorter than the watchdog's limit
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 10.0
LFS_POINTER = b"version https://git-lfs"
LFS_POINTER_SIZES = range(125, 140)
_FINAL_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotImplementedError)


@dataclass(frozen=True)
class File:
    """A file as it was listed. `version` changes with its content, as a time or an ETag does."""

    name: str  # a local path, or a URL
    size: int
    version: str = ""
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def is_remote(self) -> bool:
        return is_url(self.name)

    def ends_in(self, suffixes: tuple[str, ...]) -> bool:
        """Whatever the case, and before a URL's query, such as its signature."""
        path = self.name.partition("?")[0] if self.is_remote else self.name
        return path.lower().endswith(suffixes)

    def read(self, start: int, stop: int) -> bytes:
        """Exactly the bytes from `start` up to `stop`, or up to the file's end."""
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        seconds = RETRY_SECONDS if self.is_remote else 0
        if self.size in LFS_POINTER_SIZES:
            retrying(self._refuse_lfs_pointer, self.name, seconds)
        content = retrying(lambda: self._read(start, stop), self.name, seconds)
        if len(content) > stop - start:
            raise UserError(f"The server of {self.name} can't send a part of a file. Use one that serves byte ranges.")
        if len(content) < stop - start:
            raise self.damaged("it has become shorter since the run began")
        return content

    def open(self) -> "Reader":
        return Reader(self)

    def damaged(self, problem: object) -> UserError:
        """The error to raise for this file."""
        reason = " ".join(str(problem).split()).rstrip(".")
        return UserError(f"{self.name} is damaged: {reason}. Copy or write it again, or leave it out.")

    def _refuse_lfs_pointer(self) -> None:
        """A clone that was made without Git LFS has these in place of its data."""
        if self._read(0, self.size).startswith(LFS_POINTER):
            raise UserError(f"{self.name} is only Git LFS's pointer to the data. Run `git lfs pull` in its folder.")

    def _read(self, start: int, stop: int) -> bytes:
        if self.is_remote:
            # Looked up each time: fsspec keeps one for each process, since a connection doesn't survive a fork.
            system, path = fsspec.url_to_fs(self.name, **self.storage_options)
            return system.cat_file(path, start=start, end=stop)
        with open(self.name, "rb", buffering=1 << 9) as file:  # A larger buffer would read on past a tar's header.
            file.seek(start)
            return file.read(stop - start)


class Reader(io.RawIOBase):
    """A `File` for the libraries that want a file object."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        content = self._file.read(self._position, self._file.size if size < 0 else self._position + size)
        self._position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


def is_url(name: str) -> bool:
    return "://" in name


def retrying(attempt: Callable[[], T], name: str, seconds: float) -> T:
    """What `attempt` returns. It is repeated for `seconds` after an error that may pass, such as a lost connection."""
    deadline = time.monotonic() + seconds
    pause = FIRST_PAUSE_SECONDS
    while True:
        try:
            return attempt()
        except UserError:
            raise
        except Exception as error:  # Each of fsspec's back ends has errors of its own.
            reason = f"{type(error).__name__}: {error}".rstrip(". ")
            if _is_final(error) or time.monotonic() >= deadline:
                raise UserError(f"Can't read {name} ({reason}). Check the path, its storage and your access.") from None
            if pause == FIRST_PAUSE_SECONDS:
                notice(f"Reading {name} failed ({reason}). Trying again for up to {seconds:.0f} s.", every_rank=True)
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


def cache_folder(name: str) -> Path:
    """Where to keep what is worked out from the data. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "multigpu-trainer", name)


def _is_final(error: BaseException) -> bool:
    """fsspec reports an HTTP server that is down as a missing file, with the real error as the cause."""
    if isinstance(error, FileNotFoundError) and isinstance(error.__cause__, OSError):
        error = error.__cause__
    return isinstance(error, _FINAL_ERRORS) or getattr(error, "status", None) in (401, 403, 404)
