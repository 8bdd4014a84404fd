import dataclasses
import json
import signal
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.records import rank, run
from tests.running import Result, command, train
from tests.starting import Forked, wait_for
from trainer import UserError
from trainer.config.compose import load
from trainer.monitor.reports.stored import read_records, write_records
from trainer.tools.scale.command import _curve_of
from trainer.tools.scale.curve import make_curve
from trainer.tools.scale.rehearsal import Rehearsals
from trainer.tools.scale.report import curve_html, read_curve, write_curve
from trainer.tools.scale.setups import plan_setups
from trainer.tools.scale.survey import Survey
from trainer.tools.scale.tables import remarks
from trainer.tools.scale.what_if import check_prediction
from trainer.tools.trials.children import is_alive
from trainer.tools.trials.runner import TrialRunner

QUICK = ["recipe=unruly", "train.batch_size=20", "trial.seconds=0.3", "scale.repeats=1", "scale.extra_rounds=0"]


def job(rate, ranks=1, batch=256, shares=None, nodes=1, late=None, **facts):
    """`shares` and `late` are by rank, or else the same for all."""
    records = []
    for number in range(ranks):
        own = shares[number] if isinstance(shares, list) else shares
        record = rank(number, own, local_ranks=ranks // nodes, host=f"node{number * nodes // ranks}")
        record.measured.steps = round(100 * rate / batch)
        record.measured.samples = record.measured.steps * batch // ranks
        record.measured.counts = {"late_compute": 100 * late[number]} if late else {}
        records.append(record)
    return run(*records, config={"train.batch_size": batch}, steps_per_epoch=100, **facts)


def test_a_point_has_its_median_spread_and_epoch_time():
    point = make_curve([job(2560), job(4096, 2), job(5120, 2), job(4608, 2)]).points[1]
    assert "differ by 25%" in remarks(make_curve([job(2560), job(4096, 2), job(5120, 2), job(5000, 2)]))[0]
    assert sorted(point.repeats) == pytest.approx([4096, 4608, 5120])
    assert (point.speedup, point.efficiency, point.epoch_seconds) == pytest.approx((1.8, 0.9, 25600 / 4608))


@given(st.lists(st.floats(0, 0.2), min_size=6, max_size=6), st.integers(300, 30_000))
def test_the_lost_shares_sum_to_the_loss(shares, rate):
    one = job(2560, shares=dict(zip(("data", "rest"), shares, strict=False)))
    four = job(rate, 4, shares=dict(zip(("data", "transfer", "waiting", "rest"), shares[2:], strict=True)))
    point = make_curve([four, one]).points[1]
    assert sum(point.lost.values()) == pytest.approx(1 - point.efficiency)


@pytest.mark.parametrize(
    ("two", "reason", "lost", "advice"),
    [
        (job(2560, 2, shares=[{"waiting": 0.5}, {}], late=[0, 0.5]), "waiting", 0.5, 1),
        (job(1024, 2, shares={"transfer": 0.8}), "communication", 0.8, 1),
        (job(3584, 2, shares={"data": 0.3}), "data", 0.3, 2),
        (job(3584, 2), "compute", 0.3, 2),
    ],
)
def test_the_right_reason_comes_first(two, reason, lost, advice):
    curve = make_curve([job(2560), two])
    assert next(iter(curve.points[1].lost.items())) == (reason, pytest.approx(lost))
    assert curve.recommendation.world_size == advice


def test_a_model_that_needs_fsdp_is_advised_so_and_not_projected_as_ddp():
    curve = make_curve([job(2560, 2, strategy="fsdp"), job(4864, 4, strategy="fsdp")])
    assert curve.recommendation.command == "torchrun --nproc-per-node=4 -m trainer recipe=resnet50 strategy=fsdp"
    assert not curve.projections


def test_the_advice_keeps_the_global_batch_and_stops_where_devices_stop_paying():
    curve = make_curve([job(2560), job(4864, 2), job(5120, 4), job(10_240, 4, batch=1024), job(9000, 4, batch=300)])
    assert [point.batch for point in curve.points] == ["global", "global", "global", "per_device"]
    assert curve.recommendation.command == "torchrun --nproc-per-node=2 -m trainer recipe=resnet50"
    assert any("left out" in note for note in curve.notes)
    weak = make_curve([job(2560), job(10_240, 4, batch=1024)]).recommendation
    assert weak.command.endswith("train.batch_size=1024") and "changes training results" in weak.text


def test_the_advice_puts_a_slow_loader_before_more_devices():
    starved = make_curve([job(2560, shares={"data": 0.4}), job(4864, 2, shares={"data": 0.4})])
    assert "already waits 40% of the time for data: run `tune` first" in starved.recommendation.text


def test_the_advice_pins_a_batch_that_a_file_would_let_grow():
    curve = make_curve([job(2560), job(4864, 2)], arguments=["--config=mine.yaml"], batch_grows=True)
    assert curve.recommendation.command.endswith("mine.yaml train.batch_size=256 train.batch_per_device=null")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file_has", "rates", "advice"),
    [
        ("fsdp", [2560, 4864, 4096], "--nproc-per-node=2 -m trainer --config=mine.yaml recipe=toy strategy=ddp"),
        ("fsdp", [2560, 2560, 2560], "-m trainer --config=mine.yaml recipe=toy strategy=single"),
        ("single", [2560, 4864], "--nproc-per-node=2 -m trainer --config=mine.yaml recipe=toy strategy=ddp"),
        ("auto", [2560, 4864], "--nproc-per-node=2 -m trainer --config=mine.yaml recipe=toy"),
    ],
)
def test_the_advice_overrides_the_strategy_of_a_file(file_has, rates, advice):
    config = load(["recipe=toy", f"strategy={file_has}"])[0]
    setups = plan_setups(config, gpus=0)
    for setup, rate in zip(setups, rates, strict=True):
        setup.runs.append(job(rate, setup.devices, strategy=setup.strategy))
    runner = TrialRunner(config, 0, ["--config=mine.yaml", "recipe=toy"], Path("run"), 60)
    survey = Survey(config.scale, runner, setups, gpus=0)
    curve = _curve_of(survey, Rehearsals(config, runner), setups, config, runner.arguments)
    assert curve.recommendation.command == f"torchrun {advice}"


