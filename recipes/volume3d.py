"""Regression on volumes with a 3D convolutional network."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from trainer import Recipe, UserError, notice
from trainer.recipes.demo_data import demo_volumes
from trainer.recipes.volume_files import read_volumes


class VolumeNet(nn.Module):
    """It predicts in the targets' own units."""

    mean: Tensor
    spread: Tensor

    def __init__(self, channels: int, width: int, targets: Tensor) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for narrow, wide in pairwise([channels, width, 2 * width, 4 * width, 8 * width]):
            self.features.extend([nn.Conv3d(narrow, wide, 3, 2, 1, bias=False), nn.BatchNorm3d(wide), nn.ReLU()])
            self.features.extend([nn.Conv3d(wide, wide, 3, 1, 1, bias=False), nn.BatchNorm3d(wide), nn.ReLU()])
        self.head = nn.Linear(8 * width, targets.shape[1])
        self.register_buffer("mean", targets.mean(0).float())
        self.register_buffer("spread", targets.std(0, correction=0).clamp_min(1e-12).float())

    def forward(self, volumes: Tensor) -> Tensor:
        features = self.features(volumes.to(self.mean.dtype)).mean((2, 3, 4))
        return self.head(features) * self.spread + self.mean


class Volume3d(Recipe):
    """data.path is an .npz with `volumes` and `targets`, or a folder with volumes.npy and targets.npy,
    or a folder with one such .npz per sample."""

    targets: str | None = None  # the targets' file, if it has another name
    width: int = 32
    val_share: float = 0.1

    def __init__(self) -> None:
        if self.config.data.path is None:
            notice("This is a DEMO on generated balls. To train for real add data.path=FILE_OR_FOLDER of volumes.")
        if not 0 <= self.val_share < 1:
            raise UserError(f"recipe.val_share={self.val_share} must be at least 0 and below 1.")
        path = Path(self.config.data.path or demo_volumes()).expanduser()
        self.volumes, self.values = read_volumes(path, Path(self.targets).expanduser() if self.targets else None)
        order, held = torch.randperm(len(self.values)), round(len(self.values) * self.val_share)
        self.rows = {"val": order[:held], "train": order[held:]}
        self.variance = self.values[order[:held]].var(0, correction=0).tolist() if held > 1 else None

    @classmethod
    def demo(cls, on_gpu: bool) -> dict[str, Any]:
        return {"recipe.width": 8, "train.epochs": 15, "train.validate_every": 5}

    def dataset(self, split: str) -> Subset[Any] | None:
        return Subset(self.volumes, self.rows[split].tolist()) if split == "train" or len(self.rows[split]) else None

    def model(self) -> nn.Module:
        return VolumeNet(len(self.volumes[0][0]), self.width, self.values[self.rows["train"]])

    def loss(self, model: VolumeNet, batch: list[Tensor]) -> Tensor:
        volumes, targets = batch
        return ((model(volumes) - targets) / model.spread).square().mean()

    def metrics(self, model: VolumeNet, batch: list[Tensor]) -> dict[str, Tensor]:
        volumes, targets = batch
        errors = model(volumes) - targets
        metrics = {"loss": (errors / model.spread).square().mean(1), "mae": errors.abs().mean(1)}
        if self.variance and min(self.variance) > 0:
            metrics["r2"] = 1 - (errors.square() / errors.new_tensor(self.variance)).mean(1)
        return metrics
