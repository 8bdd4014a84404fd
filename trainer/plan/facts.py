"""What a plan is made from, and the form of each decision."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Generic, Literal, TypeVar

from trainer.hardware.cpu import Cpu, pool_cores
from trainer.hardware.gpu import Gpu
from trainer.hardware.launch import Launch
from trainer.hardware.problem import Problem

T = TypeVar("T")
BY_USER = "set in the config"
Kind = Literal["samples", "tensors", "images", "stream", "shards"]  # "shards" is a stream that divides itself


class Basis(StrEnum):
    """What a setting's value rests on. Code branches on this, and never on the words of the reason."""

    AUTO = "auto"
    USER = "user"
    UNSAFE = "unsafe"  # The speed-up would be wrong for this recipe, or it failed.
    EXCHANGE = "exchange"  # A CUDA graph would leave too much of the gradient exchange exposed.


@dataclass(frozen=True)
class Setting(Generic[T]):
    """One decision, with the reason that the user is shown for it. The reason is a phrase with no full stop."""

    value: T
    reason: str
    basis: Basis = Basis.AUTO

    @property
    def is_users(self) -> bool:
        return self.basis is Basis.USER

    def as_record(self) -> dict[str, Any]:
        """As a run's records keep it."""
        return {"value": self.value, "reason": self.reason, "basis": self.basis.value}


def choose(configured: Any, automatic: T, reason: str) -> Setting[T]:
    """The value in the config, or if that is "auto", the `automatic` one with its reason."""
    return Setting(automatic, reason) if configured == "auto" else Setting(configured, BY_USER, Basis.USER)


@dataclass(frozen=True)
class Peer:
    """What one rank of the job has."""

    rank: int
    node: str  # equal for the ranks of one node
    cpu: Cpu
    gpus: tuple[Gpu, ...]  # those that it trains on
    triton_problem: Problem | None = None


@dataclass(frozen=True)
class Machine:
    """The hardware as this rank knows it: its own at first, and that of every rank once they have met."""

    launch: Launch
    cpu: Cpu
    gpus: tuple[Gpu, ...] = ()  # all that this rank sees
    peers: tuple[Peer, ...] = ()  # every rank, this one too; empty until the ranks have met

    def neighbours(self) -> list[Peer]:
        """The ranks of this node, this one too. Until they have met, they are taken to see what this one does."""
        launch = self.launch
        if self.peers:
            node_of_rank = {peer.rank: peer.node for peer in self.peers}
            return [peer for peer in self.peers if peer.node == node_of_rank[launch.rank]]
        local_ranks = range(launch.local_size) if launch.local_size > 1 else [launch.local_rank]
        first_rank = launch.rank - launch.local_rank
        return [Peer(first_rank + index, "", self.cpu, self.gpus[index : index + 1]) for index in local_ranks]

    def node_cpu(self) -> Cpu:
        """The cores and memory of this node's ranks together."""
        return pool_cores([peer.cpu for peer in self.neighbours()])

    def job_gpus(self, devices: tuple[int, ...]) -> list[Gpu]:
        """The GPUs that the job trains on. `devices` are this rank's."""
        peers = self.peers or self.neighbours()
        others = [gpu for peer in peers if peer.rank != self.launch.rank for gpu in peer.gpus]
        own = [self.gpus[index] for index in devices]
        return own + others if own else []

    def triton_problem(self) -> Problem | None:
        """What keeps any rank of the job from using Triton."""
        for peer in self.peers:
            if peer.triton_problem:
                return peer.triton_problem
        return None


@dataclass(frozen=True)
class Workload:
    """What the plan needs to know about the recipe's data and model, and about decoding that data on this GPU."""

    kind: Kind = "samples"
    samples: int | None = None  # None for a stream of unknown length
    data_bytes: int = 0  # of the tensors, or of the images once decoded
    convolutions: frozenset[int] = frozenset()  # their dimensions: 1, 2 or 3
    float64_model: bool = False
    jpeg_engine: bool = False  # The card decodes JPEGs in hardware.
    gpu_decode_problem: str | None = None  # what keeps nvJPEG from decoding these images
    free_gpu_memory: int = 0  # bytes
    mostly_pointwise: bool = False  # most convolutions are 1x1, and none is grouped
    has_stem: bool = False  # a strided 7x7 convolution on an image's few channels
    kernel_problem: str | None = None  # what keeps the Triton kernels for images from running
    kept_on_cpu: str | None = None  # the part of an ImageFolder that the GPU can't stand in for
    our_folder: bool = True  # The images are a trainer.images.ImageFolder, which we decode and cache on a CPU too.
    hidden_engine: str | None = None  # why a JPEG engine that the card has can't be reached, with the cure
    sharded_images: bool = False  # The training or the validation images are in shards.
    suits_fused_optimizer: bool = True  # No gradient is sparse or complex.
