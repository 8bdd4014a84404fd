"""Mixup and CutMix, drawn per sample on the batch's device, so that a CUDA graph can replay them."""

import torch
from torch import Tensor
from torch.distributions import Beta


def mix(images: Tensor, mixup: float, cutmix: float) -> tuple[Tensor, Tensor]:
    """Blend each image with the one before it. Returns the images and each one's share of its own label."""
    count, _, height, width = images.shape
    cutting = torch.rand(count, 1, 1, 1, device=images.device) < (0.5 if mixup and cutmix else float(bool(cutmix)))
    alpha = torch.where(cutting, cutmix or 1.0, mixup or 1.0)
    own = Beta(alpha, alpha, validate_args=False).sample()

    centre_y, centre_x = torch.rand(2, count, 1, 1, 1, device=images.device)
    y = (torch.arange(height, device=images.device)[:, None] + 0.5) / height
    x = (torch.arange(width, device=images.device) + 0.5) / width
    reach = (1 - own).sqrt() / 2
    kept = torch.where(cutting, ((y - centre_y).abs() > reach) | ((x - centre_x).abs() > reach), own)
    return torch.lerp(images.roll(1, 0), images, kept.to(images.dtype)), kept.mean((1, 2, 3))
