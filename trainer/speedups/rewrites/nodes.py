"""Reads the graph that TorchDynamo captures, whose nodes are the calls that the model's code makes."""

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

ADDS = (operator.add, torch.add, "add")


def calls(node: object, targets: Collection[Any]) -> bool:
    """Whether it is a call of one of those functions, or of a method with one of those names."""
    return isinstance(node, Node) and node.op in ("call_function", "call_method") and node.target in targets


def arguments(node: Node, names: str, **defaults: Any) -> dict[str, Any]:
    """By name, however they were passed. `names` lists the function's parameters in order."""
    return (
        dict.fromkeys(names.split()) | defaults | dict(zip(names.split(), node.args, strict=False)) | dict(node.kwargs)
    )


def example(node: object) -> Tensor | None:
    """A tensor without data that has the shape, type and layout of the node's value."""
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if isinstance(value, Tensor) else None


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def call_before(place: Node, function: Callable[..., Any], *args: Any) -> Node:
    with place.graph.inserting_before(place):
        return place.graph.call_function(function, args)


def replace(old: Node, new: Node) -> None:
    new.meta.update(old.meta)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def erase_unused(*nodes: Node | None) -> None:
    """In order, so a node's users come before it."""
    for node in nodes:
        if node is not None and not node.users:
            node.graph.erase_node(node)
