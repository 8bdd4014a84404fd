"""The arithmetic in one operator call: torch's formulas, and ours where it has none or a wrong one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from trainer import torch_compat

aten = torch.ops.aten
# Operators that torch has no formula for, and one that does the same work.
_SAME_ARITHMETIC = {
    torch_compat.cpu_flash_attention: torch_compat.flash_attention,
    torch_compat.cpu_flash_attention_backward: torch_compat.flash_attention_backward,
}
# Fused recurrent layers, and how many forward passes each one's work equals.
_RECURRENT_PASSES = {
    torch_compat.cudnn_rnn: 1,
    torch_compat.cudnn_rnn_backward: 2,
    aten.mkldnn_rnn_layer: 1,
    aten.mkldnn_rnn_layer_backward: 2,
}


def count_flops(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int | None:
    """The FLOPs of the call `operator(*args, **kwargs)`, which gave `result`.

    0 for an operator that multiplies no dense matrices, and None where the count can't be known.
    """
    operator = _SAME_ARITHMETIC.get(operator, operator)
    if operator not in flop_registry and operator not in _RECURRENT_PASSES:
        return 0
    if any(isinstance(arg, torch.Tensor) and arg.layout != torch.strided for arg in args):
        return 0  # The formulas would count a sparse matrix's zeros.
    try:
        if operator is aten.convolution_backward:
            return _convolution_backward(*args)
        if operator in _RECURRENT_PASSES:
            return _RECURRENT_PASSES[operator] * _recurrent(*args)
        if "scaled_dot_product" in operator.__name__:
            args = _with_all_heads(args, query_at=int("backward" in operator.__name__))
        return int(flop_registry[operator](*args, **kwargs, out_val=result))
    except Exception:  # Formulas refuse some shapes that kernels take.
        return None


def _with_all_heads(args: Sequence[Any], query_at: int) -> list[Any]:
    """Keys and values that heads share cost as much as if each had its own. torch 2.11's formula refuses them."""
    query, key, value = args[query_at : query_at + 3]
    repeated = [torch.empty((*query.shape[:2], *shared.shape[2:]), device="meta") for shared in (key, value)]
    return [*args[: query_at + 1], *repeated, *args[query_at + 3 :]]


def _convolution_backward(gradient: torch.Tensor, inputs: torch.Tensor, weight: torch.Tensor, *rest: Any) -> int:
    """torch's formula ignores groups here. Each gradient costs what the forward pass did."""
    *_, transposed, _output_padding, _groups, output_mask = rest
    feature_maps = inputs if transposed else gradient
    positions = feature_maps[:, 0].numel()
    gradients = int(sum(output_mask[:2]))  # of the input and of the weight; the bias's is only a sum
    return 2 * positions * weight.numel() * gradients


def _recurrent(inputs: torch.Tensor, *rest: Any) -> int:
    """Each weight matrix meets each token once. cuDNN lists all layers' weights, and oneDNN runs a layer a call."""
    weights = rest[0] if isinstance(rest[0], list | tuple) else rest[:2]
    tokens = inputs.shape[:-1].numel()
    return 2 * tokens * sum(weight.numel() for weight in weights if weight.ndim == 2)
