"""`python -m trainer predict RUN data.path=NEW --to predictions.csv`: one row for each sample, in input order."""

import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.data import IterableDataset

from trainer.checkpoint.evaluated_run import ScoresNewData
from trainer.config.catalog import is_built_in
from trainer.config.compose import as_dict
from trainer.config.schema import Config
from trainer.data.order import derive_seed
from trainer.distributed import agreement
from trainer.distributed.group import Group, join
from trainer.hardware.cpu import limit_threads
from trainer.images.listing import printable
from trainer.messages import UserError, notice
from trainer.paths import refuse_url_to_write
from trainer.plan.cores import budget_cores
from trainer.plan.facts import Workload
from trainer.plan.placement import place
from trainer.recipe import Recipe
from trainer.recipe_hooks import has_hook, overrides
from trainer.step.objective import autocast
from trainer.tools.after_training.destination import check_destination, staging
from trainer.tools.after_training.prediction_table import UNREADABLE, PredictionTable, Row, rows_of, text_cell
from trainer.tools.after_training.samples import Loaded, file_finder, name_within, read_in_turns
from trainer.tools.after_training.trained import Source, Trained, load_config, open_source, rebuild, seed_everything
from trainer.tools.arguments import Parser
from trainer.training.machine import describe_rank, read_machine, with_peers
from trainer.watchdog.watchdog import Watchdog

LARGEST_DEFAULT_BATCH = 256
PROGRESS_SECONDS = 10
MOST_REASONS_SHOWN = 5


class Prediction(NamedTuple):
    """One sample's result: its cells, or the reason why it has none."""

    sample: int
    cells: Row | str


def main(arguments: Sequence[str]) -> int:
    """Run the recipe's `predict` on every sample, and write the results from rank 0."""
    options = _parse(arguments)
    source = open_source(options.source, options.overrides, options.ema)
    config, recipe_class = load_config(source)
    machine = read_machine()
    placement = place(config, machine)
    device = torch.device("cpu")
    if placement.devices:
        device = torch.device("cuda", placement.devices[0])
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # Its results depend visibly on the card.
    this_rank = describe_rank(machine, placement.devices)

    with ExitStack() as stack:
        watchdog = stack.enter_context(Watchdog(config.watchdog, machine.launch))
        group = stack.enter_context(join(machine.launch, placement.strategy.value, device, watchdog))
        if group.rank == 0:
            _check_destination(options.to, config, options.overwrite)
        agreement.compare_config(as_dict(config), group)
        machine = with_peers(machine, group.gather(this_rank))
        cores = budget_cores(config, machine, placement.devices, Workload(), "cpu")
        limit_threads(cores.threads.value)
        trained = rebuild(source, config, recipe_class, True, group, device, stack)
        _check_recipe(trained.recipe)
        _check_samples(trained, group)
        group.copy_from_first([*trained.model.parameters(), *trained.model.buffers()])

        batch_size = group.broadcast(options.batch_size or _default_batch_size(trained.recipe, source))
        batches = read_in_turns(trained.val, trained.collator, batch_size, config.seed, group, cores.workers.value)
        predictions = _predict_in_order(trained, batches, config.seed, group, watchdog.beat)
        if group.rank == 0:
            table = _write(predictions, trained, options.to, options.overwrite)
            _report(table, source, options.to)
        else:
            for _ in predictions:
                pass
    return 0


def _parse(arguments: Sequence[str]) -> Namespace:
    parser = Parser("python -m trainer predict", description="Write a run's prediction for each sample to a CSV file.")
    parser.add_argument("source", metavar="RUN_DIR|CHECKPOINT", help="a run folder stands for its best.pt")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="changes to its config, such as data.path")
    parser.add_argument("--to", default="predictions.csv", metavar="FILE.csv", help="by default predictions.csv")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    parser.add_argument("--ema", action="store_true", help="use the moving average of the weights")
    parser.add_argument("--batch-size", type=int, metavar="N", help="the samples that a rank predicts at once")
    options = parser.parse_intermixed_args(arguments)
    if options.batch_size is not None and options.batch_size < 1:
        parser.error("--batch-size must be at least 1")
    refuse_url_to_write(options.to, "--to")
    options.to = Path(options.to).expanduser()
    if options.to.suffix.lower() != ".csv":
        parser.error(f"--to {options.to} must end in .csv")
    return options


def _check_destination(path: Path, config: Config, overwrite: bool) -> None:
    data = os.path.expanduser(config.data.path or "")
    if path.exists() and os.path.exists(data) and path.samefile(data):
        raise UserError(f"--to {path} is the data itself. Give another name.")
    check_destination(path, overwrite)


