"""`python -m benchmarks.tuning PHOTOS`: `tune` from bad starts and from good ones, against the best settings known."""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch

from benchmarks.harness import HERE, hardware, print_markdown, run_tool, run_trainer
from benchmarks.resnet50 import link_tree


def cases(photos: Path) -> list[tuple[str, str, str]]:
    """The job, its bad settings, and the best known."""
    if torch.cuda.device_count():
        resnet = f"recipe=resnet18 data.path={photos} data.cache=false"
        return [
            (resnet, "data.workers=0 data.decode=cpu", ""),
            ("recipe=tabular", "speed.cuda_graph=false", ""),
            ("recipe=volume3d", "speed.cudnn_benchmark=false", ""),
            (resnet, "", ""),
            ("recipe=tabular", "", ""),
        ]
    return [
        ("recipe=known_truth recipe.sample_ms=0.5 recipe.load_ms=2", "data.workers=0", "data.workers=8"),
        ("recipe=lenet", "speed.threads=16", "speed.channels_last=true"),
        ("recipe=known_truth", "", ""),
        ("recipe=tabular", "", ""),
    ]


def measure(job: str, bad: str, best: str) -> list[object]:
    tuned = run_tool("tune", [*job.split(), *bad.split()])
    changed = {override.partition("=")[0] for override in tuned["overrides"]}
    kept = [override for override in bad.split() if override.partition("=")[0] not in changed]
    found, known = list[float](), list[float]()
    for _ in range(3 if bad or changed else 0):
        for rates, overrides in ((found, [*kept, *tuned["overrides"]]), (known, best.split())):
            rates.append(
                run_trainer([*job.split(), *overrides, "trial.seconds=3"], cwd=HERE, forked=True)["samples_per_second"]
            )
    share = f"{statistics.median(found) / statistics.median(known):.0%}" if found else ""
    gain = f"{tuned['speedup']:.2f}" if tuned["overrides"] else "no gain"
    return [job, bad or "the defaults", " ".join(tuned["overrides"]), gain, share, f"{tuned['process_seconds']:.0f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="?", help="class folders of JPEGs; needed with a GPU")
    photos = parser.parse_args().photos
    with tempfile.TemporaryDirectory() as folder:
        if torch.cuda.device_count():
            link_tree(photos or parser.error("give PHOTOS"), Path(folder))
        titles = ["job", "start", "found", "speed-up", "of the best known", "time"]
        print_markdown(titles, (measure(*case) for case in cases(Path(folder))))
    print(hardware())


if __name__ == "__main__":
    main()
