"""Finds what follows a convolution and has a kernel of ours: BatchNorm with its shortcut and ReLU, and max-pooling.

The graph still has the model's in-place operations. So a value is fused away only if nothing else uses it.
"""

import operator

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from trainer.speedups.rewrites.batch_norm import measure, norm_add_relu, norm_relu
from trainer.speedups.rewrites.max_pool import max_pool
from trainer.speedups.rewrites.nodes import (
    ADDS,
    arguments,
    call_before,
    calls,
    example,
    is_channels_last,
    only_user,
    replace,
)
from trainer.speedups.rewrites.tiles import suits_kernels

RELUS = (functional.relu, torch.relu, torch.relu_, "relu", "relu_")
ADDS_IN_PLACE = (operator.iadd, "add_")
CONCATENATIONS = (torch.cat, torch.concat, torch.concatenate)
NORM_PARAMETERS = "input running_mean running_var weight bias training momentum eps"
POOL_PARAMETERS = "input kernel_size stride padding dilation ceil_mode return_indices"


def fuse_batch_norms(graph: Graph) -> None:
    for relu in [node for node in graph.nodes if calls(node, RELUS) and node.args and _suits_kernels(node)]:
        source = relu.args[0]
        if any(calls(user, CONCATENATIONS) for user in relu.users):
            continue  # Inductor writes such outputs straight into their place.
        if _is_norm(source):
            replace(relu, call_before(relu, norm_relu, _measured(source)))
        elif calls(source, ADDS + ADDS_IN_PLACE) and only_user(source) and len(source.args) == 2 and not source.kwargs:
            _fuse_with_shortcut(source, relu)
    for fused in [node for node in graph.nodes if calls(node, [norm_add_relu])]:
        _give_each_user_a_copy(fused)


def replace_max_pools(graph: Graph) -> None:
    for node in [node for node in graph.nodes if calls(node, [functional.max_pool2d])]:
        given = arguments(node, POOL_PARAMETERS, padding=0, dilation=1)
        wanted = {"kernel_size": 3, "stride": 2, "padding": 1, "dilation": 1}
        fits = all(given[name] in (size, (size, size), [size, size]) for name, size in wanted.items())
        if fits and not (given["ceil_mode"] or given["return_indices"]) and _suits_kernels(given["input"]):
            replace(node, call_before(node, max_pool, given["input"]))


def _fuse_with_shortcut(add: Node, relu: Node) -> None:
    norm, shortcut = add.args
    if not _is_norm(norm) and calls(add, ADDS):
        norm, shortcut = shortcut, norm
    if not (isinstance(norm, Node) and _is_norm(norm) and isinstance(shortcut, Node) and shortcut is not norm):
        return
    normalized = example(norm)
    added = example(shortcut)
    if normalized is None or added is None or (added.shape, added.dtype) != (normalized.shape, normalized.dtype):
        return
    # In the place of the addition, since the shortcut may be changed after it.
    fused = call_before(add, norm_add_relu, _measured(norm), _measured(shortcut) if _is_norm(shortcut) else shortcut, 1)
    replace(relu, call_before(add, operator.getitem, fused, 0))
    add.graph.erase_node(add)


def _give_each_user_a_copy(fused: Node) -> None:
    """The copies share their memory, so this is only for users that are known to change nothing."""
    (output,) = fused.users
    if len(output.users) == 2 and all(calls(user, [torch.conv2d, norm_add_relu]) for user in output.users):
        fused.update_arg(2, 2)
        list(output.users)[1].replace_input_with(output, call_before(output, operator.getitem, fused, 1))


def _measured(norm: Node) -> Node:
    """Turns the call into one that only takes the statistics."""
    given = arguments(norm, NORM_PARAMETERS, momentum=0.1, eps=1e-5)
    del given["training"]
    measured = call_before(norm, measure, *given.values())
    norm.replace_all_uses_with(measured)
    norm.graph.erase_node(norm)
    return measured


def _is_norm(node: object) -> bool:
    """Whether it is a BatchNorm in training, which alone uses a convolution's output, and has one user itself."""
    if not (isinstance(node, Node) and calls(node, [functional.batch_norm]) and only_user(node)):
        return False
    given = arguments(node, NORM_PARAMETERS)
    affine = [example(given["weight"]), example(given["bias"])]
    return (
        given["training"] is True
        and all(tensor is not None and tensor.dtype == torch.float32 for tensor in affine)
        and calls(given["input"], [torch.conv2d])
        and only_user(given["input"]) is node
        and _suits_kernels(node)
    )


def _suits_kernels(node: Node) -> bool:
    value = example(node)
    return value is not None and is_channels_last(value) and suits_kernels(value, channel_dim=1)
