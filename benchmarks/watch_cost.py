"""What `watch` costs a step that computes for 20 ms, and a trivial step.

python -m benchmarks.watch_cost [--seconds 100] [--pairs 2]

Two processes run benchmarks/watch_cost_loop.py, one of them under `watch`. That one first runs its opening seconds in
one go, with the warm-up and the first diagnosis. What they and the first step cost is paid once, and is given apart.

Then the two take turns. Each is frozen during the other's turn, so that the monitor's threads slow only their own. The
clock runs on meanwhile, so whatever the monitor does by the clock is due at the start of each turn. In turns of 0.1 s
that makes it come twice as often for each step, and in turns of 1 s at least as often as in a real run. Either way the
cost is an upper bound.
"""

import argparse
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

# This file leaves torch unimported, which is a third of the benchmark's time on a GPU.
HERE = Path(__file__).resolve().parent
STEP_SECONDS = 0.02
SHORT_TURN_SECONDS = 0.1  # A CPU's speed drifts, and it is what limits a trivial step on a GPU too.
LONG_TURN_SECONDS = 1.0  # as long as the monitor's windows
OPENING_SECONDS = 6.5  # The first diagnosis comes with the first window that ends after 5 s.
WARMUP_STEPS = 20
TRIVIAL_SHARE = 0.05  # of the benchmark's time


class Loop:
    """A process of watch_cost_loop.py. It runs only while it is asked for something."""

    def __init__(self, folder: Path, watched: bool) -> None:
        self._connection, theirs = Pipe()
        watch = ["-m", "trainer", "watch"] if watched else []
        command = [sys.executable, *watch, str(HERE / "watch_cost_loop.py"), str(theirs.fileno())]
        search_path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"PYTHONPATH": search_path}
        self._process = subprocess.Popen(
            command, cwd=folder, env=env, pass_fds=[theirs.fileno()], stdout=subprocess.DEVNULL
        )
        theirs.close()

    def answer(self) -> Any:
        answer = self._connection.recv()
        self._process.send_signal(signal.SIGSTOP)
        return answer

    def step_seconds(self, rows: int, steps: int) -> float:
        """The mean of `steps` steps on that many rows. With no rows, the step is the trivial one."""
        self._connection.send((rows, steps))
        self._process.send_signal(signal.SIGCONT)
        return float(self.answer())

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


Pair = tuple[Loop, Loop]  # without and with watch
Rounds = list[tuple[float, float]]  # for each, the seconds a step without and with watch


@contextmanager
def started_pairs(count: int) -> Iterator[list[Pair]]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pairs = []
        for number in range(count):
            (folder / str(number)).mkdir()
            pairs.append((Loop(folder / str(number), watched=False), Loop(folder / str(number), watched=True)))
            for loop in pairs[-1]:
                stack.callback(loop.close)
        yield pairs
        if len(list(folder.rglob("events.out.*"))) < count:
            raise SystemExit("watch recorded nothing, so these figures aren't its cost.")


def rows_for_step(loop: Loop) -> int:
    """The rows on which a step takes STEP_SECONDS."""
    rows = 256
    for _ in range(7):
        seconds = statistics.median(loop.step_seconds(rows, 1) for _ in range(5))
        rows = 8 * max(1, round(rows * min(8, STEP_SECONDS / seconds) / 8))
    return rows


def take_turns(pair: Pair, rows: int, steps: int, seconds: float) -> Rounds:
    """Rounds of two turns of `steps` steps, for about so many seconds."""
    rounds: Rounds = []
    deadline = time.monotonic() + seconds
    while len(rounds) < 2 or time.monotonic() + steps * rounds[-1][0] < deadline:
        order = pair if len(rounds) % 2 else pair[::-1]
        times = {loop: loop.step_seconds(rows, steps) for loop in order}
        rounds.append((times[pair[0]], times[pair[1]]))
    return rounds


def describe(rounds_by_pair: list[Rounds]) -> str:
    """The mean cost, since a median would miss what comes once a second, with its standard error."""
    step = statistics.mean(plain for rounds in rounds_by_pair for plain, _ in rounds)
    costs_by_pair = [[watched - plain for plain, watched in rounds] for rounds in rounds_by_pair]
    costs = [cost for some in costs_by_pair for cost in some]
    # Two processes differ a little for their whole life, which only several pairs show.
    samples = (costs, [statistics.mean(some) for some in costs_by_pair])
    error = max(statistics.stdev(sample) / math.sqrt(len(sample)) for sample in samples if len(sample) > 1)
    cost = statistics.mean(costs)
    return (
        f"a step of {step * 1e3:.2f} ms: {cost * 1e6:+.0f} us, give or take {error * 1e6:.0f} "
        f"({cost / step:+.2%}, give or take {error / step:.2%}), over {len(costs)} rounds"
    )


def measure_computing(pair: Pair, rows: int, turn_seconds: float, seconds: float) -> tuple[float, Rounds]:
    """The seconds that watch adds to a run's opening, and the rounds after that."""
    plain, watched = pair
    warmup_step = plain.step_seconds(rows, WARMUP_STEPS)
    step = plain.step_seconds(rows, 5)
    opening_steps = max(WARMUP_STEPS, math.ceil(OPENING_SECONDS / step))
    opening = opening_steps * watched.step_seconds(rows, opening_steps)
    rounds = take_turns(pair, rows, math.ceil(turn_seconds / step), seconds)
    later_step = statistics.mean(alone for alone, _ in rounds)
    return opening - WARMUP_STEPS * warmup_step - (opening_steps - WARMUP_STEPS) * later_step, rounds


def measure_trivial(pair: Pair, seconds: float) -> Rounds:
    """The monitor first gets a window's time to adapt to the shorter step."""
    plain, watched = pair
    step = min(plain.step_seconds(0, WARMUP_STEPS) for _ in range(2))
    watched.step_seconds(0, math.ceil(LONG_TURN_SECONDS / step))
    return take_turns(pair, 0, math.ceil(SHORT_TURN_SECONDS / step), seconds)


def measure(pairs: list[Pair], seconds: float | None) -> None:
    answers = [(plain.answer(), watched.answer()) for plain, watched in pairs]
    (device, _), _ = answers[0]
    print(device, flush=True)
    on_cpu = device.startswith("CPU")
    seconds = seconds or (100 if on_cpu else 26)  # A CPU's speed varies far more than a GPU's.
    for_each_pair = (1 - TRIVIAL_SHARE) * seconds / len(pairs) - OPENING_SECONDS
    turn_seconds = SHORT_TURN_SECONDS if on_cpu else LONG_TURN_SECONDS

    rows = rows_for_step(pairs[0][0])
    results = [measure_computing(pair, rows, turn_seconds, for_each_pair) for pair in pairs]
    first_steps = ", ".join(f"{watched - plain:+.1f}" for (_, plain), (_, watched) in answers)
    openings = ", ".join(f"{opening * 1e3:+.0f}" for opening, _ in results)
    print(f"once, by pair: {first_steps} s up to the first step's end; {openings} ms in the next {OPENING_SECONDS} s")
    print(describe([rounds for _, rounds in results]), flush=True)
    print(describe([measure_trivial(pairs[-1], TRIVIAL_SHARE * seconds)]), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, help="of measuring; 100 on a CPU and 26 on a GPU by default")
    parser.add_argument("--pairs", type=int, default=2, help="of processes")
    args = parser.parse_args()
    with started_pairs(args.pairs) as started:
        measure(started, args.seconds)
