"""Whether the compiled and rewritten step computes as well as the eager one, both in bf16.

python -m benchmarks.rewrite_accuracy errors [resnet50 vit_b_16]   # one step, against float64
python -m benchmarks.rewrite_accuracy flowers FLOWERS              # whole runs, over three seeds
"""

import argparse
import copy
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn

from benchmarks.flowers import SETTINGS
from benchmarks.harness import hardware, print_markdown, run_trainer
from trainer.speedups.compiler import Compiler
from trainer.speedups.rewrites.backend import REWRITES

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
BATCH = 32 if DEVICE == "cuda" else 2
BATCHES = 4


def results(model: nn.Module, batches: list[tuple[Tensor, Tensor]], in_bf16: bool) -> dict[str, list[Tensor]]:
    """The outputs and the gradients for each batch, and the running statistics after all of them."""
    found: dict[str, list[Tensor]] = {"outputs": [], "gradients": []}
    for images, labels in batches:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=in_bf16):
            outputs = model(images if in_bf16 else images.double())
            loss = nn.functional.cross_entropy(outputs, labels)
        found["outputs"].append(outputs.detach())
        found["gradients"] += torch.autograd.grad(loss, list(model.parameters()))
    return found | {"running statistics": [value for name, value in model.named_buffers() if "running" in name]}


def error(values: list[Tensor], truths: list[Tensor]) -> float:
    """The norm of the difference over the norm of the truth, for all the tensors together."""
    value, truth = (torch.cat([tensor.double().flatten() for tensor in tensors]) for tensors in (values, truths))
    return float((value - truth).norm() / truth.norm())


def error_rows(arch: str) -> Iterator[list[str]]:
    torch.manual_seed(0)
    eager = torchvision.models.get_model(arch).to(DEVICE, memory_format=torch.channels_last)
    for name, parameter in eager.named_parameters():
        if name.endswith("bn3.weight"):  # At 1, an untrained ResNet amplifies any rounding until it hides the rest.
            nn.init.constant_(parameter, 0.2)
        elif name == "heads.head.weight":  # At 0, no gradient would reach the rest of a ViT.
            nn.init.normal_(parameter, std=0.02)
    exact = copy.deepcopy(eager).double()
    fast = copy.deepcopy(eager)
    Compiler().compile([fast], fold_stems=True, draws=False, rewrites=tuple(REWRITES))
    images = torch.randn(BATCHES, BATCH, 224, 224, 3, device=DEVICE).permute(0, 1, 4, 2, 3)
    batches = list(zip(images, torch.randint(1000, (BATCHES, BATCH), device=DEVICE), strict=True))

    truths = results(exact, batches, in_bf16=False)
    contenders = [results(model, batches, in_bf16=True) for model in (fast, eager)]
    for kind, truth in truths.items():
        if truth:
            yield [arch, kind, *(f"{error(found[kind], truth):.2e}" for found in contenders)]


def flower_rows(flowers: Path) -> Iterator[list[str]]:
    def accuracy(compiled: str, seed: int) -> float:
        job = [*SETTINGS.split(), f"data.path={flowers}", f"speed.compile={compiled}", f"seed={seed}"]
        summary = run_trainer([*job, "train.validate_every=30", "data.workers=2"])
        if "it failed" in summary["output"]:
            raise RuntimeError(summary["output"])
        return summary["metrics"]["accuracy"]

    with ThreadPoolExecutor(6) as pool:
        runs = {value: [pool.submit(accuracy, value, seed) for seed in range(3)] for value in ("true", "false")}
    for value, seeds in runs.items():
        scores = [run.result() for run in seeds]
        yield [value, ", ".join(f"{score:.1%}" for score in scores), f"{statistics.mean(scores):.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("errors").add_argument("models", nargs="*", default=["resnet50", "vit_b_16"])
    parts.add_parser("flowers").add_argument("flowers", type=Path)
    args = parser.parse_args()
    print(f"{hardware()}\n")
    if args.part == "errors":
        rows = (row for arch in args.models for row in error_rows(arch))
        print_markdown(["model", "error of the", "rewritten", "eager"], rows)
    else:
        print_markdown(["speed.compile", "last validation", "mean"], flower_rows(args.flowers.resolve()))


if __name__ == "__main__":
    main()
