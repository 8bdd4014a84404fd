"""Checks that the ranks train the same thing: the same settings, model, data and weights.

Gradients are averaged whatever they came from, so nothing else would notice a difference. Every rank must call each
`compare_` function, and then all of them raise the same UserError.
"""

import math
import os
from collections.abc import Sized
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from trainer.config.schema import TOP_LEVEL_KEYS
from trainer.config.typed import flatten
from trainer.data.fingerprints import differing_fields, probe_samples
from trainer.data.trees import is_dense
from trainer.distributed.group import Group
from trainer.messages import UserError, notice
from trainer.plan.plan import Plan

# The keys, or their beginnings, that must be equal on all ranks.
# Any other key may suit the node, as its paths and its number of workers do.
SHARED_KEYS = (
    "seed",
    "recipe.",
    "train.",
    "optim.",
    "trial.",
    "data.stream",
    "checkpoint.every_steps",
    "speed.compile",
    "speed.cuda_graph",
    "speed.bucket_mb",
    "speed.blocks",
    "speed.compress_gradients",
    "speed.find_unused_parameters",
)
DRIFT_TOLERANCE = 1e-4  # of a parameter's norm; two kinds of device round their updates differently
SAME_CODE_CURE = (
    "Build it in the same way on every rank: sort what comes from a set() or a folder listing, and seed shuffles."
)


class RanksDrifted(UserError):
    """The ranks hold different weights, so no rank's state is worth saving."""


def compare_config(config: dict[str, Any], group: Group) -> None:
    """Compare the SHARED_KEYS. Paths may differ, since nodes can keep the same files in different places."""
    trainers_keys = flatten({name: value for name, value in config.items() if name in TOP_LEVEL_KEYS})
    shared = {}
    for key, value in trainers_keys.items():
        if key.startswith(SHARED_KEYS) and key != "train.accumulate":
            shared[key] = "a path" if _is_path(value) else value
    difference = _first_difference(shared, group)
    if difference:
        raise UserError(f"The ranks have different settings: {difference}. Start every node with the same ones.")
    # The user's own keys may be meant to differ, as ${oc.env:RANK} does.
    own_keys = flatten({name: value for name, value in config.items() if name not in TOP_LEVEL_KEYS})
    difference = _first_difference({key: value for key, value in own_keys.items() if not _is_path(value)}, group)
    if difference:
        notice(f"WARNING: the ranks have different settings: {difference}.")


def compare_plan(plan: Plan, group: Group) -> None:
    """Compare the settings that `auto` may resolve differently on different hardware, and that must match."""
    speed = {"speed.precision": plan.speed.precision.value, "speed.channels_last": plan.speed.channels_last.value}
    difference = _first_difference(speed | {"strategy": plan.placement.strategy.value}, group)
    if difference:
        raise UserError(f"The ranks have different settings: {difference}. Set that key to one value on every node.")


def compare_model(model: nn.Module, metadata: dict[str, Any], group: Group) -> None:
    """Compare the recipe's metadata, and the parameters' order, names and shapes.

    A list or dict in the metadata, such as the classes, must match. A single value only gets a notice, since it may
    be a time or a host's name.
    """
    collections = {name: value for name, value in metadata.items() if isinstance(value, list | dict)}
    difference = _first_difference(collections, group)
    if difference:
        raise UserError(f"The recipe's metadata() differs between ranks: {difference}. {SAME_CODE_CURE}")

    difference = _first_difference(metadata, group)
    if difference:
        notice(f"The recipe's metadata() differs between ranks: {difference}. Rank 0's is saved.")

    shapes = {}
    for number, (name, parameter) in enumerate(model.named_parameters()):
        has_shape = not nn.parameter.is_lazy(parameter)
        shapes[f"parameter {number}"] = f"{name} {list(parameter.shape)}" if has_shape else name
    difference = _first_difference(shapes, group)
    if difference:
        raise UserError(f"The model differs between ranks: {difference}. {SAME_CODE_CURE}")


def compare_sizes(size: int | str | None, split: str, group: Group, may_be_shard: bool = False) -> None:
    """Compare a data set's size. It `may_be_shard` if it could be a stream that divides itself among the ranks."""
    sizes = group.gather(size)
    if len(set(sizes)) > 1:
        cure = "If it divides itself, set data.stream=sharded." if may_be_shard else "Give every node the same data."
        raise UserError(f"The ranks see {split} sets of different sizes: {sizes}. {cure}")


def compare_data(dataset: Any, split: str, group: Group) -> None:
    """Compare a data set's size, and a few of its samples. A stream's samples are compared later, as it is read."""
    if group.size == 1:
        return
    if not isinstance(dataset, Sized) or isinstance(dataset, IterableDataset):
        compare_sizes(0 if dataset is None else "a stream", split, group)
        return
    compare_sizes(len(dataset), split, group)

    probes = group.gather(probe_samples(dataset))
    first_samples, _ = probes[0]
    # These differ even between two reads on one rank, so they prove nothing.
    unseeded_fields = {field for _, fields in probes for field in fields}
    for rank, (samples, _) in enumerate(probes):
        if differing_fields(first_samples, samples) - unseeded_fields:
            raise UserError(
                f"The {split} set has other samples on rank {rank} than on rank 0, at the same indices. Give every "
                f"node the same data, and leave dividing it to the trainer. {SAME_CODE_CURE}"
            )


@torch.no_grad()
def compare_weights(model: nn.Module, group: Group) -> None:
    """Raise RanksDrifted if some parameter's sum or norm differs between the ranks.

    It runs before each save, and catches the causes that the checks at the start can't see.
    """
    if group.size == 1:
        return
    names = []
    checksums = []
    for name, parameter in model.named_parameters():
        if is_dense(parameter) and parameter.is_floating_point():
            names.append(name)
            checksums.append(torch.stack([parameter.sum(dtype=torch.float32), parameter.norm().float()]))
    if not names:
        return
    first, *others = group.gather(torch.stack(checksums).tolist())
    for rank, other in enumerate(others, 1):
        for name, (total, norm), (other_total, other_norm) in zip(names, first, other, strict=True):
            gap = max(abs(total - other_total), abs(norm - other_norm))
            scale = max(norm, abs(total), DRIFT_TOLERANCE)
            if math.isfinite(gap) and gap > DRIFT_TOLERANCE * scale:
                raise RanksDrifted(
                    f"{name} differs between rank 0 and rank {rank}, so nothing is saved. Look for code that changes "
                    "it outside the optimizer, or an optimizer that draws random numbers. All ranks must do the same."
                )


def _is_path(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    return os.path.isabs(value) or (os.sep in value and os.path.exists(value))


def _first_difference(own: dict[str, Any], group: Group) -> str | None:
    """Describes the first entry in which some rank differs from rank 0."""
    first, *others = group.gather(own)
    for rank, other in enumerate(others, 1):
        for key in first | other:
            expected = first.get(key)
            actual = other.get(key)
            if expected != actual and repr(expected) != repr(actual):  # NaN differs from itself.
                return f"{key} is {str(expected)[:100]} on rank 0 and {str(actual)[:100]} on rank {rank}"
    return None
