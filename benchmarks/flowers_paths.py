"""One torchvision recipe's accuracy with its transforms on the GPU and on the CPU, over three seeds.

python -m benchmarks.flowers_paths FLOWERS     # FLOWERS/train/CLASS and FLOWERS/val/CLASS
"""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import HERE, hardware, print_markdown, run_trainer

SETTINGS = (
    "recipe=ported recipe.arch=resnet18 recipe.size=112 recipe.modern=true train.epochs=30 train.validate_every=30 "
    "optim.name=sgd optim.lr=0.02 optim.weight_decay=1e-4 optim.schedule=cosine data.workers=4 speed.compile=false"
)


def accuracy(flowers: Path, decode: str, seed: int) -> float:
    job = [*SETTINGS.split(), f"data.path={flowers.resolve()}", f"data.decode={decode}", f"seed={seed}"]
    return run_trainer(job, cwd=HERE)["metrics"]["accuracy"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flowers", type=Path)
    flowers = parser.parse_args().flowers
    with ThreadPoolExecutor(6) as pool:
        runs = {
            decode: [pool.submit(accuracy, flowers, decode, seed) for seed in range(3)] for decode in ("gpu", "cpu")
        }
    rows = []
    for decode, seeds in runs.items():
        scores = [run.result() for run in seeds]
        rows.append([decode, ", ".join(f"{score:.1%}" for score in scores), f"{statistics.mean(scores):.1%}"])
    print(f"\n{hardware()}\n")
    print_markdown(["data.decode", "last validation", "mean"], rows)
