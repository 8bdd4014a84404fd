"""The command line."""

import gc
import itertools
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from trainer import failures
from trainer.arguments import Parser
from trainer.commands import command_line, with_overrides
from trainer.config import compose
from trainer.config.usage import help_text
from trainer.hardware.launch import attempt_folder, read_launch
from trainer.hardware.process import die_with_parent
from trainer.messages import UserError
from trainer.tools import report
from trainer.training.run import train

TOOLS = {"report": report.main}


def main(arguments: Sequence[str]) -> int:
    if attempt_folder():
        die_with_parent()  # Otherwise the ranks of a killed torchrun train on, and hold the run folder.
    try:
        if arguments and arguments[0] in TOOLS:
            return TOOLS[arguments[0]](arguments[1:])
        return _train_command(arguments)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        code = failures.report(error)
        if read_launch().world_size > 1:
            sys.stdout.flush()
            os._exit(code)  # Tearing down a process group can wait for ranks that will never come.
        return code


def _train_command(arguments: Sequence[str]) -> int:
    parser = Parser("python -m trainer", add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job"])
    parser.add_argument("--resolve", action="store_true")  # Hydra's flag; the config is always printed resolved.
    parser.add_argument("--config", type=Path)
    parser.add_argument("--multirun", "-m", action="store_true")
    given = parser.parse_intermixed_args(arguments)
    first = read_launch().rank == 0
    flags = [f"--config={given.config}"] if given.config else []

    if given.multirun:
        return _multirun(flags, given.overrides)
    if given.help:
        named = given.config or any(override.startswith("recipe=") for override in given.overrides)
        if first:
            print(help_text(*compose.load(given.overrides, given.config)) if named else help_text(None, None))
        return 0
    config, recipe = compose.load(given.overrides, given.config)
    if given.cfg:
        if first:
            print(compose.to_yaml(config), end="")
        return 0
    code = train(config, recipe, [*flags, *given.overrides])
    # Frees the process groups, which joins gloo's threads. One that wakes while Python exits aborts the process.
    gc.unfreeze()
    gc.collect()
    return code


def _multirun(flags: list[str], overrides: list[str]) -> int:
    """Each combination in a process of its own, so that none inherits another's memory or settings."""
    jobs = [list(job) for job in itertools.product(*map(_alternatives, overrides))]
    if (ranks := read_launch().world_size) > 1:
        raise UserError(
            f"--multirun would run the sweep in each of the {ranks} ranks. Run it in one process:\n"
            f"  python -m trainer --multirun {shlex.join([*flags, *overrides])}\n"
            f"or start one job per value, such as:\n  {command_line([*flags, *jobs[0]], ranks)}"
        )
    file = Path(flags[0].partition("=")[2]) if flags else None
    folders = [compose.load(job, file)[0].run.dir for job in jobs]  # Also finds a bad value before hours of training.
    environment = {name: value for name, value in os.environ.items() if name != "TORCHELASTIC_ERROR_FILE"}
    failed = 0
    for number, (job, folder) in enumerate(zip(jobs, folders, strict=True)):
        if folder and folders.count(folder) > 1:
            job = with_overrides(job, [f"run.dir={folder}/{number}"])
        print(f"\nJob {number + 1} of {len(jobs)}: {shlex.join(job)}", flush=True)
        with subprocess.Popen([sys.executable, "-m", "trainer", *flags, *job], env=environment) as process:
            try:
                failed += process.wait() != 0
            except KeyboardInterrupt:  # The job got the Ctrl-C too, and is saving.
                return process.wait() or 130
    if failed:
        raise UserError(f"{failed} of {len(jobs)} jobs failed. Their messages are above.")
    return 0


def _alternatives(override: str) -> list[str]:
    key, _ = compose.split_override(override)
    try:
        parsed = OverridesParser.create().parse_override(override)
        return (
            [f"{key}={value}" for value in parsed.sweep_string_iterator()] if parsed.is_sweep_override() else [override]
        )
    except HydraException:
        return [override]
