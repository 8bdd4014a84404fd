"""Runs the jobs of docs/examples as a user would, and checks each against its library's own result.

python -m benchmarks.examples finetune FLOWERS | resume FLOWERS | detector | lora TEXT_FOLDER | lines
"""

import argparse
import ast
import csv
import json
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.harness import HERE, hardware, print_markdown
from tests.coco import write_coco
from tests.folders import EXAMPLES
from tests.starting import torchrun

STOP_STEP = 40  # of the 91 in the flowers' frozen epoch
# Appended to a copy of finetune.py. With cuDNN's usual kernels, even two uninterrupted runs may differ.
STOPPABLE = """
import signal

torch.backends.cudnn.deterministic = True
examples_before_step = Finetune.before_step


def before_step(self, model, progress):
    examples_before_step(self, model, progress)
    if progress.step + 1 == {step} and self.config.run.dir.endswith("resumed"):
        signal.raise_signal(signal.SIGTERM)


Finetune.before_step = before_step
"""


def run(*arguments: object, ranks: int = 1) -> None:
    launcher = torchrun(ranks) if ranks > 1 else [sys.executable, "-m", "trainer"]
    subprocess.run([*launcher, *map(str, arguments)], cwd=EXAMPLES, check=True, stdout=sys.stderr)


def train(folder: Path, *overrides: str, ranks: int = 1) -> dict[str, Any]:
    """Returns the run's summary."""
    run(*overrides, f"run.dir={folder}", ranks=ranks)
    return json.loads((folder / "summary.json").read_text())


