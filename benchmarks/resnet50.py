"""ResNet-50 at batch 256 on real JPEGs: the trainer, its peers and the ceiling, in a row on one card.

python -m benchmarks.resnet50 PHOTOS     # PHOTOS/CLASS/*.jpg, linked into 51,200 files
"""

import argparse
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from benchmarks import resnet50_peers as peers
from benchmarks.harness import Stopwatch, hardware, print_markdown, run_trainer, with_spread
from trainer.hardware.cpu import read_cpu

FILES = 51_200
Result = tuple[float, float]  # images/s, seconds of warm-up


def link_tree(photos: Path, root: Path) -> None:
    files = sorted(path.resolve() for path in photos.glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg"))
    for split, count in (("train", FILES), ("val", len(files))):
        for index, file in enumerate(islice(cycle(files), count)):
            (root / split / file.parent.name).mkdir(parents=True, exist_ok=True)
            (root / split / file.parent.name / f"{index}.jpg").symlink_to(file)


def with_trainer(root: Path, seconds: float, *overrides: str) -> Result:
    """The default 90-epoch job, validation and checkpoints included, with the cache off."""
    job = ["recipe=resnet50", f"data.path={root}", f"train.batch_size={peers.BATCH}", "data.cache=false"]
    summary = run_trainer([*job, *overrides], seconds=seconds)
    print(summary["output"])
    rate = summary["samples_per_second"]
    if "data.cache=true" in overrides:  # The first epoch fills the cache.
        later = [point for point in summary["record"].history if point["step"] > 1.2 * FILES / peers.BATCH]
        rate = statistics.harmonic_mean([point["samples_per_second"] for point in later] or [rate])
    return rate, summary["seconds_to_full_speed"]


def on_four_cores(root: Path, seconds: float) -> Result:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:4])
    try:
        return with_trainer(root, seconds)
    finally:
        os.sched_setaffinity(0, allowed)


def _result(measure: Callable[..., Stopwatch], *arguments: object) -> Result:
    watch = measure(*arguments)
    return watch.rate, watch.warmup_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=15, help="for which the trainer is timed")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="WORD", help="the rows whose names have one of these"
    )
    given = parser.parse_args()
    cores = read_cpu().usable()[0]

    with tempfile.TemporaryDirectory() as scratch:
        link_tree(given.photos, root := Path(scratch))
        train = root / "train"
        contenders: dict[str, Callable[[], Result]] = {
            "trainer": partial(with_trainer, root, given.seconds),
            "on 4 cores": partial(on_four_cores, root, given.seconds),
            "with the cache": partial(with_trainer, root, 2 * given.seconds, "data.cache=true"),
            "under DDP, one rank": partial(with_trainer, root, given.seconds, "strategy=ddp"),
            "ceiling: our step on a repeated batch": partial(
                with_trainer, root, given.seconds, "trial.seconds=600", "trial.what_if=repeated_batch"
            ),
            "ceiling: plain torch.compile": partial(_result, peers.ceiling, train),
            f"hand-tuned script, {cores - 1} workers": partial(_result, peers.hand_tuned, train, cores - 1),
            f"Accelerate, {cores} workers": partial(_result, peers.with_accelerate, train, cores),
            f"timm's loader, {cores - 1} workers": partial(_result, peers.with_timm, train, cores - 1),
        }
        for workers in (cores * 3 // 4, cores, cores * 5 // 4):
            contenders[f"Lightning, {workers} workers"] = partial(_result, peers.with_lightning, train, workers)
        contenders["typical script"] = partial(_result, peers.typical, train)
        results: dict[str, list[Result]] = defaultdict(list)
        for _ in range(given.repeats):
            for name, measure in contenders.items():
                if name == "trainer" or any(word in name for word in given.only):
                    results[name].append(measure())
                    print(f"{name}: {results[name][-1][0]:,.0f} images/s", flush=True)

    rates = {name: [rate for rate, _ in runs] for name, runs in results.items()}
    ours = statistics.median(rates["trainer"])
    print(f"\n{hardware()}\n")
    print_markdown(
        ["", "images/s", "the trainer's ratio", "warm-up of each run, s"],
        [
            [
                name,
                with_spread(rates[name]),
                f"{ours / statistics.median(rates[name]):.2f}",
                ", ".join(f"{warmup:.0f}" for _, warmup in runs),
            ]
            for name, runs in results.items()
        ],
    )


if __name__ == "__main__":
    main()
