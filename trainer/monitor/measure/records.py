"""The plain records that measuring produces, and that findings and outputs are made from.

A run folder's records.json holds them under these field names, so a field can't be renamed.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, NotRequired, TypedDict

# The five shares into which a rank's time is divided, and the phases that each is the sum of.
# "graph" is a replayed CUDA graph, and "unsplit" is compute whose forward, backward and optimizer weren't told apart.
# "recompute" is activation checkpointing's second forward pass, within backward.
# "scatter", "replicate" and "gather" are DataParallel's. "rest" is the loop's own code between steps.
GROUPS = {
    "data": ("data",),
    "compute": ("forward", "backward", "recompute", "optimizer", "graph", "unsplit"),
    "communication": ("transfer", "scatter", "replicate", "gather"),
    "waiting": ("waiting",),
    "other": ("validation", "checkpoint", "logging", "gc", "compile", "rest"),
}
# A meeting is a collective, in which the ranks wait for each other: the gradient exchange, or an agreement.
# Only with all ranks' times can these phases be split into "transfer" and "waiting".
MEETINGS = ("exchange", "sync")
# What RankFacts.debug_modes can hold.
ANOMALY_DETECTION = "anomaly detection"
LAUNCH_BLOCKING = "CUDA_LAUNCH_BLOCKING"
# What runs a watched script's loop. "torch" is a loop of the script's own.
FRAMEWORKS = ("torch", "lightning", "huggingface", "accelerate")
# The phases of stack samples within the first step of an epoch: the training thread's "data", and the workers' "load".
FIRST_BATCH = "first_batch"
FIRST_LOAD = "first_load"
MAX_STACKS = 100  # in a tally


class Stack(NamedTuple):
    """Where a sample found the training thread or a worker."""

    phase: str
    callee: str = ""  # the library's function that the innermost line had called, if it was in one
    lines: tuple[str, ...] = ()  # the user's, as "file:line", innermost first

    @property
    def key(self) -> str:
        """What it is stored under, since JSON's keys are strings."""
        return "\n".join((self.phase, self.callee, *self.lines))

    @classmethod
    def from_key(cls, key: str) -> "Stack":
        phase, callee, *lines = key.split("\n")
        return cls(phase, callee, tuple(lines))


class Holder(TypedDict):
    """A variable of the program that holds memory."""

    name: str  # such as "`losses` in train.py"
    bytes: int
    items: int  # its length, if it is a long list or dict
    graph: bool  # It keeps autograd graphs of earlier steps alive.
    bytes_per_step: NotRequired[int]  # where its growth was measured


class Exhaustion(TypedDict):
    """How the memory was used when an allocation failed. Sizes are in bytes."""

    memory: str  # "host" or "gpu"
    steps: int  # that this process had finished
    line: str | None  # the user's "file:line" that asked
    requested: int | None
    limit: int | None  # the most that the process could have had
    held: dict[str, int]  # by kind, such as "gradients"
    holders: list[Holder]  # the largest first


@dataclass
class RankFacts:
    """What holds for a rank's whole run. Empty or None means not known."""

    host: str = ""
    devices: list[str] = field(default_factory=list)  # GPU names; several under DataParallel
    capability: float | None = None  # CUDA compute capability of the oldest, such as 8.6
    cores: int = 0  # usable by all the ranks of this host together
    quota: float | None = None  # the container's CPU limit, in cores
    local_ranks: int = 1  # on this host
    threads: int = 1  # torch's
    workers: int = 0  # the loader's
    gradient_bytes: int = 0
    # DDP's buckets in the order that they fill: bytes, and the share of forward and backward still to run then.
    buckets: list[list[float]] = field(default_factory=list)
    flops_per_sample: dict[str, float] = field(default_factory=dict)  # by the dtype that they ran in
    convolutions: bool = False
    tf32: bool = False
    cudnn_benchmark: bool = False
    debug_modes: list[str] = field(default_factory=list)
    syncs: list[str] = field(default_factory=list)  # "file:line: source" of each host-device sync in a step
    profile: dict[str, Any] = field(default_factory=dict)  # the tables of kernel_summary.summarize_kernels
    growing: dict[str, list[Holder]] = field(default_factory=dict)  # in "host" and "gpu" memory, where searched for
    exhaustion: Exhaustion | None = None  # if memory ran out
    bad_files: dict[str, str] = field(default_factory=dict)
    loader_line: str | None = None  # "file:line" where a watched script builds its training DataLoader
    affinity: list[int] = field(default_factory=list)  # the cores that this rank may run on
    issue_seconds: float | None = None  # the least time in which the host issued a step, whatever the GPU then took


