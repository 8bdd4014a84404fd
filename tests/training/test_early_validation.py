"""One validation batch is tried before training, and leaves no trace."""

import importlib
import itertools
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.reference import SGD
from tests.running import assert_same_weights, train
from trainer.training.undo import Undo

MISHAPS = f"{SGD.replace('toy', 'mishaps')} recipe.samples=120 train.epochs=1 data.workers=0 recipe.record=true"
STATEFUL = """
import numpy as np, torch, toy
CALLS = 0
class Mine(toy.Toy):  # a Recipe
    shared = 0
    def __init__(self):
        self.seen, self.generator = [], np.random.default_rng(0)
    def model(self):
        model = super().model()
        model.register_buffer("total", torch.zeros(()))
        return model
    def loss(self, model, batch):
        return super().loss(model, batch) / (1 + len(self.seen) + CALLS + Mine.shared + self.generator.random())
    def metrics(self, model, batch):
        global CALLS
        CALLS += 1
        Mine.shared += 1
        self.seen.append(1)
        batch[0].mul_(2)
        model.total += 1
        model[0].bias.mul_(0.9)
        return super().metrics(model, batch) | {"drawn": torch.rand(len(batch[0]))}
"""


@pytest.mark.slow
@pytest.mark.parametrize(("place", "ranks", "steps"), [("metrics", 2, 3), ("val", 1, 0)])
def test_a_broken_validation_ends_the_run_at_the_start(place, ranks, steps):
    run = train(f"{MISHAPS} recipe.fails_in={place} recipe.after=0 recipe.rank={ranks - 1}", ranks, check=False)
    assert run.code and run.output.count("KeyError: 'a planted fault'") == 1, run.output
    seen = Path(f"run-seen{ranks - 1}")
    assert len(seen.read_text().splitlines() if seen.exists() else []) == steps


@pytest.mark.slow
def test_metrics_may_rely_on_a_training_step():
    assert train(f"{MISHAPS} recipe.event=needs_a_step").summary["steps"] == 6


@pytest.mark.slow
def test_it_changes_no_result():
    Path("mine.py").write_text(STATEFUL)
    job = f"{SGD} recipe=mine train.epochs=2 recipe.noise=0.1 recipe.dropout=0.2 recipe.batchnorm=true"
    job += " recipe.val_samples=15 data.workers=0"
    tried = train(job)
    plain = train(f"{job} train.early_validation=false", folder="plain")
    assert_same_weights(tried.checkpoint()["model"], plain.checkpoint()["model"], 0)
    for tag in ("val/loss", "val/drawn"):
        assert tried.scalars(tag) == plain.scalars(tag)


def test_it_is_left_out_where_it_cant_be_undone():
    assert not Undo(SimpleNamespace(ramp=itertools.count().__next__)).is_possible


def test_a_package_from_another_environment_is_left_alone(monkeypatch):
    Path("other/site-packages").mkdir(parents=True)
    Path("other/site-packages/borrowed.py").write_text("STREAM = iter(())\ndef function(): pass")
    monkeypatch.syspath_prepend("other/site-packages")
    assert Undo(importlib.import_module("borrowed").function).is_possible


def test_a_table_that_builds_its_items_on_demand_stays_as_it_is():
    class Building(OrderedDict):
        def __getitem__(self, name):
            return super().__getitem__(name)()

    table = Building(empty=list)
    undo = Undo(table)
    table["later"] = set
    undo()
    assert list(table) == ["empty"]
    assert table["empty"] == []
