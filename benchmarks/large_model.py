"""A Llama of 8 billion parameters under FSDP, rehearsed as one rank of many: its memory and its speed.

python -m benchmarks.large_model [--ranks 8] [--build-only] [key=value ...]

Its float32 weights take 32 GB. To save minutes they repeat one random tensor, except with --build-only, which measures
the usual way of building. What host memory can't hold of them then goes into $TMPDIR.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import ENV, HERE, hardware
from tests.starting import spawn

LLAMA_3_8B = {"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336}
LENGTH = 2048
SHARDED = "FSDP shards"  # It is printed once the rank has only its own part.


def write_job(folder: Path, ranks: int, shrink: int) -> list[str]:
    """One sequence a rank, of random tokens."""
    sizes = {name: size // shrink for name, size in LLAMA_3_8B.items()}
    length = LENGTH // shrink
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "num_key_value_heads": 8, **sizes}))
    np.save(folder / "train.npy", np.random.default_rng(0).integers(sizes["vocab_size"], size=1000 * length))
    model = [f"recipe.arch={folder / 'config.json'}", f"recipe.length={length}"]
    rehearsal = ["strategy=fsdp", "speed.shard_over=job", f"trial.rehearse={ranks}", "trial.seconds=5"]
    return [*model, *rehearsal, f"data.path={folder / 'train.npy'}", f"train.batch_size={ranks}", f"run.dir={folder}"]


def print_figures(summary: dict[str, Any]) -> None:
    rank = summary["ranks"][0]
    predicted = summary["predicted_peak_gb"]
    measured = rank["memory"].get("gpu_peak_gb")
    if predicted:
        error = f" ({predicted / measured - 1:+.1%})" if measured else ""
        print(f"Predicted peak of GPU memory: {predicted:.2f} GB{error}")
    if measured:
        print(f"Measured peak of GPU memory: {measured:.2f} GB, of {rank['memory']['gpu_reserved_gb']:.2f} GB reserved")
    mfu = f", an MFU of {rank['mfu']:.1%}" if "mfu" in rank else ""
    mode = "compiled" if summary["settings"]["compile"]["value"] is True else "eager"
    milliseconds = 1e3 / summary["steps_per_second"]
    print(f"The rank does {summary['tokens_per_second']:,.0f} tokens/s{mfu}, in {mode} steps of {milliseconds:.0f} ms.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--build-only", action="store_true", help="stop before the first step")
    parser.add_argument("--shrink", type=int, default=1, help="divides the widths, the vocabulary and the length")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        log = folder / "log"
        log.touch()
        recipe = ["recipe=lm"]
        if not args.build_only:  # The keys are those of lm's defaults that cost memory or time.
            recipe = ["recipe=tiled_lm", "optim.name=adamw", "optim.lr=5e-5", "optim.weight_decay=0.1"]
            recipe += ["optim.decay_norms=false", "train.clip_norm=1", "train.epochs=1"]
        job = write_job(folder, args.ranks, args.shrink)
        start = time.perf_counter()
        process = spawn([sys.executable, "-m", "trainer", *recipe, *job, *args.overrides], log, ENV, HERE)
        peak = 0
        while process.poll() is None and SHARDED not in log.read_text():
            memory = psutil.Process(process.pid).memory_info()
            peak = max(peak, memory.rss - memory.shared)  # without the files' pages, which the kernel can drop
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        if args.build_only:
            process.kill()
        process.wait()

        output = log.read_text()
        print(output, file=sys.stderr)
        if SHARDED not in output:
            raise SystemExit("The model wasn't built.")
        print(f"{hardware()}, {psutil.virtual_memory().total / 1e9:.0f} GB of host memory")
        if args.build_only:
            print(f"Built and sharded in {seconds:.0f} s, with at most {peak / 1e9:.1f} GB of host memory.")
        elif process.returncode:
            raise SystemExit("The rehearsal failed.")
        else:
            print_figures(json.loads((folder / "summary.json").read_text()))


if __name__ == "__main__":
    main()
