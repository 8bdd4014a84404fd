"""Has the monitor's threads work just after a step has been issued, while the GPU still has a queue.

A thread that holds the GIL when the training thread wakes from a sync leaves the GPU idle until it lets go.
"""

import threading
from collections import deque
from contextlib import suppress

LONGEST_WAIT_SECONDS = 0.1  # Steps that take longer can afford the work at any moment.


class Lull:
    """The training thread calls `begin` at the end of a step, if any thread is `waiting`."""

    def __init__(self, on_gpu: bool) -> None:
        self.waiting: deque[threading.Lock] = deque()
        self._on_gpu = on_gpu  # A CPU has no queue, so no moment is better than another.

    def wait(self) -> None:
        """Sleep until a step ends, or until it seems that none will soon."""
        if not self._on_gpu:
            return
        turn = threading.Lock()
        turn.acquire()
        self.waiting.append(turn)
        if not turn.acquire(timeout=LONGEST_WAIT_SECONDS):
            with suppress(ValueError):  # Its turn has come meanwhile.
                self.waiting.remove(turn)

    def begin(self) -> None:
        """Wake one thread. The work of several together could outlast the queue."""
        with suppress(IndexError):  # It has given up meanwhile.
            self.waiting.popleft().release()
