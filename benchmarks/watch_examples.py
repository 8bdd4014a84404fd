"""`watch` on scripts as their authors published them: its top finding, and what the fix gains.

python -m benchmarks.watch_examples SCRIPTS PHOTOS [--gpu] [--only dcgan] [--parts gain weights traceml] [--rounds 3]

SCRIPTS is a folder with these files, and PHOTOS any folder of photos.

    imagenet/main.py, dcgan/main.py   from github.com/pytorch/examples
    autoencoder.py                    from examples/pytorch/basics in github.com/Lightning-AI/pytorch-lightning
    mnist/*.gz                        the four files of MNIST or Fashion-MNIST, which it would otherwise download
    run_clm.py                        from examples/pytorch/language-modeling in github.com/huggingface/transformers
    distilgpt2/*.json                 for --gpu: the config and the tokenizer of distilbert/distilgpt2

They need `pip install lightning "jsonargparse[signatures]" transformers accelerate datasets evaluate traceml-ai`.
"""

import argparse
import gzip
import json
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil

from benchmarks import watch_preload
from benchmarks.photo_mix import find_photos
from benchmarks.watch_advice import ON_CPU, ON_GPU, Example, Job, follow_advice

ROOT = Path(__file__).resolve().parents[1]
WATCH = ("-m", "trainer", "watch", "run.dir=watched")
TRACEML = (shutil.which("traceml") or str(Path(sys.executable).with_name("traceml")), "run", "--logs-dir=traceml")
TRACEML_PROGRAM = "executor.py"  # It runs the script, and begins to measure only after the preloading.
PARTS = ("gain", "weights", "traceml")
VALIDATION_PHOTOS = 32
TEXT_CHARACTERS = 2_000_000  # enough for 60 steps of 8 x 1,024 tokens
BATCHES_AHEAD = 2  # that each of a DataLoader's workers has ready


