"""How long a new process takes to train ResNet-50's first 1,000 steps, with nothing in torch's compile caches.

python -m benchmarks.cold_start PHOTOS [--against FOLDER]     # FOLDER is a checkout of another commit
"""

import argparse
import re
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.harness import hardware, print_markdown, with_spread
from benchmarks.photo_mix import kept_mix
from tests.folders import ROOT
from tests.starting import spawn

PROGRESS = re.compile(r"^step (\d+)/.*? ([\d.]+) samples/s", re.MULTILINE)


def seconds_to_train(checkout: Path, overrides: list[str], steps: int, batch_size: int) -> float:
    """From the start of the process. The job is the default long one, so that it decides on a compile as that does."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        caches = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "TRITON_CACHE_DIR": f"{folder}/triton"}
        command = [sys.executable, "-m", "trainer", *overrides, f"run.dir={folder}/run"]
        start = time.perf_counter()
        process = spawn(command, log, caches, checkout)
        while process.poll() is None:
            time.sleep(0.05)
            lines = PROGRESS.findall(log.read_text().replace(",", ""))
            if lines and int(lines[-1][0]) >= steps:
                elapsed = time.perf_counter() - start
                process.terminate()
                process.wait()
                step, rate = map(float, lines[-1])
                return elapsed - (step - steps) * batch_size / rate  # The progress lines are 10 s apart.
        raise RuntimeError(f"The run ended before step {steps}:\n{log.read_text()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--against", type=Path, metavar="FOLDER", help="time this checkout too, in turns")
    parser.add_argument("--trees", type=Path, help="keep the mix of photos in this folder, or use the one that it has")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for the trainer")
    args = parser.parse_args()

    checkouts = [ROOT, args.against.resolve()] if args.against else [ROOT]
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        root = kept_mix(args.photos, args.trees or Path(scratch), "imagenet")
        job = ["recipe=resnet50", f"data.path={root}", f"train.batch_size={args.batch_size}", "data.cache=false"]
        for _ in range(args.repeats):
            for checkout in checkouts:
                seconds[checkout].append(seconds_to_train(checkout, [*job, *args.set], args.steps, args.batch_size))
                print(f"{checkout}: {seconds[checkout][-1]:.1f} s", flush=True)
    print(f"{hardware()}\n")
    rows = [[checkout, with_spread(times, 1)] for checkout, times in seconds.items()]
    print_markdown(["checkout", f"seconds to step {args.steps:,}"], rows)


if __name__ == "__main__":
    main()
