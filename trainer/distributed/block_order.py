"""Checks that all ranks use the same blocks in the same order, as FSDP needs.

Otherwise one rank's gather of layer 3 meets another's of layer 4, and the sizes match, so nothing else would notice.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from trainer.data.trees import is_sharded
from trainer.distributed.agreement import RanksDrifted
from trainer.distributed.group import Group

STRICT_STEPS = 3  # In these the ranks compare before each block. Later that would slow them, so only before a save.


class BlockOrder:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._strict_steps_left = STRICT_STEPS
        self._digest = 0  # of all that this rank has done
        self._gradients = 0  # a digest of which weights have got one in this backward pass, in any order
        self._followed: set[nn.Parameter] = set()
        self._wholly_followed: set[nn.Module] = set()

    @property
    def is_strict(self) -> bool:
        return self._strict_steps_left > 0

    def enter(self, block: int) -> None:
        """That block is about to run. -1 stands for the end of the forward pass."""
        self._add(block)

    @torch.compiler.disable
    def follow_gradients(self, block: int, module: nn.Module, *_: Any) -> None:
        """A hook for when the module's weights are gathered. Their exchange mixes them up if ranks use other ones."""
        if module in self._wholly_followed:
            return
        gathered = {position: value for position, value in enumerate(module.parameters()) if not is_sharded(value)}
        if gathered and all(parameter.requires_grad for parameter in gathered.values()):  # None can be unfrozen later.
            self._wholly_followed.add(module)
        for position, parameter in gathered.items():
            if parameter.requires_grad and parameter not in self._followed:
                self._followed.add(parameter)
                parameter.register_post_accumulate_grad_hook(partial(self._count_gradient, hash((block, position))))

    def end_backward(self) -> None:
        gradients, self._gradients = self._gradients, 0
        self._add(gradients)

    def end_step(self) -> None:
        self.end_backward()
        self._strict_steps_left = max(0, self._strict_steps_left - 1)

    def _count_gradient(self, code: int, _: torch.Tensor) -> None:
        self._gradients += code

    def compare(self) -> None:
        """Raise RanksDrifted on every rank if they have differed so far."""
        highest, minus_lowest = self._group.largest([self._digest, -self._digest])
        if highest != -minus_lowest:
            raise RanksDrifted(
                "The ranks ran different blocks or used different weights, which FSDP can't follow, so nothing is "
                "saved. Turn off LayerDrop and whatever else skips a module by chance or by the data. "
                "Or use strategy=ddp."
            )

    def _add(self, event: int) -> None:
        self._digest = hash((self._digest, event)) % 2**48  # The ranks compare it as a float.
        if self.is_strict:
            self.compare()
