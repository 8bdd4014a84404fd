"""The published scripts of benchmarks/watch_examples.py, and how a user would change one on reading a finding."""

import ast
import re
from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Example:
    """A script, with arguments that seed it and keep it short."""

    script: str
    arguments: str
    weights: str  # a pattern for the files that hold the final weights
    libraries: str  # the modules that take it long to import
    workers_option: str | None = None
    photos: int = 0  # to train on, in data/train
    training_set: str | None = None  # its name in the script, if it is the same at each epoch and fits in memory
    model: str | None = None  # its name in the script's call of `fit`
    longer: int = 1  # A run with the fix takes this many times the steps, or it would be too short to time.


TORCHVISION = "torch torchvision"
ON_CPU = {
    "imagenet": Example(
        "imagenet/main.py",
        "data --arch shufflenet_v2_x0_5 --batch-size 16 --epochs 2 --seed 1",
        "checkpoint.pth.tar",
        TORCHVISION,
        "--workers",
        photos=512,
    ),
    "dcgan": Example(
        "dcgan/main.py",
        "--dataset folder --dataroot data/train --ngf 16 --ndf 16 --niter 2 --manualSeed 1",
        "net?_epoch_*.pth",
        TORCHVISION,
        "--workers",
        photos=1920,
    ),
    "lightning": Example(
        "autoencoder.py",
        "--trainer.max_epochs 1 --trainer.limit_test_batches 0.01 --trainer.limit_predict_batches 0.01",
        "lightning_logs/*/checkpoints/*.ckpt",
        f"{TORCHVISION} lightning.pytorch.cli",
        training_set="self.mnist_train",
        model="cli.model",
    ),
    "huggingface": Example(
        "run_clm.py",
        "--model_name_or_path distilbert/distilgpt2 --train_file text.txt --do_train --output_dir out "
        "--block_size 64 --per_device_train_batch_size 1 --max_steps 25",
        "out/model.safetensors",
        "torch datasets evaluate transformers.trainer transformers.testing_utils",
    ),
}
# The scripts' own models, batches, workers and precision.
ON_GPU = {
    "imagenet": replace(ON_CPU["imagenet"], arguments="data --epochs 1 --seed 1", photos=44 * 256, longer=3),
    "dcgan": replace(
        ON_CPU["dcgan"],
        arguments="--dataset folder --dataroot data/train --niter 1 --manualSeed 1 --accel",
        photos=120 * 64,
        longer=4,
    ),
    "lightning": replace(
        ON_CPU["lightning"],
        arguments=f"{ON_CPU['lightning'].arguments} --trainer.limit_train_batches 0.4 --trainer.limit_val_batches 0.1",
    ),
    "huggingface": replace(
        ON_CPU["huggingface"],
        arguments="--config_name distilgpt2 --tokenizer_name distilgpt2 --train_file text.txt --do_train "
        "--output_dir out --save_strategy no --max_steps 60",
        longer=2,
    ),
}


@dataclass(frozen=True)
class Job:
    """An example's source and arguments, as published or with a fix."""

    example: Example
    source: str
    arguments: tuple[str, ...]
    change: str = ""

    @classmethod
    def published(cls, example: Example, scripts: Path) -> "Job":
        return cls(example, (scripts / example.script).read_text(), tuple(example.arguments.split()))

    def with_options(self, *options: str) -> "Job":
        return replace(self, arguments=self.arguments + options, change=" ".join(options))

    def with_edit(self, old: str, new: str) -> "Job":
        if old not in self.source:
            raise ValueError(f"This version of {self.example.script} has no `{old.strip()}`.")
        return replace(self, source=self.source.replace(old, new, 1), change=new.strip())

    def lengthened(self) -> "Job":
        """The other scripts get more photos instead."""
        if "--max_steps" not in self.arguments:
            return self
        arguments = list(self.arguments)
        index = arguments.index("--max_steps") + 1
        arguments[index] = str(int(arguments[index]) * self.example.longer)
        return replace(self, arguments=tuple(arguments))


def follow_advice(job: Job, fix: str) -> Job | None:
    """The job as a user would change it on reading `fix`. None for advice that takes more than one line."""
    example = job.example
    if "TrainingArguments" in fix and not fix.startswith("Remove"):
        return job.with_options(*_training_arguments(fix))
    lightning_option = re.search(r'Use Trainer\((\w+)="?([\w-]+)"?\)', fix)
    if lightning_option:
        return job.with_options(f"--trainer.{lightning_option[1]}", lightning_option[2])
    workers = re.search(r"num_workers=(\d+)", fix)
    if workers and example.workers_option:
        return job.with_options(example.workers_option, workers[1])
    keyword = re.search(r"DataLoader at \S+:(\d+) (\w+=\w+)", fix)
    if keyword:
        return _with_keyword(job, int(keyword[1]), keyword[2])
    threads = re.search(r"torch\.set_num_threads\(\d+\)", fix)
    if threads:
        return job.with_edit("\nimport torch\n", f"\nimport torch; {threads[0]}\n")
    if "keep the data as tensors" in fix.lower() and example.training_set:
        return job.with_edit(f"DataLoader({example.training_set}", f"DataLoader(list({example.training_set})")
    compiling = re.search(r"torch\.compile\(model(.*?)\)", fix)
    if compiling and example.model:
        return job.with_edit(f"fit({example.model}", f"fit(torch.compile({example.model}{compiling[1]})")
    return None


def _training_arguments(fix: str) -> list[str]:
    """The fix's name=value pairs as options. A dict goes as JSON."""
    options = []
    for name, value in re.findall(r"""(\w+)=(\{.*?\}|"[^"]*"|\w+)""", fix):
        if value.startswith("{"):
            value = value.replace("'", '"').replace("True", "true")
        options += [f"--{name}", value.strip('"')]
    return options


def _with_keyword(job: Job, line: int, keyword: str) -> Job:
    """The job with one more argument in the call that starts on that line."""
    nodes = ast.walk(ast.parse(job.source))
    call = next(node for node in nodes if isinstance(node, ast.Call) and node.lineno == line)
    text = ast.get_source_segment(job.source, call) or ""
    return job.with_edit(text, f"{text[:-1].rstrip().rstrip(',')}, {keyword})")
