"""Any torchvision classifier on a folder of images."""

from functools import cached_property, partial
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from trainer import Recipe, UserError, notice, suggest
from trainer.images import CenterCrop, ImageFiles, ImageFolder, find_classes
from trainer.recipes.augmentation import Augmentation, read_augmentation, training_transforms
from trainer.recipes.demo_data import demo_photos
from trainer.recipes.mixing import mix
from trainer.recipes.pretrained import load_matching, read_weights

ONE_SIZE = ("vit_", "maxvit_")  # They take only the size that they were built for.


class ImageClassification(Augmentation, Recipe):
    """data.path holds train/CLASS/ and val/CLASS/ folders, or only CLASS/ folders, of which 10% is held out."""

    arch: str = "resnet50"
    image_size: int = 224
    val_resize: int | None = None  # the shorter side before the centre crop; that crop / 0.875 by default
    weights: str | None = None  # torchvision's name for them, such as DEFAULT, or a file
    label_smoothing: float = 0.0
    mixup: float = 0.0  # the Beta distribution's alpha, such as 0.2
    cutmix: float = 0.0  # likewise, such as 1.0; with both set, each image gets one of them

    def __init__(self) -> None:
        known = torchvision.models.list_models(torchvision.models)
        if self.arch not in known:
            raise UserError(f"recipe.arch={self.arch} isn't a torchvision classifier. {suggest(self.arch, known)}")
        if self.image_size < 1 or not 0 <= self.label_smoothing <= 1:
            raise UserError("recipe.image_size must be positive, and recipe.label_smoothing between 0 and 1.")
        if min(self.mixup, self.cutmix) < 0:
            raise UserError("recipe.mixup and recipe.cutmix can't be negative. 0 turns them off.")

    @classmethod
    def demo(cls, on_gpu: bool) -> dict[str, Any]:
        length = {"train.batch_size": 64, "train.epochs": 60} if on_gpu else {"train.batch_size": 16, "train.epochs": 1}
        return length | {"train.validate_every": 20, "optim.lr": 0.005, "optim.schedule": "cosine", "data.cache": False}

    @cached_property
    def files(self) -> tuple[ImageFiles, ImageFiles | None]:
        if self.config.data.path is None:
            notice(
                "This is a DEMO on generated photos. To train for real add data.path=FOLDER, with a folder per class."
            )
        return find_classes(self.config.data.path or demo_photos(), self.config.seed)

    def dataset(self, split: str) -> ImageFolder | None:
        train, val = self.files
        options = read_augmentation(self)
        if split == "train":
            crop, *transforms = training_transforms(options, self.image_size)
            return ImageFolder(train, [crop, *transforms] if transforms else crop)
        size = self.image_size if options.val_crop_size is None else options.val_crop_size
        if size < 1 or (size != self.image_size and self.arch.startswith(ONE_SIZE)):
            raise UserError(f"{self.arch} can't take recipe.val_crop_size={size}. Leave it out.")
        return ImageFolder(val, CenterCrop(size, self.val_resize or round(size / 0.875))) if val else None

    def model(self) -> nn.Module:
        options: dict[str, Any] = {"num_classes": len(self.files[0].classes)}
        if self.arch.startswith("vit_"):
            options["image_size"] = self.image_size
        if self.arch in ("googlenet", "inception_v3"):
            options |= {"aux_logits": False, "init_weights": True}
        try:
            model: nn.Module = torchvision.models.get_model(self.arch, **options)
            if self.image_size != ImageClassification.image_size:  # Every architecture takes the default.
                with torch.no_grad():
                    model.eval()(torch.zeros(1, 3, self.image_size, self.image_size))
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"{self.arch} can't take recipe.image_size={self.image_size}. Use 224, or another size that it fits. "
                f"torch says: {error}"
            ) from None
        if self.weights:
            load_matching(model, read_weights(self.arch, self.weights), self.weights)
        return model.train()

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = partial(cross_entropy, label_smoothing=self.label_smoothing)
        if not (self.mixup or self.cutmix):
            return loss(model(images), labels)
        images, own = mix(images, self.mixup, self.cutmix)
        logits = model(images)
        return (
            own * loss(logits, labels, reduction="none") + (1 - own) * loss(logits, labels.roll(1), reduction="none")
        ).mean()

    def metrics(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        logits = model(images)
        metrics = {"accuracy": logits.argmax(1) == labels, "loss": cross_entropy(logits, labels, reduction="none")}
        if logits.shape[1] > 5:
            metrics["accuracy_top5"] = (logits.topk(5).indices == labels[:, None]).any(1)
        return metrics

    def metadata(self) -> dict[str, Any]:
        return {"classes": self.files[0].classes}
