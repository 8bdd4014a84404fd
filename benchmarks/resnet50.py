"""ResNet-50 at batch 256 on real JPEGs: the trainer, its peers and the ceiling, in a row on one card.

python -m benchmarks.resnet50 PHOTOS     # PHOTOS/CLASS/*.jpg, linked into 51,200 files
"""

import argparse
import os
import statistics
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import torch

from benchmarks import resnet50_peers as peers
from benchmarks.harness import Stopwatch, hardware, print_markdown, run_trainer, with_spread
from trainer.hardware.cpu import read_cpu

FILES, EPOCH_SECONDS = 51_200, 7.5  # on an H200
FILLING = 1.2  # epochs that aren't timed with the cache on
Result = tuple[float, float | None]  # images/s, and the seconds from the start of the process to full speed


def link_tree(photos: Path, root: Path) -> None:
    files = sorted(path.resolve() for path in photos.glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg"))
    for split, count in (("train", FILES), ("val", len(files))):
        for index, file in enumerate(islice(cycle(files), count)):
            (root / split / file.parent.name).mkdir(parents=True, exist_ok=True)
            (root / split / file.parent.name / f"{index}.jpg").symlink_to(file)


def with_trainer(root: Path, seconds: float, *overrides: str, forked: bool = True) -> Result:
    """The default 90-epoch job with the cache off, and like its peers without validation."""
    job = ["recipe=resnet50", f"data.path={root}", f"train.batch_size={peers.BATCH}", "data.cache=false"]
    summary = run_trainer([*job, "train.validate_every=0", *overrides], seconds=seconds, forked=forked)
    print(summary["output"], file=sys.stderr)
    rate = summary["samples_per_second"]
    if "data.cache=true" in overrides:
        later = [point for point in summary["record"].history if point["step"] > FILLING * FILES / peers.BATCH]
        if not later:
            raise RuntimeError("The run ended within its first epoch. Raise --seconds.")
        rate = statistics.harmonic_mean([point["samples_per_second"] for point in later])
    return rate, None if forked else summary["seconds_to_full_speed"]


def on_four_cores(root: Path, seconds: float) -> Result:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:4])
    try:
        return with_trainer(root, seconds, forked=False)
    finally:
        os.sched_setaffinity(0, allowed)


def contenders(root: Path, seconds: float) -> dict[str, Callable[[], Result]]:
    def peer(measure: Callable[..., Stopwatch], *workers: int) -> Callable[[], Result]:
        return lambda: (measure(root / "train", *workers).rate, None)

    cores = read_cpu().usable()[0]
    return {
        "trainer": partial(with_trainer, root, seconds, forked=False),
        "with validation": partial(with_trainer, root, seconds + 2 * EPOCH_SECONDS, "train.validate_every=1"),
        "on 4 cores": partial(on_four_cores, root, seconds),
        "with the cache": partial(with_trainer, root, seconds + FILLING * EPOCH_SECONDS, "data.cache=true"),
        "under DDP, one rank": partial(with_trainer, root, seconds, "strategy=ddp"),
        "ceiling: plain torch.compile": peer(peers.ceiling),
        "ceiling: the fastest step known": peer(peers.best_ceiling),
        f"hand-tuned script, {cores - 1} workers": peer(peers.hand_tuned, cores - 1),
        f"Accelerate, {cores} workers": peer(peers.with_accelerate, cores),
        f"timm's loader, {cores - 1} workers": peer(peers.with_timm, cores - 1),
        **{f"Lightning, {n} workers": peer(peers.with_lightning, n) for n in (cores, cores * 5 // 4)},
        "typical script": peer(peers.typical),
    }


def measure(rows: dict[str, Callable[[], Result]], repeats: int) -> dict[str, list[Result]]:
    """In rounds. Lightning's slower worker count and the typical script, which is far behind, are run once."""
    results: dict[str, list[Result]] = defaultdict(list)
    for _ in range(repeats):
        for name, row in rows.items():
            try:
                results[name].append(row())
                print(f"{name}: {results[name][-1]}", flush=True)
            except Exception:  # A missing peer shouldn't cost the other rows.
                traceback.print_exc()
            torch.cuda.empty_cache()
        lightning = sorted((name for name in results if "Lightning" in name), key=lambda name: results[name][:1])
        rows = {name: row for name, row in rows.items() if name not in (*lightning[:-1], "typical script")}
    return {name: runs for name, runs in results.items() if runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10, help="for which the trainer is timed")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the rows with one of these")
    parser.add_argument("--without", nargs="+", default=[], metavar="WORD", help="not the rows with one of these")
    given = parser.parse_args()

    def is_wanted(name: str) -> bool:
        return any(word in name for word in given.only) and not any(word in name for word in given.without)

    with tempfile.TemporaryDirectory() as scratch:
        link_tree(given.photos, root := Path(scratch))
        rows = contenders(root, given.seconds)
        results = measure({name: rows[name] for name in rows if name == "trainer" or is_wanted(name)}, given.repeats)

    rates = {name: [rate for rate, _ in runs] for name, runs in results.items()}
    ours = statistics.median(rates["trainer"])
    print(f"\n{hardware()}\n")
    print_markdown(
        ["", "images/s", "the trainer's ratio", "start to full speed, s"],
        [
            [
                name,
                with_spread(rates[name]),
                f"{ours / statistics.median(rates[name]):.2f}",
                ", ".join(f"{start:.0f}" for _, start in runs if start),
            ]
            for name, runs in results.items()
        ],
    )


if __name__ == "__main__":
    main()
