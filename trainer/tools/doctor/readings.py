"""What doctor's probes measure, before anything is judged. None means not known."""

from dataclasses import dataclass, field

from trainer.hardware.cpu import Cpu
from trainer.hardware.gpu import Gpu
from trainer.hardware.problem import Problem

WRONG_SUMS = "the sums are wrong"  # in a LinkReading's problem


@dataclass(frozen=True)
class HostReading:
    """A machine's cores, cards and software."""

    cpu: Cpu
    shm_free: int | None  # bytes in /dev/shm
    blas: list[tuple[str, int]]  # each of numpy's BLAS libraries, with its number of threads
    torch: str  # the version
    cuda: str | None = None  # the version that torch was built for
    architectures: list[str] = field(default_factory=list)  # that torch has kernels for, such as sm_90
    driver: str | None = None
    gpus: tuple[Gpu, ...] = ()
    gpu_problem: str | None = None  # why torch can't use the cards that the host has
    gpu_cure: str | None = None
    missing_kernels: Problem | None = None
    triton_problem: Problem | None = None
    stolen: float | None = None  # the share of its time that a busy core lost to the hypervisor
    system: str = "linux"


@dataclass(frozen=True)
class CardReading:
    """One GPU's speed and state, or else the `problem` that kept it from running."""

    index: int
    name: str
    problem: str | None = None
    tflops: float | None = None  # of a matmul in 16 bits
    memory_gbs: float | None = None
    upload_gbs: float | None = None  # from pinned host memory
    pcie: tuple[int, int] | None = None  # generation and lanes, under load
    best_lanes: int | None = None  # the most that the card can use
    throttled: bool | None = None
    other_processes: int | None = None


@dataclass(frozen=True)
class PeerReading:
    """A copy from one GPU to another."""

    source: int
    target: int
    direct: bool  # and not through host memory
    correct: bool  # the values that were sent arrived
    gbs: float
    path: str | None = None  # what lies between the cards, such as NVLink


@dataclass(frozen=True)
class LinkReading:
    """An all-reduce between some ranks: its speed, or else the `problem` that stopped it."""

    ranks: int
    backend: str
    gbps: float | None = None  # bus bandwidth; None for one rank
    latency_us: float | None = None  # per hop of the ring
    problem: str | None = None
    hung: bool = False
    without_p2p: bool = False  # the reading is of the second try, after a hang


@dataclass(frozen=True)
class DataReading:
    """How fast one process read a sample of the user's files."""

    path: str
    files: int  # that were read
    read_bytes: int
    read_seconds: float
    decoded_per_second: float | None = None  # on one core; None unless the files are images
    unreadable: list[str] = field(default_factory=list)
