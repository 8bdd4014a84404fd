"""Puts a job's strategy to work: checks that the model fits, shards it under FSDP, and wraps each loss."""

from contextlib import ExitStack

from trainer.distributed.data_parallel import DataParallel
from trainer.distributed.ddp import Distributed
from trainer.distributed.fsdp import Sharded, adam_on_local_parts, timing_exchanges
from trainer.distributed.sharding import Sharding, Whole
from trainer.messages import notice
from trainer.monitor import Monitor
from trainer.monitor.units import size_text
from trainer.plan.memory import shard_ranks
from trainer.step.moving_average import MovingAverage
from trainer.step.objective import Objective
from trainer.step.strategy import Single
from trainer.training.job import Job
from trainer.training.model_memory import check_sharded_fit, gpu_bytes, state_of


def shard_if_asked(job: Job, ema: MovingAverage | None, monitor: Monitor, stack: ExitStack) -> Whole:
    """Call it before the optimizers are built, since sharding replaces the parameters."""
    if job.plan.placement.strategy.value != "fsdp":
        return Whole(job.group)
    config = job.recipe.config
    state = state_of(job.recipe, job.model)
    ranks = job.group.broadcast(shard_ranks(config, state, gpu_bytes(job.device), _node_sizes(job)))
    share = size_text(sum(state) / ranks)
    notice(f"Each rank keeps {share} of weights, gradients and optimizer state, besides its activations.")
    check_sharded_fit(state, ranks, gpu_bytes(job.device))
    models = [job.model, ema.model] if ema else [job.model]
    sharding = Sharding(models, config.speed.blocks, ranks, job.group, job.device)
    copies = f", and each of the {job.group.size // ranks} nodes has a copy" if ranks < job.group.size else ""
    notice(f"FSDP shards {len(sharding.blocks) // len(models)} block(s) and the rest over {ranks} rank(s){copies}.")
    if config.checkpoint.slim:
        notice("checkpoint.slim has no effect under FSDP.")
    stack.enter_context(timing_exchanges(monitor.timeline))
    stack.enter_context(adam_on_local_parts())
    return sharding


def _node_sizes(job: Job) -> list[int]:
    """For each rank, the number of ranks on its node."""
    local_size = job.machine.launch.local_size
    if not job.recipe.config.trial.rehearse:
        return job.group.gather(local_size)
    on_last_node = job.group.size % local_size
    return [local_size] * (job.group.size - on_last_node) + [on_last_node] * on_last_node


def build_strategy(objective: Objective, job: Job, weights: Whole, monitor: Monitor) -> Single:
    config = job.recipe.config
    placement = job.plan.placement
    if isinstance(weights, Sharding):
        return Sharded(objective, weights)
    if placement.strategy.value == "ddp" and config.trial.what_if != "no_exchange":
        return Distributed(objective, job.group, config.speed, monitor)
    if len(placement.devices) > 1:
        return DataParallel(objective, placement.devices, monitor.timeline.mark)
    return Single(objective)
