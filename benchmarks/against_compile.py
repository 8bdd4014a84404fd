"""The trainer from JPEG files, against the same model under plain torch.compile with no loader at all.

python -m benchmarks.against_compile PHOTOS [--only resnet50:256 vit_b_16:256] [--parts compile time]

The part "compile" fills torch's cache, with several processes at once. "time" then runs them one at a time, in rounds.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir

from benchmarks import resnet50_peers as peers
from benchmarks.harness import hardware, print_markdown, with_spread
from benchmarks.photo_mix import kept_mix
from benchmarks.resnet50 import with_trainer

JOBS = ("resnet50:256", "resnet50:400", "vit_b_16:256", "recipe=vit_b_16:256", "swin_t:256", "timm/resnet50d:256")
COMPILES_AT_ONCE = 6
STAGGER_SECONDS = 3  # The first steps are eager, and take the most memory.


class Job(NamedTuple):
    arch: str  # The trainer takes SGD, as the plain step does. With "recipe=NAME" it takes all of that recipe.
    batch_size: int
    root: Path

    def trainer_rate(self, seconds: float, overrides: list[str]) -> float:
        return with_trainer(self.root, seconds, *self._model(), f"train.batch_size={self.batch_size}", *overrides).rate

    def plain_rate(self, steps: int = 40) -> float:
        rate = peers.ceiling(self.root / "train", self.arch.removeprefix("recipe="), self.batch_size, steps).rate
        torch.cuda.empty_cache()
        return rate

    def _model(self) -> list[str]:
        """A model of timm's is given as a folder with its config, so that the hub isn't needed."""
        if self.arch.startswith("recipe="):
            return [self.arch]
        if not self.arch.startswith("timm/"):
            return [f"recipe.arch={self.arch}"]
        import timm

        folder = self.root.parent / self.arch
        folder.mkdir(parents=True, exist_ok=True)
        settings = timm.models.get_pretrained_cfg(folder.name, allow_unregistered=False)
        config = {
            "architecture": folder.name,
            "pretrained_cfg": settings.to_dict(remove_source=True) if settings else {},
        }
        (folder / "config.json").write_text(json.dumps(config))
        return [f"recipe.arch={folder}", "recipe.weights=random"]


def compile_all(jobs: list[Job], overrides: list[str]) -> None:
    overrides = ["speed.compile=true", "speed.cuda_graph=false", *overrides]  # A busy host would mislead `auto`.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(COMPILES_AT_ONCE, context, max_tasks_per_child=1) as pool:
        runs = []
        for job in jobs:
            runs += [pool.submit(job.trainer_rate, 0.5, overrides), pool.submit(job.plain_rate, 1)]
            time.sleep(STAGGER_SECONDS)
        for run in runs:
            if run.exception():
                print(run.exception(), file=sys.stderr)
    # Inductor timed its kernels' variants on a shared GPU. Without these files it chooses again.
    for choice in Path(cache_dir()).rglob("*.best_config"):
        choice.unlink()


def time_all(jobs: list[Job], repeats: int, seconds: float, overrides: list[str]) -> None:
    ours = defaultdict(list)
    plain = defaultdict(list)
    for _ in range(repeats):
        for job in jobs:
            ours[job].append(job.trainer_rate(seconds, overrides))
            plain[job].append(job.plain_rate())
            print(f"{job.arch} at {job.batch_size}: {ours[job][-1]:,.0f} against {plain[job][-1]:,.0f}", flush=True)
    rows = []
    for job in jobs:
        ratio = statistics.median(ours[job]) / statistics.median(plain[job])
        rows.append([job.arch, job.batch_size, with_spread(ours[job]), with_spread(plain[job]), f"{ratio:.2f}"])
    print(f"\n{hardware()}\n")
    print_markdown(["model", "batch", "the trainer, images/s", "plain torch.compile, no loader", "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--trees", type=Path, help="keep the mix of photos in this folder, or use the one that it has")
    parser.add_argument("--only", nargs="+", default=JOBS, metavar="MODEL:BATCH")
    parser.add_argument("--parts", nargs="+", choices=("compile", "time"), default=("compile", "time"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="for which the trainer is timed")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for the trainer")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        root = kept_mix(args.photos, args.trees or Path(scratch), "imagenet")
        jobs = [Job(arch, int(size), root) for arch, size in (name.split(":") for name in args.only)]
        if "compile" in args.parts:
            compile_all(jobs, args.set)
        if "time" in args.parts:
            time_all(jobs, args.repeats, args.seconds, args.set)


if __name__ == "__main__":
    main()
