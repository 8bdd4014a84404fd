"""Pads a linear layer onto a vocabulary of an odd size, such as GPT-2's 50,257, and the cross-entropy after it."""

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from trainer.speedups.rewrites.nodes import arguments, call_before, calls, example, only_user, replace

ALIGNMENT = 8  # The fastest kernels need rows of whole 16-byte vectors.
PADDED_MULTIPLE = 64
FEWEST_OUTPUTS = 4096
KEEP_THE_VALUES = ("float", "contiguous", "view", "reshape", "flatten")  # and their order
LOSS_PARAMETERS = "input target weight size_average ignore_index reduce reduction label_smoothing"


def pad_vocabularies(graph: Graph) -> None:
    for linear in [node for node in graph.nodes if calls(node, [functional.linear])]:
        output = example(linear)
        if output is None or output.ndim < 2 or output.dtype not in (torch.bfloat16, torch.float16):
            continue
        size = output.shape[-1]
        if not (isinstance(size, int) and size >= FEWEST_OUTPUTS and size % ALIGNMENT):
            continue
        padded = call_before(linear, padded_linear, *arguments(linear, "input weight bias").values())
        *steps, loss = _path_to_loss(linear)
        rows = example(steps[-1]) if steps else None
        if rows is not None and _ignores_padding(loss, steps[-1], size):
            loss.replace_input_with(steps[-1], call_before(loss, masked_rows, padded, size, rows.dtype))
            for step in reversed(steps):
                graph.erase_node(step)
        else:
            replace(linear, call_before(linear, without_padding, padded, size))


def padded_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    missing = -weight.shape[0] % PADDED_MULTIPLE
    bias = None if bias is None else functional.pad(bias, (0, missing))
    return functional.linear(x, functional.pad(weight, (0, 0, 0, missing)), bias)


def without_padding(logits: Tensor, size: int) -> Tensor:
    return logits[..., :size].contiguous()


def masked_rows(logits: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """A row for each token, in which the padding has no probability."""
    is_padding = torch.arange(logits.shape[-1], device=logits.device) >= size
    return logits.flatten(0, -2).to(dtype).masked_fill(is_padding, -torch.inf)


def _path_to_loss(linear: Node) -> list[Node]:
    """The layer, what only reshapes its output, and the one call that uses the result, as far as nothing else does."""
    path = [linear]
    while user := only_user(path[-1]):
        path.append(user)
        if not calls(user, KEEP_THE_VALUES):
            break
    return path


def _ignores_padding(loss: Node, logits: Node, size: int) -> bool:
    """Class weights, label smoothing and soft targets each have a term for every column."""
    if not calls(loss, [functional.cross_entropy]):
        return False
    given = arguments(loss, LOSS_PARAMETERS)
    rows = example(logits)
    target = example(given["target"])
    has_rows = given["input"] is logits and rows is not None and rows.ndim == 2 and rows.shape[1] == size
    return has_rows and target is not None and target.ndim == 1 and not (given["weight"] or given["label_smoothing"])
