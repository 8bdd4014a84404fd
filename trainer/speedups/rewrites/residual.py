"""Finds the joints of a pre-norm transformer: a linear layer, a residual addition, a LayerNorm, and linear layers."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from trainer.speedups.rewrites.layer_norm import MOST_CHANNELS, MOST_COPIES, add_norm
from trainer.speedups.rewrites.nodes import ADDS, arguments, call_before, calls, example, only_user, replace
from trainer.speedups.rewrites.tiles import suits_kernels
from trainer.speedups.rewrites.transformer import self_attention

# How many of a function's first arguments go straight into a matrix product, for which autocast rounds them.
PROJECTED_ARGUMENTS: dict[object, int] = {functional.linear: 1, self_attention: 3}


def fuse_layer_norms(graph: Graph) -> None:
    for norm in [node for node in graph.nodes if calls(node, [functional.layer_norm])]:
        add = norm.prev  # With nothing between them, no operand can have been changed in place.
        is_plain_sum = calls(add, ADDS) and len(add.args) == len(add.all_input_nodes) == 2 and not add.kwargs
        if not (is_plain_sum and _suits_kernels(norm, add)):
            continue
        for residual, branch in (add.args, add.args[::-1]):
            linear = _linear_behind(branch)
            if linear and _shapes_and_types_agree(norm, residual, linear):
                _fuse(norm, add, residual, branch, linear)
                break


def _fuse(norm: Node, add: Node, residual: Node, branch: Node, linear: Node) -> None:
    x, linear_weight, linear_bias = arguments(linear, "input weight bias").values()
    # The kernel adds the bias, so that its gradient takes no pass of its own.
    linear.args = (x, linear_weight)
    linear.kwargs = {}
    given = _norm_arguments(norm)
    uses = _uses(norm)
    fused = call_before(
        add, add_norm, residual, branch, linear_bias, given["weight"], given["bias"], given["eps"], len(uses)
    )
    for copy, (user, position) in enumerate(uses, start=1):
        user.update_arg(position, call_before(add, operator.getitem, fused, copy))
    norm.graph.erase_node(norm)
    replace(add, call_before(add, operator.getitem, fused, 0))


def _suits_kernels(norm: Node, add: Node) -> bool:
    given = _norm_arguments(norm)
    total = example(add)
    weight = example(given["weight"])
    if given["input"] is not add or total is None or weight is None:
        return False
    is_last_dimension = weight.ndim == 1
    return (
        is_last_dimension
        and total.dtype == torch.float32
        and suits_kernels(total, channel_dim=-1)
        and total.shape[-1] <= MOST_CHANNELS
        and 1 <= len(_uses(norm)) <= MOST_COPIES
    )


def _shapes_and_types_agree(norm: Node, residual: object, linear: Node) -> bool:
    """Whether nothing is broadcast, and the norm's users all compute in the type that the linear layer gave."""
    total = example(norm.prev)
    stream = example(residual)
    branch = example(linear)
    if total is None or stream is None or branch is None:
        return False
    bias = example(arguments(linear, "input weight bias")["bias"])
    results = [example(user) for user in norm.users]
    return (
        stream.dtype == total.dtype
        and stream.shape == branch.shape == total.shape
        and (bias is None or bias.shape == total.shape[-1:])
        and all(result is not None and result.dtype == branch.dtype for result in results)
    )


def _linear_behind(node: object) -> Node | None:
    """The linear layer whose output this is, perhaps after a dropout that is off, if nothing else uses it."""
    if not (isinstance(node, Node) and only_user(node)):
        return None
    if calls(node, [functional.dropout]):
        given = arguments(node, "input p training inplace", p=0.5, training=True)
        return None if given["training"] and given["p"] else _linear_behind(given["input"])
    return node if calls(node, [functional.linear]) else None


def _uses(norm: Node) -> list[tuple[Node, int]]:
    """Each call that takes the norm's output, and as which argument. None at all, unless they all are projections."""
    uses = []
    for user in norm.users:
        count = PROJECTED_ARGUMENTS.get(user.target, 0)
        if norm in (*user.args[count:], *user.kwargs.values()) or not count:
            return []
        uses += [(user, position) for position in range(count) if user.args[position] is norm]
    return uses


def _norm_arguments(norm: Node) -> dict[str, Any]:
    return arguments(norm, "input normalized_shape weight bias eps", eps=1e-5)
