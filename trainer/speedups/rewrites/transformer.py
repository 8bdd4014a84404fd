"""Finds the parts of a transformer that have a faster form: patches, GELU and attention."""

import inspect

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from trainer.speedups.rewrites.gelu import linear_gelu
from trainer.speedups.rewrites.nodes import (
    arguments,
    call_before,
    calls,
    erase_unused,
    example,
    is_channels_last,
    only_user,
    replace,
)
from trainer.speedups.rewrites.tiles import suits_kernels

MOST_IMAGE_CHANNELS = 4
UNSUPPORTED = (
    *("bias_k", "bias_v", "add_zero_attn", "key_padding_mask", "need_weights", "attn_mask"),
    *("use_separate_proj_weight", "static_k", "static_v", "is_causal"),
)


def replace_patch_embeddings(graph: Graph) -> None:
    for node in [node for node in graph.nodes if calls(node, [torch.conv2d])]:
        given = arguments(node, "input weight bias stride padding dilation groups", padding=0, dilation=1, groups=1)
        weight = example(given["weight"])
        output = example(node)
        if weight is None or output is None or not is_channels_last(output) or weight.shape[1] > MOST_IMAGE_CHANNELS:
            continue
        side = weight.shape[2]
        is_plain = given["padding"] in (0, (0, 0)) and given["dilation"] in (1, (1, 1)) and given["groups"] == 1
        if is_plain and 1 < side == weight.shape[3] and given["stride"] in (side, (side, side)):
            replace(node, call_before(node, embed_patches, given["input"], given["weight"], given["bias"]))


def embed_patches(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A convolution whose windows don't overlap is a matrix product. cuDNN's kernels for three channels are slow."""
    side = weight.shape[2]
    rows = images.shape[2] // side
    columns = images.shape[3] // side
    pixels = images[:, :, : rows * side, : columns * side].unflatten(3, (columns, side)).unflatten(2, (rows, side))
    patches = pixels.permute(0, 2, 4, 3, 5, 1).flatten(3)
    return functional.linear(patches, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)


def fuse_gelus(graph: Graph) -> None:
    for gelu in [node for node in graph.nodes if calls(node, [functional.gelu])]:
        given = arguments(gelu, "input approximate", approximate="none")
        linear = given["input"]
        output = example(gelu)
        if given["approximate"] != "none" or not calls(linear, [functional.linear]) or not only_user(linear):
            continue
        operands = arguments(linear, "input weight bias")
        bias = example(operands["bias"])
        if output is not None and bias is not None and bias.shape == output.shape[-1:] and suits_kernels(output, -1):
            replace(gelu, call_before(linear, linear_gelu, *operands.values()))
            graph.erase_node(linear)


def replace_attention(graph: Graph) -> None:
    for node in [node for node in graph.nodes if calls(node, [functional.multi_head_attention_forward])]:
        bound = inspect.signature(functional.multi_head_attention_forward).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        given = bound.arguments
        query = example(given["query"])
        is_self_attention = given["query"] is given["key"] is given["value"]
        if not is_self_attention or any(given[name] for name in UNSUPPORTED) or query is None or query.ndim != 3:
            continue
        first_result = only_user(node)
        output = first_result and only_user(first_result)
        has_dropout = given["training"] and given["dropout_p"]
        if has_dropout or output is None or not (_swaps_batch(given["query"]) and _swaps_batch(output)):
            continue
        x = given["query"].args[0]
        names = ("num_heads", "in_proj_weight", "in_proj_bias")
        attended = call_before(node, self_attention, x, x, x, *(given[name] for name in names))
        attended.meta.update(output.meta)
        projected = call_before(node, functional.linear, attended, given["out_proj_weight"], given["out_proj_bias"])
        replace(output, projected)
        erase_unused(first_result, node, given["query"])


def self_attention(
    query: Tensor, key: Tensor, value: Tensor, heads: int, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Up to the last linear layer, on [sample, token, feature]. torch's own code copies them to and fro."""
    biases = (None, None, None) if bias is None else bias.chunk(3)
    # Three products, since for one their gradients would first be copied together.
    query, key, value = (
        functional.linear(*operands).unflatten(2, (heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), weight.chunk(3), biases, strict=True)
    )
    return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def _swaps_batch(node: Node) -> bool:
    """nn.MultiheadAttention does this before and after, with batch_first."""
    return calls(node, ["transpose"]) and node.args[1:] in ((0, 1), (1, 0))
