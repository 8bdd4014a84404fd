"""The optimizer and the learning-rate schedule that `optim.*` describes."""

import math
from typing import Any

import torch
from torch import nn

from trainer.config.schema import Config, OptimConfig
from trainer.messages import UserError

FROZEN_AT_FIRST = "frozen_at_first"  # marks the parameter groups that began frozen; older checkpoints lack them


def build_optimizer(module: nn.Module, config: Config) -> torch.optim.Optimizer:
    """The SGD, Adam or AdamW that `config.optim` describes, for all of the module's parameters.

    Those that are frozen now get parameter groups of their own, after the others.
    """
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not parameters:
        raise UserError(
            f"{type(module).__name__} has no trainable parameters. Check what the recipe's model() returns."
        )
    # A frozen parameter has no gradient and costs nothing here, and the recipe may unfreeze it later.
    frozen = [
        parameter for parameter in module.parameters() if not parameter.requires_grad and parameter.is_floating_point()
    ]
    optim = config.optim
    groups = _decay_groups(parameters, optim.decay_norms)
    if frozen:
        groups += [group | {FROZEN_AT_FIRST: True} for group in _decay_groups(frozen, optim.decay_norms)]

    fused = config.speed.fused_optimizer
    if fused == "auto":
        fused = suits_fused_kernels(module) and all(parameter.is_cuda for parameter in parameters)
    if optim.name == "sgd" and config.strategy == "fsdp":  # torch has no fused SGD for sharded weights.
        fused = False
    # fused=False would also turn off torch's next best kernels, which None leaves on.
    options: dict[str, Any] = {"lr": optim.lr, "weight_decay": optim.weight_decay, "fused": fused or None}
    if optim.name != "sgd":
        adam = torch.optim.Adam if optim.name == "adam" else torch.optim.AdamW
        return adam(groups, betas=(optim.momentum, 0.999), **options)

    sgd = torch.optim.SGD(groups, momentum=optim.momentum, **options)
    if fused and optim.momentum:
        # Fused SGD leaves its momentum uninitialized when the fp16 scaler skips the first step.
        for parameter in parameters:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        if frozen:
            sgd.register_step_pre_hook(lambda *_: _start_momentum(sgd, frozen))
    return sgd


def suits_fused_kernels(module: nn.Module) -> bool:
    """They are for real parameters with dense gradients."""
    has_sparse_gradients = any(getattr(layer, "sparse", False) is True for layer in module.modules())
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return not has_sparse_gradients and all(parameter.is_floating_point() for parameter in trained)


def _start_momentum(sgd: torch.optim.SGD, parameters: list[nn.Parameter]) -> None:
    """Fused SGD wants momentum for all of a group's parameters that have a gradient, or for none."""
    for parameter in parameters:
        if parameter.grad is not None and "momentum_buffer" not in sgd.state[parameter]:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _decay_groups(parameters: list[nn.Parameter], decay_norms: bool) -> list[dict[str, Any]]:
    """One parameter group, or without `decay_norms` a second one that spares biases and norms from weight decay."""
    if decay_norms:
        return [{"params": parameters}]
    # By shape and not by layer, which also finds the norms that other libraries define.
    decayed = [parameter for parameter in parameters if parameter.ndim > 1]
    spared = [parameter for parameter in parameters if parameter.ndim <= 1]
    groups: list[dict[str, Any]] = []
    if decayed:
        groups.append({"params": decayed})
    if spared:
        groups.append({"params": spared, "weight_decay": 0.0})
    return groups


def lr_factor(optim: OptimConfig, step: int, epochs: float, total_steps: int | None, warmup_steps: int) -> float:
    """What the learning rate is multiplied by after `step` steps, which are `epochs` epochs.

    A linear warm-up comes first, then `optim.schedule`. It is a pure function, so a resume has no state to restore.
    """
    if optim.schedule == "linear":  # It starts at 0, as transformers' schedule of that name does.
        assert total_steps is not None
        if step < warmup_steps:
            return step / warmup_steps
        return max(0, total_steps - step) / max(1, total_steps - warmup_steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    if optim.schedule == "cosine":
        assert total_steps is not None
        decay_steps = max(1, total_steps - warmup_steps)
        return 0.5 * (1 + math.cos(math.pi * (step - warmup_steps) / decay_steps))
    if optim.schedule == "step":
        drops = int(epochs // optim.step_epochs)
        return optim.step_gamma**drops
    return 1.0


class LearningRates:
    """Scales every optimizer's rates from `base_rates`, which at first are the values that they were built with."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers
        self._factor: float | None = 1.0
        self.base_rates = [[float(group["lr"]) for group in optimizer.param_groups] for optimizer in optimizers]

    def of(self, optimizer: torch.optim.Optimizer) -> list[float]:
        """That optimizer's base rates."""
        return self.base_rates[self._optimizers.index(optimizer)]

    def rebase(self, optimizer: torch.optim.Optimizer, rates: list[float]) -> None:
        """Replace that optimizer's base rates. They apply from the next call of `scale`."""
        self.base_rates[self._optimizers.index(optimizer)] = rates
        self._factor = None

    def scale(self, factor: float) -> float:
        """Set each parameter group's rate to `factor` times its base rate. Returns the first group's, for the log."""
        if factor != self._factor:
            self._factor = factor
            for optimizer, base_rates in zip(self._optimizers, self.base_rates, strict=True):
                for group, base_rate in zip(optimizer.param_groups, base_rates, strict=True):
                    if isinstance(group["lr"], torch.Tensor):  # A CUDA graph reads it from this address.
                        group["lr"].fill_(base_rate * factor)
                    else:
                        group["lr"] = base_rate * factor
        return self.base_rates[0][0] * factor


def match_state_layout(optimizer: torch.optim.Optimizer) -> None:
    """Give momentum its parameter's memory layout. Fused kernels walk both as flat arrays."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            is_like_parameter = isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape
            if is_like_parameter and (value.stride(), value.device) != (parameter.stride(), parameter.device):
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
