"""A `run.dir` that is an fsspec URL. The run works in a local copy, which it fetches at first and sends as it goes."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
from filelock import FileLock

from trainer.files import PARTIAL_SUFFIX, replacing, write_json
from trainer.messages import UserError
from trainer.shards.files import cache_folder, is_url, retrying

LISTING_SECONDS = 60.0  # for which a server that doesn't answer is tried again
CHUNK_BYTES = 16 << 20
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")


def local_folder(run_dir: str) -> Path:
    """The folder that a run works in. For a URL, that is the local copy, brought up to date."""
    if not is_url(run_dir):
        return Path(run_dir).expanduser()
    remote = RemoteFolder(run_dir)
    retrying(remote.fetch, run_dir, LISTING_SECONDS)
    return remote.local


class AnotherJobWrites(OSError):
    """Two jobs have the same run.dir."""


class RemoteFolder:
    """A record beside the local copy has each file's two versions, as of when they were last the same.

    So a file that a killed run never sent is kept, and one that another machine has replaced is fetched again.
    """

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.local = cache_folder("runs") / hashlib.sha256(self.url.encode()).hexdigest()[:16]
        self.local.mkdir(parents=True, exist_ok=True)
        self._record = self.local.with_suffix(".json")
        self._lock = FileLock(self.local.with_suffix(".lock"))  # The ranks of a node share the copy.

    def fetch(self) -> None:
        system, root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        with self._lock:
            record = self._read_record()
            listing = _list(system, root)
            if not listing and any("remote" in versions for versions in record.values()):
                shutil.rmtree(self.local)  # The user has deleted the run.
                self.local.mkdir()
                record = {}
            for name, version in listing.items():
                path = self.local / name
                if record.get(name, {}).get("remote") != version or not path.exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with system.open(f"{root}/{name}", "rb") as source, replacing(path) as target:
                        shutil.copyfileobj(source, target, CHUNK_BYTES)
                    record[name] = {"remote": version, "local": _local_version(path.stat())}
            for name in record.keys() - listing.keys():
                if "remote" in record.pop(name):
                    (self.local / name).unlink(missing_ok=True)
            write_json(self._record, record)

    def send(self, beat: Callable[[], object] = lambda: None) -> None:
        """Send what has changed, and then delete what the run has deleted. `beat` is called as that goes on."""
        system, root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        with self._lock, ExitStack() as stack:
            record = self._read_record()
            # These are opened first and sent last, so that the shards and frozen weights that they name are there.
            best = self.local / "checkpoints" / "best.pt"
            last = self.local / "checkpoints" / "last.pt"
            opened = {path: stack.enter_context(path.open("rb")) for path in (best, last) if path.exists()}
            files = [path for path in sorted(self.local.rglob("*"), key=_is_checkpoint) if path.is_file()]
            others = [path for path in files if _is_sent(path) and path not in opened]
            for path in [*others, *opened]:
                name = self._name_of(path)
                with opened.get(path) or path.open("rb") as file:
                    version = _local_version(os.fstat(file.fileno()))
                    if record.get(name, {}).get("local") != version:
                        if _is_checkpoint(path):
                            self._claim(name, record, system, root)
                        _upload(file, system, f"{root}/{name}", beat)
                        record[name] = {"remote": _remote_version(system.info(f"{root}/{name}")), "local": version}
                        write_json(self._record, record)

            if self._name_of(last) in record and last not in opened:
                return  # The local copy was removed, which is no reason to delete the run.
            # Not what went while this was sending: the last.pt that was just sent may still name it.
            for name in record.keys() - set(map(self._name_of, files)):
                with suppress(FileNotFoundError):
                    system.rm_file(f"{root}/{name}")
                del record[name]
                write_json(self._record, record)

    def _name_of(self, path: Path) -> str:
        """A local file's name within the run folder."""
        return path.relative_to(self.local).as_posix()

    def _claim(self, name: str, record: dict[str, dict[str, str]], system: Any, root: str) -> None:
        """Refuse to replace a checkpoint that this run neither fetched nor sent. Remote storage has no locks."""
        known = record.setdefault(name, {})
        with suppress(FileNotFoundError):
            if "is_being_sent" not in known and _remote_version(system.info(f"{root}/{name}")) != known.get("remote"):
                raise AnotherJobWrites(f"{name} was written by another job")
        known["is_being_sent"] = "yes"  # If that fails at the very end, the file may be there all the same.
        write_json(self._record, record)

    def _read_record(self) -> dict[str, dict[str, str]]:
        return json.loads(self._record.read_bytes()) if self._record.exists() else {}


def _list(system: Any, root: str) -> dict[str, str]:
    """Each file's version, by its name within the folder."""
    with suppress(FileNotFoundError):
        system.ls(root)  # `find` may take a failure for an empty folder, and the run would then start anew.
    files = {}
    for path, facts in system.find(root, detail=True).items():
        name = path.removeprefix(root).lstrip("/")
        if ".." in name.split("/") or not name:
            raise UserError(f"run.dir must name a folder of its own, and holds {path}. Use another one.")
        if facts["type"] == "file" and not name.endswith("/"):
            files[name] = _remote_version(facts)
    return files


def _upload(file: BinaryIO, system: Any, path: str, beat: Callable[[], object]) -> None:
    """The file appears whole or not at all, where the storage can do that."""
    if not hasattr(system, "split_path"):  # An object store has no folders, and this would make the bucket.
        system.makedirs(path.rpartition("/")[0], exist_ok=True)
    with system.open(path, "wb", autocommit=False) as target:
        while chunk := file.read(CHUNK_BYTES):
            target.write(chunk)
            beat()
    target.commit()


def _is_checkpoint(path: Path) -> bool:
    return path.suffix == ".pt" and not path.name.startswith("frozen-")


def _is_sent(path: Path) -> bool:
    return path.suffix not in (PARTIAL_SUFFIX, ".tmp") and not path.name.endswith(".lock")


def _local_version(stat: os.stat_result) -> str:
    return f"{stat.st_size} {stat.st_mtime_ns}"


def _remote_version(facts: dict[str, Any]) -> str:
    return f"{facts['size']} {next((facts[key] for key in _VERSION_KEYS if key in facts), '')}"