def chart(folder: Path, tag: str) -> list[float]:
    return [point.value for point in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def describe_input_path(summary: dict[str, Any]) -> str:
    rank = summary["ranks"][0]
    settings = [f"{name}={summary['settings'][name]['value']}" for name in ("decode", "cache", "precision")]
    speed = f"{summary['samples_per_second']:,.0f} samples/s, {rank['time']['data']:.0%} waiting for data"
    return f"{', '.join(settings)} on {rank['devices'][0]} ({summary['settings']['decode']['reason']}); {speed}"


def finetune(work: Path, flowers: Path, ranks: int, overrides: list[str]) -> None:
    """The accuracy, and whether onnxruntime with timm's own preprocessing gives the classes that `predict` wrote."""
    import onnxruntime
    import timm

    folder = work / "run"
    summary = train(folder, "recipe=finetune", f"data.path={flowers}", *overrides, ranks=ranks)
    best = torch.load(folder / "checkpoints/best.pt")
    print(f"best.pt, step {best['step']} of {summary['steps']}: {best['metrics']}")
    print(describe_input_path(summary))
    with ThreadPoolExecutor() as pool:
        export = pool.submit(run, "export", folder, "--to", work / "model.onnx")
        run("predict", folder, f"data.path={flowers / 'val'}", "--to", work / "predictions.csv", ranks=ranks)
        export.result()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2  # One for each core would crawl on a busy host.
    session = onnxruntime.InferenceSession(work / "model.onnx", options)
    size = best["config"]["recipe"]["image_size"]
    crop = timm.data.create_transform(size, crop_pct=0.95, interpolation="bicubic")
    rows = list(csv.DictReader((work / "predictions.csv").read_text().splitlines()))
    same = 0
    for row in rows:
        image = crop(Image.open(flowers / "val" / row["file"]).convert("RGB"))
        (logits,) = session.run(None, {session.get_inputs()[0].name: image[None].numpy()})
        same += best["metadata"]["classes"][logits.argmax()] == row["prediction"]
    print(f"onnxruntime gives predict's class for {same} of {len(rows)} photos")


def resume(work: Path, flowers: Path, overrides: list[str]) -> None:
    """A fine-tuning that is stopped while its backbone is frozen and then resumed, against two uninterrupted ones."""
    shutil.copytree(EXAMPLES, work / "recipe")
    with open(work / "recipe/finetune.py", "a") as file:
        file.write(STOPPABLE.format(step=STOP_STEP))
    job = ["recipe=finetune", f"data.path={flowers}", "train.epochs=3", "speed.cudnn_benchmark=false", *overrides]

    def last_checkpoint(name: str) -> dict[str, Any]:
        command = [sys.executable, "-m", "trainer", *job, f"run.dir={work / name}"]
        subprocess.run(command, cwd=work / "recipe", stdout=sys.stderr)  # A stopped run's exit code isn't 0.
        summary = json.loads((work / name / "summary.json").read_text())
        checkpoint = torch.load(work / name / "checkpoints/last.pt", "cpu")
        print(f"{name}: {summary['status']} at step {checkpoint['step']}, {summary['metrics']}")
        print(f"    {describe_input_path(summary)}")
        return dict(checkpoint)

    with ThreadPoolExecutor() as pool:
        uninterrupted = [pool.submit(last_checkpoint, name) for name in ("whole", "again")]
        stopped = last_checkpoint("resumed")
        resumed = last_checkpoint("resumed")
        whole, again = (future.result() for future in uninterrupted)
    if not stopped["step"] == STOP_STEP < resumed["step"] == whole["step"]:
        raise SystemExit("The runs didn't end where they should have.")
    counts = [_adam_steps(checkpoint) for checkpoint in (stopped, resumed)]
    print("AdamW's step counts: {} at the stop, {} at the end".format(*counts))
    for name, other in (("a second uninterrupted run", again), ("the resumed run", resumed)):
        print(f"{name}: {_compare(whole['model'], other['model'])}")


def _adam_steps(checkpoint: dict[str, Any]) -> list[int]:
    """The distinct ones. The backbone has none while it is frozen, and fewer than the head afterwards."""
    return sorted({int(state["step"]) for state in checkpoint["optimizers"][0]["state"].values()})


def _compare(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> str:
    gaps = [(first[name] - second[name]).abs().max().item() for name in first if not first[name].equal(second[name])]
    if gaps:
        return f"{len(gaps)} of {len(first)} tensors DIFFER, by up to {max(gaps):.1e}"
    return f"all {len(first)} tensors are bit-identical"


def detector(work: Path, ranks: int, overrides: list[str]) -> None:
    """The run's mAP on generated rectangles, and torchmetrics' for the same weights in this process."""
    from torchmetrics.detection import MeanAveragePrecision
    from torchvision import datasets, models
    from torchvision.transforms import v2

    write_coco(work / "data", {"train": 80, "val": 21}, side=160)
    job = ["recipe=detector", "recipe.backbone_weights=null", f"data.path={work / 'data'}", *overrides]
    folder = work / "run"
    summary = train(folder, *job, ranks=ranks)
    model = models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(num_classes=3, weights_backbone=None).eval()
    model.load_state_dict(torch.load(folder / "checkpoints/last.pt")["model"])
    to_tensor = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    coco = datasets.CocoDetection(work / "data/val", work / "data/val.json", transforms=to_tensor)
    metric = MeanAveragePrecision()
    with torch.no_grad():
        for image, target in datasets.wrap_dataset_for_transforms_v2(coco, target_keys=["boxes", "labels"]):
            metric.update(model([image]), [target])
    parts = ("loss_classifier", "loss_box_reg", "loss_objectness", "loss_rpn_box_reg")
    print("points charted:", {part: len(chart(folder, f"train/{part}")) for part in parts})
    print(f"mAP {summary['metrics']['map']:.6f}; torchmetrics alone {metric.compute()['map']:.6f}")


def lora(work: Path, texts: Path) -> None:
    """Each step's loss on 1 and 2 ranks, against the Trainer's on the same batches. Dropout is off in all."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from benchmarks.example_peers.lora import build

    name = "distilbert/distilgpt2"
    base = str(work / "base")
    AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0).save_pretrained(base)
    AutoTokenizer.from_pretrained(name).save_pretrained(base)
    torch.manual_seed(0)
    peer: Any = build(str(texts), base, str(work / "peer"))
    samples = len(peer.train_dataset)
    epochs = [np.random.default_rng([0, epoch]).permutation(samples)[: samples // 8 * 8] for epoch in range(60)]
    peer._get_train_sampler = lambda *_: np.concatenate(epochs).tolist()
    peer.args.logging_steps = 1
    peer.train()
    logged = np.array([entry["loss"] for entry in peer.state.log_history if "loss" in entry])
    # For GPT-2 the Trainer divides by all tokens, though a text's first one isn't predicted.
    lengths = np.array([len(sample["input_ids"]) for sample in peer.train_dataset])
    tokens = lengths[np.concatenate(epochs)].reshape(-1, 8).sum(1)[: len(logged)]
    per_predicted_token = logged * tokens / (tokens - 8)

    for ranks in (1, 2):
        job = ["recipe=lora", f"recipe.base={base}", f"data.path={texts}", "log.every_steps=1"]
        folder = work / f"run{ranks}"
        train(folder, *job, ranks=ranks)
        losses = chart(folder, "train/loss")
        gaps = f"{abs(losses - logged).max():.1e} as logged, {abs(losses - per_predicted_token).max():.1e} per token"
        sizes = {path.name: f"{path.stat().st_size / 1e6:.1f} MB" for path in folder.glob("checkpoints/*")}
        print(f"{ranks} rank(s): largest gap in {len(losses)} losses {gaps}; {chart(folder, 'val/loss')}; {sizes}")
    run("export", folder, "--to", work / "adapter")
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), work / "adapter")
    batch = peer.data_collator(peer.eval_dataset)
    print(f"peft loads the export, with a validation loss of {loaded(**batch).loss.item():.6f}")


def count_lines(path: Path) -> int:
    """Without blank lines, comments and the module's docstring."""
    lines = path.read_text().splitlines()
    if path.suffix == ".py":
        lines = lines[ast.parse(path.read_text()).body[0].end_lineno :]
    return sum(bool(line.strip()) and not line.strip().startswith("#") for line in lines)


def lines() -> None:
    rows = []
    for job in ("finetune", "detector", "lora"):
        files = (EXAMPLES / f"{job}.py", EXAMPLES / f"conf/recipe/{job}.yaml", HERE / f"example_peers/{job}.py")
        rows.append([job, *map(count_lines, files)])
    print_markdown(["job", "recipe", "its YAML", "peer"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["finetune", "resume", "detector", "lora", "lines"])
    parser.add_argument("data", nargs="?", type=lambda path: Path(path).resolve())
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--set", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs, in place of a temporary one")
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as temporary:
        work = (options.keep or Path(temporary)).resolve()
        match options.job:
            case "finetune":
                finetune(work, options.data, options.ranks, options.set)
            case "resume":
                resume(work, options.data, options.set)
            case "detector":
                detector(work, options.ranks, options.set)
            case "lora":
                lora(work, options.data)
            case "lines":
                lines()


if __name__ == "__main__":
    main()