@dataclass
class Tally:
    """One rank's measurements over some steps. Tallies add up."""

    steps: int = 0
    samples: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # by phase
    counts: dict[str, float] = field(default_factory=dict)  # other sums, such as "stalls" and "load_seconds"
    readings: dict[str, list[float]] = field(default_factory=dict)  # the sensors'; name: [mean, seconds covered]
    # Stack.key: [the host seconds that its samples stand for, the sum of their squares]
    stacks: dict[str, list[float]] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)  # the text of the stacks' lines

    @property
    def wall(self) -> float:
        """The seconds that the steps took, with all that lay between them."""
        return sum(self.seconds.values())

    def share(self, *phases: str) -> float:
        """The part of the wall time, from 0 to 1, that these phases took together."""
        if not self.wall:
            return 0.0
        return sum(self.seconds.get(phase, 0.0) for phase in phases) / self.wall

    def shares(self) -> dict[str, float]:
        """The share of each of the five GROUPS."""
        return {group: self.share(*phases) for group, phases in GROUPS.items()}

    def count(self, name: str) -> float:
        """One of the `counts`, or 0 if nothing was counted under that name."""
        return self.counts.get(name, 0.0)

    def reading(self, name: str) -> float | None:
        """A sensor's mean reading, or None if there is none."""
        return self.readings[name][0] if name in self.readings else None

    @property
    def cpu_cores(self) -> float | None:
        """The cores that the rank and its loader workers keep busy."""
        process_cores = self.reading("process_cores")
        if process_cores is None:
            return None
        return process_cores + (self.reading("worker_cores") or 0.0)

    def add(self, other: "Tally") -> None:
        """Add `other` to this tally. Readings are averaged, weighted by the seconds that they cover."""
        self.steps += other.steps
        self.samples += other.samples
        add_into(self.seconds, other.seconds)
        add_into(self.counts, other.counts)
        for name, (mean, seconds) in other.readings.items():
            if seconds:
                old_mean, old_seconds = self.readings.get(name, (0.0, 0.0))
                total = old_seconds + seconds
                self.readings[name] = [(old_mean * old_seconds + mean * seconds) / total, total]
        self._add_stacks(other.stacks, other.sources)

    def _add_stacks(self, stacks: dict[str, list[float]], sources: dict[str, str]) -> None:
        """Beyond MAX_STACKS, the rarest stacks keep only their phase."""
        for key, amounts in stacks.items():
            self._add_stack(key, amounts)
        self.sources |= sources
        if len(self.stacks) <= MAX_STACKS:
            return
        commonest_first = sorted(self.stacks, key=lambda key: -self.stacks[key][0])
        for key in commonest_first[MAX_STACKS * 3 // 4 :]:
            self._add_stack(Stack(Stack.from_key(key).phase).key, self.stacks.pop(key))
        self.sources = {line: self.sources[line] for key in self.stacks for line in Stack.from_key(key).lines}

    def _add_stack(self, key: str, amounts: list[float]) -> None:
        seconds, squares = self.stacks.get(key, (0.0, 0.0))
        self.stacks[key] = [seconds + amounts[0], squares + amounts[1]]


@dataclass
class Window:
    """What a rank sends to rank 0 about a run of steps. All ranks cut their windows at the same steps."""

    rank: int
    last_step: int = 0
    warmup: bool = False
    tally: Tally = field(default_factory=Tally)
    values: dict[str, float] = field(default_factory=dict)  # means of what the loop logged
    # Per meeting: its seconds, then the seconds of data wait, "other" and compute since the meeting before.
    meetings: list[list[float]] = field(default_factory=list)
    facts: RankFacts | None = None  # only when they have changed


@dataclass
class RankRecord:
    """One rank's whole run. The warm-up is kept apart, so that one-time costs don't distort the figures."""

    rank: int
    facts: RankFacts = field(default_factory=RankFacts)
    measured: Tally = field(default_factory=Tally)
    warmup: Tally = field(default_factory=Tally)
    history: list[dict[str, float]] = field(default_factory=list)  # a bounded curve: see history.add_point
    memory: dict[str, float] = field(default_factory=dict)  # the latest memory readings, and `host_peak_gb`

    @property
    def tally(self) -> Tally:
        """The measured steps, or the warm-up of a run that never left it."""
        return self.measured if self.measured.steps else self.warmup


@dataclass
class RunFacts:
    """What the run is, and how it was set up. A user's own loop leaves most of it empty."""

    name: str
    strategy: str = "single"
    world_size: int = 1
    first_step: int = 0  # above 0 in a resumed run
    total_steps: int | None = None
    steps_per_epoch: int | None = None
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # name: {"value", "reason", "basis"}
    config: dict[str, Any] = field(default_factory=dict)  # by dotted key; empty for a user's own loop
    overrides: list[str] = field(default_factory=list)  # the command line's key=value arguments
    item_name: str = field(default="items", kw_only=True)  # what the recipe's loss_items counts
    images: bool = False  # the data is an ImageFolder
    streaming: bool = False
    can_fork: bool = field(default=True, kw_only=True)  # Without that, the trainer has no workers.
    idle_gpus: list[int] = field(default_factory=list)  # the host's GPUs that the run doesn't use
    gpu_problem: str | None = None  # why the host's GPUs can't be used
    rehearsed_ranks: int | None = field(default=None, kw_only=True)  # It ran alone, as rank 0 of so many.
    predicted_peak_gb: float | None = field(default=None, kw_only=True)  # of a rank's GPU memory, under FSDP
    kept_on_cpu: str | None = None  # the part of an ImageFolder that the GPU can't stand in for
    cache_would_pay: bool = False  # It is off, and the decoded images would fit and be used again.
    gpu_cure: str | None = None  # for gpu_problem
    triton_problem: str | None = None  # with its cure
    framework: str | None = None  # of a watched script, one of FRAMEWORKS; None for the trainer and for a Monitor

    def setting(self, name: str) -> Any:
        """The value that a setting was resolved to, or None if the run has no such setting."""
        return self.settings.get(name, {}).get("value")


@dataclass
class RunRecord:
    """All that is known about a run. Only rank 0's is filled in as the run goes."""

    facts: RunFacts
    ranks: list[RankRecord]
    status: str = "running"  # then "finished", "stopped" or "failed"
    step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)  # of the latest validation
    history: list[dict[str, float]] = field(default_factory=list)  # a bounded curve of step, throughput and losses
    notices: list[str] = field(default_factory=list)
    validations: dict[str, list[list[float]]] = field(default_factory=dict)  # by metric: [step, value], bounded
    best: dict[str, Any] | None = None  # what is in best.pt: its "score", that score's "name", and its "step"

    @property
    def samples_per_second(self) -> float | None:
        """The throughput of the whole job, or None before its first step."""
        return throughput(self.timed)

    @property
    def speed(self) -> tuple[float, str]:
        """The job's speed and its unit, as `speed_of` gives them."""
        return speed_of(self.timed)

    @property
    def timed(self) -> list[Tally]:
        """Each rank's steps that give the speed. A watched script's warm-up can't: its first step has no time."""
        return [rank.measured if self.facts.framework else rank.tally for rank in self.ranks]


