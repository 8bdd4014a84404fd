"""`python -m benchmarks.projection`: projections against real runs on a slow link, and against NVIDIA's figures."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import HERE, hardware, print_markdown, run_trainer
from benchmarks.namespaces import Host, two_hosts
from trainer.scaling.projection import BACKWARD_SHARE, NVLINK, Link, StepProfile, profile_step, project

COMMON = ["speed.threads=1", "data.workers=0", "trial.seconds=6"]
JOBS = {
    "8 layers that sleep, 34 MB": "recipe=known_truth recipe.layers=8 recipe.width=1024 recipe.sample_ms=6 "
    "speed.bucket_mb=4 optim.name=sgd train.batch_per_device=64",
    "ResNet-18 at 64 px, 45 MB": "recipe=resnet18 recipe.image_size=64 data.cache=false train.batch_per_device=32",
}
MEGABITS = (300, 1000)
# ResNet-50 v1.5 in NVIDIA's DeepLearningExamples, on a DGX A100: images/s on 1 and on 8 GPUs.
PUBLISHED = {"AMP": (2470, 16621), "TF32": (938, 7248)}
PUBLISHED_BATCH = 256


def on_both(hosts: list[Host], arguments: list[str]) -> None:
    if any(agent.wait(300) for agent in [host.start(arguments, RESTARTS="0") for host in hosts]):
        raise RuntimeError(hosts[0].output())


def over_slow_links() -> Iterator[list[object]]:
    steps = {name: profile_step(run_trainer([*job.split(), *COMMON], cwd=HERE)["record"]) for name, job in JOBS.items()}
    with tempfile.TemporaryDirectory() as folder, two_hosts(Path(folder)) as hosts:
        for megabits in MEGABITS:
            for host in hosts:
                host.limit(megabits)
            on_both(hosts, ["doctor", "run.dir=doctor"])
            text = json.loads((hosts[0].folder / "doctor/doctor.json").read_text())["checks"][-1]["text"]
            link = Link("", *(float(n.replace(",", "")) for n in re.findall(r"([\d.,]+) (?:Gbit|us)", text)))
            for number, (name, job) in enumerate(JOBS.items()):
                on_both(hosts, [*job.split(), *COMMON, f"run.dir={megabits}-{number}"])
                real = json.loads((hosts[0].folder / f"{megabits}-{number}/summary.json").read_text())[
                    "samples_per_second"
                ]
                projected, alone = (
                    project(steps[name], link, 2).samples_per_second,
                    steps[name].samples / steps[name].seconds,
                )
                rates = [f"{rate:.1f}" for rate in (alone, projected, real)]
                yield [name, megabits, f"{1e3 * link.gbps:.0f}", *rates, f"{projected / real - 1:+.1%}"]


def against_published() -> Iterator[list[object]]:
    job = ["recipe=resnet50", "train.max_steps=1", "train.batch_size=2", "train.validate_every=0"]
    buckets = run_trainer(job)["record"].ranks[0].facts.buckets
    for name, (one, eight) in PUBLISHED.items():
        seconds = PUBLISHED_BATCH / one
        step = StepProfile(
            PUBLISHED_BATCH, seconds, BACKWARD_SHARE * seconds, [[b, f * seconds] for b, f in buckets], 0
        )
        projected = project(step, NVLINK, 8)
        wire = sum(NVLINK.all_reduce_seconds(size, 8) for size, _ in buckets)
        rates = [
            f"{projected.samples_per_second:,.0f} ({projected.efficiency:.1%})",
            f"{eight:,} ({eight / one / 8:.1%})",
        ]
        yield [
            name,
            f"{one:,}",
            *rates,
            f"{1e3 * (8 * PUBLISHED_BATCH / eight - seconds):.1f} ms",
            f"{1e3 * wire:.1f} ms",
        ]


if __name__ == "__main__":
    print_markdown(
        ["job", "Mbit/s", "doctor's", "one rank", "two, projected", "two, measured", "error"], over_slow_links()
    )
    titles = ["", "1 GPU", "8, projected", "8, published", "lost a step", "the whole exchange"]
    print_markdown(titles, against_published())
    print(hardware())
