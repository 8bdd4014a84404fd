"""GPT-2 124M at 32 x 1,024 tokens from a token file: the trainer, its peers and a hand-written step, on one card.

python -m benchmarks.gpt2 [--only default FSDP hand Hugging Lightning] [--set profile=true]

All start from random weights, with dropout off, AdamW and clipping. The tokens are random, which costs no other time.
Each row has a process of its own. The peers compile while the trainer does, and each row is timed while the rest wait.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.gpt2_peers import BATCH, CONFIG, LENGTH
from benchmarks.harness import ENV, hardware, print_markdown, run_trainer

SEQUENCES = 4096
EPOCHS = 1000  # a long job, whose defaults are what is timed
TIMEOUT_SECONDS = 600
CEILING = "a hand-written, compiled step, with no loader"
OURS = {"the trainer, by default": [], "under FSDP, one rank": ["strategy=fsdp"]}
PEERS = {
    CEILING: "hand_written",
    "the Hugging Face Trainer, bf16 and compiled": "hugging_face",
    "Lightning, bf16 and compiled": "lightning",
}


class Peer:
    """A process that starts to compile at once, and then waits until it is measured."""

    def __init__(self, name: str, folder: Path, stack: ExitStack) -> None:
        self._compiled = folder / f"{name}.compiled"
        self._rate = folder / f"{name}.rate"
        command = [sys.executable, "-m", "benchmarks.gpt2_peers", name, str(folder)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=sys.stderr, env=os.environ | ENV)
        stack.callback(self._process.kill)

    def idle_since(self) -> float:
        """Waits for the end of its compile, and returns the time of that. 0 if it has failed."""
        while not self._compiled.exists():
            if self._process.poll() is not None:
                return 0.0
            time.sleep(0.1)
        return self._compiled.stat().st_mtime

    def measure(self) -> float:
        self._process.communicate(timeout=TIMEOUT_SECONDS)
        return float(self._rate.read_text())


def with_trainer(folder: Path, seconds: float, overrides: list[str], peers: list[Peer]) -> float:
    """Tokens/s, of all tokens as for the peers. The trainer's own figure leaves out each sequence's first."""
    model = [f"recipe.arch={folder / 'config.json'}", f"recipe.length={LENGTH}"]
    job = [f"data.path={folder / 'train.bin'}", f"train.batch_size={BATCH}", f"train.epochs={EPOCHS}"]
    arguments = ["recipe=lm", *model, *job, "train.validate_every=0", *overrides]
    start = time.time()
    summary = run_trainer(arguments, seconds=seconds, timeout=TIMEOUT_SECONDS)
    print(summary["output"], file=sys.stderr)
    timed_from = start + summary["seconds_to_full_speed"] + seconds - summary["ranks"][0]["seconds"]
    if max((peer.idle_since() for peer in peers), default=0.0) > timed_from:
        print("A peer was still compiling, so the row is measured again.", file=sys.stderr)
        return with_trainer(folder, seconds, overrides, [])
    return summary["samples_per_second"] * LENGTH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=5, help="for which the trainer is timed")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the rows with one of these")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for the trainer's rows")
    args = parser.parse_args()
    titles = [title for title in OURS | PEERS if any(word in title for word in args.only)]

    start = time.perf_counter()
    rates = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        CONFIG.save_pretrained(folder)
        tokens = np.random.default_rng(0).integers(CONFIG.vocab_size, size=SEQUENCES * LENGTH)
        tokens.astype(np.uint16).tofile(folder / "train.bin")
        peers = {title: Peer(PEERS[title], folder, stack) for title in titles if title in PEERS}
        for title in titles:
            measure: Callable[[], float]
            if title in OURS:
                measure = partial(with_trainer, folder, args.seconds, [*args.set, *OURS[title]], list(peers.values()))
            else:
                for peer in peers.values():
                    peer.idle_since()
                measure = peers[title].measure
            try:
                rates[title] = measure()
                print(f"{title}: {rates[title]:,.0f}, after {time.perf_counter() - start:.0f} s", flush=True)
            except Exception:  # A missing peer shouldn't cost the other rows.
                traceback.print_exc()

    ceiling = rates.get(CEILING)
    rows = [[name, f"{rate:,.0f}", f"{rate / ceiling:.1%}" if ceiling else ""] for name, rate in rates.items()]
    print(f"\n{hardware()}\n")
    print_markdown(["", "tokens/s", "of the hand-written step"], rows)


if __name__ == "__main__":
    main()
