"""records.json: all that a report is made from. It is rewritten as the run goes, so a killed run has one too."""

import dataclasses
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainer.files import write_json
from trainer.messages import UserError
from trainer.monitor.measure.records import RankFacts, RankRecord, RunFacts, RunRecord, Tally
from trainer.plan.facts import Basis

FORMAT = 1


def write_records(folder: Path, run: RunRecord) -> None:
    """Replace the folder's records.json in one move, so that a reader never finds half of it."""
    write_json(folder / "records.json", {"format": FORMAT, **dataclasses.asdict(run)})


def read_records(folder: Path) -> RunRecord:
    """The record of the run in `folder`. A missing or damaged file, or one of a later release, is a UserError."""
    path = folder / "records.json"
    if not path.is_file():
        runs_inside = sorted(folder.glob("*/records.json")) or sorted(folder.glob("*/*/records.json"))
        if runs_inside:
            hint = f"Did you mean {runs_inside[-1].parent}?"
        else:
            hint = "Give the folder that the run printed at its start."
        raise UserError(f"{folder} isn't a run folder: it has no records.json. {hint}")
    with reading_json(path, FORMAT) as stored:
        # JSON has no NaN, so it was stored as null.
        stored["metrics"] = {name: math.nan if value is None else value for name, value in stored["metrics"].items()}
        if stored.get("best") and stored["best"]["score"] is None:  # So was infinity, and a NaN is never the best.
            stored["best"]["score"] = math.inf
        stored["ranks"] = [_rank(rank) for rank in stored["ranks"]]
        for setting in stored["facts"]["settings"].values():
            setting.setdefault("basis", _first_releases_basis(setting["reason"]).value)
        stored["facts"] = RunFacts(**stored["facts"])
        return RunRecord(**stored)


@contextmanager
def reading_json(path: Path, newest_format: int) -> Iterator[Any]:
    """Yield the content of one of the trainer's JSON files, without its "format" key.

    Build the records inside the `with` block: a missing key or a wrong type there is reported as a damaged file.
    """
    try:
        stored = json.loads(path.read_bytes())
        version = stored.pop("format")
        if version > newest_format:
            raise UserError(
                f"{path} has format {version}, and this release reads up to {newest_format}. Upgrade the trainer."
            )
        yield stored
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy, or run the job again.") from None


def _first_releases_basis(reason: str) -> Basis:
    """The first release stored a setting's reason alone, in these words."""
    if reason.startswith(("capture isn't safe", "capture failed")):
        return Basis.UNSAFE
    if reason.startswith("a graph couldn't hide"):
        return Basis.EXCHANGE
    return Basis.USER if reason == "set in the config" else Basis.AUTO


def _rank(stored: dict[str, Any]) -> RankRecord:
    return RankRecord(
        rank=stored["rank"],
        facts=RankFacts(**stored["facts"]),
        measured=Tally(**stored["measured"]),
        warmup=Tally(**stored["warmup"]),
        history=stored.get("history", []),
        memory=stored.get("memory", {}),
    )
