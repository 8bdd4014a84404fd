"""Compiling under FSDP: the blocks, and the head and the loss after them, but not the gathers between.

No compiled graph then holds a collective, so ranks stay in step whether or not their compiles succeed.
"""

import torch
from torch import nn


def parts_to_compile(trained: list[nn.Module], blocks: list[nn.Module]) -> list[nn.Module]:
    """The blocks, and the `trained` modules around them. A module between the two that calls blocks is kept eager.

    torch can't compile a loop with gathers in it. It would compile each helper beside the loop on its own, which
    gains nothing, and makes transformers build an attention mask that is slower than none.
    """
    for module in trained:
        for caller in _callers(module, module, set(blocks)) - set(trained):
            caller.forward = torch.compiler.disable(caller.forward)
    return [*blocks, *trained]


def _callers(module: nn.Module, nearest: nn.Module, blocks: set[nn.Module]) -> set[nn.Module]:
    """For each block within `module`, the innermost module around it that has a forward."""
    if module in blocks:
        return {nearest}
    if type(module).forward is not nn.Module.forward:
        nearest = module
    return {caller for child in module.children() for caller in _callers(child, nearest, blocks)}
