"""Compute that is slower than it need be: because of its precision, its kernels, or the state of the card."""

import dataclasses
import math
from collections.abc import Iterator

from trainer.hardware.datasheet import peaks
from trainer.monitor.diagnose.finding import (
    NOTABLE,
    Finding,
    gain_from_saving,
    gain_range,
    only_rank,
    rank_name,
    setting_fix,
    step_ms,
)
from trainer.monitor.diagnose.wording import script_fix
from trainer.monitor.measure.efficiency import flops_text, is_oddly_slow, main_dtype, mfu, tflops
from trainer.monitor.measure.records import GROUPS, RankRecord, RunRecord

DOMINANT = 0.4  # of all kernel time
ATTAINABLE = 0.7  # of the data sheet's peak, for a good kernel
# The least, the usual and the most that 16 bits give the kernels that only move memory.
BYTES_GAINS = {"float32": (1.2, 1.5, 2.0), "float64": (2.4, 3.0, 4.0)}
BEST_STEP_MFUS = (0.45, 0.55, 0.65)  # likewise, what a whole step of large matrix products reaches in 16 bits
ALL_PRODUCTS = 2 / 3  # of the float32 peak. A busy GPU that gets less has other work too, or awkward shapes.
BEST_PRODUCTS = 0.85  # of that peak
VOLTA = 7  # the first compute capability with tensor cores
AMPERE = 8  # the first with bf16 and TF32


def precision(run: RunRecord) -> Iterator[Finding]:
    """The model computes in float64, or in float32 on a card that would be much faster in 16 bits."""
    rank = run.ranks[0]
    dtype = main_dtype(rank.facts)
    share = _working_share(rank) - _slow_kernel_share(rank)
    has_tensor_cores = (rank.facts.capability or 0) >= VOLTA
    if dtype == "float64" and share >= NOTABLE:
        yield _float64(run, rank, share)
    elif dtype == "float32" and has_tensor_cores and share >= 0.5 and step_ms(rank) >= 2:
        yield _no_tensor_cores(run, rank, share)


def slow_kernel(run: RunRecord) -> Iterator[Finding]:
    """One kernel takes much of the time of a GPU that gets little done."""
    rank = run.ranks[0]
    share = _slow_kernel_share(rank)
    if share < NOTABLE:
        return
    name, ms, _ = rank.facts.profile["kernels"][0]
    rate = flops_text(tflops(rank.facts, rank.tally) or 0)
    evidence = f"One kernel takes {share:.0%} of the time, {ms:,.1f} ms a step, and the GPU reaches only {rate}: {name}"
    fix = "Run with profile=true to see which layer calls it, and change that layer's shape or dtype."
    overrides: list[str] = []
    if rank.facts.convolutions and not rank.facts.cudnn_benchmark:
        fix, overrides = setting_fix(run, ["speed.cudnn_benchmark=true"], script_fix(run, "cudnn_benchmark_on"))
        fix += " cuDNN then times its kernels instead of guessing."
    yield Finding("slow_kernel", only_rank(run), share, evidence, fix, overrides=overrides)


def shape_churn(run: RunRecord) -> Iterator[Finding]:
    """Batches keep coming in new shapes, for which cuDNN prepares kernels or torch.compile compiles again."""
    rank = max(run.ranks, key=lambda rank: _recompiling_share(rank) + _retuning_share(rank))
    compiling = _recompiling_share(rank)
    tuning = _retuning_share(rank)
    share = compiling + tuning
    if share < NOTABLE:
        return

    shapes = rank.tally.count("new_shapes")
    padding = "Pad or resize batches to a few fixed shapes."
    fix = padding
    overrides: list[str] = []
    if tuning > compiling:
        evidence = f"{shapes:.0f} steps had a new shape, and preparing kernels for them takes {tuning:.0%} of the time."
        if rank.facts.cudnn_benchmark:
            in_a_script = script_fix(run, "cudnn_benchmark_off")
            turn_off, overrides = setting_fix(run, ["speed.cudnn_benchmark=false"], in_a_script)
            fix = f"{turn_off} That ends the search for each shape. To be rid of all of it: {padding}"
    else:
        cause = f"{shapes:.0f} steps had a new shape" if shapes else "TORCH_LOGS=recompiles says why"
        evidence = f"torch.compile keeps recompiling, for {compiling:.0%} of the time: {cause}."
        fix = f"{padding} Or compile with dynamic=True, or not at all."
    # No estimate for the override: cuDNN also builds a plan for each new shape, and that part stays.
    gain = None if overrides else gain_from_saving(share)
    yield Finding("shape_churn", only_rank(run), share, evidence, fix, expected_gain=gain, overrides=overrides)