def _check_recipe(recipe: Recipe) -> None:
    name = type(recipe).__name__
    if not has_hook(recipe, "predict", "model", "batch"):
        cure = " Give its present `predict` another name." if overrides(recipe, "predict") else ""
        if is_built_in(type(recipe)):
            raise UserError(f"The recipe {name} has no predictions. Use `export`, and run the model yourself.")
        raise UserError(
            f"The recipe {name} needs a method `def predict(self, model, batch)` that returns "
            f"{{name: one value a sample}}.{cure}"
        )
    for owner in type(recipe).__mro__:
        if "predict" in vars(owner):
            return
        if "metrics" in vars(owner):
            notice(f"WARNING: {name} has its own metrics, but inherits predict. Check that it suits your model.")


def _check_samples(trained: Trained, group: Group) -> None:
    """Say what is predicted, and refuse what would leave samples out."""
    samples = trained.val
    data = trained.recipe.config.data
    is_stream = isinstance(samples, IterableDataset)
    if samples is None:
        raise UserError('There is nothing to predict. Have the recipe\'s dataset("val") return the samples.')
    if is_stream and data.stream == "sharded" and group.size > 1:
        raise UserError("A stream that divides itself among the ranks has no one order. Predict in one process.")
    agreement.compare_data(samples, "new", group)
    count = f"{len(samples):,} " if isinstance(samples, Sized) and not is_stream else ""
    origin = data.path or "the default data"
    if not isinstance(trained.recipe, ScoresNewData):
        origin = f'the recipe\'s dataset("val"), for {origin}'
    notice(f"Predicting the {count}samples of {origin}.")


def _default_batch_size(recipe: Recipe, source: Source) -> int:
    """It mustn't depend on the number of ranks, or the results could."""
    if overrides(recipe, "collate"):
        notice(
            "Predicting one sample at a time, since the recipe's collate might sort or drop samples. "
            "If it keeps them in order, --batch-size=32 is faster."
        )
        return 1
    train = recipe.config.train
    step = train.batch_per_device or source.checkpoint["batch_size"]
    micro_batches = 1 if train.accumulate == "auto" else train.accumulate
    return max(1, min(step // micro_batches, LARGEST_DEFAULT_BATCH))


def _predict_in_order(
    trained: Trained, batches: Iterator[Loaded | None], seed: int, group: Group, beat: Callable[[], None]
) -> Iterator[Prediction]:
    """The predictions of all ranks. They exchange them after each batch, so that memory needn't hold them all."""
    for loaded in batches:
        own = [] if loaded is None else _predict(trained, loaded, seed)
        for predictions in group.gather(own):
            yield from predictions
        beat()


def _predict(trained: Trained, loaded: Loaded, seed: int) -> list[Prediction]:
    readable = [index for index in loaded.indices if index not in loaded.unreadable]
    results: dict[int, Row | str] = dict(loaded.unreadable)
    if readable:
        seed_everything(derive_seed(seed, "predict", readable[0]))  # A model that samples does so alike on any rank.
        try:
            (part,) = trained.collator.move(loaded.batch)
            with torch.no_grad(), autocast(trained.device, trained.recipe.config.speed.precision):
                outputs = trained.recipe.predict(trained.model, part.data)
        except torch.OutOfMemoryError:
            raise UserError(f"Memory ran out for a batch of {len(readable)}. Give a smaller --batch-size.") from None
        results.update(zip(readable, rows_of(outputs, len(readable)), strict=True))
    return [Prediction(index, results[index]) for index in loaded.indices]


def _write(predictions: Iterator[Prediction], trained: Trained, path: Path, overwrite: bool) -> PredictionTable:
    find_file = file_finder(trained.val)
    shorten = name_within(trained.recipe.config.data.path)
    shown_at = time.monotonic()
    with (
        staging(path, overwrite) as staged,
        staged.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        table = PredictionTable(file, may_be_unreadable=bool(find_file) or trained.collator.own_collate)
        for index, cells in predictions:
            name = {"file": text_cell(shorten(find_file(index)))} if find_file else {"index": str(index)}
            if isinstance(cells, str):
                table.add_unreadable(name, cells)
            else:
                table.add(name | cells)
            if time.monotonic() - shown_at > PROGRESS_SECONDS:
                print(f"{index + 1:,} samples done", flush=True)
                shown_at = time.monotonic()
        if table.unreadable and not table.predicted:
            raise UserError(f"No sample could be read. The first: {printable(table.unreadable[0])}")
        if not table.predicted:
            raise UserError('There is nothing to predict: the recipe\'s dataset("val") is empty. Check data.path.')
    return table


def _report(table: PredictionTable, source: Source, path: Path) -> None:
    for reason in table.unreadable[:MOST_REASONS_SHOWN]:
        notice(printable(reason))
    if table.unreadable:
        notice(
            f"WARNING: {len(table.unreadable):,} sample(s) couldn't be read. Their rows have no prediction, "
            f"and the column '{UNREADABLE}' says why."
        )
    print(f"Wrote {table.predicted:,} predictions of {source}, to {path}.")
