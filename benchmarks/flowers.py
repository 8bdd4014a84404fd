"""Accuracy of ResNet-18 trained from scratch on the default path, over three seeds.

python -m benchmarks.flowers FLOWERS     # FLOWERS/train/CLASS and FLOWERS/val/CLASS
"""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import hardware, print_markdown, run_trainer

SETTINGS = (
    "recipe=resnet18 recipe.image_size=112 recipe.val_resize=128 train.batch_size=64 train.epochs=30 "
    "optim.lr=0.02 optim.schedule=cosine"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flowers", type=Path)
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_args()
    jobs = [[*SETTINGS.split(), f"data.path={given.flowers}", f"seed={seed}", *given.overrides] for seed in range(3)]
    with ThreadPoolExecutor(len(jobs)) as pool:  # Accuracy doesn't mind a shared card.
        summaries = list(pool.map(run_trainer, jobs))
    accuracies = [summary["metrics"]["accuracy"] for summary in summaries]
    print(f"{summaries[0]['output']}\n{hardware()}\n")
    rows = [[seed, f"{accuracy:.1%}"] for seed, accuracy in enumerate(accuracies)]
    print_markdown(["seed", "last validation"], [*rows, ["mean", f"{statistics.mean(accuracies):.1%}"]])


if __name__ == "__main__":
    main()
