"""Sends a remote run's files in the background. Storage that is down never stalls or ends the training."""

import threading
import time
from collections.abc import Callable
from typing import Self

from trainer.checkpoint.remote import RemoteFolder
from trainer.messages import UserError, notice

PAUSE_SECONDS = 5.0  # between two rounds
CLOSING_SECONDS = 300.0  # for which the last round is tried again


class Uploader:
    """Rank 0's. It first sends at once, so that a run that can't write to its folder doesn't start."""

    def __init__(self, url: str, beat: Callable[[], object]) -> None:
        """`beat` shows the watchdog that the last round is moving."""
        self._remote = RemoteFolder(url)
        self._beat = beat
        self._is_closing = threading.Event()
        problem = self._try_sending(beat)
        if problem:
            raise UserError(f"Can't write to run.dir={url} ({problem}). Check the URL, its storage and your access.")
        self._thread = threading.Thread(target=self._keep_sending, name="upload", daemon=True)
        self._thread.start()

    def close(self, has_failed: bool = False) -> None:
        """Send the rest. After a failure of the run, that is tried once, and the first error stays the one shown."""
        if self._is_closing.is_set():
            return
        self._is_closing.set()
        self._thread.join()
        deadline = time.monotonic() + (0 if has_failed else CLOSING_SECONDS)
        problem = self._try_sending(self._beat)
        while problem and time.monotonic() < deadline:
            self._tell(problem)
            time.sleep(PAUSE_SECONDS)
            self._beat()
            problem = self._try_sending(self._beat)
        if problem:
            message = (
                f"The run's newest files aren't in {self._remote.url} ({problem}). They are in {self._remote.local}: "
                "copy them, or run the same command again on this machine."
            )
            if not has_failed:
                raise UserError(message)
            notice(f"WARNING: {message}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(has_failed=kind is not None)

    def _keep_sending(self) -> None:
        while not self._is_closing.wait(PAUSE_SECONDS):
            problem = self._try_sending(lambda: self._is_closing.is_set() and self._beat())
            if problem:
                self._tell(problem)

    def _try_sending(self, beat: Callable[[], object]) -> str | None:
        """Returns what went wrong, if anything did."""
        while True:
            try:
                self._remote.send(beat)
                return None
            except Exception as error:  # Each of fsspec's back ends has errors of its own.
                was_replaced = str(getattr(error, "filename", "")).startswith(str(self._remote.local))
                if not (isinstance(error, FileNotFoundError) and was_replaced):
                    return f"{type(error).__name__}: {error}".partition("\n")[0][:200]

    def _tell(self, problem: str) -> None:
        kind = problem.partition(":")[0]  # The rest names a file, and a note for each would flood the terminal.
        notice(f"WARNING: sending to {self._remote.url} failed ({kind}). The files stay here, and it is tried again.")
