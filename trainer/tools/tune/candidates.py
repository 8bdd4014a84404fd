"""What to try next, judging by the record of the best trial so far. The likeliest gain comes first."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from trainer.config.schema import Config
from trainer.config.typed import spell, walk
from trainer.monitor.diagnose.finding import mean_share
from trainer.monitor.diagnose.rules import diagnose
from trainer.monitor.measure.records import RunRecord
from trainer.plan.batches import run_length
from trainer.plan.cores import MAX_WORKERS

# None of these changes the optimization, beyond rounding.
TUNABLE = (
    "data.workers",
    "data.prefetch",
    "data.decode",
    "data.cache",
    "speed.threads",
    "speed.numa",
    "speed.channels_last",
    "speed.cudnn_benchmark",
    "speed.fused_optimizer",
    "speed.compile",
    "speed.fold_stem",
    "speed.rewrites",
    "speed.cuda_graph",
    "speed.bucket_mb",
)
NOTABLE_SHARE = 0.03  # of the time; a smaller wait isn't worth a trial
SHORTEST_RUN_TO_COMPILE = 120.0  # seconds
MAX_PREFETCH = 16
BUCKET_SIZES_MB = (5.0, 100.0)


class Candidate(NamedTuple):
    """A change to try, with the reason that the user is shown."""

    overrides: tuple[str, ...]
    why: str


def candidates(run: RunRecord, user_config: dict[str, Any]) -> list[Candidate]:
    """The changes to try on top of `run`: its findings' fixes and the defaults, then one setting at a time.

    `user_config` is the config that the search started from, by dotted key.
    """
    found = _fixes(run)
    reset = back_to_defaults(user_config)
    if reset and len(reset.overrides) > 1:
        found.insert(0, reset)  # Several bad settings hide each other, and a finding fixes one at a time.
    elif reset:
        found.append(reset)
    return [*found, *_single_changes(run)]


def back_to_defaults(user_config: dict[str, Any]) -> Candidate | None:
    """One candidate that resets all the tunable keys that the user has set. None if there are none."""
    defaults = {key: field.default for key, field in walk(Config)}
    changed_keys = [key for key in TUNABLE if user_config[key] != defaults[key]]
    if not changed_keys:
        return None
    return Candidate(tuple(f"{key}={spell(defaults[key])}" for key in changed_keys), "the default")


def changing_results(run: RunRecord, kinds: tuple[str, ...]) -> Iterator[Candidate]:
    """The candidates that change what training computes. `kinds` is the user's tune.also."""
    facts = run.facts
    why = "tune.also asks for it"
    if "precision" in kinds:
        for precision in _precisions(run.ranks[0].facts.capability):
            if precision != facts.setting("precision"):
                yield Candidate((f"speed.precision={precision}",), why)
    if "batch_size" in kinds:
        key = "train.batch_per_device" if facts.config["train.batch_per_device"] else "train.batch_size"
        for factor in (2, 4):
            yield Candidate((f"{key}={facts.config[key] * factor}",), why)


def settings_of(run: RunRecord) -> dict[str, str]:
    """The value that each tunable key had once `auto` was resolved, spelt as an override would set it."""
    values = {key: run.facts.setting(key.partition(".")[2]) for key in TUNABLE}
    values["data.cache"] = bool(values["data.cache"])  # The record says where the cache was.
    values["speed.bucket_mb"] = run.facts.config["speed.bucket_mb"]
    values["strategy"] = run.facts.strategy
    return {key: spell(value) for key, value in values.items()}


def real_run_seconds(run: RunRecord) -> float:
    """What all the steps of the user's real run would take at this trial's speed."""
    tally = run.ranks[0].tally
    return _real_run_steps(run) * tally.wall / tally.steps


def uses_images_once(run: RunRecord) -> bool:
    """Whether the real run reads images for one epoch at most, so that caching them gains nothing."""
    return run.facts.images and _real_run_steps(run) <= (run.facts.steps_per_epoch or 0)


def _real_run_steps(run: RunRecord) -> float:
    config = run.facts.config
    return run_length(config["train.max_steps"], config["train.epochs"], run.facts.steps_per_epoch) or math.inf


