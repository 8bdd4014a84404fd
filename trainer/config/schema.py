"""Every config key, with its type, default and help text.

A field here is all that a new key needs in order to be parsed, checked and listed by --help. Each dataclass is a group:
`OptimConfig.lr` is the key `optim.lr`. trainer.plan decides what each "auto" comes to.
"""

import pickle
from dataclasses import dataclass, field, fields, is_dataclass
from typing import TYPE_CHECKING, Any, Literal

from trainer.config.interpolation import read_only_nodes
from trainer.messages import suggest

Auto = Literal["auto"]
Precision = Literal["fp32", "tf32", "bf16", "fp16", "fp64"]
Rewrite = Literal["batch_norm", "max_pool", "patches", "attention", "layer_norm", "gelu", "vocabulary"]


def key(default: Any, about: str, least: float | None = None, most: float | None = None) -> Any:
    """The field for a config key. `about` is its help text, and `least` and `most` bound a number, inclusively."""
    return field(default=default, metadata={"about": about, "least": least, "most": most})


@dataclass(frozen=True)
class DataConfig:
    """`data.*`: where the data is, and how it is loaded."""

    path: str | None = key(None, "the recipe's file or folder; without it a built-in recipe runs a demo")
    workers: Auto | int = key("auto", "loader processes per rank", 0)
    prefetch: int = key(2, "batches that each worker prepares ahead", 1)
    decode: Auto | Literal["cpu", "workers", "gpu"] = key(
        "auto", "where images are decoded and transformed; with workers, the GPU only transforms"
    )
    cache: Auto | bool = key("auto", "keep tensors on the GPU, and decoded images in GPU or host memory")
    max_bad_share: float = key(0.05, "stop when more than this share of the images is unreadable", 0, 1)
    stream: Auto | Literal["whole", "sharded"] = key(
        "auto", "whether each rank reads all of an iterable data set, or it divides itself"
    )


@dataclass(frozen=True)
class TrainConfig:
    """`train.*`: the batch, the length of the run, and validation."""

    batch_size: int | None = key(64, "samples per optimizer step over all devices", 1)
    batch_per_device: int | None = key(None, "instead of batch_size; the global batch grows with the devices", 1)
    epochs: int | None = key(10, "passes over the training data", 1)
    max_steps: int | None = key(None, "optimizer steps; with epochs also given, the first limit reached ends it", 1)
    accumulate: Auto | int = key("auto", "micro-batches per step; auto splits when memory runs out", 1)
    clip_norm: float | None = key(None, "clip the gradient to this norm", 1e-12)
    sync_batchnorm: bool = key(False, "BatchNorm statistics over all ranks (DDP or FSDP, on GPUs)")
    ema_decay: float | None = key(None, "also keep, validate and save a moving average of the weights", 0, 1)
    validate_every: int = key(1, "epochs between validations; the last step is always validated; 0 turns it off", 0)
    validate_every_steps: int | None = key(None, "validate every N steps, in place of validate_every", 1)
    patience: int | None = key(None, "finish after N validations in a row without a better score", 1)
    init_from: str | None = key(None, "a checkpoint or run folder whose weights a new run starts from")
    early_validation: bool = key(True, "try one validation batch before training, to show a mistake there at once")


@dataclass(frozen=True)
class OptimConfig:
    """`optim.*`: the default optimizer, and the learning-rate schedule."""

    name: Literal["sgd", "adam", "adamw"] = key("adamw", "the optimizer")
    lr: float = key(1e-3, "learning rate", 0)
    momentum: float = key(0.9, "SGD's momentum, or Adam's first beta", 0, 0.999999)
    weight_decay: float = key(0.0, "weight decay", 0)
    schedule: Literal["constant", "cosine", "linear", "step"] = key("constant", "learning-rate schedule, set each step")
    warmup_epochs: float = key(0.0, "epochs of linear warm-up before the schedule", 0)
    warmup_steps: int | None = key(None, "steps of linear warm-up, in place of warmup_epochs", 0)
    step_epochs: int = key(30, "epochs between drops of the step schedule", 1)
    step_gamma: float = key(0.1, "factor of each drop", 0)
    decay_norms: bool = key(True, "false spares biases and the weights of normalization layers from weight decay")


@dataclass(frozen=True)
class SpeedConfig:
    """`speed.*`: precision, threads, kernels and the gradient exchange."""

    precision: Auto | Precision = key("auto", "arithmetic; bf16 and fp16 are mixed precision")
    threads: Auto | int = key("auto", "torch, OpenMP and BLAS threads per rank", 1)
    numa: Auto | bool = key("auto", "bind each rank to the cores next to its GPU")
    cudnn_benchmark: Auto | bool = key("auto", "time cuDNN's kernels for each convolution shape")
    channels_last: Auto | bool = key("auto", "the memory layout that tensor cores prefer for convolutions")
    fused_optimizer: Auto | bool = key("auto", "update all weights in one kernel")
    compile: Auto | bool = key("auto", "torch.compile the model")
    fold_stem: Auto | bool = key("auto", "when compiled, run a first 7x7 convolution in a shape for tensor cores")
    rewrites: Auto | bool | tuple[Rewrite, ...] = key("auto", "when compiled, the patterns that get a faster form")
    cuda_graph: Auto | bool = key("auto", "replay the whole step as one CUDA graph")
    bucket_mb: float = key(25.0, "size of DDP's gradient buckets", 0.001)
    compress_gradients: Literal["none", "bf16", "fp16"] = key("none", "exchange gradients in 16 bits")
    find_unused_parameters: Auto | bool = key("auto", "let DDP handle parameters that a step doesn't use")
    activation_checkpointing: Auto | bool = key("auto", "run blocks again in backward; auto does when memory runs out")
    blocks: Auto | tuple[str, ...] = key("auto", "the module classes that are sharded or recomputed one at a time")
    shard_over: Auto | Literal["node", "job"] = key("auto", "the ranks that share one copy of the weights under FSDP")