def throttled_gpu(run: RunRecord) -> Iterator[Finding]:
    """A card has lowered its clock because of heat or a hardware fault. Its normal power cap doesn't count."""
    rank = max(run.ranks, key=_throttled_share)
    share = _throttled_share(rank)
    if share < NOTABLE / 2:
        return
    read = rank.tally.reading
    heat = f" at {read('temperature'):.0f} C" if read("temperature") else ""
    evidence = (
        f"The GPU of {rank_name(run, rank)} is slowed by heat or by its hardware in {read('throttled'):.0%} "
        f"of the readings: {read('sm_clock_mhz'):,.0f} of {read('max_clock_mhz'):,.0f} MHz{heat}."
    )
    fix = "Check its cooling and power supply. nvidia-smi -q -d PERFORMANCE,TEMPERATURE gives the reason."
    yield Finding("gpu_throttled", rank.rank, share, evidence, fix, expected_gain=gain_from_saving(share))


def shared_gpu(run: RunRecord) -> Iterator[Finding]:
    """Another process takes turns with a rank on its card."""
    rank = max(run.ranks, key=_others_utilization)
    share = min(_others_utilization(rank), rank.tally.shares()["compute"])
    if share >= NOTABLE:
        evidence = f"Another process has the GPU of {rank_name(run, rank)} for {share:.0%} of the time."
        fix = "Stop it (nvidia-smi lists it), or choose a free card with CUDA_VISIBLE_DEVICES."
        yield Finding("gpu_shared", rank.rank, share, evidence, fix, expected_gain=gain_from_saving(share))


def _float64(run: RunRecord, rank: RankRecord, share: float) -> Finding:
    evidence = f"The model computes in float64 for {share:.0%} of the time. Training almost never needs it."
    better = _half_precision(run) if rank.facts.devices else "fp32"
    fix, overrides = setting_fix(run, [f"speed.precision={better}"], script_fix(run, "fp32"))
    finding = Finding("float64", only_rank(run), share, evidence, fix, changes_results=True, overrides=overrides)
    if not rank.facts.devices:
        return dataclasses.replace(finding, expected_gain=gain_from_saving(share / 2))
    # A script is told to use float32, and the estimate is for 16 bits.
    return _with_gain_in_16_bits(finding, rank, "float64") if overrides else finding


def _no_tensor_cores(run: RunRecord, rank: RankRecord, share: float) -> Finding:
    uses_tf32 = rank.facts.tf32 and (rank.facts.capability or 0) >= AMPERE
    used = "only through TF32" if uses_tf32 else "not at all"
    evidence = (
        f"Mixed precision is off: the GPU computes in float32 for {share:.0%} of the time, "
        f"and uses its tensor cores {used}."
    )
    half = _half_precision(run)
    fix, overrides = setting_fix(run, [f"speed.precision={half}"], script_fix(run, half))
    finding = Finding(
        "no_tensor_cores", only_rank(run), share, evidence, fix, changes_results=True, overrides=overrides
    )
    return _with_gain_in_16_bits(finding, rank, "float32")


def _half_precision(run: RunRecord) -> str:
    """The 16-bit format that every rank's card supports."""
    oldest = min(rank.facts.capability or 0 for rank in run.ranks)
    return "bf16" if oldest >= AMPERE else "fp16"


def _others_utilization(rank: RankRecord) -> float:
    return rank.tally.reading("others_util") or 0.0


def _working_share(rank: RankRecord) -> float:
    """Compute during which the device really works, and for this process. 0 on a GPU that gives no readings."""
    compute = rank.tally.share(*GROUPS["compute"])
    if not rank.facts.devices:
        return compute
    own_utilization = (rank.tally.reading("gpu_util") or 0.0) - _others_utilization(rank)
    return min(compute, own_utilization)