class Process:
    """One run of a script, in a new folder within `parent`, with its output in the file "log" there."""

    def __init__(self, example: Example, parent: Path, launcher: Sequence[str], timeout: float) -> None:
        self.folder = parent / f"run{len(list(parent.glob('run*')))}"
        self._script = self.folder / "examples/basics" / Path(example.script).name  # Lightning's reads ../../Datasets.
        self._script.parent.mkdir(parents=True)
        self._script.touch()
        self._example = example
        self.launcher = launcher
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None

    def preload(self, job: Job) -> None:
        """Start it as far as its imports. Under `watch`, it can then run another job too."""
        self._script.write_text(job.source)  # TraceML's launcher reads it.
        hook = self.folder / "preload"
        hook.mkdir()
        shutil.copy(watch_preload.__file__, hook / "sitecustomize.py")
        libraries = self._example.libraries
        program = TRACEML_PROGRAM
        if self.launcher == WATCH:
            libraries += " trainer.watch.tracking.start"
            program = self._script.name
        self._start(job.arguments, [str(hook)], {watch_preload.VARIABLE: libraries, watch_preload.PROGRAM: program})

    @property
    def is_importing(self) -> bool:
        is_alive = self._process is not None and self._process.poll() is None
        return is_alive and not (self.folder / watch_preload.READY).exists()

    def run(self, job: Job, data: Path) -> Path:
        for entry in data.iterdir():
            (self.folder / entry.name).symlink_to(entry)
        self._script.write_text(job.source)
        process = self._process or self._start(job.arguments, [], {})
        with suppress(subprocess.TimeoutExpired):
            process.communicate(f"{json.dumps(job.arguments)}\n".encode(), self._timeout)
        code = process.returncode
        self.kill()
        if code != 0:
            how = "ran out of time" if code is None else "failed"
            raise RuntimeError(f"{job.example.script} {how}:\n{(self.folder / 'log').read_text()[-1500:]}")
        return self.folder

    def kill(self) -> None:
        """With its workers, which would disturb the next run."""
        if self._process:
            with suppress(psutil.Error):  # TraceML's processes have groups of their own.
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None

    def _start(self, arguments: Sequence[str], paths: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
        options = []
        if self.launcher == TRACEML:  # Several may be waiting for their turns.
            options = [f"--master-port={free_port()}", f"--aggregator-port={free_port()}", "--args"]
        command = [sys.executable, *self.launcher, str(self._script), *options, *arguments]
        search_path = os.pathsep.join(filter(None, [*paths, str(ROOT), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1"} | variables
        with open(self.folder / "log", "w") as log:
            self._process = subprocess.Popen(
                command, cwd=self.folder, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0
            )
        return self._process


class Trial:
    """All the runs of one example. Its methods that are named in PARTS print their results."""

    def __init__(self, example: Example, args: argparse.Namespace, folder: Path, cleanup: ExitStack) -> None:
        self.job = Job.published(example, args.scripts)
        self.preloaded: list[Process] = []
        self._args = args
        self._folder = folder
        self._cleanup = cleanup
        self._first: Path | None = None

    def preload(self, with_traceml: bool) -> None:
        """The first run as published, the first with the fix, and TraceML's."""
        for launcher in (WATCH, WATCH, TRACEML) if with_traceml else (WATCH, WATCH):
            self.preloaded.append(self._new_process(launcher))
            self.preloaded[-1].preload(self.job)

    def gain(self) -> None:
        """Follows the top finding. The published job and the fixed one then take turns."""
        first = self._first_run()
        finding, fixed = self._choose_fix(read_summary(first)["findings"])
        gains = []
        for number in range(self._args.rounds):
            before = self._watch(self.job, "as published") if number else first
            after = self._watch(fixed.lengthened(), f"with {fixed.change}")
            gains.append(steady_speed(after) / steady_speed(before))
        print(f"  gain: {describe_gain(finding, gains)}")

    def weights(self) -> None:
        pattern = self.job.example.weights
        watched = read_weights(pattern, self._first_run())
        alone = read_weights(pattern, self._run(self.job, ()))
        if watched == alone:
            verdict = "bit-identical with and without watch"
        elif alone == read_weights(pattern, self._run(self.job, ())):
            verdict = "DIFFERENT with and without watch"
        else:
            verdict = "which differ even between two runs without watch"
        print(f"  weights: {len(watched)} tensors, {verdict}")

    def traceml(self) -> None:
        folder = self._run(self.job, TRACEML)
        summary = json.loads(next(folder.glob("traceml/*/final_summary.json")).read_text())
        diagnosis = summary["primary_diagnosis"]
        print(f"  TraceML: {diagnosis['status']}: {diagnosis['summary']} {diagnosis['action']}")

    def _choose_fix(self, findings: list[dict[str, Any]]) -> tuple[dict[str, Any], Job]:
        for finding in findings:
            fixed = follow_advice(self.job, finding["fix"])
            if fixed:
                return finding, fixed
            print(f"  The fix for {finding['cause']} can't be applied, so what follows is NOT the top finding's.")
        raise RuntimeError("There is no fix to apply.")

    def _first_run(self) -> Path:
        self._first = self._first or self._watch(self.job, "as published")
        return self._first

    def _watch(self, job: Job, title: str) -> Path:
        folder = self._run(job, WATCH)
        print(f"  {title}: {describe(folder)}")
        return folder

    def _run(self, job: Job, launcher: Sequence[str]) -> Path:
        photos = job.example.photos * (job.example.longer if job.change else 1)
        data = self._folder / f"inputs{photos}"
        if not data.exists():
            prepare_data(photos, self._args.scripts, self._args.photos, data)
        for process in self.preloaded:
            if process.launcher == launcher:
                self.preloaded.remove(process)
                return process.run(job, data)
        return self._new_process(launcher).run(job, data)

    def _new_process(self, launcher: Sequence[str]) -> Process:
        process = Process(self.job.example, self._folder, launcher, self._args.timeout)
        self._cleanup.callback(process.kill)
        return process


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def prepare_data(photo_count: int, scripts: Path, photos: Path, folder: Path) -> None:
    """Puts into `folder` what the scripts read, under the names that they or their arguments use."""
    if photo_count:
        files = find_photos(photos)
        for split, count in (("train", photo_count), ("val", VALIDATION_PHOTOS)):
            for label in range(10):
                (folder / "data" / split / str(label)).mkdir(parents=True)
            for number, file in enumerate(islice(cycle(files), count)):
                (folder / f"data/{split}/{number % 10}/{number}{file.suffix}").symlink_to(file)
        return
    mnist = folder / "data" / "MNIST" / "raw"
    mnist.mkdir(parents=True)
    for file in (scripts / "mnist").glob("*.gz"):
        (mnist / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    (folder / "Datasets").symlink_to(folder / "data")
    (folder / "distilgpt2").symlink_to(scripts / "distilgpt2")
    text = "".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))
    (folder / "text.txt").write_text(text * (1 + TEXT_CHARACTERS // len(text)))


def read_summary(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "watched" / "summary.json").read_text()))


def steady_speed(folder: Path) -> float:
    """Samples a second, without the batches that the workers made during the warm-up. Those flatter a short run."""
    (rank,) = json.loads((folder / "watched" / "records.json").read_text())["ranks"]
    first_step = rank["warmup"]["steps"] + BATCHES_AHEAD * rank["facts"]["workers"]
    points = [point for point in rank["history"] if point["step"] - point["steps"] >= first_step]
    if not points:
        raise RuntimeError(f"The run in {folder} is too short to time.")
    steps_per_second = sum(point["steps"] for point in points) / sum(point["seconds"] for point in points)
    return float(steps_per_second * rank["measured"]["samples"] / rank["measured"]["steps"])


def describe(folder: Path) -> str:
    summary = read_summary(folder)
    (rank,) = summary["ranks"]
    shares = ", ".join(f"{group} {share:.0%}" for group, share in rank["time"].items() if share >= 0.005)
    speeds = f"{summary['samples_per_second']:,.1f} samples/s ({steady_speed(folder):,.1f} steady)"
    lines = [f"{speeds}, {summary['steps']} steps in {rank['seconds']:.1f} s on {rank['devices'][0]}: {shares}"]
    for finding in summary["findings"]:
        title = f"{finding['cause']} {finding['share']:.0%}, gain {describe_prediction(finding)}"
        lines.append(f"{title}: {finding['evidence']} {finding['fix']}".replace(f"{folder}/examples/basics/", ""))
    return "\n    ".join(lines if summary["findings"] else [*lines, summary["verdict"]])


def describe_prediction(finding: dict[str, Any]) -> str:
    predicted = f"{finding['expected_gain']:.2f}" if finding["expected_gain"] else "none"
    if finding["gain_range"]:
        predicted += " ({:.2f} to {:.2f})".format(*finding["gain_range"])
    return predicted


def describe_gain(finding: dict[str, Any], gains: Sequence[float]) -> str:
    rounds = ", ".join(f"{gain:.2f}" for gain in gains)
    return f"predicted {describe_prediction(finding)}, measured {statistics.median(gains):.2f} (each round: {rounds})"


def read_weights(pattern: str, folder: Path) -> list[bytes]:
    import safetensors.torch
    import torch

    found = []
    for file in sorted(folder.glob(pattern)):
        stored = safetensors.torch.load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu")
        found += [tensor.numpy().tobytes() for tensor in stored.get("state_dict", stored).values()]
    if not found:
        raise RuntimeError(f"The script wrote no {pattern}.")
    return found


def attempt(title: str, work: Callable[[], None]) -> bool:
    """One part's failure shouldn't lose the others."""
    print(title)
    start = time.monotonic()
    try:
        work()
    except Exception as error:
        print(f"  FAILED with {type(error).__name__}: {error}", flush=True)
        return False
    print(f"  That took {time.monotonic() - start:.0f} s.", flush=True)
    return True


def preload(trials: dict[str, Trial], args: argparse.Namespace) -> None:
    """All import at once, and then sleep, so that nothing runs beside a measurement."""
    for name, trial in trials.items():
        trial.preload(with_traceml="traceml" in args.parts and name in args.traceml_on)
    processes = [process for trial in trials.values() for process in trial.preloaded]
    deadline = time.monotonic() + args.timeout
    while any(process.is_importing for process in processes) and time.monotonic() < deadline:
        time.sleep(0.1)


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", type=lambda path: Path(path).resolve())
    parser.add_argument("photos", type=lambda path: Path(path).resolve())
    parser.add_argument("--gpu", action="store_true", help="the scripts' own settings, in place of those for two cores")
    parser.add_argument("--only", nargs="+", choices=ON_CPU, default=list(ON_CPU))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--traceml-on", nargs="+", choices=ON_CPU, default=list(ON_CPU))
    parser.add_argument("--rounds", type=int, default=3, help="of the published and the fixed script")
    parser.add_argument("--preload", action="store_true", help="have the first round's runs do their imports at once")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each run")
    parser.add_argument("--keep", type=Path, help="a folder in which the runs stay")
    return parser.parse_args()


def main() -> None:
    args = read_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the runs are ended too
    results = []
    with ExitStack() as cleanup:
        trials = {}
        for name in args.only:
            folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=args.keep)).resolve()
            if not args.keep:
                cleanup.callback(shutil.rmtree, folder)
            trials[name] = Trial((ON_GPU if args.gpu else ON_CPU)[name], args, folder, cleanup)
        if args.preload:
            results.append(attempt("imports", partial(preload, trials, args)))
        for part in args.parts:
            for name, trial in trials.items():
                if part != "traceml" or name in args.traceml_on:
                    example = trial.job.example
                    results.append(attempt(f"{part}: {example.script} {example.arguments}", getattr(trial, part)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
