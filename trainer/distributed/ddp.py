"""strategy=ddp: one process for each device, whose gradients are averaged during backward."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from trainer import torch_compat
from trainer.config.schema import SpeedConfig
from trainer.data.trees import is_dense
from trainer.distributed.group import Group
from trainer.distributed.rehearsal import RehearsedGroup, exchange_nothing
from trainer.messages import UserError, first_few, notice
from trainer.monitor import Monitor
from trainer.step.loss_parts import Losses
from trainer.step.objective import AUTOCAST_DTYPES, Objective
from trainer.step.strategy import Single
from trainer.step.weighting import Weighed


class Distributed(Single):
    """DDP. The first step runs unwrapped, which shows what the model leaves unused and lets a failed step retry."""

    def __init__(self, objective: Objective, group: Group, speed: SpeedConfig, monitor: Monitor) -> None:
        super().__init__(objective)
        self.group = group
        self.speed = speed
        self.mark = monitor.timeline.mark
        self.shared_buffers = _buffers_to_share(objective)
        self._monitor = monitor
        self._parameters = list(objective.parameters())
        # The rest is set at the end of the first step, and again whenever the recipe freezes or unfreezes parameters.
        self.trained: list[nn.Parameter] = []
        self.were_trained: list[bool] = []  # each parameter's requires_grad
        self.finds_unused = False
        self._ddp: DistributedDataParallel | None = None

    def loss(self, parts: list[Weighed]) -> Losses:
        module = self._ddp or self.objective
        losses = module(lambda: parts[0].data)
        if self._ddp and self.has_other_parameters():
            # DDP exchanges only what it was built for. This step is averaged by hand, as the first was.
            torch_compat.remove_ddp_hooks(self._ddp)
            self._ddp = None
        return losses

    def has_other_parameters(self) -> bool:
        """Whether the recipe has frozen or unfrozen any since the exchange was set up."""
        return [parameter.requires_grad for parameter in self._parameters] != self.were_trained

    def accumulating(self) -> AbstractContextManager[Any]:
        return self._ddp.no_sync() if self._ddp else nullcontext()

    def finish(self) -> None:
        """After a step that ran unwrapped, average its gradients by hand, and wrap the model for the next."""
        if self._ddp is None:
            self.mark("exchange")
            self._ddp = self._wrap(self._average_gradients())
            self._monitor.time_exchange(self._ddp)

    @property
    def syncs_batchnorm(self) -> bool:
        return any(isinstance(module, nn.SyncBatchNorm) for module in self.objective.modules())

    def can_retry(self, in_last_backward: bool) -> bool:
        """Not once the step may have made a collective that the other ranks won't make a second time."""
        if self.syncs_batchnorm:
            return False
        if self._ddp:
            self._ddp.require_forward_param_sync = False  # This step's buffer broadcast has happened.
        return not (self._ddp and in_last_backward)

    def _average_gradients(self) -> list[str]:
        """Average the gradients without DDP. Returns the names of the parameters that some rank didn't use."""
        named = self.objective.model.named_parameters()
        trained = {name: parameter for name, parameter in named if parameter.requires_grad}
        self.trained = list(trained.values())
        self.were_trained = [parameter.requires_grad for parameter in self._parameters]

        used_here = [parameter.grad is not None for parameter in self.trained]
        unused_here = [not used for used in used_here]
        flags = self.group.largest(unused_here + used_here)  # One all-reduce answers both questions.
        unused_somewhere = flags[: len(trained)]
        used_somewhere = flags[len(trained) :]

        for parameter, used in zip(self.trained, used_somewhere, strict=True):
            if used:
                self._average_gradient(parameter)
        return [name for name, unused in zip(trained, unused_somewhere, strict=True) if unused]

    def _average_gradient(self, parameter: nn.Parameter) -> None:
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        share = gradient / self.group.size
        if not share.is_sparse:
            share = share.contiguous()
        dist.all_reduce(share)
        parameter.grad = gradient.copy_(share)

    def _wrap(self, unused: list[str]) -> DistributedDataParallel:
        """Build torch's DDP around the objective. `unused` names the parameters that some rank didn't use."""
        speed = self.speed
        if unused:
            self._report_unused(unused)
        self.finds_unused = bool(unused) or speed.find_unused_parameters is True

        # Newer releases of torch have renamed the option.
        has_new_name = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        buffers_option = "forward_sync_buffers" if has_new_name else "broadcast_buffers"
        options: dict[str, Any] = {buffers_option: bool(self.shared_buffers)}
        sparse_buffers = [name for name, buffer in self.objective.named_buffers() if not is_dense(buffer)]
        if sparse_buffers:  # They can't be broadcast.
            torch_compat.hide_from_ddp(self.objective, sparse_buffers)
        ddp = DistributedDataParallel(
            self.objective,
            init_sync=False,
            bucket_cap_mb=speed.bucket_mb,
            gradient_as_bucket_view=True,
            find_unused_parameters=self.finds_unused,
            **options,
        )
        if isinstance(self.group, RehearsedGroup):
            ddp.register_comm_hook(AUTOCAST_DTYPES.get(speed.compress_gradients), exchange_nothing)
        elif speed.compress_gradients != "none":
            ddp.register_comm_hook(speed.compress_gradients, _compress)
        return ddp

    def _report_unused(self, unused: list[str]) -> None:
        """A notice, or an error if the user has ruled out looking for unused parameters."""
        names = first_few(unused)
        if self.speed.find_unused_parameters is False:
            raise UserError(
                f"The loss doesn't use {names}. Remove or freeze them, or set speed.find_unused_parameters=true."
            )
        notice(f"The loss doesn't use {names}, so DDP runs with find_unused_parameters. Freezing them is faster.")


def _buffers_to_share(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """The buffers that are copied from rank 0 at every step, each as its module and its name there."""
    buffers = []
    for module in model.modules():
        # BatchNorm's statistics don't affect training, so they are copied only before validation.
        if isinstance(module, torch_compat.BatchNorm):
            continue
        for name, buffer in module.named_buffers(recurse=False):
            if is_dense(buffer):
                buffers.append((module, name))
    return buffers


def _compress(dtype: str, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A DDP hook that sends the gradients in 16 bits, as `dtype` says."""
    # Registered under torch's own name, the bf16 hook is refused on gloo, where it works.
    hook = default_hooks.bf16_compress_hook if dtype == "bf16" else default_hooks.fp16_compress_hook
    return hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]
