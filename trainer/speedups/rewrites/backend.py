"""The torch.compile backend that rewrites a graph, and hands it to Inductor."""

import hashlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from torch.fx import GraphModule

from trainer import torch_compat

# By name, since most need Triton. They run in this order, as some find what others have put in.
REWRITES = {
    "batch_norm": "convolutional:fuse_batch_norms",
    "max_pool": "convolutional:replace_max_pools",
    "patches": "transformer:replace_patch_embeddings",
    "attention": "transformer:replace_attention",
    "layer_norm": "residual:fuse_layer_norms",
    "gelu": "transformer:fuse_gelus",
    "vocabulary": "vocabulary:pad_vocabularies",
}


@dataclass(frozen=True)
class Rewriting:
    """Equal ones share compiled code, so a model's repeated blocks are compiled once."""

    names: tuple[str, ...]

    def __call__(self, module: GraphModule, inputs: Sequence[Any], options: dict[str, Any] | None = None) -> Any:
        added = rewrite(module, self.names)
        # torch caches a graph that calls unknown functions only if it is told their version.
        versions = {f"{function.__module__}.{function.__name__}": _version() for function in added}
        return torch_compat.inductor(module, inputs, {**(options or {}), torch_compat.CACHEABLE_FUNCTIONS: versions})


def rewrite(module: GraphModule, names: Iterable[str]) -> list[Callable[..., Any]]:
    """Change the graph in place. Returns the function of each call that was put in."""
    for name in sorted(names, key=list(REWRITES).index):
        pkgutil.resolve_name(f"{__package__}.{REWRITES[name]}")(module.graph)
    module.recompile()
    functions = [node.target for node in module.graph.nodes if callable(node.target)]
    return [function for function in functions if (function.__module__ or "").startswith(__package__)]


@cache
def _version() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