def test_a_what_if_run_can_contradict_the_time_breakdown():
    two = [job(2560, 2, shares={"transfer": 0.5})]
    assert check_prediction("no_exchange", "", two, 5000).agrees
    assert not check_prediction("no_exchange", "", two, 3000).agrees
    assert not check_prediction("loader_alone", "", two, 1500).agrees


@pytest.mark.slow
def test_every_device_count_and_strategy_is_planned():
    def labels(gpus, *overrides):
        return [setup.label for setup in plan_setups(load(["recipe=toy", *overrides])[0], gpus)]

    several = [f"{strategy} x {n}, batch 64" for n in (2, 4, 6) for strategy in ("ddp", "dp")]
    assert labels(6) == ["single x 1, batch 64", "ddp x 1, batch 64", *several]
    assert labels(0, "scale.batch=both") == ["single x 1, batch 64", "ddp x 2, batch 64", "ddp x 2, batch 128"]
    assert labels(1, "train.batch_per_device=8") == ["single x 1, batch 8", "ddp x 1, batch 8"]
    with pytest.raises(UserError, match="needs more than this host's 2 GPU"):
        labels(2, "scale.world_sizes=[1,4]")


def test_a_curve_is_stored_whole_and_its_projections_are_labelled():
    curve = dataclasses.replace(make_curve([job(2560), job(4608, 2)]), name="<b>")
    write_curve(Path(), curve)
    assert read_curve(Path()) == curve
    page = curve_html(curve)
    assert "<b><" not in page and page.count("Projected, not measured") == 3
    assert "<circle" not in page.rpartition("<svg")[2]
    board = Result(0, "", Path("curves"))
    assert board.scalars("scaling/samples_per_second", "ideal") == [(1, 2560), (2, 5120)]
    assert board.scalars("scaling/efficiency", "ddp, fixed global batch") == [(1, 1), (2, pytest.approx(0.9))]


@pytest.mark.slow
def test_report_draws_the_curve_of_runs_made_by_hand():
    for name, record in {"a": job(2560), "b": job(30_720, 16, nodes=2)}.items():
        Path(name).mkdir()
        write_records(Path(name), record)
    output = command(["report", "a", "b"]).output
    assert "ddp x 16 on 2 nodes" in output and "--nproc-per-node=8 --nnodes=2" in output
    assert json.loads(Path("a/scale/scale.json").read_text())["points"][1]["efficiency"] == pytest.approx(0.75)
    assert "| 75% |" in command(["report", "a/scale", "--markdown"]).output


