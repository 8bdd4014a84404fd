"""A GPU that idles within steps because Python doesn't keep it fed: host_sync and launch_bound."""

from collections.abc import Iterator

from trainer.monitor.diagnose.finding import (
    NOTABLE,
    Finding,
    gain_from_saving,
    gain_range,
    median_rank,
    only_rank,
    setting_fix,
    step_ms,
)
from trainer.monitor.diagnose.lines import share_at_syncs, sync_line
from trainer.monitor.diagnose.pace import gpu_idle_share, is_replayed, loader_sets_the_pace
from trainer.monitor.diagnose.wording import script_fix
from trainer.monitor.measure.records import RankRecord, RunRecord
from trainer.plan.facts import Basis

NOTABLE_IDLE = 0.15  # More than NOTABLE, since NVML's utilization is coarse.
NOTABLE_GRAPH_IDLE = 0.6  # A replayed step is so short that its few launches always show.
COMPILED_AT_WORST = 0.9  # of the speed before: a small model saves less than its guards and copies cost
COMPILE_SECONDS = 10.0  # for a small model, with a second compile for the last batch's shape


def starved_gpu(run: RunRecord) -> Iterator[Finding]:
    """Put the GPU's idle time down to host-device syncs as far as they explain it, and the rest to kernel launches."""
    rank = median_rank(run, gpu_idle_share)
    if loader_sets_the_pace(rank) or len(rank.facts.devices) > 1:  # The loader and DataParallel have their own rules.
        return
    idle = gpu_idle_share(rank)
    if idle < (NOTABLE_GRAPH_IDLE if is_replayed(rank) else NOTABLE_IDLE):
        return
    if rank.facts.syncs:
        from_syncs = _idle_from_syncs(run, rank, idle)
        if from_syncs >= NOTABLE:
            idle -= from_syncs
            yield _host_sync(run, rank, from_syncs)
    if idle >= NOTABLE_IDLE:
        yield _launch_bound(run, rank, idle)


def _idle_from_syncs(run: RunRecord, rank: RankRecord, idle: float) -> float:
    """Without its syncs a step overlaps host and GPU, which saves no more than the host waits at them.

    In the trainer, on one device, it can then also be a graph, which saves the rest.
    """
    would_be_a_graph = run.facts.strategy == "single" and run.facts.config.get("speed.cuda_graph") in ("auto", True)
    if would_be_a_graph:
        return idle
    waiting = share_at_syncs(rank)
    return min(idle, rank.tally.reading("gpu_util") or 0.0, 1.0 if waiting is None else waiting)


def _host_sync(run: RunRecord, rank: RankRecord, share: float) -> Finding:
    places = "; ".join(rank.facts.syncs[:3])
    evidence = f"The GPU idles {share:.0%} of the time because each step stops to wait for it, at {places}"
    fix = "Keep values on the GPU: drop .item(), .cpu() and print there, or do it every few hundred steps."
    if not run.facts.config:
        fix += f" {script_fix(run, 'pin_memory')}"
    gain = gain_from_saving(share)
    return Finding("host_sync", only_rank(run), share, evidence, fix, expected_gain=gain, line=sync_line(rank))


def _launch_bound(run: RunRecord, rank: RankRecord, idle: float) -> Finding:
    evidence = (
        f"The GPU idles {idle:.0%} of the time, waiting for Python to launch the kernels of a "
        f"{step_ms(rank):,.2f} ms step."
    )
    if is_replayed(rank):
        fix = "It is a CUDA graph already. Only a larger batch helps."
        return Finding("launch_bound", only_rank(run), idle, evidence, fix, changes_results=True)

    if not run.facts.config:
        return _launch_bound_script(run, rank, idle, evidence)

    graph = run.facts.settings.get("cuda_graph", {})
    reason = graph.get("reason")  # why there is none
    gain = None
    overrides: list[str] = []
    if graph.get("basis") == Basis.UNSAFE:
        fix = f"A CUDA graph would cure it, but {reason}. Change that in the recipe."
        gain = gain_from_saving(idle)
    elif graph.get("basis") == Basis.EXCHANGE:
        fix = f"Train on one GPU, where the step becomes a CUDA graph. Here {reason}; speed.cuda_graph=true tries it."
    else:
        fix, overrides = setting_fix(run, ["speed.cuda_graph=true"], script_fix(run, "cuda_graph"))
        gain = gain_from_saving(idle)
    return Finding("launch_bound", only_rank(run), idle, evidence, fix, expected_gain=gain, overrides=overrides)


def _launch_bound_script(run: RunRecord, rank: RankRecord, idle: float, evidence: str) -> Finding:
    """A script's graph holds only what compiles. It leaves out the optimizer, and a framework's own work."""
    if "compile" in rank.warmup.seconds | rank.measured.seconds:
        fix = 'It uses torch.compile already. If that is for the whole model, with mode="reduce-overhead", '
        fix += "only a larger batch helps."
        return Finding("launch_bound", only_rank(run), idle, evidence, fix, changes_results=True)
    fix = (
        f"{script_fix(run, 'cuda_graph')} That speeds up only the model's own launches, and compiling takes "
        f"{COMPILE_SECONDS:.0f} s or more, so time it. A larger batch helps more surely, but changes results."
    )
    least = COMPILED_AT_WORST
    if run.status == "finished":  # Only then is it known how long the run has to repay the compile.
        least = 1 / (1 / least + COMPILE_SECONDS / rank.tally.wall)
    span = gain_range(least, gain_from_saving(idle), may_lose=True)
    return Finding("launch_bound", only_rank(run), idle, evidence, fix, gain_range=span)
