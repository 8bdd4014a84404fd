"""The step under strategy=fsdp, in which every forward and backward pass takes all the ranks."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from trainer import torch_compat
from trainer.data.batches import Batch
from trainer.data.trees import is_sharded, map_leaves
from trainer.distributed.sharding import OUT_OF_REACH, Sharding
from trainer.messages import UserError
from trainer.monitor.measure.timeline import Timeline
from trainer.step.loss_graph import graph_nodes
from trainer.step.loss_parts import TOTAL, Losses
from trainer.step.objective import Objective
from trainer.step.strategy import Single
from trainer.step.weighting import Weighed


class Sharded(Single):
    """Each micro-batch exchanges its gradients, so that a rank never holds more than its part of them."""

    def __init__(self, objective: Objective, sharding: Sharding) -> None:
        super().__init__(objective)
        self._sharding = sharding
        self._stand_in: Any = None  # the latest part that had something to learn from, or else the first of all
        self._has_learnt = False

    def filled(self, weighed: list[Weighed], batch: Batch, count: int) -> list[Weighed]:
        """The other ranks need this one's shards in each of their passes, so it makes as many, with a weight of 0."""
        self._has_learnt |= bool(weighed)
        if weighed or self._stand_in is None:
            self._stand_in = _shallow_copy(weighed[0].data if weighed else batch[0].data)
        return weighed + [Weighed(_shallow_copy(self._stand_in), 0) for _ in range(count - len(weighed))]

    def loss(self, parts: list[Weighed]) -> Losses:
        self._sharding.order.end_backward()  # that of the micro-batch before, if there was one
        losses: Losses = self._sharding.roots[0](lambda: self._guarded_loss(parts[0].data))
        if any(map(is_sharded, losses.values())):
            raise UserError(f"The loss uses sharded weights, as a penalty on all parameters does. {OUT_OF_REACH}")
        self._sharding.order.enter(-1)
        if parts[0].weight == 0:  # A mean over nothing is NaN.
            if not self._has_learnt:
                _zero_gradients(losses[TOTAL])
            return {name: loss.nan_to_num() for name, loss in losses.items()}
        return losses

    def _guarded_loss(self, data: Any) -> Losses:
        """The loss sees gathered copies of the weights, so a change that it makes to them would be lost."""
        gathered = {name: value for name, value in self.objective.model.named_parameters() if not is_sharded(value)}
        before = {name: self._summary(value) for name, value in gathered.items()}
        losses: Losses = self.objective(lambda: data)
        for name, value in gathered.items():
            if self._summary(value) != before[name]:
                raise UserError(
                    f"The loss or the model changes, freezes or unfreezes {name}, and under strategy=fsdp that reaches "
                    "only a copy. Do it in the recipe's before_step, or use strategy=ddp."
                )
        return losses

    def _summary(self, parameter: torch.Tensor) -> tuple[Any, ...]:
        """Only a checksum shows a change through `.data`. It waits for the GPU, so only the first steps have one."""
        checksum = repr(parameter.detach().sum().item()) if self._sharding.order.is_strict else None
        return parameter.requires_grad, torch_compat.version_of(parameter), checksum

    def finish(self) -> None:
        self._sharding.order.end_step()

    def clip(self, parameters: list[nn.Parameter], max_norm: float) -> None:
        """As torch does it, but on this rank's parts. Through DTensor, Python would take three times as long."""
        gradients: list[Any] = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not gradients or not all(map(is_sharded, gradients)):
            return super().clip(parameters, max_norm)
        parts = [torch_compat.local_part(gradient) for gradient in gradients]
        squares = nn.utils.get_total_norm(parts).square()
        mesh = gradients[0].device_mesh
        dist.all_reduce(squares, group=mesh.get_group(mesh.ndim - 1))  # Any other dimension holds replicas.
        torch_compat.multiply_all(parts, (max_norm / (squares.sqrt() + 1e-6)).clamp(max=1))

    def can_retry(self, in_last_backward: bool) -> bool:
        return False


def _zero_gradients(loss: torch.Tensor) -> None:
    """Weighing the loss by 0 isn't enough where it divides by a count of 0, since 0 / 0 is NaN."""

    def as_zeros(gradients: tuple[torch.Tensor | None, ...], _: Any) -> tuple[torch.Tensor | None, ...]:
        return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)

    for node in graph_nodes(loss):
        if node.next_functions:  # The parameters' own nodes outlive this pass.
            node.register_hook(as_zeros)


def _shallow_copy(data: Any) -> Any:
    """The loss may take its labels out of the batch."""
    return map_leaves(lambda leaf: leaf, data)


@contextmanager
def adam_on_local_parts() -> Iterator[None]:
    """Fused Adam treats each number alone, so it can skip DTensor, which takes Python 30 us for each parameter."""

    def on_parts(kernel: Callable[..., None]) -> Callable[..., None]:
        def call(*lists: list[torch.Tensor], **options: Any) -> None:
            kernel(*([torch_compat.local_part(tensor) for tensor in tensors] for tensors in lists), **options)

        return call

    with ExitStack() as stack:
        for name in torch_compat.FUSED_ADAMS:
            stack.enter_context(patch.object(torch, name, on_parts(getattr(torch, name))))
        yield


@contextmanager
def timing_exchanges(timeline: Timeline) -> Iterator[None]:
    """Count as "exchange" the time for which forward and backward wait for FSDP's all-gathers and reduce-scatters."""

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            phase = timeline.phase
            if phase not in ("forward", "backward"):
                return method(*args, **kwargs)
            timeline.mark("exchange")
            try:
                return method(*args, **kwargs)
            finally:
                timeline.mark(phase, exact=True)

        return call

    with ExitStack() as stack:
        for name in torch_compat.FSDP_EXCHANGES + (() if timeline.on_gpu else (torch_compat.FSDP_GATHER,)):
            owner, _, attribute = name.rpartition(".")
            stack.enter_context(patch.object(pkgutil.resolve_name(owner), attribute, timed(pkgutil.resolve_name(name))))
        yield
