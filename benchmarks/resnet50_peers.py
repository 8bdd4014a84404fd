"""ResNet-50 as other tools train it, and with no loader at all. Each function returns its stopwatch."""

from itertools import repeat
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.harness import Stopwatch, fit_lightning

BATCH = 256
NHWC = torch.channels_last


def typical(folder: Path) -> Stopwatch:
    """The script that tutorials teach: fp32 and four workers."""
    model = _model(folder, channels_last=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4)

    def step(batch: Any) -> None:
        loss = cross_entropy(model(batch[0].cuda()), batch[1].cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()

    return Stopwatch(12, 12, BATCH).run(_stock_loader(folder, 4), step)


def with_lightning(folder: Path, workers: int) -> Stopwatch:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = _model(folder)

        def training_step(self, batch: Any) -> torch.Tensor:
            return cross_entropy(self.model(batch[0].contiguous(memory_format=NHWC)), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return _fused_sgd(self.model)

    return fit_lightning(Module(), _stock_loader(folder, workers), _loader_watch(workers))


def with_timm(folder: Path, workers: int) -> Stopwatch:
    from timm.data import create_dataset, create_loader

    loader = create_loader(
        create_dataset("", str(folder)),
        input_size=(3, 224, 224),
        batch_size=BATCH,
        is_training=True,
        color_jitter=0.0,
        num_workers=workers,
        pin_memory=True,
    )
    return _loader_watch(workers).run(loader, _bf16_step(_model(folder)))


def ceiling(folder: Path) -> Stopwatch:
    """The compiled step on a batch that stays on the GPU."""
    model = _model(folder)
    images = torch.randn(BATCH, 3, 224, 224, device="cuda", dtype=torch.bfloat16).contiguous(memory_format=NHWC)
    labels = torch.randint(len(_classes(folder)), (BATCH,), device="cuda")
    model.forward = torch.compile(model.forward)
    return Stopwatch(10, 100, BATCH).run(repeat((images, labels)), _bf16_step(model))


def _loader_watch(workers: int) -> Stopwatch:
    # Workers deliver in waves, so whole rounds of them are timed, after the rounds that piled up during warm-up.
    return Stopwatch(4 * workers, 3 * workers, BATCH)


def _stock_loader(folder: Path, workers: int) -> DataLoader[Any]:
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalize]
    dataset = torchvision.datasets.ImageFolder(folder, transforms.Compose(steps))
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=workers, pin_memory=True, drop_last=True)


def _bf16_step(model: nn.Module) -> Any:
    optimizer = _fused_sgd(model)

    def step(batch: Any) -> None:
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = cross_entropy(model(batch[0].contiguous(memory_format=NHWC)), batch[1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def _model(folder: Path, channels_last: bool = True) -> nn.Module:
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = channels_last
    model = torchvision.models.resnet50(num_classes=len(_classes(folder))).cuda()
    return model.to(memory_format=NHWC) if channels_last else model


def _fused_sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4, fused=True)


def _classes(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_dir()]
