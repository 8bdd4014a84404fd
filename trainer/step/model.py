"""Puts a recipe's model on its device, in the precision and layout of the plan."""

import torch
from torch import nn

from trainer.messages import notice
from trainer.plan.plan import Plan

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def convolution_dimensions(model: nn.Module) -> frozenset[int]:
    """{2} for a model of Conv2d layers, and empty for one without convolutions."""
    return frozenset(len(module.kernel_size) for module in model.modules() if isinstance(module, _CONVOLUTIONS))


def is_mostly_pointwise(model: nn.Module) -> bool:
    """Whether most convolutions are 1x1 and none is grouped, as in ResNet-50."""
    layers = [module for module in model.modules() if isinstance(module, _CONVOLUTIONS)]
    pointwise = sum(layer.kernel_size == (1, 1) for layer in layers)
    return 2 * pointwise > len(layers) and all(layer.groups == 1 for layer in layers)


def is_float64(model: nn.Module) -> bool:
    return any(parameter.dtype == torch.float64 for parameter in model.parameters())


def prepare_model(model: nn.Module, plan: Plan, device: torch.device, sync_batchnorm: bool) -> nn.Module:
    """Returns the model to train, which is a new one if its BatchNorm layers were converted."""
    precision = plan.speed.precision.value
    torch.backends.cudnn.benchmark = plan.speed.cudnn_benchmark.value
    if device.type == "cuda":
        allows_tf32 = precision not in ("fp32", "fp64")
        torch.backends.cuda.matmul.allow_tf32 = allows_tf32
        torch.backends.cudnn.allow_tf32 = allows_tf32
    if sync_batchnorm and plan.placement.strategy.value in ("ddp", "fsdp") and device.type == "cuda":
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    elif sync_batchnorm and plan.placement.replicas > 1:
        notice("train.sync_batchnorm has no effect here: torch synchronizes BatchNorm only under DDP or FSDP, on GPUs.")
    if plan.placement.strategy.value != "fsdp":  # There it moves as it is sharded.
        model.to(device)
    if precision == "fp64":
        model.double()
    elif is_float64(model):
        model.float()
    if plan.speed.channels_last.value:
        set_layout(model, channels_last=True)
    return model


def set_layout(model: nn.Module, channels_last: bool) -> None:
    """Only the convolutions' weights: activations follow them."""
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    convolutions = [module for module in model.modules() if isinstance(module, _CONVOLUTIONS)]
    for convolution in convolutions:
        for weight in convolution.parameters(recurse=False):
            if weight.ndim in layouts:
                layout = layouts[weight.ndim] if channels_last else torch.contiguous_format
                weight.data = weight.data.clone(memory_format=layout)
                weight.grad = None