def throughput(tallies: list[Tally]) -> float | None:
    """Samples a second of ranks that ran side by side: all their samples, over their mean wall time."""
    walls = [tally.wall for tally in tallies if tally.wall]
    if not walls:
        return None
    samples = sum(tally.samples for tally in tallies)
    return samples * len(walls) / sum(walls)


def item_rate(tallies: list[Tally]) -> float | None:
    """Items, such as tokens, a second of ranks that ran side by side. None if none were counted."""
    walls = [tally.wall for tally in tallies if tally.wall]
    items = sum(tally.count("items") for tally in tallies)
    return items * len(walls) / sum(walls) if items and walls else None


def step_rate(tallies: list[Tally]) -> float | None:
    """Steps a second of ranks that ran side by side."""
    wall = sum(tally.wall for tally in tallies)
    return sum(tally.steps for tally in tallies) / wall if wall else None


def speed_of(tallies: list[Tally]) -> tuple[float, str]:
    """A rate and its unit: "samples/s", or "steps/s" if no samples were counted. It is 0 before the first step."""
    samples_per_second = throughput(tallies)
    if samples_per_second:
        return samples_per_second, "samples/s"
    return step_rate(tallies) or 0.0, "steps/s"


def add_into(totals: dict[str, float], amounts: dict[str, float]) -> None:
    """Add each amount to the total of the same name, which starts at 0."""
    for name, amount in amounts.items():
        totals[name] = totals.get(name, 0.0) + amount
