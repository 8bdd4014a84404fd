"""`python -m trainer evaluate RUN_DIR|CHECKPOINT [key=value ...]`: scores saved weights, without training."""

import json
from argparse import Namespace
from collections.abc import Sequence, Sized
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from torch import nn

from trainer.checkpoint.evaluated_run import ScoresNewData, StoredRun, evaluating_run
from trainer.checkpoint.reader import find_checkpoint, load_checkpoint
from trainer.checkpoint.recipe_state import restore_recipe_state
from trainer.checkpoint.resume import changed_metadata
from trainer.checkpoint.state import load_weights
from trainer.config import compose
from trainer.config.overrides import keys_of
from trainer.data.batches import Batch, divide
from trainer.data.order import seed_validation
from trainer.data.plain_objects import PlainObjects
from trainer.hardware.launch import read_launch
from trainer.messages import UserError, notice
from trainer.paths import refuse_url_to_read
from trainer.step.moving_average import MovingAverage
from trainer.tools.arguments import Parser
from trainer.tools.portable_config import portable_config
from trainer.training.job import Job, prepare
from trainer.training.validation import Validation


def main(arguments: Sequence[str]) -> int:
    """Validate a checkpoint with its own config, changed by any overrides, and print the metrics."""
    options = _parse(arguments)
    refuse_url_to_read(options.source)
    path = find_checkpoint(Path(options.source))
    checkpoint = load_checkpoint(path)
    overridden_keys = keys_of(options.overrides)
    saved = portable_config(checkpoint, overridden_keys)
    config, recipe = compose.load(options.overrides, saved)
    if config.strategy == "fsdp":
        raise UserError(
            "evaluate puts the whole model on each device, whatever it was trained with. Drop strategy=fsdp."
        )
    validation_seed = config.seed
    if config.seed != saved["seed"]:
        # A recipe may choose its held-out samples by the seed, and another choice would be of training samples.
        notice(f"The data is split by the run's seed={saved['seed']}. seed={config.seed} only seeds the validation.")
        config = compose.replace(config, {"seed": saved["seed"]})
    is_new_data = _is_other_path(config.data.path, saved["data"]["path"])
    stored = StoredRun(checkpoint, is_new_data, overridden_keys)

    with ExitStack() as stack:
        stack.enter_context(evaluating_run(recipe, stored))
        job = prepare(config, recipe, stack)
        metrics = _validate(job, stored, validation_seed, stack)
    if read_launch().rank == 0:
        pairs = "  ".join(f"{name} {value:.6g}" for name, value in metrics.items())
        print(json.dumps(metrics) if options.json else f"{path}, step {checkpoint['step']:,}: {pairs}")
    return 0


def _parse(arguments: Sequence[str]) -> Namespace:
    parser = Parser("python -m trainer evaluate", description="Validate a checkpoint. Nothing is trained or written.")
    parser.add_argument("source", metavar="RUN_DIR|CHECKPOINT", help="a run folder stands for its best.pt")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="changes to its config, such as data.path")
    parser.add_argument("--json", action="store_true", help="end with the metrics as one line of JSON")
    return parser.parse_intermixed_args(arguments)


def _validate(job: Job, stored: StoredRun, seed: int, stack: ExitStack) -> dict[str, float]:
    """The metrics of the checkpoint's weights on the job's validation data. `stack` closes the loader."""
    differing_entry = changed_metadata(stored.checkpoint, job.identity)
    if differing_entry:
        raise UserError(
            f"The data's '{differing_entry}' differ from the checkpoint's. Use a data.path with the same ones."
        )
    feed = job.inputs.validation_feed(job.plan, 1)
    if feed is None:
        raise UserError('There is no validation data: the recipe\'s dataset("val") gives none.')
    stack.enter_context(closing(feed))
    _say_what_is_scored(job, stored)
    models = _load_models(job.model, stored.checkpoint)
    restore_recipe_state(job.recipe, stored.checkpoint)
    seed_validation(seed, job.group.rank, job.plan.placement.devices)
    precision = job.plan.speed.precision.value
    validation = Validation(job.recipe, feed, job.group, job.device, precision, job.inputs.ranks_take_turns)
    parts = job.plan.batching.accumulate.value
    plain_objects = PlainObjects()

    def split(batch: Batch) -> Batch:
        return divide(plain_objects.place(batch), parts)

    return validation(models, job.watchdog.beat, split, plain_objects.recover) or {}


def _load_models(model: nn.Module, checkpoint: dict[str, Any]) -> dict[str, nn.Module]:
    """The trained model, and its moving average if the run kept one, by the prefix of their metrics' names."""
    average = MovingAverage(model, 1).model if "ema" in checkpoint else None
    load_weights(model, checkpoint["model"])
    if average is None:
        return {"": model}
    load_weights(average, checkpoint["ema"])
    return {"": model, "ema_": average}


def _is_other_path(path: str | None, trained_on: str | None) -> bool:
    if path is None or trained_on is None:
        return path != trained_on
    return Path(path).expanduser().resolve() != Path(trained_on).expanduser().resolve()


def _say_what_is_scored(job: Job, stored: StoredRun) -> None:
    """Name the samples, and warn if the run may have trained on some of them."""
    count = f"{len(job.inputs.val):,} " if isinstance(job.inputs.val, Sized) else ""
    path = job.recipe.config.data.path or "the default data"
    if stored.new_data:
        kind = "samples" if isinstance(job.recipe, ScoresNewData) else "validation samples"
        notice(f"Scoring {count}{kind} of {path}. If the run trained on some of them, the score is too good.")
        return
    notice(f"Scoring the run's {count}validation samples.")
    before = stored.checkpoint["samples"]
    now = job.identity["samples"]
    if before != now and not isinstance(job.recipe, ScoresNewData):
        notice(
            f"The training set had {before} samples and now has {now}. "
            "If validation is held out from the same data, it may now include samples that the run trained on."
        )
