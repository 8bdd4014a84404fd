"""Opens the monitor of a watched script."""

import dataclasses
import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from trainer.hardware.gpu import count_gpus
from trainer.messages import notice
from trainer.monitor.measure.script import describe_script, rank_and_world_size
from trainer.monitor.monitor import Monitor
from trainer.monitor.reports.folder import new_run_folder
from trainer.user_code import NOT_USERS_FILE
from trainer.watch.options import Options
from trainer.watch.tracking.frameworks import find_framework
from trainer.watch.tracking.models import TrainedModels

BuiltAt = Mapping[Any, list[tuple[str, int]]]  # for each DataLoader, the stack of (file, line) that built it


def open_monitor(options: Options, models: TrainedModels) -> Monitor:
    """Call this within the first optimizer step. By then the process group and the model's devices are settled."""
    if options.shared_folder:
        Path(options.shared_folder).mkdir(exist_ok=True)
    rank, world_size = rank_and_world_size()
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if world_size == 1 and processes > 1:
        notice(
            f"torchrun started {processes} processes, but the script has no process group. So each trains a model of "
            "its own, and has its own report. To train one model together, use DistributedDataParallel."
        )
    facts = describe_script(models.together, world_size, models.devices, steps=None)
    strategy = "fsdp" if models.are_sharded else facts.strategy
    facts = dataclasses.replace(facts, name=options.name, framework=find_framework(), strategy=strategy)
    monitor = Monitor(
        models.together,
        run_dir=_folder(options) if rank == 0 else None,
        every_steps=options.every_steps,
        profile=options.profile,
        log_to=options.log_to,
        devices=models.devices,
        about=facts,
    )
    if not {"LOCAL_WORLD_SIZE", "SLURM_PROCID"} & os.environ.keys():  # as under mp.spawn, which has a rank for each GPU
        monitor.facts.local_ranks = min(world_size, count_gpus() if models.devices else world_size)
    return monitor


def line_that_built(loader: Any, built_at: BuiltAt) -> str | None:
    """The script's "file:line". A framework may have rebuilt the loader, so the first with its data set counts too."""
    related = [other for other in list(built_at) if other is not loader and other.dataset is loader.dataset]
    for candidate in (loader, *related):
        callers = built_at.get(candidate, [])
        if callers and not NOT_USERS_FILE.match(callers[0][0]):
            return "{}:{}".format(*callers[0])
    own_lines = [(file, line) for file, line in built_at.get(loader, []) if not NOT_USERS_FILE.match(file)]
    return "{}:{}".format(*own_lines[0]) if own_lines else None


def _folder(options: Options) -> Path:
    """A script that trains several jobs, such as a sweep's, gets run.dir for the first, and subfolders for the rest."""
    if options.run_dir is None:
        return new_run_folder(options.name, Path(options.start_folder))
    number = _claim_number(Path(options.shared_folder)) if options.shared_folder else 1
    return Path(options.run_dir, f"job{number}" if number > 1 else "")


def _claim_number(shared_folder: Path) -> int:
    for number in count(1):
        with suppress(FileExistsError):
            Path(shared_folder, str(number)).mkdir()
            return number
    raise AssertionError
