"""Precision, layout and kernels."""

from dataclasses import dataclass
from typing import get_args

from trainer import torch_compat
from trainer.config.schema import Config, Rewrite, SpeedConfig
from trainer.hardware.gpu import Gpu
from trainer.plan.facts import Basis, Setting, Workload, choose

MIN_STEPS_TO_TIME = 50  # A shorter run is neither compiled nor captured, unless the user asks.
COMPILE_REPAID_SECONDS = 300  # A compile takes a minute or so and saves about a quarter of each step.
GRAPH_SPEEDUP = 3  # A guess, so that a run which a graph makes short isn't compiled as well.
COMPILED_SHARE = 0.65  # of an eager step's time on the GPU. A compile leaves Python's time much as it was.
REWRITTEN_ISSUE = 2  # But with BatchNorm rewritten, Python takes this many times as long.
# Python's time to issue a step, as a share of the step's time. Past the first, a busy loader can leave the GPU waiting
# for kernels. Past the second, it waits already.
LAUNCH_BOUND = 0.5
STARVED = 0.9
# A graph can't overlap the gradient exchange with backward. These are the shares of a step that this may cost.
MAX_EXCHANGE = 0.02
MAX_EXCHANGE_IF_STARVED = 0.1

Rewrites = bool | tuple[str, ...]  # all, none, or those named


@dataclass(frozen=True)
class Speed:
    """The `speed.*` keys that decide how a step computes, resolved."""

    precision: Setting[str]
    channels_last: Setting[bool]
    cudnn_benchmark: Setting[bool]
    fused_optimizer: Setting[bool]
    compile: Setting[bool | str]  # "auto" until steps have been timed
    cuda_graph: Setting[bool | str]
    fold_stem: Setting[bool]
    rewrites: Setting[Rewrites]


def plan_speed(
    config: Config, gpu: Gpu | None, strategy: str, work: Workload, total_steps: int | None, has_triton: bool = True
) -> Speed:
    """Resolve the `speed.*` keys, as far as that can be done before any step has run.

    `gpu` is the job's oldest card, and `has_triton` holds for all its ranks, so that every rank plans the same.
    """
    speed = config.speed
    precision = _precision(speed, gpu, work)
    is_16_bit = precision.value in ("bf16", "fp16")
    channels_last = _channels_last(speed, gpu, work, is_16_bit)
    if strategy == "fsdp" and channels_last.value:
        channels_last = Setting(False, "FSDP shards only weights in the default layout")
    fused = _fused_optimizer(speed, gpu, work)
    if strategy == "fsdp" and config.optim.name == "sgd" and fused.value:
        fused = Setting(False, "torch has no fused SGD for sharded weights")

    compile_ = _left_to_timing(speed.compile, gpu, total_steps)
    if compile_.value == "auto" and not has_triton:
        compile_ = Setting(False, "it needs Triton")
    graph = _left_to_timing(speed.cuda_graph, gpu, total_steps)
    if gpu is None:
        graph = _unavailable(graph, "no GPU")
    elif strategy == "dp":
        compile_ = _unavailable(compile_, "DataParallel rebuilds its replicas at every step")
        graph = _unavailable(graph, "not captured under dp")
    elif strategy == "fsdp":
        graph = _unavailable(graph, "not captured under fsdp")
        if compile_.value == "auto" and not torch_compat.CAN_COMPILE_BACKWARD_EARLY:
            reason = "with this torch, a compile that fails under fsdp may end the run; speed.compile=true tries it"
            compile_ = Setting(False, reason)

    return Speed(
        precision=precision,
        channels_last=channels_last,
        cudnn_benchmark=_cudnn_benchmark(speed, gpu, work, is_16_bit, channels_last.value),
        fused_optimizer=fused,
        compile=compile_,
        cuda_graph=graph,
        fold_stem=_fold_stem(speed, gpu, work, precision.value),
        rewrites=_rewrites(speed, gpu, precision.value),
    )


def after_timing(
    speed: Speed,
    issue_seconds: float,
    step_seconds: float,
    steps_left: int | None,
    graph_obstacle: str | None,
    exchange_seconds: float = 0.0,
) -> tuple[Setting[bool], Setting[bool]]:
    """Settle `compile` and `cuda_graph`, and return them in that order.

    Python took `issue_seconds` to issue a step's kernels, and the GPU had finished them after `step_seconds`. A graph
    saves the first, and a compile shortens the second. `graph_obstacle` is what would make a graph wrong, if anything,
    and `exchange_seconds` is how long the ranks take to exchange gradients.
    """
    is_starved = issue_seconds > STARVED * step_seconds
    if speed.cuda_graph.value == "auto":
        is_long = (steps_left or 0) * step_seconds > COMPILE_REPAID_SECONDS
        will_compile = speed.compile.value == "auto" and is_long
        final_seconds = step_seconds * COMPILED_SHARE if will_compile else step_seconds
        final_issue_seconds = _compiled_issue_seconds(speed, issue_seconds) if will_compile else issue_seconds
        is_launch_bound = final_issue_seconds > LAUNCH_BOUND * final_seconds
        most_exchange = MAX_EXCHANGE_IF_STARVED if is_starved else MAX_EXCHANGE
        if is_launch_bound and exchange_seconds > most_exchange * step_seconds:
            reason = f"a graph couldn't hide the gradient exchange of {exchange_seconds * 1e3:.1f} ms"
            graph = Setting(False, reason, Basis.EXCHANGE)
        else:
            timing = f"Python takes {issue_seconds * 1e3:.1f} ms to issue a step of {step_seconds * 1e3:.1f} ms"
            graph = Setting(is_launch_bound, timing)
    else:
        graph = _as_bool(speed.cuda_graph)
    if graph.value and graph_obstacle:
        graph = Setting(False, f"capture isn't safe: {graph_obstacle}", Basis.UNSAFE)

    if speed.compile.value != "auto":
        return _as_bool(speed.compile), graph
    if steps_left is None:
        return Setting(False, "the run's length is unknown"), graph
    seconds_left = steps_left * step_seconds
    if graph.value and is_starved:
        seconds_left /= GRAPH_SPEEDUP
    repays = seconds_left > COMPILE_REPAID_SECONDS
    verdict = "enough to repay" if repays else "too little to repay"
    return Setting(repays, f"about {seconds_left / 60:.1f} min of steps remain, {verdict} a compile"), graph


