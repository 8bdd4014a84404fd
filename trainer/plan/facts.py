"""What a plan is made from, and the form of each decision."""

from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from trainer.hardware.cpu import Cpu
from trainer.hardware.gpu import Gpu
from trainer.hardware.launch import Launch

T = TypeVar("T")
BY_USER = "set in the config"
Kind = Literal["samples", "tensors", "images", "stream", "shards"]  # "shards" is a stream that divides itself


@dataclass(frozen=True)
class Setting(Generic[T]):
    value: T
    reason: str


def choose(given: Any, automatic: T, reason: str) -> Setting[T]:
    """An explicit value always wins."""
    return Setting(automatic, reason) if given == "auto" else Setting(given, BY_USER)


@dataclass(frozen=True)
class Machine:
    launch: Launch
    cpu: Cpu
    gpus: tuple[Gpu, ...] = ()


@dataclass(frozen=True)
class Workload:
    kind: Kind = "samples"
    samples: int | None = None  # None for a stream of unknown length
    data_bytes: int = 0  # of the tensors, or of the images once decoded
    convolutions: frozenset[int] = frozenset()  # their dimensions: 1, 2 or 3
    float64_model: bool = False
    jpeg_engine: bool = False
    gpu_decode_problem: str | None = None
    free_gpu_memory: int = 0
    mostly_pointwise: bool = False  # most convolutions are 1x1, and none is grouped
    has_stem: bool = False  # a strided 7x7 convolution on an image's few channels
    kernel_problem: str | None = None  # what keeps the Triton kernels for images from running
    kept_on_cpu: str | None = None  # the part of an ImageFolder that the GPU can't stand in for
    our_folder: bool = True  # The images are a trainer.images.ImageFolder, which we decode and cache on a CPU too.
