"""Makes a recipe ready on this rank: machine, ranks, data sets, model and plan, in that order."""

import dataclasses
import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.config.compose import as_dict
from trainer.config.schema import Config
from trainer.data.order import seed_cpu_generators
from trainer.distributed import agreement
from trainer.distributed.first_exchange import try_peer_copies
from trainer.distributed.group import Group, join
from trainer.distributed.rehearsal import join_rehearsal
from trainer.hardware.cpu import bind_to, limit_threads
from trainer.hardware.launch import Launch
from trainer.hardware.process import keep_freed_memory
from trainer.messages import UserError
from trainer.plan.facts import Machine
from trainer.plan.placement import place
from trainer.plan.plan import Plan, make_plan
from trainer.recipe import Recipe
from trainer.recipe_hooks import calls_itself, has_hook
from trainer.step.model import prepare_model
from trainer.training.inputs import Inputs
from trainer.training.machine import describe_rank, read_machine, take_ranks_share, with_peers
from trainer.training.model_memory import check_fit, gpu_bytes, room_to_build, state_of
from trainer.watchdog.watchdog import Watchdog


@dataclasses.dataclass(frozen=True)
class Job:
    """A recipe made ready on this rank, before anything is written or trained."""

    recipe: Recipe
    machine: Machine
    plan: Plan
    group: Group
    device: torch.device
    inputs: Inputs
    model: nn.Module
    identity: dict[str, Any]  # what a checkpoint keeps, so that a resume can tell whether it is the same run
    watchdog: Watchdog


def prepare(
    config: Config, recipe_class: type[Recipe], stack: ExitStack, overrides: Sequence[str] | None = None
) -> Job:
    """Join the other ranks, build the recipe's data sets and model, and plan the run.

    Every rank calls it, and they compare what they have built. `stack` ends the watchdog and the process group.
    `overrides` are the command line of a run that will train, for the message about a model that won't fit.
    Under FSDP the model stays on the host, and each rank has its own first weights, until it is sharded.
    """
    machine = read_machine()
    placement = place(config, machine)
    device = torch.device("cpu")
    if placement.devices:
        device = torch.device("cuda", placement.devices[0])
        torch.cuda.set_device(device)
    this_rank = describe_rank(machine, placement.devices)

    watchdog = stack.enter_context(Watchdog(config.watchdog, machine.launch))
    if config.trial.rehearse:
        group = stack.enter_context(join_rehearsal(config.trial.rehearse))
    else:
        group = stack.enter_context(join(machine.launch, placement.strategy.value, device, watchdog))
    if len(placement.devices) > 1:
        try_peer_copies(placement.devices, watchdog)
    agreement.compare_config(as_dict(config), group)
    machine = with_peers(machine, group.gather(this_rank))
    if config.trial.rehearse:
        machine = take_ranks_share(machine, config.trial)

    _seed(config.seed)
    recipe = recipe_class.from_config(config)
    prepare_data(recipe, machine.launch, group)
    inputs = Inputs(recipe, group, device)
    _seed(config.seed)  # The first weights then don't depend on what the data sets drew.
    with room_to_build(placement, machine.launch):
        model = recipe.model()
    if not isinstance(model, nn.Module):
        raise UserError(f"The recipe's model() returned a {type(model).__name__}. Return a torch.nn.Module.")

    workload = inputs.workload(model)
    plan = make_plan(config, machine, placement, workload)
    agreement.compare_plan(plan, group)
    _apply_core_budget(plan, device)
    is_whole = placement.strategy.value != "fsdp"
    if is_whole and overrides is not None:
        check_fit(state_of(recipe, model), gpu_bytes(device), overrides)
    with room_to_build(placement, machine.launch):
        model = prepare_model(model, plan, device, config.train.sync_batchnorm)

    metadata = _as_json_values(recipe.metadata())
    agreement.compare_model(model, metadata, group)
    agreement.compare_data(inputs.train, "training", group)
    agreement.compare_data(inputs.val, "validation", group)
    if is_whole:
        group.copy_from_first([*model.parameters(), *model.buffers()])
    identity = {
        "config": as_dict(config),
        "metadata": metadata,
        "batch_size": plan.batching.batch_size.value,
        "samples": workload.samples,
        "working_folder": str(Path.cwd()),  # where a relative data.path starts
    }
    if inputs.shards_signature:
        identity["block_order"] = inputs.shards_signature
    return Job(recipe, machine, plan, group, device, inputs, model, identity, watchdog)


def _apply_core_budget(plan: Plan, device: torch.device) -> None:
    if plan.cores.bound_to:
        bind_to(plan.cores.bound_to)
    limit_threads(plan.cores.threads.value)
    if device.type == "cpu":
        keep_freed_memory()


def prepare_data(recipe: Recipe, launch: Launch, group: Group) -> None:
    """Call the recipe's `prepare` on one rank of each node, while the others wait."""
    if not has_hook(recipe, "prepare") or calls_itself(recipe, "prepare"):
        return
    # The first node goes alone, since the others may share its files.
    for is_my_turn in (launch.rank == 0, launch.rank > 0 and launch.local_rank == 0):
        if is_my_turn:
            recipe.prepare()
        group.barrier()
    _seed(recipe.config.seed)  # It may have drawn random numbers, on those ranks alone.


def _seed(seed: int) -> None:
    seed_cpu_generators(seed)
    torch.manual_seed(seed)


def _as_json_values(metadata: dict[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(metadata))
    except TypeError as error:
        raise UserError(f"The recipe's metadata() must hold only text, numbers, lists and dicts: {error}.") from None
