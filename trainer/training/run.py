"""A training run from start to end: prepare the job, open its folder, assemble the loop, and run that."""

import dataclasses
import json
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from trainer.checkpoint import resume
from trainer.checkpoint.run_folder import RunFolder
from trainer.checkpoint.uploader import Uploader
from trainer.config.compose import to_yaml
from trainer.config.schema import Config
from trainer.hardware.launch import attempt_folder
from trainer.messages import notice
from trainer.monitor.out_of_memory import note_out_of_memory
from trainer.monitor.reports.folder import require_room
from trainer.monitor.reports.summary import summarize
from trainer.recipe import Recipe
from trainer.shards.files import is_url
from trainer.speedups.compiler import stop_compile_workers
from trainer.trackers.names import checked_names
from trainer.training.assembly import assemble_loop, log_destinations
from trainer.training.job import Job, prepare


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a run ended."""

    signal: int  # the one that stopped it, or 0 if it finished
    summary: dict[str, Any] | None = None  # if it was asked for

    @property
    def exit_code(self) -> int:
        return 128 + self.signal if self.signal else 0  # as a shell reports it


def train(
    config: Config,
    recipe_class: type[Recipe],
    overrides: Sequence[str] = (),
    config_file: Path | None = None,
    with_summary: bool = False,
) -> Outcome:
    """Train to the end or to a signal.

    `overrides` are the command line's arguments, which findings repeat in the commands that they suggest.
    `config_file` is the user's --config file, which the run must not overwrite.
    """
    checked_names(log_destinations(config), "log.to")  # before the data is read, which can take minutes
    with ExitStack() as stack:
        stack.push(_explain_out_of_memory)  # for what comes before the monitor, such as building the model
        job = prepare(config, recipe_class, stack, overrides)
        folder, lock, checkpoint = resume.open_folder(config, job.group, stack)
        url = config.run.dir if config.run.dir and is_url(config.run.dir) else None
        uploading = stack.enter_context(ExitStack())  # Entered before the writer, so that it ends after the last write.
        if checkpoint and not _announce_resume(job, url or folder, checkpoint):
            if url and lock:  # An earlier start may have left files unsent.
                Uploader(url, job.watchdog.beat).close()
            if not with_summary:
                return Outcome(0)
            stored = _stored_summary(folder, checkpoint) if lock else {}
            return Outcome(0, _shared(stored, folder, job))

        run_folder = None
        if lock:  # Only rank 0 holds it.
            require_room(folder)
            run_folder = RunFolder(folder, lock, to_yaml(config), config_file)
        stack.callback(stop_compile_workers)
        loop = assemble_loop(job, folder, run_folder, checkpoint, overrides, stack)
        del checkpoint  # It holds a copy of the weights.
        if url and lock:  # Its thread starts only now, after the workers are forked.
            uploading.enter_context(Uploader(url, job.watchdog.beat))
            notice(f"The run folder is a local copy of {url}, to which its files are sent as the run goes.")

        signal = loop.run()
        loop.monitor.close("stopped" if signal else "finished")
        uploading.close()
        if signal and not job.plan.limits.by_clock:
            step = loop.state.progress.step
            run_dir = shlex.quote(str(url or folder))
            notice(f"Saved at step {step}. To go on, run the same command with run.dir={run_dir}")
            if attempt_folder():
                notice("A traceback below is torchrun's own report of the signal, and no failure.")
        if signal or not with_summary:
            return Outcome(signal)
        summary = summarize(loop.monitor.run) if lock else {}
        return Outcome(0, _shared(summary, folder, job))


def _stored_summary(folder: Path, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Of a run that had finished before. What its summary.json lacks, or all if that is gone, the checkpoint tells."""
    score = checkpoint["best_score"]
    best = None if score is None else {"name": "score", "score": score, "step": checkpoint.get("best_step")}
    summary = {"status": "finished", "steps": checkpoint["step"], "metrics": checkpoint.get("metrics"), "best": best}
    with suppress(OSError, ValueError):
        summary |= json.loads((folder / "summary.json").read_bytes())
    return summary


def _shared(summary: dict[str, Any], folder: Path, job: Job) -> dict[str, Any]:
    """Rank 0's summary, on every rank."""
    return job.group.broadcast(json.loads(json.dumps(summary)) | {"run_dir": str(folder.absolute())})


def _explain_out_of_memory(kind: object, error: BaseException | None, trace: object) -> None:
    note_out_of_memory(error, is_trainer=True)


def _announce_resume(job: Job, folder: Path | str, checkpoint: dict[str, Any]) -> bool:
    """Say where the run goes on from, and with which changed settings. Returns False if it has finished already."""
    changes = ", ".join(resume.changed_settings(checkpoint, job.identity))
    batching = job.plan.batching
    has_known_length = bool(batching.steps_per_epoch)
    if resume.is_complete(checkpoint, job.recipe.config, batching.total_steps, has_known_length):
        ignored = f" That leaves nothing for {changes} to apply to." if changes else ""
        notice(
            f"{folder} already finished at step {checkpoint['step']}, so nothing is changed.{ignored} "
            "Raise train.epochs or train.max_steps to go on, or use a new run.dir."
        )
        return False
    applied = f", now with {changes}" if changes else ""
    notice(f"Resuming from {checkpoint['file']} at step {checkpoint['step']}{applied}.")
    return True