def _slow_kernel_share(rank: RankRecord) -> float:
    """The share of the time in the profile's top kernel, if that one is to blame for a slow GPU. Otherwise 0."""
    kernels = rank.facts.profile.get("kernels")
    if not rank.facts.devices or not kernels:
        return 0.0
    name, _, share_of_kernels = kernels[0]
    waits_for_ranks = "nccl" in name
    if share_of_kernels < DOMINANT or waits_for_ranks or not is_oddly_slow(rank.facts, rank.tally):
        return 0.0
    return float(share_of_kernels * _working_share(rank))


def _with_gain_in_16_bits(finding: Finding, rank: RankRecord, dtype: str) -> Finding:
    """Amdahl's law: the arithmetic speeds up as the peaks say, and the rest as the bytes shrink."""
    card = peaks(rank.facts.devices[0])
    share_of_peak = mfu(rank.facts, rank.tally)
    if not card or not share_of_peak:
        return finding
    share = finding.share
    ratio_of_peaks = card.of(dtype, rank.facts.tf32) / card.half
    arithmetic = min(share, share_of_peak / ATTAINABLE)

    def gain(bytes_gain: float, best_mfu: float) -> float:
        after = arithmetic * ratio_of_peaks + (share - arithmetic) / bytes_gain
        # Beside slow arithmetic the rest is too small to see, and it comes to light once the arithmetic is fast.
        after = max(after, share_of_peak * ratio_of_peaks / best_mfu)
        return max(1.0, gain_from_saving(share - after))

    low, expected, high = map(gain, BYTES_GAINS[dtype], BEST_STEP_MFUS)
    has_slow_products = dtype == "float32" and card.of(dtype, rank.facts.tf32) == card.of(dtype, False)
    if has_slow_products and share_of_peak < ALL_PRODUCTS * share:
        low = min(low, _least_gain(share, share_of_peak, ratio_of_peaks))
        expected = min(expected, math.sqrt(low * high))
    elif dtype == "float32" and not has_slow_products:
        # TF32's kernels for backward can be far below their peak. What looks like other work may then be products.
        high = max(high, gain(math.inf, BEST_STEP_MFUS[-1]))
    return dataclasses.replace(finding, expected_gain=expected, gain_range=gain_range(low, high))


def _least_gain(share: float, share_of_peak: float, ratio_of_peaks: float) -> float:
    """For a float32 step that isn't all large matrix products, where it isn't known how much of it is.

    At worst they run near their peak already, and the rest gains nothing: autocast keeps softmax, norms and losses in
    float32, and adds casts. Narrow or odd-sized products get only a part of what tensor cores offer.
    """
    products = share_of_peak / BEST_PRODUCTS
    return max(1.0, gain_from_saving(products * (1 - math.sqrt(ratio_of_peaks))))


def _recompiling_share(rank: RankRecord) -> float:
    """The first validation and an epoch's smaller last batch are each compiled once, which is no churn."""
    is_one_time_cost = 0 < rank.tally.count("compiling_steps") <= 2  # Older runs didn't count them.
    return 0.0 if is_one_time_cost else rank.tally.share("compile")


def _retuning_share(rank: RankRecord) -> float:
    """What steps with a new shape computed beyond the usual, as a share of the time. Only cuDNN does such work."""
    tally = rank.tally
    new_steps = tally.count("new_shapes")
    new_seconds = tally.count("new_shape_seconds")
    other_steps = tally.steps - new_steps
    if not (rank.facts.devices and rank.facts.convolutions) or new_steps < 5 or other_steps < 2:
        return 0.0
    compute_seconds = tally.wall * tally.share(*GROUPS["compute"])
    usual_seconds = (compute_seconds - new_seconds) / other_steps
    return max(0.0, new_seconds - new_steps * usual_seconds) / tally.wall


def _throttled_share(rank: RankRecord) -> float:
    """The share of the time that the card's full clock would save."""
    clock = rank.tally.reading("sm_clock_mhz")
    full_clock = rank.tally.reading("max_clock_mhz")
    throttled = rank.tally.reading("throttled") or 0.0
    if not clock or not full_clock or throttled < 0.2:
        return 0.0
    return (1 - clock / full_clock) * rank.tally.shares()["compute"]
