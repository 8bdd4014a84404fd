"""Finds the parts of a transformer that have a faster form: patches, GELU and attention."""

import inspect

import torch
from torch import Tensor
from torch.fx import Graph
from torch.nn import functional

from trainer.speedups.rewrites.gelu import linear_gelu
from trainer.speedups.rewrites.nodes import arguments, call_before, calls, example, is_channels_last, only_user, replace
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
        is_batch_first = calls(given["query"], ["transpose"])
        if is_batch_first and not (given["training"] and given["dropout_p"]):
            names = ("query", "num_heads", "in_proj_weight", "in_proj_bias", "out_proj_weight", "out_proj_bias")
            replace(node, call_before(node, self_attention, *(given[name] for name in names)))


def self_attention(
    x: Tensor, heads: int, in_weight: Tensor, in_bias: Tensor | None, out_weight: Tensor, out_bias: Tensor | None
) -> tuple[Tensor, None]:
    """`x` is [token, sample, feature], but stored by samples. torch's own code would copy it to and fro."""
    biases = (None, None, None) if in_bias is None else in_bias.chunk(3)
    # Three products, since for one their gradients would first be copied together.
    query, key, value = (
        functional.linear(x.transpose(0, 1), weight, bias).unflatten(2, (heads, -1)).transpose(1, 2)
        for weight, bias in zip(in_weight.chunk(3), biases, strict=True)
    )
    attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
    return functional.linear(attended, out_weight, out_bias).transpose(0, 1), None
