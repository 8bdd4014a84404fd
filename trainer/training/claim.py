"""Holds a run folder against other jobs."""

import errno
import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from trainer.messages import UserError, notice
from trainer.outputs.folder import write_cure

PATIENCE_SECONDS = 2.0  # A killed job's ranks take a moment to die.


class Claim:
    """The kernel drops the lock when this process ends, however it ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                self._file = self._lock()
                return
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise UserError(
                        f"{folder} is in use by another job. Stop that one, or use a new run.dir."
                    ) from None
                time.sleep(0.1)
            except OSError as error:
                raise UserError(f"Can't write in {folder}: {error.strerror}. {write_cure(error)}") from None

    def renew(self) -> bool:
        """Make the folder again and lock it, if it was moved or deleted. Returns whether it was."""
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._file.fileno()), (self._folder / ".lock").stat()):
                return False
        self._folder.mkdir(parents=True, exist_ok=True)
        earlier = self._file
        self._file = self._lock()
        # Closing any handle on a file drops this process's lock on it, so take that again.
        earlier.close()
        with suppress(OSError):
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True

    def close(self) -> None:
        self._file.close()

    def _lock(self) -> BinaryIO:
        file = (self._folder / ".lock").open("ab")
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock, workers don't inherit it.
        except (BlockingIOError, PermissionError):
            file.close()
            raise BlockingIOError(errno.EAGAIN, "another job is using the folder") from None
        except OSError:
            notice(f"{self._folder} is on a file system without locks, so a second job on it wouldn't be noticed.")
        return file
