"""ResNet-50 as other tools train it, and with no loader at all. Each function returns its stopwatch."""

from functools import cache, partial
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import v2

from benchmarks.harness import Stopwatch, fit_lightning
from trainer.speedups.compiler import Compiler
from trainer.speedups.rewrites.backend import REWRITES

# Without a GPU, a tiny batch only shows that the benchmark runs.
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
BATCH = 256 if DEVICE == "cuda" else 2
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
NHWC = torch.channels_last


def typical(folder: Path) -> Stopwatch:
    """The script that tutorials teach: fp32 and four workers."""
    model = _model(folder, channels_last=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4)

    def step(batch: Any) -> None:
        loss = cross_entropy(model(batch[0].to(DEVICE)), batch[1].to(DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()

    try:
        return Stopwatch(12, 12, BATCH).run(_stock_loader(folder, 4), step)
    finally:
        _set_cudnn_search_and_tf32(True)  # The compiled steps were traced that way, and would be compiled again.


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

    return fit_lightning(Module(), _stock_loader(folder, workers), _loader_watch(folder, workers))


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
        device=torch.device(DEVICE),
    )
    return _loader_watch(folder, workers).run(loader, _bf16_step(_model(folder)))


def with_accelerate(folder: Path, workers: int) -> Stopwatch:
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(mixed_precision="bf16", dataloader_config=DataLoaderConfiguration(non_blocking=True))
    model = _model(folder)
    model, optimizer, loader = accelerator.prepare(model, _fused_sgd(model), _stock_loader(folder, workers))

    def step(batch: Any) -> None:
        loss = cross_entropy(model(batch[0].contiguous(memory_format=NHWC)), batch[1])
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()

    return _loader_watch(folder, workers).run(loader, step)


def hand_tuned(folder: Path, workers: int) -> Stopwatch:
    """What an expert writes with torchvision alone: its decoder, uint8 batches, and a compiled bf16 step."""
    crop = v2.Compose([v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip()])
    dataset = torchvision.datasets.ImageFolder(folder, crop, loader=partial(torchvision.io.decode_image, mode="RGB"))
    loader = DataLoader(
        dataset, BATCH, shuffle=True, num_workers=workers, pin_memory=True, drop_last=True, persistent_workers=True
    )
    mean, std = (255 * torch.tensor(values, device=DEVICE).view(3, 1, 1) for values in (MEAN, STD))
    train = _compiled_step(folder)
    train(_resident_batch(folder))

    def step(batch: Any) -> None:
        images, labels = (tensor.to(DEVICE, non_blocking=True) for tensor in batch)
        train((((images - mean) / std).bfloat16(), labels))

    return _loader_watch(folder, workers).run(loader, step)


def ceiling(folder: Path, arch: str = "resnet50", batch_size: int = BATCH, steps: int = 40) -> Stopwatch:
    """Plain torch.compile on a batch that stays on the GPU."""
    batches = repeat(_resident_batch(folder, batch_size))
    return Stopwatch(max(2, steps // 4), steps, batch_size).run(batches, _compiled_step(folder, arch))


def best_ceiling(folder: Path, arch: str = "resnet50") -> Stopwatch:
    """The fastest step known: compiled as the trainer does it, with cuDNN's search, and replayed as a CUDA graph."""
    watch = Stopwatch(10, 50, BATCH)
    batch = _resident_batch(folder)
    step = _compiled_step(folder, arch, as_trainer=True)
    for _ in range(3):
        step(batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step(batch)
    return watch.run(repeat(None), lambda _: graph.replay())


def _resident_batch(folder: Path, size: int = BATCH) -> tuple[torch.Tensor, torch.Tensor]:
    images = torch.randn(size, 3, 224, 224, device=DEVICE, dtype=torch.bfloat16).contiguous(memory_format=NHWC)
    return images, torch.randint(len(_classes(folder)), (size,), device=DEVICE)


@cache
def _compiled_step(folder: Path, arch: str = "resnet50", as_trainer: bool = False) -> Any:
    """Once each, since a model that is compiled too often falls back to eager."""
    model = _model(folder, arch)
    if as_trainer:
        Compiler().compile([model], fold_stems=True, draws=False, rewrites=tuple(REWRITES))
    else:
        model.forward = torch.compile(model.forward, dynamic=False)
    return _bf16_step(model)


@cache
def _load_kernels(folder: Path) -> None:
    _bf16_step(_model(folder))(_resident_batch(folder))


def _loader_watch(folder: Path, workers: int) -> Stopwatch:
    """Workers deliver in waves, so whole rounds of them are timed."""
    _load_kernels(folder)  # Batches that piled up during a slow first step would flatter the loader.
    return Stopwatch(2 * workers, 3 * workers, BATCH)


def _stock_loader(folder: Path, workers: int) -> DataLoader[Any]:
    normalize = transforms.Normalize(MEAN, STD)
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalize]
    dataset = torchvision.datasets.ImageFolder(folder, transforms.Compose(steps))
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=workers, pin_memory=True, drop_last=True)


def _bf16_step(model: nn.Module) -> Any:
    optimizer = _fused_sgd(model)

    def step(batch: Any) -> None:
        with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
            loss = cross_entropy(model(batch[0].contiguous(memory_format=NHWC)), batch[1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def _model(folder: Path, arch: str = "resnet50", channels_last: bool = True) -> nn.Module:
    _set_cudnn_search_and_tf32(channels_last)
    if arch.startswith("timm/"):
        import timm

        model = timm.create_model(arch.removeprefix("timm/"), num_classes=len(_classes(folder))).to(DEVICE)
    else:
        model = torchvision.models.get_model(arch, num_classes=len(_classes(folder))).to(DEVICE)
    return model.to(memory_format=NHWC) if channels_last else model


def _set_cudnn_search_and_tf32(on: bool) -> None:
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = on


def _fused_sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4, fused=True)


def _classes(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_dir()]
