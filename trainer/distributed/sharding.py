"""strategy=fsdp: each rank keeps a part of every weight, and a block's weights are gathered only while it runs."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainer import torch_compat
from trainer.data.trees import is_sharded
from trainer.distributed.block_order import BlockOrder
from trainer.distributed.group import TIMEOUT, Group
from trainer.messages import UserError, notice
from trainer.step.blocks import find_blocks

T = TypeVar("T")
OUT_OF_REACH = (
    "Under strategy=fsdp, a block's weights are whole only while that block is being called. If the recipe or the "
    "model uses them elsewhere, leave that class out of speed.blocks=[...]. speed.blocks=[] gathers them all at once."
)


class Whole:
    """The model under the other strategies, where every rank has all of it. `Sharding` has the same members."""

    def __init__(self, group: Group) -> None:
        self.group = group  # for collectives within `evaluate`

    def evaluate(self, work: Callable[[], T]) -> T:
        """Run `work`, in which this rank may call the model as often as it likes. Every rank must call this."""
        return work()


class Root(nn.Module):
    """Holds the weights that are in no block. They are whole during `work`, however that calls the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except RuntimeError as error:
            if "DTensor" in str(error):
                error.add_note(OUT_OF_REACH)
            raise


class Sharding(Whole):
    """Shards the models in place: the trained one, and then its moving average if there is one."""

    def __init__(
        self, models: list[nn.Module], block_classes: Any, shard_ranks: int, group: Group, device: torch.device
    ) -> None:
        """A set of `shard_ranks` neighbouring ranks holds each weight once."""
        self.shard_ranks = shard_ranks
        self.order = BlockOrder(group)
        self.blocks: list[Any] = []
        self.roots: list[Any] = []
        self._plain_group = group
        self._is_evaluating = False
        self.group = _ServingGroup(group.rank, group.size, group.store, group.cpu, self._serve_until_all_idle)
        mesh = _mesh(shard_ranks, group, device)
        for model in models:
            _check_parameters(model)
            self._shard(model, sharded_blocks(model, block_classes), mesh, device)
        if not self.blocks and block_classes == "auto":
            notice(
                "The model has no repeated blocks, so FSDP gathers all its weights at once. "
                "To save more memory, name the modules' classes, as in speed.blocks=[Linear]."
            )

    def evaluate(self, work: Callable[[], T]) -> T:
        """Ranks have different numbers of batches, or none. So each joins the others' gathers until all are done."""
        results: list[T] = []

        def within_roots() -> None:
            results.append(work())
            self._serve_until_all_idle()

        call: Callable[[], None] = within_roots
        for root in self.roots:
            call = partial(root, call)
        self._set_evaluating(True)
        with torch.no_grad():
            call()
        self._set_evaluating(False)
        for module in [*self.blocks, *self.roots]:
            module.reshard()
        for root in self.roots:
            torch_compat.forget_forward_order(root)  # Backward would prefetch by it, and the ranks' orders differ.
        return results[0]

    def _set_evaluating(self, is_evaluating: bool) -> None:
        self._is_evaluating = is_evaluating
        for root in self.roots:
            torch_compat.mark_as_fsdps(root.modules(), not is_evaluating)

    def _shard(self, model: nn.Module, blocks: list[nn.Module], mesh: DeviceMesh, device: torch.device) -> None:
        """One block at a time, so that the whole model is never on the device."""
        from torch.distributed.fsdp import fully_shard  # It takes a second to import.

        # On a single rank, freeing a block after forward would only have backward copy it again.
        options: dict[str, Any] = {"reshard_after_forward": False} if self.shard_ranks == 1 else {}
        root = Root(model)
        for module in [*blocks, root]:
            module.to(device)
            unsharded = [parameter for parameter in module.parameters() if not is_sharded(parameter)]
            for parameter in unsharded:
                parameter.data = parameter.data.contiguous()
            self._plain_group.copy_from_first([*unsharded, *module.buffers()])
            fully_shard(module, mesh=mesh, **options)
        for block in blocks:
            block.register_forward_pre_hook(partial(self._before_block, len(self.blocks)), prepend=True)
            block.register_forward_pre_hook(partial(self.order.follow_gradients, len(self.blocks)))
            self.blocks.append(block)
        root.register_forward_pre_hook(partial(self.order.follow_gradients, -1))
        self.roots.append(root)

    @torch.compiler.disable
    def _before_block(self, number: int, *_: Any) -> None:
        if self._is_evaluating:
            self._serve(number)
        else:
            self.order.enter(number)

    def _serve_until_all_idle(self) -> None:
        while self._serve(None):
            pass

    def _serve(self, own: int | None) -> bool:
        """Gather each block that some rank is about to call, and keep only `own`. False if there is none."""
        is_wanted = self._plain_group.largest([number == own for number in range(len(self.blocks) or 1)])
        for number, block in enumerate(self.blocks):
            if is_wanted[number]:
                block.reshard()  # A call that failed has left it whole, and this rank would skip the gather.
                block.unshard()
                if number != own:
                    block.reshard()
        return any(is_wanted)


@dataclass(frozen=True)
class _ServingGroup(Group):
    """A rank that waits in `gather` would leave the others without its shards."""

    serve: Callable[[], None] = lambda: None

    def gather(self, value: T) -> list[T]:
        self.serve()
        return super().gather(value)


def _mesh(shard_ranks: int, group: Group, device: torch.device) -> DeviceMesh:
    """With process groups of its own: a collective in the default one is taken for the recipe's."""
    if shard_ranks == group.size:
        process_group: Any = dist.new_group(timeout=TIMEOUT)
        return DeviceMesh.from_group(process_group, device.type)
    shape = (group.size // shard_ranks, shard_ranks)
    return init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))


def _check_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise UserError(
                f"{name} is on the meta device, so it has no values. Build the model as usual: under FSDP the trainer "
                "keeps on disk what host memory can't hold."
            )
        if parameter.ndim == 0:
            raise UserError(
                f"FSDP can't shard {name}, which has no dimensions. Give it shape [1], or use strategy=ddp."
            )


def sharded_blocks(model: nn.Module, block_classes: Any) -> list[nn.Module]:
    """Those that are gathered on their own. A weight that is also used outside its block has to stay with the root."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    places = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    return [
        block
        for block in find_blocks(model, block_classes)
        if all(everywhere[parameter] == count * places[block] for parameter, count in uses(block).items())
    ]
