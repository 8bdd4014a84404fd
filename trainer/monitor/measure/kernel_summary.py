"""Sums a profile's kernels up in plain categories, such as "convolution" and "normalization"."""

import re
from collections import Counter
from typing import Any

TOP = 10  # kernels and modules that are listed
LONGEST_NAME = 160
# Matched in order against the names of kernels and operators. One that matches none is its own category.
CATEGORIES = {
    "gradient exchange": r"nccl|gloo|c10d|all_?reduce",
    "image decoding and cropping": r"nvjpeg|^resample$",
    "augmentation": r"^(warp|pad|blur|sharpen|count_levels|(make|apply)_curves|saturate|shift_hue|erase|export)$",
    "compiled kernels": r"^triton_|^cpp_fused|Compiled",
    "optimizer": r"multi_tensor|_foreach|_fused_(sgd|adam)|addcdiv|addcmul|lerp",
    "layout changes": r"nchwToNhwc|nhwcToNchw|transpose|AddPadding",
    "normalization": r"batch_?norm|layer_?norm|group_?norm|bn_(fw|bw)|^(normalize|input_gradient|(sum|finish)_(moments|gradients))$",  # noqa: E501
    "attention": r"flash|fmha|attention|sdpa|compute_dot_do_o|convert_dq",
    "convolution": r"conv(?!ert)|[wd]grad|fprop|winograd|fft|(im|vol)2col|col2(im|vol)",
    "matrix products": r"gemm|gemv|nvjet|cutlass|cublas|splitK|::(add|b|badd)?b?mm$|::(mv|dot|linear|matmul)$",
    "pooling and resizing": r"pool|upsample",
    "softmax and losses": r"softmax|loss|entropy",
    "random numbers": r"distribution|dropout|bernoulli|normal_|uniform|rand",
    "indexing": r"index|gather|scatter|embedding|sort|topk",
    "copies and casts": r"copy|memcpy|memset|fill|roll_cuda|CatArray|::(to|cat|stack|clone|zero_|contiguous)$",
    "reductions": r"reduce|lpnorm|::(sum|mean|max|min|argmax|var|std|linalg_vector_norm)$",
    "views and allocation": r"::_?(empty|view|as_strided|reshape|t$|expand|select|slice|detach|(un)?squeeze|resize|resolve|permute|unsafe|narrow|item|local_scalar|split)",  # noqa: E501
    "elementwise": r"elementwise|^_gelu|::(add|sub|rsub|mul|div|neg|pow|sqrt|exp|log|abs|relu|gelu|silu|tanh|sigmoid|threshold|clamp|square|where|leaky)",  # noqa: E501
}


def summarize_kernels(kernels: Counter[str], modules: Counter[str], steps: int) -> dict[str, Any]:
    """From the microseconds of `steps` steps, by name, to the tables "categories", "kernels" and "modules".

    A row is [name, ms per step, share of all kernel time]. Those of a thousandth or less are left out.
    """
    total = kernels.total()
    if not total:
        return {}
    categories: Counter[str] = Counter()
    for name, microseconds in kernels.items():
        categories[category(name)] += microseconds

    def table(times: Counter[str], most_rows: int | None) -> list[list[Any]]:
        rows = []
        for name, microseconds in times.most_common(most_rows):
            if microseconds > total / 1e3:
                rows.append([name[:LONGEST_NAME], microseconds / steps / 1e3, microseconds / total])
        return rows

    return {"categories": table(categories, None), "kernels": table(kernels, TOP), "modules": table(modules, TOP)}


def category(name: str) -> str:
    """The category of a kernel or operator. An unknown one goes by its own name, without the C++ signature."""
    for title, pattern in CATEGORIES.items():
        if re.search(pattern, name, re.IGNORECASE):
            return title
    signature = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", signature)[0]
