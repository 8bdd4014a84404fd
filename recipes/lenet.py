"""LeNet on MNIST-format files."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from trainer import Recipe, UserError, notice
from trainer.recipes.idx_files import read_split


class LeNet(Recipe):
    """data.path holds train-images-idx3-ubyte and train-labels-idx1-ubyte, and t10k-* to validate on; .gz or plain."""

    def dataset(self, split: str) -> TensorDataset | None:
        path = self.config.data.path
        if path is None:
            notice("This is a DEMO on 4,600 Fashion-MNIST images. To train for real add data.path=FOLDER of IDX files.")
        arrays = read_split(Path(path).expanduser() if path else Path(__file__).with_name("fashion_mnist"), split)
        if arrays is None:
            notice(f"There are no t10k-* files in {path}, so there is no validation.")
            return None
        images, labels = torch.tensor(arrays[0])[:, None] / 127.5 - 1, torch.tensor(arrays[1], dtype=torch.int64)
        if split == "train":
            self.shape, self.classes = images.shape[2:], int(arrays[1].max(initial=0)) + 1
        elif images.shape[2:] != self.shape or arrays[1].max(initial=0) >= self.classes:
            raise UserError(f"The t10k-* files in {path} have other image sizes or classes. Use a matching set.")
        return TensorDataset(images, labels)

    def model(self) -> nn.Module:
        features = 32 * (self.shape[0] // 4 - 2) * (self.shape[1] // 4 - 2)
        if min(self.shape) < 12:
            raise UserError(f"LeNet needs images of 12 x 12 or more, not {list(self.shape)}. Enlarge them.")
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 5, padding=2, bias=False), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(16, 32, 5, bias=False), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, self.classes)),
        )

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return cross_entropy(model(images), labels)

    def metrics(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        logits = model(images)
        return {"accuracy": logits.argmax(1) == labels, "loss": cross_entropy(logits, labels, reduction="none")}