def _precisions(capability: float | None) -> list[str]:
    if not capability:  # a CPU
        return ["fp32", "bf16"]
    if capability >= 8:
        return ["bf16", "fp16", "tf32"]
    return ["fp16", "fp32"]


def _fixes(run: RunRecord) -> list[Candidate]:
    """The overrides that the run's findings suggest, where they touch only tunable keys."""
    fixes = []
    for finding in diagnose(run):
        keys = [override.partition("=")[0] for override in finding.overrides or ()]
        if keys and all(key in TUNABLE for key in keys):
            fixes.append(Candidate(tuple(finding.overrides), f"the fix for {finding.cause}"))
    return fixes


def _single_changes(run: RunRecord) -> Iterator[Candidate]:
    facts = run.facts
    rank_facts = run.ranks[0].facts
    if facts.strategy == "fsdp":  # Never the other way: FSDP asks more of a recipe, and changes the checkpoints.
        yield _change("strategy", "ddp", "it sends less, if the model fits")
    waits_for_data = max(rank.tally.share("data") for rank in run.ranks) >= NOTABLE_SHARE
    has_loader = facts.images or facts.setting("cache") != "gpu"  # Tensors that are kept on the GPU need none.
    if waits_for_data and has_loader:
        yield from _loader_changes(run)

    if facts.strategy == "ddp" and len(run.ranks) > 1 and mean_share(run, "transfer") >= NOTABLE_SHARE:
        for size in BUCKET_SIZES_MB:
            # Gradients that fit in one bucket of either size would be sent just as before.
            if rank_facts.gradient_bytes > min(size, facts.config["speed.bucket_mb"]) * 2**20:
                yield _change("speed.bucket_mb", size, "the step waits for the gradient exchange")

    if not rank_facts.devices:
        threads = facts.setting("threads")
        cores = rank_facts.cores // rank_facts.local_ranks
        yield _change("speed.threads", max(1, threads // 2), "small steps suit fewer threads")
        yield _change("speed.threads", max(1, min(2 * threads, cores)), "some cores may be idle")

    # Those that are off come first: turning one off seldom gains, and mustn't use up the time that a compile needs.
    for name in sorted(_switches(run), key=lambda name: facts.setting(name) is True):
        is_on = facts.setting(name) is True
        yield _change(f"speed.{name}", not is_on, "it was on" if is_on else "it was off")

    workers = facts.setting("workers")
    if workers:
        yield _change("data.workers", workers // 2, "workers take cores from the step")


def _loader_changes(run: RunRecord) -> Iterator[Candidate]:
    facts = run.facts
    on_gpu = bool(run.ranks[0].facts.devices)
    workers = facts.setting("workers")
    why = "the step waits for data"
    if on_gpu and facts.images and not facts.kept_on_cpu:
        other_decoder = "workers" if facts.setting("decode") == "gpu" else "gpu"
        yield _change("data.decode", other_decoder, why)
    if (facts.images or on_gpu) and not uses_images_once(run):
        yield _change("data.cache", True, why)
    more_workers = 1 if facts.streaming else min(max(1, 2 * workers), MAX_WORKERS)
    yield _change("data.workers", more_workers, why)
    if workers:
        yield _change("data.prefetch", min(2 * facts.config["data.prefetch"], MAX_PREFETCH), why)


def _switches(run: RunRecord) -> Iterator[str]:
    """The speed-ups that could be on or off for this job, the quickest to try first."""
    facts = run.facts
    rank_facts = run.ranks[0].facts
    if rank_facts.devices and facts.strategy not in ("dp", "fsdp"):
        yield "cuda_graph"
    if rank_facts.devices and rank_facts.convolutions:
        yield "cudnn_benchmark"
    if rank_facts.convolutions and facts.strategy != "fsdp":
        yield "channels_last"
    if facts.strategy != "dp" and (facts.setting("compile") or real_run_seconds(run) > SHORTEST_RUN_TO_COMPILE):
        yield "compile"


def _change(key: str, value: Any, why: str) -> Candidate:
    return Candidate((f"{key}={spell(value)}",), why)
