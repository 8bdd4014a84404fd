"""Turns a folder, a glob, a numbered range or a URL into a sorted list of files."""

import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import takewhile
from typing import Any, TypeVar

import fsspec

from trainer.messages import UserError, notice
from trainer.shards.clutter import CLUTTER
from trainer.shards.files import File, is_url, retrying

T = TypeVar("T")
R = TypeVar("R")
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str] | File]  # A File has been listed already.
RETRY_SECONDS = 15.0  # Shorter than for a read, since the address may simply be wrong.
THREADS = 16  # that wait for a server's answers
TRAINING_WORDS = {"train", "training", "trainval"}
VALIDATION_WORDS = {"val", "valid", "validation", "dev", "eval", "evaluation"}
TEST_WORDS = {"test", "testing"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # trainData and TRAIN_DATA have two each.
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "Last-Modified", "created")


def find_files(paths: Paths, suffixes: tuple[str, ...], storage_options: Mapping[str, Any] | None = None) -> list[File]:
    """The files that `paths` name. Of a folder or a glob, only those that end in one of the `suffixes`."""
    if not paths:
        raise UserError("No path was given for the shards. Set data.path, or pass a folder, a glob or a URL.")
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    patterns: list[str | File] = []
    for path in listed:
        patterns += [path] if isinstance(path, File) else expand_ranges(os.fspath(path))
    find = partial(_find, suffixes=suffixes, options=dict(storage_options or {}))
    return [file for files in in_threads(find, patterns) for file in files]


def in_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` of each item, in order. The first error cancels the rest."""
    pool = ThreadPoolExecutor(THREADS)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


def split_by_name(files: list[File]) -> tuple[list[File], list[File]]:
    """The files to train on, and those named val, or else test. Names count only if some file is named train."""
    names = _below_shared_folder([file.name for file in files])
    named = [(file, _words(name)) for file, name in zip(files, names, strict=True)]
    others = [(file, words) for file, words in named if not words & TRAINING_WORDS]
    if len(others) == len(files):
        return files, []
    val = [file for file, words in others if words & VALIDATION_WORDS]
    test = [file for file, words in others if words & TEST_WORDS]
    left_out = {*val, *test}
    return [file for file in files if file not in left_out], val or test


def _words(name: str) -> set[str]:
    """In lower case. valset and valdata count as val."""
    return {re.sub("(data)?(set)?$", "", word.lower()) for word in _WORD.findall(name)}


def _below_shared_folder(names: list[str]) -> list[str]:
    paths = [name.replace(os.sep, "/").split("/") for name in names]
    folders = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, folders)))
    return ["/".join(path[shared:]) for path in paths]


def expand_ranges(pattern: str) -> list[str]:
    """The pattern a-{08..10}.tar stands for a-08.tar, a-09.tar and a-10.tar."""
    found = _RANGE.search(pattern)
    if found is None:
        return [pattern]
    first, last = found.groups()
    if int(first) > int(last):
        raise UserError(f"The range in {pattern} runs backwards. Write {{{last}..{first}}}.")
    numbers = (str(number).zfill(len(first)) for number in range(int(first), int(last) + 1))
    endings = expand_ranges(pattern[found.end() :])
    return [pattern[: found.start()] + number + ending for number in numbers for ending in endings]


def _find(pattern: str | File, suffixes: tuple[str, ...], options: dict[str, Any]) -> list[File]:
    if isinstance(pattern, File):
        return [pattern]
    pattern = pattern.removeprefix("file://")
    if is_url(pattern):
        try:
            system, path = fsspec.url_to_fs(pattern, **options)
        except (ImportError, ValueError) as error:
            raise UserError(f"fsspec can't open {pattern}: {error}") from None
        files = retrying(lambda: _find_remote(system, path, pattern, suffixes, options), pattern, RETRY_SECONDS)
    else:
        files = retrying(lambda: _find_local(os.path.expanduser(pattern), suffixes), pattern, 0)
    if not files:
        plain = [suffix for suffix in suffixes if suffix.count(".") == 1]
        raise UserError(f"{pattern} has no files that end in {' or '.join(plain)}. Check the path.")
    return sorted(files, key=lambda file: file.name)


def _find_local(pattern: str, suffixes: tuple[str, ...]) -> list[File]:
    """Not by fsspec, which doesn't follow links to folders."""
    stat = cache(os.stat)  # On a network drive, each call is slow.
    if os.path.isfile(pattern):
        names = [pattern]
    else:
        is_folder = os.path.isdir(pattern)
        if not is_folder and not glob.has_magic(pattern):
            raise UserError(f"{pattern} doesn't exist. Give a file, a folder, a glob or a URL.")
        search = os.path.join(glob.escape(pattern), "**") if is_folder else pattern
        matches = [name for name in glob.glob(search, recursive=True) if not os.path.isdir(name)]
        sizes = {name: stat(name).st_size if os.path.exists(name) else 0 for name in matches}
        names = _wanted(sizes, pattern, suffixes)
    return [File(name, stat(name).st_size, str(stat(name).st_mtime_ns)) for name in names]


def _find_remote(system: Any, path: str, url: str, suffixes: tuple[str, ...], options: dict[str, Any]) -> list[File]:
    system.invalidate_cache()
    has_query = url.startswith("http") and "?" in url
    if glob.has_magic(path) and not has_query:
        found = system.glob(path, detail=True)
    elif path.lower().endswith(suffixes) or has_query:
        info = system.info(path)
        if info["type"] == "file":
            return [_described(url, info, options)]
        found = system.find(path, detail=True)  # Spark writes a folder named table.parquet.
    else:
        found = system.find(path, detail=True)
    sizes = {name: info.get("size") or 0 for name, info in found.items() if info["type"] == "file"}
    files = []
    for name in _wanted(sizes, path, suffixes):
        info = found[name] if sizes[name] else system.info(name)  # A web page lists no sizes.
        files.append(_described(_as_url(system, name, path, url), info, options))
    return files


def _as_url(system: Any, name: str, path: str, url: str) -> str:
    """The URL of a file that was found under `url`, whose path within the file system is `path`."""
    head, found, _ = url.rpartition(path)
    return head + name if found else system.unstrip_protocol(name)


def _described(url: str, info: dict[str, Any], options: dict[str, Any]) -> File:
    if info.get("size") is None:
        raise UserError(f"The server of {url} doesn't give its size. Use one that does, or download the file.")
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return File(url, info["size"], version, options)


def _wanted(sizes: dict[str, int], pattern: str, suffixes: tuple[str, ...]) -> list[str]:
    """The names that end in one of the `suffixes`. A note says so if most of the data is in other files."""
    visible = [name for name in sizes if not _is_hidden(name, pattern)]
    wanted = [name for name in visible if name.lower().endswith(suffixes)]
    others = [name for name in visible if not name.lower().endswith(suffixes)]
    if wanted and sum(sizes[name] for name in others) > sum(sizes[name] for name in wanted):
        largest = max(others, key=sizes.__getitem__)
        notice(f"Most of {pattern} is in {len(others):,} file(s) of other types, such as {largest}. They are left out.")
    return wanted


def _is_hidden(name: str, pattern: str) -> bool:
    """Only what lies below the `pattern`'s own folder counts. Spark is still writing what is in _temporary."""
    below, _ = _below_shared_folder([name, f"{pattern.rstrip('/')}/"])
    return any(part.startswith((".", "_temporary")) or part.lower() in CLUTTER for part in below.split("/"))
