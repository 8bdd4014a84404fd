"""ResNet-50 and ViT-B/16 at batch 256 on photos: the trainer, its peers and the ceilings, in a row on one card.

python -m benchmarks.resnet50 PHOTOS     # any folder of photos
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
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import resnet50_peers as peers
from benchmarks.harness import HERE, Stopwatch, hardware, print_markdown, run_trainer, with_spread
from benchmarks.photo_mix import CLASSES, SPLITS, find_photos, kept_mix, link_tree, pack_tree
from trainer.hardware.cpu import read_cpu

EPOCH_SECONDS = 7.5  # on an H200
CACHE_FILLING_EPOCHS = 1.2  # They aren't timed with the cache on.
PORTED = ("recipe=ported", "train.epochs=90", "optim.name=sgd", "optim.lr=0.1", "optim.weight_decay=1e-4")


class Result(NamedTuple):
    rate: float  # images/s
    remark: str = ""


Row = Callable[[], Result]


def with_trainer(root: Path, seconds: float, *overrides: str, forked: bool = True) -> Result:
    """The default long job with the cache off, and like its peers without validation."""
    job = ["recipe=resnet50", f"data.path={root}", f"train.batch_size={peers.BATCH}", "data.cache=false"]
    summary = run_trainer([*job, "train.validate_every=0", *overrides], seconds=seconds, cwd=HERE, forked=forked)
    print(summary["output"], file=sys.stderr)
    rate = summary["samples_per_second"]
    if "data.cache=true" in overrides:
        first_timed = CACHE_FILLING_EPOCHS * SPLITS["train"] / peers.BATCH
        later = [point for point in summary["record"].history if point["step"] > first_timed]
        if not later:
            raise RuntimeError("The run ended within its first epoch. Raise --seconds.")
        rate = statistics.harmonic_mean([point["samples_per_second"] for point in later])
    remarks = [f"first finding: {finding['cause']}" for finding in summary["findings"][:1]]
    if not forked:
        remarks.append(f"at full speed after {summary['seconds_to_full_speed']:.0f} s")
    return Result(rate, "; ".join(remarks))


def on_four_cores(root: Path, seconds: float) -> Result:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:4])
    try:
        return with_trainer(root, seconds, forked=False)
    finally:
        os.sched_setaffinity(0, allowed)


def from_shards(root: Path, shards: Path, seconds: float) -> Result:
    """The same files in tar shards, which are packed on first use. They take 6 GB."""
    if not shards.exists():
        pack_tree(root, shards)
        os.sync()  # Or writing them back to the disk would be timed too.
    return with_trainer(shards, seconds, f"recipe.num_classes={CLASSES}")


def contenders(root: Path, web: Path, shards: Path, seconds: float) -> dict[str, Row]:
    """{row's title: a function that measures it}. `root` and `web` are the two mixes of photos."""

    def peer(measure: Callable[..., Stopwatch], *arguments: object) -> Row:
        return lambda: Result(measure(root / "train", *arguments).rate)

    ours = partial(with_trainer, root, seconds)
    cores = read_cpu().usable()[0]
    return {
        "the trainer": partial(ours, forked=False),
        "the trainer, from tar shards": partial(from_shards, root, shards, seconds),
        "on the web mix": partial(with_trainer, web, seconds),
        "on 4 cores": partial(on_four_cores, root, seconds),
        "without the JPEG engine": partial(ours, "data.decode=workers"),
        "with validation": partial(ours, "train.validate_every=1"),
        "with the cache": partial(
            with_trainer, root, seconds + CACHE_FILLING_EPOCHS * EPOCH_SECONDS, "data.cache=true"
        ),
        "under DDP, one rank": partial(ours, "strategy=ddp"),
        "torchvision recipe, stock": partial(ours, *PORTED),
        "torchvision recipe, TrivialAugmentWide and erasing": partial(ours, *PORTED, "recipe.modern=true"),
        "torchvision recipe, data.decode=cpu": partial(ours, *PORTED, "data.decode=cpu"),
        "ceiling: plain torch.compile": peer(peers.ceiling),
        "ceiling: the fastest step known": peer(peers.best_ceiling),
        f"hand-tuned script, {cores - 1} workers": peer(peers.hand_tuned, cores - 1),
        f"Accelerate, {cores} workers": peer(peers.with_accelerate, cores),
        f"timm's loader, {cores - 1} workers": peer(peers.with_timm, cores - 1),
        **{f"Lightning, {n} workers": peer(peers.with_lightning, n) for n in (cores, cores * 5 // 4)},
        "typical script": peer(peers.typical),
        "ViT-B/16 with RandAugment": partial(ours, "recipe=vit_b_16"),
        "ViT-B/16 ceiling: compiled, one CUDA graph": peer(peers.best_ceiling, "vit_b_16"),
    }


def measure(rows: dict[str, Row], repeats: int) -> dict[str, list[Result]]:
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
        run_once = [*lightning[:-1], "typical script"]
        rows = {name: row for name, row in rows.items() if name not in run_once}
    return {name: runs for name, runs in results.items() if runs}


def print_results(results: dict[str, list[Result]]) -> None:
    rates = {name: [run.rate for run in runs] for name, runs in results.items()}
    medians = {name: statistics.median(values) for name, values in rates.items()}
    table = []
    for name, runs in results.items():
        same_model = [other for other in rates if ("ViT" in other) == ("ViT" in name)]
        ceilings = [medians[other] for other in same_model if "ceiling" in other]
        share = f"{medians[name] / max(ceilings):.1%}" if ceilings else ""
        table.append([name, with_spread(rates[name]), share, runs[-1].remark])
    print(f"\n{hardware()}\n")
    print_markdown(["", "images/s", "of the ceiling", ""], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--as-is", action="store_true", help="time the photos themselves, not the imagenet mix")
    parser.add_argument("--trees", type=Path, help="keep the mixes and shards in this folder, or use those there")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=15, help="for which the trainer is timed")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the rows with one of these")
    parser.add_argument("--without", nargs="+", default=[], metavar="WORD", help="not the rows with one of these")
    args = parser.parse_args()

    def is_wanted(name: str) -> bool:
        return any(word in name for word in args.only) and not any(word in name for word in args.without)

    with tempfile.TemporaryDirectory() as scratch:
        trees = args.trees or Path(scratch)
        root = kept_mix(args.photos, trees, "imagenet")
        web = kept_mix(args.photos, trees, "web")
        if args.as_is:
            root = Path(scratch, "as-is")
            link_tree(find_photos(args.photos), root)
        rows = contenders(root, web, root.parent / f"{root.name}-shards", args.seconds)
        print_results(measure({name: row for name, row in rows.items() if is_wanted(name)}, args.repeats))


if __name__ == "__main__":
    main()
