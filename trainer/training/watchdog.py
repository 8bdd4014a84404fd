"""A thread in each rank that ends a hung job, and tells every node of a failure. It talks through torchrun's store."""

import dataclasses
import faulthandler
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from typing import Self

import torch.distributed as dist

from trainer import failures
from trainer.config.schema import WatchdogConfig
from trainer.hardware.launch import Launch
from trainer.messages import UserError
from trainer.monitor import Monitor
from trainer.training import stalls
from trainer.training.stalls import Frame, Heartbeat

LOOKS = 20  # at the other ranks, within watchdog.seconds
WARNING_PART, EARLIEST_WARNING = 0.2, 10.0
FAILURE_GRACE_SECONDS = 5.0
_COMPILERS = ("convert_frame.py", "compile_fx.py", "async_compile.py", "triton/compiler/", "cpp_extension.py")


class Watchdog:
    def __init__(self, config: WatchdogConfig, launch: Launch) -> None:
        self._config, self._launch, self._training_thread = config, launch, threading.get_ident()
        self._monitor: Monitor | None = None
        self._store: dist.Store | None = None
        self._look_seconds = max(0.25, (config.seconds or 600) / LOOKS)
        self._tick = min(1.0, self._look_seconds)
        self._beat, self._idle, self._position = 0, 0.0, object()
        self._heard: dict[int, tuple[int, float]] = {}  # each rank's beat, and this rank's idle time when it was new
        self._looked_at, self._warned, self._beaten_at = 0.0, False, 0.0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def connect(self, store: dist.Store | None) -> None:
        if store and self._launch.world_size > 1:
            own = store.clone()  # The training thread's connection may be the thing that is blocked.
            own.set_timeout(timedelta(seconds=max(2.0, self._look_seconds)))
            self._store = dist.PrefixStore("watchdog", own)

    def follow(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def beat(self) -> None:
        """A sign of life from work that has no monitor."""
        self._beaten_at = time.perf_counter()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._closing.set()
        self._thread.join(5)
        faulthandler.cancel_dump_traceback_later()
        if not isinstance(error, Exception) or self._store is None:
            return
        if not failures.is_lost_peer(error):
            cause = str(error) if isinstance(error, UserError) else traceback.format_exception_only(error)[-1].strip()
            text = f"rank {self._launch.rank} on {socket.gethostname()} failed: {cause}"
            with suppress(RuntimeError):
                self._store.compare_set("failure", "", text)
        elif told := self._failure():
            raise failures.FailedElsewhere(told) from None

    def _watch(self) -> None:
        while not self._closing.wait(self._tick):
            own = self._heartbeat()
            if self._store:
                with suppress(RuntimeError):
                    self._store.set(f"beat/{own.rank}", json.dumps(dataclasses.asdict(own)))
            # NCCL doesn't notice that a peer has gone.
            if (told := self._failure()) and not self._closing.wait(FAILURE_GRACE_SECONDS):
                self._end(told)
            if self._config.seconds:
                # If a call holds the GIL, this thread stops too, and only faulthandler's can still show the stack.
                faulthandler.dump_traceback_later(self._limit([own]) + self._look_seconds, file=2)
                if own.idle >= self._looked_at + self._look_seconds:
                    self._looked_at = own.idle
                    self._judge(self._listen(own))

    def _heartbeat(self) -> Heartbeat:
        monitor, stacks = self._monitor, _stacks()
        step, phase = (monitor.step, monitor.timeline.phase) if monitor else (0, "setup")
        position = monitor.timeline.moved_at if monitor else self._beaten_at
        # Counted in ticks, so that the time in which the whole job was suspended doesn't count.
        self._beat, self._idle = self._beat + 1, self._idle + self._tick
        if position != self._position:
            self._position, self._idle, self._looked_at, self._warned, self._heard = position, 0.0, 0.0, False, {}
        patient = step == monitor.run.facts.first_step if monitor else not self._beaten_at
        patient |= phase in ("compile", "checkpoint")
        patient |= any(name in file for stack in stacks.values() for file, _, _ in stack for name in _COMPILERS)
        stack = stacks[self._training_thread][-stalls.SHOWN_FRAMES :]
        return Heartbeat(
            self._launch.rank, socket.gethostname(), os.getpid(), self._beat, step, phase, self._idle, patient, stack
        )

    def _listen(self, own: Heartbeat) -> list[Heartbeat]:
        ranks = [own]
        with suppress(RuntimeError):
            for number in range(self._launch.world_size) if self._store else ():
                assert self._store
                if number != own.rank and self._store.check([f"beat/{number}"]):
                    rank = Heartbeat(**json.loads(self._store.get(f"beat/{number}")))
                    if self._heard.get(number, (None,))[0] != rank.beat:
                        self._heard[number] = rank.beat, own.idle
                    silent = own.idle - self._heard[number][1] >= 4 * self._tick
                    ranks.append(dataclasses.replace(rank, silent=silent))
        return sorted(ranks, key=lambda rank: rank.rank)

    def _judge(self, ranks: list[Heartbeat]) -> None:
        idle, limit = stalls.idle_seconds(ranks), self._limit(ranks)
        story = f"for {idle:.0f} s. {stalls.describe(ranks, self._launch.world_size)}"
        key = "watchdog.slow_seconds" if limit > (self._config.seconds or 0) else "watchdog.seconds"
        if idle + self._look_seconds + self._tick >= limit:
            frozen = [rank.pid for rank in ranks if rank.silent and rank.host == socket.gethostname()]
            cure = (
                f"If it is only slow, raise {key}. The same command with this run.dir goes on from the last checkpoint."
            )
            self._end(f"the job hangs: no rank has moved {story}\n{cure}", frozen)
        elif idle >= max(EARLIEST_WARNING, WARNING_PART * limit) and not self._warned:
            self._warned = True
            if self._launch.rank == min(rank.rank for rank in ranks if not rank.silent):
                _write(f"warning: no rank has moved {story}\nThe job is ended after {limit:g} s ({key}).")

    def _limit(self, ranks: list[Heartbeat]) -> float:
        return max(self._config.seconds or 0, self._config.slow_seconds * any(rank.patient for rank in ranks))

    def _failure(self) -> str | None:
        with suppress(RuntimeError):
            if self._store and self._store.check(["failure"]):
                return self._store.get("failure").decode()
        return None

    def _end(self, message: str, frozen: list[int] | None = None) -> None:
        if failures.first_to_speak():
            _write(("\x1b[?25h\n" if os.isatty(2) else "") + f"error: {message}")  # The live display hid the cursor.
        for pid in frozen or ():
            # torchrun would wait half a minute for it. Containers can share a host name, hence the check.
            if failures.is_sibling(pid):
                os.kill(pid, signal.SIGKILL)
        os._exit(1)


def _stacks() -> dict[int, list[Frame]]:
    """Each thread's, without nn.Module's own frames, which would crowd out the model's."""
    return {
        thread: [
            (frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in reversed(list(traceback.walk_stack(innermost)))
            if not frame.f_code.co_filename.endswith("torch/nn/modules/module.py")
        ]
        for thread, innermost in sys._current_frames().items()
    }


def _write(text: str) -> None:
    os.write(2, f"{text}\n".encode(errors="replace"))  # The stuck thread may hold sys.stderr's lock.
