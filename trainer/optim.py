"""The optimizer and the learning-rate schedule that `optim.*` describes."""

import math
from typing import Any

import torch
from torch import nn

from trainer.config.schema import Config, OptimConfig
from trainer.messages import UserError

FROZEN_AT_FIRST = "frozen_at_first"  # marks the last groups, which older checkpoints lack


def build_optimizer(module: nn.Module, config: Config) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not parameters:
        raise UserError(
            f"{type(module).__name__} has no trainable parameters. Check what the recipe's model() returns."
        )
    optim, fused = config.optim, config.speed.fused_optimizer
    if fused == "auto":
        sparse = any(getattr(part, "sparse", False) is True for part in module.modules())
        fused = not sparse and all(p.is_cuda and p.is_floating_point() for p in parameters)
    shared: dict[str, Any] = {"lr": optim.lr, "weight_decay": optim.weight_decay, "fused": fused or None}
    # A frozen parameter has no gradient and costs nothing here, and the recipe may unfreeze it later.
    frozen = [p for p in module.parameters() if not p.requires_grad and p.is_floating_point()]
    groups = _decay_groups(parameters, optim.decay_norms)
    groups += [group | {FROZEN_AT_FIRST: True} for group in _decay_groups(frozen, optim.decay_norms) if frozen]
    if optim.name != "sgd":
        adam = torch.optim.Adam if optim.name == "adam" else torch.optim.AdamW
        return adam(groups, betas=(optim.momentum, 0.999), **shared)
    sgd = torch.optim.SGD(groups, momentum=optim.momentum, **shared)
    if fused and optim.momentum:
        # Fused SGD leaves its momentum uninitialized when the fp16 scaler skips the first step.
        for parameter in parameters:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        if frozen:
            sgd.register_step_pre_hook(lambda *_: _start_momentum(sgd, frozen))
    return sgd


def _start_momentum(sgd: torch.optim.SGD, parameters: list[nn.Parameter]) -> None:
    """Fused SGD wants momentum for all of a group's parameters that have a gradient, or for none."""
    for parameter in parameters:
        if parameter.grad is not None and "momentum_buffer" not in sgd.state[parameter]:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _decay_groups(parameters: list[nn.Parameter], decay_norms: bool) -> list[dict[str, Any]]:
    if decay_norms:
        return [{"params": parameters}]
    # By shape and not by layer, which also finds the norms that other libraries define.
    decayed = [parameter for parameter in parameters if parameter.ndim > 1]
    spared = [parameter for parameter in parameters if parameter.ndim <= 1]
    return [group for group in ({"params": decayed}, {"params": spared, "weight_decay": 0.0}) if group["params"]]


def lr_factor(optim: OptimConfig, step: int, epochs: float, total_steps: int | None, warmup_steps: int) -> float:
    """What the learning rate is multiplied by after `step` steps and `epochs` epochs. It has no state to resume."""
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    if optim.schedule == "cosine":
        assert total_steps is not None
        return 0.5 * (1 + math.cos(math.pi * (step - warmup_steps) / max(1, total_steps - warmup_steps)))
    return optim.step_gamma ** int(epochs // optim.step_epochs) if optim.schedule == "step" else 1.0


class LearningRates:
    """Scales every optimizer's rates from the values that they were built with."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self._optimizers, self._factor = optimizers, 1.0
        self._bases = [[float(group["lr"]) for group in optimizer.param_groups] for optimizer in optimizers]

    def scale(self, factor: float) -> float:
        """Returns the first group's rate."""
        if factor != self._factor:
            self._factor = factor
            for optimizer, bases in zip(self._optimizers, self._bases, strict=True):
                for group, base in zip(optimizer.param_groups, bases, strict=True):
                    if isinstance(group["lr"], torch.Tensor):  # A CUDA graph reads it from this address.
                        group["lr"].fill_(base * factor)
                    else:
                        group["lr"] = base * factor
        return self._bases[0][0] * factor


def match_state_layout(optimizer: torch.optim.Optimizer) -> None:
    """Give momentum its parameter's memory layout. Fused kernels walk both as flat arrays."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