@dataclass(frozen=True)
class CheckpointConfig:
    """`checkpoint.*`: how often the run is saved, and how many checkpoints are kept."""

    every_steps: int | None = key(None, "save every N steps", 1)
    every_minutes: float | None = key(5.0, "save every N minutes", 1e-6)
    keep: int = key(3, "checkpoints kept, last.pt included", 1)
    slim: bool = key(False, "write frozen weights once, to a file of their own, and not into every checkpoint")


@dataclass(frozen=True)
class LogConfig:
    """`log.*`: where the charts go, and how often they get a point."""

    every_steps: Auto | int = key("auto", "steps per point in TensorBoard; auto is one every 1 to 10 seconds", 1)
    to: tuple[Literal["tensorboard", "mlflow", "wandb"], ...] = key(("tensorboard",), "where charts and findings go")


@dataclass(frozen=True)
class RunConfig:
    """`run.*`: where the run's files go."""

    dir: str | None = key(None, "the run folder, runs/<recipe>/<time> by default; one with a checkpoint resumes")


@dataclass(frozen=True)
class WatchdogConfig:
    """`watchdog.*`: how long a job may hang before it is ended."""

    seconds: float | None = key(600.0, "end the job when no rank has moved for this long; null never does", 2)
    slow_seconds: float = key(3600.0, "the limit during set-up, the first step, a compile or a checkpoint", 2)
    link_seconds: float = key(60.0, "the limit for the first collective; connecting gets more in a larger job", 1)


@dataclass(frozen=True)
class TrialConfig:
    """`trial.*`: a short run that only measures speed, as `scale` and `tune` start them."""

    seconds: float | None = key(None, "only measure, for this long after the warm-up; scale and tune use 4", 0.3)
    what_if: Literal["none", "repeated_batch", "loader_alone", "no_exchange"] = key(
        "none", "the part of the work that a trial leaves out"
    )
    rehearse: int | None = key(None, "run as rank 0 of this many, without the others; scale.rehearse sets it", 2)
    cores: Auto | int = key("auto", "CPU cores of that rank; scale.cores_per_rank sets it", 1)


@dataclass(frozen=True)
class ScaleConfig:
    """`scale.*`: the `scale` command, which measures speed against the number of devices."""

    world_sizes: Auto | tuple[int, ...] = key("auto", "device counts to measure; auto is 1, 2, 4 ... all", 1)
    batch: Auto | Literal["global", "per_device", "both"] = key("auto", "the batch that stays fixed; auto as in train")
    repeats: int = key(3, "trials at each point", 1)
    extra_rounds: Auto | int = key("auto", "the most further trials at a noisy point; auto is 3 for each repeat", 0)
    what_if: bool = key(True, "check the time breakdown with trials that leave out one part of the work")
    link_gbps: float | None = key(None, "also project onto a link of this many Gbit/s, as doctor measures it", 1e-3)
    rehearse: tuple[int, ...] = key((), "device counts at which one device runs one rank's share, such as [8,64]", 2)
    cores_per_rank: Auto | int = key("auto", "CPU cores in a rehearsal; auto is a rank's share of this host's", 1)
    budget_seconds: float = key(900.0, "the most time that scale takes", 1)


@dataclass(frozen=True)
class TuneConfig:
    """`tune.*`: the `tune` command, which searches for the fastest settings."""

    world_size: Auto | int = key("auto", "ranks to tune for; auto is one per GPU, or one on a CPU", 1)
    also: tuple[Literal["precision", "batch_size"], ...] = key((), "also try these, which change training results")
    budget_seconds: float = key(300.0, "the most time that tune takes", 1)


@dataclass(frozen=True)
class Config:
    """A run's whole config. `recipe` is a dict, since each recipe declares its own options.

    `own_keys` has the user's other top-level keys, as plain values. Each is an attribute too, as under Hydra: with
    `model: {width: 64}`, `config.model` is a read-only DictConfig, and `config.model.width` is 64.
    """

    recipe: dict[str, Any] = field(default_factory=dict)
    strategy: Auto | Literal["single", "dp", "ddp", "fsdp"] = key(
        "auto", "auto is ddp for several processes, else single"
    )
    devices: Auto | tuple[int, ...] = key("auto", "GPU indices for single or dp, such as [0,1]", 0)
    seed: int = key(0, "seeds the weights, the sample order, augmentation and dropout", 0, 2**63 - 1)
    profile: bool = key(False, "trace a few warm steps on each rank with torch.profiler")
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    speed: SpeedConfig = SpeedConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    run: RunConfig = RunConfig()
    watchdog: WatchdogConfig = WatchdogConfig()
    trial: TrialConfig = TrialConfig()
    scale: ScaleConfig = ScaleConfig()
    tune: TuneConfig = TuneConfig()
    own_keys: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_pickled_own_keys", pickle.dumps(self.own_keys))

    if not TYPE_CHECKING:  # A type checker would then accept any misspelt key of the trainer's.

        def __getattr__(self, name: str) -> Any:
            own_keys = vars(self).get("own_keys", {})  # Copying asks for attributes before there are any.
            if name not in own_keys:
                raise AttributeError(f"The config has no key {name}. {suggest(name, [*own_keys, *TOP_LEVEL_KEYS])}")
            return read_only_nodes(self._pickled_own_keys)[name]


TOP_LEVEL_KEYS = tuple(entry.name for entry in fields(Config) if entry.name != "own_keys")
GROUPS = ("recipe", *(entry.name for entry in fields(Config) if is_dataclass(entry.type)))