@pytest.mark.slow
def test_scale_measures_real_ranks_and_survives_a_point_that_crashes():
    faulty = ["recipe.fault=crash", "recipe.rank=2", "recipe.at=2", "scale.world_sizes=[2,3]", "scale.what_if=false"]
    result = command(["scale", *QUICK, *faulty, "run.dir=run"])
    curve = json.loads(Path("run/scale.json").read_text())
    assert [(point["strategy"], point["world_size"]) for point in curve["points"]] == [("single", 1), ("ddp", 2)]
    assert "ddp x 3, batch 20 failed: KeyError: 'a planted fault'" in curve["notes"][0]
    answer = " ".join(curve["recommendation"]["text"].split()[:3])  # Beside other tests it may be inconclusive.
    assert result.output.index(answer) < result.output.index("speed-up")
    assert curve["projections"][0]["link"]["name"] == "this host's link"
    assert Path("run/report.html").exists() and not list(Path("run").rglob("*.pt"))


@pytest.mark.slow
@pytest.mark.gpu
def test_scale_runs_its_trials_on_the_gpu():
    command(["scale", *QUICK, "scale.world_sizes=[1]", "scale.what_if=false", "run.dir=run"])
    curve = json.loads(Path("run/scale.json").read_text())
    assert [point["strategy"] for point in curve["points"]] == ["single", "ddp"] and "CPU" not in curve["hardware"]


@pytest.mark.slow
def test_a_trials_rank_may_still_open_a_gpu():
    Path("forked.py").write_text("""
import os, torch
from toy import Toy  # a Recipe
assert not torch.cuda._is_in_bad_fork() and "PYTORCH_NVML_BASED_CUDA_CHECK" not in os.environ
""")
    command(["scale", *QUICK, "recipe=forked", "scale.world_sizes=[1]", "scale.what_if=false", "run.dir=run"])
    assert read_records(Path("run/trials/001")).samples_per_second > 0
    if not torch.cuda.is_available():  # A projection of CPU ranks needs it, even from one.
        assert read_curve(Path("run")).projections[0].link.name == "this host's link"


@pytest.mark.slow
@pytest.mark.parametrize(("what_if", "batches"), [("repeated_batch", 1), ("loader_alone", 0)])
def test_a_trial_leaves_out_what_it_is_told_to(what_if, batches):
    summary = train(
        f"recipe=toy recipe.record=true train.max_steps=2 train.batch_size=20 trial.seconds=0.3 trial.what_if={what_if}"
    ).summary
    assert summary["measured_steps"] >= 4
    assert (
        len(set(Path("run-seen0").read_text().splitlines()) if batches else list(Path().glob("run-seen*"))) == batches
    )


@pytest.mark.slow
def test_a_trial_fills_the_cache_before_it_is_timed():
    Path("counted.py").write_text("""
from trainer.images.cache import HostCache
from trainer.recipes.image_classification import ImageClassification  # a Recipe
from trainer.training.trial import TrialFeed
kept, put, timed = set(), HostCache.put, TrialFeed._timed
HostCache.put = lambda self, index, pixels: (kept.add(index), put(self, index, pixels))
TrialFeed._timed = lambda *arguments: (print(len(kept), "are cached"), timed(*arguments))[1]
""")
    job = "recipe=counted recipe.arch=squeezenet1_1 recipe.image_size=32 train.batch_size=4 train.epochs=2"
    assert "320 are cached" in train(f"{job} data.workers=0 data.cache=true trial.seconds=0.3").output


@pytest.mark.slow
def test_a_real_run_is_safe_from_trials():
    train("recipe=toy train.batch_size=20 train.epochs=1")
    assert "would spoil a real run" in train("recipe=toy trial.what_if=no_exchange", check=False).error()
    assert "a trial would replace" in train("recipe=toy train.batch_size=20 trial.seconds=1", check=False).error()
    assert "holds a training run" in command(["scale", "recipe=toy", "run.dir=run"], check=False).error()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_tool_leaves_no_process(number, workdir):
    arguments = ["scale", *QUICK, "recipe.fault=hang", "recipe.record=true", "data.workers=1", f"run.dir={workdir}/run"]
    tool = Forked(arguments, "log", {}, workdir)
    wait_for(Path("run/trials/001-seen0").exists)
    descendants = psutil.Process(tool.pid).children(recursive=True)
    assert len(descendants) >= 3  # torchrun, the rank and its worker
    tool.send_signal(number)
    assert tool.wait(20) == (130 if number == signal.SIGINT else -9)
    wait_for(lambda: not any(map(is_alive, descendants)), 5)


@pytest.mark.slow
def test_the_budget_ends_a_trial_that_hangs():
    error = command(["scale", *QUICK, "recipe.fault=hang", "scale.budget_seconds=2"], check=False).error()
    assert "no result within 2 s" in error and "budget_seconds" in error