def rewrites_after_timing(speed: Speed, issue_seconds: float, step_seconds: float, graph: bool) -> Setting[Rewrites]:
    """Faster kernels gain nothing if Python sets the pace, and these take it longer to launch."""
    is_open = speed.rewrites.value and not speed.rewrites.is_users
    if is_open and not graph and _compiled_issue_seconds(speed, issue_seconds) > COMPILED_SHARE * step_seconds:
        return Setting(False, "with no CUDA graph, Python's time would limit the step")
    return speed.rewrites


def rewrite_names(rewrites: Rewrites) -> tuple[str, ...]:
    if isinstance(rewrites, tuple):
        return rewrites
    return get_args(Rewrite) if rewrites else ()


def _compiled_issue_seconds(speed: Speed, issue_seconds: float) -> float:
    rewrites_norms = "batch_norm" in rewrite_names(speed.rewrites.value) and speed.channels_last.value
    return issue_seconds * REWRITTEN_ISSUE if rewrites_norms else issue_seconds


def _precision(speed: SpeedConfig, gpu: Gpu | None, work: Workload) -> Setting[str]:
    if work.float64_model:
        return choose(speed.precision, "fp64", "the model's parameters are float64")
    if gpu is None:
        return choose(speed.precision, "fp32", "no GPU")
    capability = "compute capability {}.{}".format(*gpu.capability)
    if gpu.capability >= (8, 0):
        return choose(speed.precision, "bf16", f"{capability}; TF32 for what stays in 32 bits")
    return choose(speed.precision, "fp16", f"{capability} has no bf16; the loss is scaled")


def _channels_last(speed: SpeedConfig, gpu: Gpu | None, work: Workload, is_16_bit: bool) -> Setting[bool]:
    if gpu is None:
        return choose(speed.channels_last, False, "no GPU")
    if not work.convolutions:
        return choose(speed.channels_last, False, "no convolutions")
    if is_16_bit and work.convolutions in ({2}, {3}, {1, 2}):
        return choose(speed.channels_last, True, "convolutions in 16 bits")
    return choose(speed.channels_last, False, "it pays only for 2D or 3D convolutions in 16 bits")


def _cudnn_benchmark(
    speed: SpeedConfig, gpu: Gpu | None, work: Workload, is_16_bit: bool, channels_last: bool
) -> Setting[bool]:
    configured = speed.cudnn_benchmark
    if gpu is None:
        return choose(configured, False, "no GPU")
    if not work.convolutions:
        return choose(configured, False, "no convolutions")
    if work.mostly_pointwise and channels_last and is_16_bit:
        return choose(configured, False, "mostly 1x1 convolutions, where the search is long and gains nothing")
    return choose(configured, True, "convolutions; turns itself off if shapes keep changing")


def _fused_optimizer(speed: SpeedConfig, gpu: Gpu | None, work: Workload) -> Setting[bool]:
    if gpu is None:
        return choose(speed.fused_optimizer, False, "no GPU")
    if not work.suits_fused_optimizer:
        return choose(speed.fused_optimizer, False, "some gradients are sparse or complex")
    return choose(speed.fused_optimizer, True, "one kernel for all weights")


def _fold_stem(speed: SpeedConfig, gpu: Gpu | None, work: Workload, precision: str) -> Setting[bool]:
    if not work.has_stem:
        return choose(speed.fold_stem, False, "no strided 7x7 convolution on images")
    if gpu and gpu.capability[0] == 9 and precision == "bf16":
        return choose(speed.fold_stem, True, "once compiled; cuDNN's bf16 kernels for three channels are slow")
    return choose(speed.fold_stem, False, "it is known to pay only in bf16 on compute capability 9")


def _rewrites(speed: SpeedConfig, gpu: Gpu | None, precision: str) -> Setting[Rewrites]:
    if gpu and gpu.capability[0] == 9 and precision == "bf16":
        return choose(speed.rewrites, True, "once compiled, faster forms of BatchNorm, GELU and others")
    return choose(speed.rewrites, False, "they are known to pay only in bf16 on compute capability 9")


def _left_to_timing(configured: bool | str, gpu: Gpu | None, total_steps: int | None) -> Setting[bool | str]:
    """For `compile` and `cuda_graph`, where "auto" stays open for `after_timing` unless it can't pay."""
    if gpu is None:
        return choose(configured, False, "no GPU")
    if total_steps is not None and total_steps < MIN_STEPS_TO_TIME:
        return choose(configured, False, f"{total_steps} steps are too few to repay it")
    return choose(configured, "auto", "decided once the first steps are timed")


def _as_bool(setting: Setting[bool | str]) -> Setting[bool]:
    """A setting that isn't "auto", under the type that says so."""
    return Setting(setting.value is True, setting.reason, setting.basis)


def _unavailable(setting: Setting[bool | str], reason: str) -> Setting[bool | str]:
    """Turn it off, even against the user's choice. If it is off already, it keeps its own reason."""
    return setting if setting.value is False else Setting(False, reason)
