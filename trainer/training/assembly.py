"""Builds the loop from a prepared job: the feeds, the monitor, the step and the saver, in that order."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.finiteness import Finiteness, finiteness_of
from trainer.checkpoint.first_weights import start_from
from trainer.checkpoint.frozen import FrozenWeights, point_out_frozen
from trainer.checkpoint.rescue import Rescue
from trainer.checkpoint.run_folder import RunFolder
from trainer.checkpoint.saver import Saver, ShardedSaving
from trainer.checkpoint.shards import ShardWriter
from trainer.checkpoint.state import Progress, TrainingState, progress_of
from trainer.checkpoint.writer import CheckpointWriter, remove_partial_files
from trainer.config.command_line import command_line
from trainer.config.schema import Config
from trainer.config.typed import flatten
from trainer.distributed.consensus import Consensus
from trainer.distributed.group import Group
from trainer.distributed.sharding import Sharding, Whole
from trainer.distributed.signals import catching_signals
from trainer.hardware.gpu_problems import why_cuda_is_unavailable
from trainer.messages import notice
from trainer.monitor import Monitor
from trainer.monitor.measure.records import RunFacts
from trainer.plan.notes import host_notes
from trainer.recipe import Update
from trainer.recipe_hooks import find_hook, item_name, point_out_unused_hooks
from trainer.speedups.runner import StepRunner
from trainer.step.blocks import find_blocks
from trainer.step.divergence import Divergence
from trainer.step.moving_average import MovingAverage
from trainer.step.objective import Objective
from trainer.step.recipe_checks import check_update, point_out_model
from trainer.step.schedule import Schedule
from trainer.step.skipped_steps import SkippedSteps
from trainer.step.step import BoundUpdate, Step
from trainer.step.weighting import Weighting
from trainer.trackers.names import TRACKERS
from trainer.training.before_step import BeforeStep
from trainer.training.early_validation import EarlyValidation
from trainer.training.inputs import validations_left
from trainer.training.job import Job
from trainer.training.lookahead import Lookahead
from trainer.training.loop import Loop
from trainer.training.memory_forecast import MemoryForecast, wants_forecast
from trainer.training.model_memory import room_to_build
from trainer.training.parallelism import build_strategy, shard_if_asked
from trainer.training.pictures import Pictures
from trainer.training.trial import TrialFeed
from trainer.training.validation import Validation
from trainer.training.validator import Validator


def assemble_loop(
    job: Job,
    folder: Path,
    run_folder: RunFolder | None,
    checkpoint: dict[str, Any] | None,
    overrides: Sequence[str],
    stack: ExitStack,
) -> Loop:
    """Make all that the loop needs, restored from `checkpoint` if there is one. `stack` closes it afterwards."""
    config = job.recipe.config
    plan = job.plan
    precision = plan.speed.precision.value
    progress = Progress()
    if checkpoint:
        progress = dataclasses.replace(progress_of(checkpoint), finished=False, stopped_early=False)
    elif config.train.init_from:
        # Under FSDP each rank reads the file, since a broadcast would put all the weights into its memory.
        readers = Group() if plan.placement.strategy.value == "fsdp" else job.group
        with room_to_build(plan.placement, job.machine.launch):
            start_from(config.train.init_from, job.model, job.identity["metadata"], readers)

    # Workers are forked first: one forked later would inherit the locks and pipes of the monitor's threads.
    feed = stack.enter_context(closing(job.inputs.training_feed(plan, progress)))
    validation_feed = _open_validation_feed(job, progress, stack)
    forecast = MemoryForecast(job, stack) if wants_forecast(job) else None

    monitor = Monitor(
        job.model,
        run_dir=folder,
        every_steps=None if config.log.every_steps == "auto" else config.log.every_steps,
        profile=config.profile,
        log_to=log_destinations(config),
        devices=plan.placement.devices,
        about=_describe(job, progress, overrides),
        cores=job.machine.node_cpu().usable()[0],
        metrics=progress.metrics,
        counters=feed.counters,
        bad_files=job.inputs.bad_files,
    )
    stack.enter_context(monitor)
    job.watchdog.follow(monitor)

    finiteness = finiteness_of(job.model)
    with room_to_build(plan.placement, job.machine.launch):
        ema = MovingAverage(job.model, config.train.ema_decay) if config.train.ema_decay else None
    blocks = find_blocks(job.model, config.speed.blocks)
    weights = shard_if_asked(job, ema, monitor, stack)
    step = _build_step(job, ema, weights, monitor)
    # These two look at the optimizers as the recipe built them, so they come before the restore.
    schedule = Schedule(job.recipe, step.updates, plan.batching)
    hook = find_hook(job.recipe, "before_step")
    before_step = BeforeStep(hook, step, config.seed, plan.placement.devices) if hook else None
    state = TrainingState(job.recipe, job.model, step, progress, job.identity)
    if checkpoint:
        state.restore(checkpoint)
    step.set_optimizers_mode("train")

    step_in_last = progress.step if checkpoint and checkpoint["file"] == "last.pt" else None
    rescue, writer = _open_checkpoints(job, folder, run_folder, step_in_last, finiteness, stack)
    divergence = Divergence(progress.step, precision)
    sharded = None
    if isinstance(weights, Sharding) and rescue:
        sharded = ShardedSaving(ShardWriter(folder / "checkpoints", job.group, finiteness), weights.order.compare)
    saver = Saver(
        config.checkpoint, state, progress.step, divergence, job.group, monitor, run_folder, writer, rescue, sharded
    )

    _print_notes(job, monitor.run.facts)
    runner = StepRunner(step, job.recipe, plan, job.group, monitor, blocks)
    validator = None
    early_validation = None
    if validation_feed:
        takes_turns = job.inputs.ranks_take_turns
        validation = Validation(job.recipe, validation_feed, weights.group, job.device, precision, takes_turns)
        keeps_history = schedule.follows_validation
        validator = Validator(job, state, validation_feed, validation, weights, runner, saver, monitor, keeps_history)
        early_validation = EarlyValidation(job, validation_feed, weights, runner, progress.step)
    elif not plan.limits.by_clock:
        _check_that_nothing_needs_validation(job, schedule)
    scalers = [update.scaler for update in step.updates if update.scaler.is_enabled()]
    forecast_memory = None
    if forecast and isinstance(weights, Sharding):
        forecast_memory = partial(forecast.report, shard_ranks=weights.shard_ranks, monitor=monitor)

    stop = stack.enter_context(catching_signals())
    job.group.barrier()  # No rank trains until all of them catch signals.
    return Loop(
        job,
        state,
        cache_filling=feed.fill_cache(),
        feed=TrialFeed(feed, config.trial, monitor, job.group) if plan.limits.by_clock else feed,
        forecast_memory=forecast_memory,
        before_step=before_step,
        schedule=schedule,
        runner=runner,
        divergence=divergence,
        skipped=[SkippedSteps(scaler) for scaler in scalers] if job.group.rank == 0 else [],
        early_validation=early_validation,
        validator=validator,
        pictures=Pictures(job, weights, runner, monitor),
        saver=saver,
        consensus=Consensus(job.group, monitor.timeline.mark),
        stop=stop,
        monitor=monitor,
    )


def log_destinations(config: Config) -> list[str]:
    """`log.to`, but without the trackers in a trial: scale and tune would fill them with runs of a few seconds."""
    return [name for name in config.log.to if not (config.trial.seconds and name in TRACKERS)]


def _open_validation_feed(job: Job, progress: Progress, stack: ExitStack) -> Lookahead | None:
    if not job.plan.limits.validates:
        return None
    # A stream may end before its length says, and the run's steps then take more epochs.
    passes = None if job.inputs.kind == "stream" else validations_left(job.plan, progress)
    feed = job.inputs.validation_feed(job.plan, passes)
    if feed is None:
        return None
    stack.enter_context(closing(feed))
    return Lookahead(feed)


def _check_that_nothing_needs_validation(job: Job, schedule: Schedule) -> None:
    needs = {
        "train.patience": job.recipe.config.train.patience,
        "ReduceLROnPlateau": schedule.follows_validation,
        "The recipe's after_validation": find_hook(job.recipe, "after_validation"),
    }
    cause = "train.validate_every is 0" if job.inputs.val is not None else 'dataset("val") gives no samples'
    for name, is_used in needs.items():
        if is_used:
            notice(f"WARNING: {name} has no effect, since {cause} and so nothing is validated.")


def _build_step(job: Job, ema: MovingAverage | None, weights: Whole, monitor: Monitor) -> Step:
    train = job.recipe.config.train
    batching = job.plan.batching
    updates = job.recipe.updates(job.model)
    bound = []
    for number, update in enumerate(updates):
        check_update(update, job.model)
        needs_number = len(updates) > 1 and not update.name
        bound.append(_bind(update, str(number) if needs_number else update.name, job, weights, monitor))
    weighting = Weighting(job.recipe, batching.batch_size.value, job.group.size, job.group.total)
    return Step(job.model, bound, weighting, batching.accumulate.value, train.clip_norm, ema, monitor.timeline.mark)


def _bind(update: Update, name: str, job: Job, weights: Whole, monitor: Monitor) -> BoundUpdate:
    precision = job.plan.speed.precision.value
    objective = Objective(job.model, update.loss, job.device, precision)
    strategy = build_strategy(objective, job, weights, monitor)
    scaler = torch.amp.GradScaler(job.device.type, enabled=precision == "fp16")
    trained = set(update.module.parameters())
    others = [parameter for parameter in job.model.parameters() if parameter.requires_grad and parameter not in trained]
    return BoundUpdate(name, update.module, update.optimizer, strategy, scaler, others)


def _open_checkpoints(
    job: Job,
    folder: Path,
    run_folder: RunFolder | None,
    step_in_last: int | None,
    finiteness: Finiteness,
    stack: ExitStack,
) -> tuple[Rescue | None, CheckpointWriter | None]:
    """Every rank gets the means to save after an error, and rank 0 the writer. A trial gets neither."""
    checkpoints = folder / "checkpoints"
    if run_folder:
        run_folder.store_config()
        remove_partial_files(checkpoints)
    if job.plan.limits.by_clock:
        return None, None
    keep = job.recipe.config.checkpoint.keep
    rescue = Rescue(job.group, folder, keep, job.device, finiteness, job.recipe.config.run.dir)
    if run_folder is None:
        return rescue, None
    frozen = FrozenWeights(job.model) if job.recipe.config.checkpoint.slim else None
    writer = CheckpointWriter(
        checkpoints, keep, job.device, step_in_last, finiteness, run_folder.ensure, rescue.count_write, frozen
    )
    stack.callback(writer.close)
    return rescue, writer


def _describe(job: Job, progress: Progress, overrides: Sequence[str]) -> RunFacts:
    """What the monitor's findings and reports need to know about the run."""
    plan = job.plan
    gpu_problem = why_cuda_is_unavailable()
    triton_problem = job.machine.triton_problem()
    rehearsed_ranks = job.recipe.config.trial.rehearse
    return RunFacts(
        name=job.recipe.config.recipe["name"],
        strategy=plan.placement.strategy.value,
        world_size=1 if rehearsed_ranks else job.group.size,
        rehearsed_ranks=rehearsed_ranks,
        first_step=progress.step,
        total_steps=plan.limits.steps,
        steps_per_epoch=plan.batching.steps_per_epoch,
        settings={name: setting.as_record() for name, setting in plan.settings().items()},
        config=flatten(job.identity["config"]),
        overrides=list(overrides),
        item_name=item_name(job.recipe),
        images=job.inputs.kind == "images",
        streaming=job.inputs.kind in ("stream", "shards"),
        can_fork=job.machine.cpu.can_fork,
        idle_gpus=list(plan.placement.idle_gpus),
        gpu_problem=gpu_problem.cause if gpu_problem else None,
        gpu_cure=gpu_problem.cure if gpu_problem else None,
        triton_problem=str(triton_problem) if triton_problem else None,
        kept_on_cpu=job.inputs.kept_on_cpu,
        cache_would_pay=plan.caching.would_pay,
    )


def _print_notes(job: Job, facts: RunFacts) -> None:
    """Point out what the user may not have meant, in the host and in the model."""
    if facts.rehearsed_ranks:
        notice(f"This is a rehearsal of rank 0 of {facts.rehearsed_ranks}. Every figure is that of the one rank alone.")
    if facts.idle_gpus:
        names = ", ".join(map(str, facts.idle_gpus))
        notice(f"GPU {names} will be idle. To use them all: {command_line(facts.overrides, 'gpu')}")
    elif facts.gpu_problem:
        notice(f"WARNING: training on the CPU. {facts.gpu_problem} {facts.gpu_cure}")
    for note in host_notes(job.recipe.config, job.machine, job.plan, facts.images):
        notice(note)
    point_out_model(job.model)
    point_out_unused_hooks(job.recipe)
    if not (job.recipe.config.checkpoint.slim or job.plan.limits.by_clock):
        point_out_frozen(job.model)
