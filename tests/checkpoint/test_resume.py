import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.reference import SGD, plain_loop
from tests.running import assert_same_weights, train
from tests.starting import Forked, wait_for
from trainer.checkpoint import resume
from trainer.config.schema import Config

pytestmark = pytest.mark.slow

NOISY = (
    f"{SGD} optim.name=adam optim.lr=0.01 recipe.noise=0.3 recipe.dropout=0.2 recipe.batchnorm=true log.every_steps=1"
)


def test_a_resumed_run_is_bit_identical_and_its_curves_dont_double_back():
    whole = train(f"{NOISY} train.max_steps=11", folder="whole")
    train(f"{NOISY} train.max_steps=7 checkpoint.every_steps=4")
    Path("run/checkpoints/last.pt").write_bytes(Path("run/checkpoints/last.pt").read_bytes()[:-500])
    resumed = train(f"{NOISY} train.max_steps=11 data.workers=1 speed.threads={torch.get_num_threads()}")
    assert "last.pt is damaged" in resumed.output and "at step 4" in resumed.output
    assert_same_weights(resumed.checkpoint()["model"], whole.checkpoint()["model"], 0)
    assert resumed.scalars("train/loss") == whole.scalars("train/loss")


COUNTING = """
import numpy as np, torch, toy
class Counting(torch.optim.SGD):
    calls = 0
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["built_with"] += 1
            group["added"] = group.get("added", 0) + 1
            for parameter in group["params"]:
                parameter.grad /= group["built_with"] + group["added"] + self.calls
        super().step()
    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.calls = state["calls"]
class Mine(toy.Toy):  # a Recipe
    def optimizer(self, model):
        groups = [{"params": part.parameters(), "built_with": 0} for part in (model[0], model[4])]
        return Counting(groups, lr=np.float64(0.1), weight_decay=self.config.optim.weight_decay)
"""


def test_an_optimizers_own_counters_go_on_and_its_settings_are_this_runs():
    Path("mine.py").write_text(COUNTING)
    whole = train(f"{SGD} recipe=mine train.max_steps=7", folder="whole")
    for steps in (2, 5, 7):
        resumed = train(f"{SGD} recipe=mine train.max_steps={steps}")
    assert_same_weights(resumed.checkpoint()["model"], whole.checkpoint()["model"], 0)

    stored = resumed.checkpoint()
    del stored["optimizers"][0]["changed_keys"]  # Format 1 allows that.
    torch.save(stored, "run/checkpoints/last.pt")
    changed = train(f"{SGD} recipe=mine train.max_steps=8 optim.weight_decay=0.5")
    groups = changed.checkpoint()["optimizers"][0]["param_groups"]
    assert [(group["added"], group["weight_decay"]) for group in groups] == [(8, 0.5)] * 2


def test_sigterm_saves_and_another_rank_count_goes_on():
    endless = f"{SGD} train.epochs=99999 data.workers=1 recipe.record=true run.dir=run"
    job = Forked(endless.split(), "log", {}, Path.cwd(), ranks=2)
    try:
        wait_for(Path("run-seen1").exists)
        assert "in use by another job" in train(SGD, check=False).error()
        job.send_signal(signal.SIGTERM)
        job.wait(40)
    finally:
        job.send_signal(signal.SIGKILL)
    step = torch.load("run/checkpoints/last.pt")["step"]
    assert f"Saved at step {step}" in Path("log").read_text()
    assert train(f"{SGD} train.max_steps={step + 2}").summary["steps"] == step + 2


def test_a_run_saved_on_two_ranks_goes_on_with_one_and_with_three():
    def seen(folder):
        lines = [path.read_text().splitlines() for path in Path().glob(f"{folder}-seen*")]
        return [[int(number) for line in step for number in line.split()[1:]] for step in zip(*lines, strict=True)]

    train(f"{SGD} recipe.record=true train.max_steps=4", ranks=2)
    for ranks in (1, 3):
        shutil.copytree("run", folder := f"on{ranks}")
        resumed = train(f"{SGD} recipe.record=true train.max_steps=9", ranks, folder)
        assert_same_weights(resumed.checkpoint()["model"], plain_loop(9)[0])
        numbers = [number for step in seen("run") + seen(folder) for number in step]
        assert [sorted(numbers[start : start + 60]) for start in range(0, len(numbers), 60)] == [list(range(60))] * 3


def test_a_worse_model_after_a_restart_leaves_best_alone():
    best = train(f"{SGD} train.epochs=3").checkpoint("best")
    resumed = train(f"{SGD} train.epochs=4 optim.lr=3")
    assert "optim.lr=3.0 (was 0.1)" in resumed.output and resumed.summary["metrics"]["loss"] > best["metrics"]["loss"]
    assert_same_weights(resumed.checkpoint("best")["model"], best["model"], 0)


def test_the_best_of_another_node_keeps_its_own_step():
    newest = {"step": 9, "best_score": 0.5, "best_step": 8}
    ranks = SimpleNamespace(rank=0, gather=lambda own: [own, (4, 0.9, 3)], broadcast=lambda value, source: value)
    checkpoint = resume._newest_of_all_nodes(newest, Path("run"), Config(), ranks)
    assert checkpoint == {"step": 9, "best_score": 0.9, "best_step": 3}


def test_a_finished_run_changes_nothing_and_conflicts_are_refused():
    def files():
        return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    train(f"{SGD} train.epochs=1")
    before = files()
    assert "already finished" in train(f"{SGD} train.epochs=1").output
    for change, message in [
        ("seed=1", "Set seed=0"),
        ("train.batch_size=10", "batch_size=20"),
        ("recipe=convs", "recipe=toy"),
    ]:
        assert message in train(f"{SGD} {change}", check=False).error()
    assert files() == before


def test_a_resume_that_is_refused_for_its_model_leaves_the_reports():
    def reports():
        return [Path("run", name).read_bytes() for name in ("summary.json", "records.json", "report.html")]

    train(f"{SGD} train.epochs=1")
    before = reports()
    checkpoint = torch.load("run/checkpoints/last.pt")
    checkpoint["model"].popitem()
    torch.save(checkpoint, "run/checkpoints/last.pt")
    assert "doesn't fit this model" in train(f"{SGD} train.epochs=2", check=False).error()
    assert reports() == before


def test_a_diverged_run_names_the_step_and_keeps_its_checkpoint():
    train(f"{SGD} train.max_steps=3")
    assert "wasn't finite at step" in train(f"{SGD} train.max_steps=99 optim.lr=1e30", check=False).error()
    assert torch.load("run/checkpoints/last.pt")["step"] == 3


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["speed.cuda_graph=true", "speed.precision=fp16", "speed.compile=true"])
def test_a_gpu_run_resumes_on_the_gpu_and_on_the_cpu(how):
    model = "recipe.tensors=true recipe.batchnorm=false"
    settings = f"{NOISY} {model} {how}"
    whole = train(f"{settings} train.max_steps=40", folder="whole")
    train(f"{settings} train.max_steps=20")
    assert_same_weights(
        train(f"{settings} train.max_steps=40").checkpoint()["model"], whole.checkpoint()["model"], 1e-4
    )
    assert train(f"{NOISY} {model} train.max_steps=45", env={"CUDA_VISIBLE_DEVICES": ""}).summary["steps"] == 45
