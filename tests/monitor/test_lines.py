"""The line that a finding names, the gain that it promises, and how its fix is worded."""

import json
import time
from string import Formatter

import pytest
import torch

from tests.records import rank, run
from trainer import Monitor
from trainer.monitor.diagnose.rules import diagnose
from trainer.monitor.diagnose.wording import FIXES
from trainer.monitor.measure.records import FRAMEWORKS, Stack
from trainer.monitor.reports.document import finding_outlook

ON_CPU = {"devices": [], "capability": None}
BUSY = {"worker_cores": 3.0, "gpu_util": 0.59}
FLOAT32 = {"flops_per_sample": {"float32": 10e9}}


def sampled(record, *stacks):
    """Each stack is (phase, its line numbers from the innermost, seconds) and maybe a callee. A sample is a second."""
    for phase, numbers, seconds, *callee in stacks:
        lines = tuple(f"train.py:{number}" for number in numbers)
        record.measured.stacks[Stack(phase, "".join(callee), lines).key] = [seconds, seconds]
        record.measured.sources |= dict.fromkeys(lines, "work()")
    return record


def script(*ranks, **facts):
    record = run(*ranks, **facts)
    record.facts.config = {}
    return record


@pytest.mark.parametrize(
    ("stacks", "line"),
    [
        ([("load", [7, 20], 270), ("load", [21], 30)], "train.py:7"),
        ([("load", [7, 20], 140), ("load", [8, 20], 130), ("load", [21], 30)], "train.py:20"),  # a slow function
        ([("load", [20], 150), ("load", [21], 150)], None),
        ([("load", [20], 4)], None),
    ],
)
def test_the_loaders_line_is_the_innermost_that_surely_holds_most(stacks, line):
    (finding,) = diagnose(script(sampled(rank(0, {"data": 0.41}, BUSY), *stacks)))
    assert finding.line == line and ("train.py" in finding.evidence) == bool(line)


def test_a_data_set_of_a_library_has_no_line_but_its_slow_transform_is_named():
    loading = [("load", [], 210, "GaussianBlur.forward"), ("load", [], 90, "pil_loader")]
    (finding,) = diagnose(script(sampled(rank(0, {"data": 0.41}, BUSY), *loading)))
    assert finding.line is None and "70% is in GaussianBlur.forward, and 30% is in pil_loader" in finding.evidence


def test_a_line_that_may_only_wait_for_the_gpu_widens_the_gain_of_the_slow_line_beside_it():
    record = rank(0, {"rest": 0.6}, {"gpu_util": 0.38}, syncs=["train.py:8: print(loss.item())"])
    (finding,) = diagnose(script(sampled(record, ("rest", [9], 50), ("rest", [8], 25), ("forward", [5], 25))))
    assert finding.line == "train.py:9"
    assert finding.gain_range == pytest.approx((1.94, 2.39), abs=0.01)  # if it holds 50 of the 60 lost seconds, or all


def loading_in_short_steps(*stacks):
    """Steps of 4 ms with no workers: 1.6 ms of loading, and 2 ms in which the GPU waits for Python."""
    counts = {"data_host_seconds": 40.0, "data_cpu_seconds": 40.0}
    record = rank(0, {"data": 0.4}, {"gpu_util": 0.1, "worker_cores": 0.0, "idle_cores": 14.0}, counts, workers=0)
    record.measured.steps = 25_000
    return script(sampled(record, *stacks), framework="lightning")


def test_loading_that_is_quicker_than_a_handover_gets_tensors_and_comes_before_a_mere_hope():
    stacks = [("data", [], 36, "ToTensor.__call__"), ("data", [], 4, "default_collate")]
    loading, launching = diagnose(loading_in_short_steps(*stacks))
    assert "as tensors" in loading.fix and "num_workers" not in loading.fix and "more cores" not in loading.fix
    assert loading.expected_gain == pytest.approx(1 / 0.64)
    assert (launching.cause, launching.gain_range) == ("launch_bound", pytest.approx((1 / (1 / 0.9 + 0.1), 2)))


@pytest.mark.parametrize(("status", "least"), [("running", 0.9), ("finished", 0.56)])
def test_a_compile_may_lose_and_comes_after_a_smaller_gain_that_is_known(status, least):
    counts = {"data_host_seconds": 41.0, "data_cpu_seconds": 38.0}
    record = rank(0, {"data": 0.41}, {"gpu_util": 0.03, "worker_cores": 0.0, "idle_cores": 15.0}, counts, workers=0)
    tally = record.measured  # It becomes 15 s of steps of 8.5 ms.
    tally.steps = 1765
    tally.seconds = {phase: 0.15 * seconds for phase, seconds in tally.seconds.items()}
    tally.counts = {name: 0.15 * seconds for name, seconds in tally.counts.items()}
    short = script(record, framework="lightning")
    short.status = status
    loading, launching = diagnose(short)
    assert "num_workers=1" in loading.fix and loading.expected_gain == pytest.approx(1.3, abs=0.01)
    assert launching.expected_gain is None and launching.gain_range == pytest.approx((least, 1 / 0.44), abs=0.01)

    record.warmup.seconds["compile"] = 0.5
    _, compiled = diagnose(short)
    assert "torch.compile already" in compiled.fix and compiled.gain_range is None


def test_a_compile_may_still_lose_under_the_loaders_limit():
    (finding,) = diagnose(script(rank(0, {}, {"gpu_util": 0.2}, {"load_seconds": 200})))
    assert finding.gain_range == pytest.approx((1 / (1 / 0.9 + 0.1), 1.5))


def test_tensors_come_with_no_promise_if_the_loading_wasnt_sampled():
    (loading,) = [finding for finding in diagnose(loading_in_short_steps()) if finding.cause == "data_cpu"]
    assert "as tensors" in loading.fix and loading.expected_gain is None


def test_a_line_that_holds_the_whole_loop_is_never_named():
    record = sampled(rank(0, {"checkpoint": 0.8}, **ON_CPU), ("checkpoint", [99], 80), ("backward", [10, 99], 20))
    assert diagnose(script(record))[0].line is None


@pytest.mark.parametrize(("syncs", "line"), [(["train.py:30: loss.item()"], "train.py:31"), ([], None)])
def test_waiting_for_the_gpu_isnt_taken_for_slow_logging(syncs, line):
    stacks = [("rest", [30], 60), ("rest", [31], 30), ("backward", [10], 10)]
    record = sampled(rank(0, {"rest": 0.3}, {"gpu_util": 0.7}, syncs=syncs), *stacks)
    assert [(finding.cause, finding.line) for finding in diagnose(script(record))] == [("overhead", line)]


@pytest.mark.parametrize(
    ("late_stacks", "line"),
    [
        ([("forward", [10, 99], 20), ("backward", [12, 99], 30), ("backward", [11, 99], 50)], "train.py:11"),
        ([("forward", [10, 99], 30), ("backward", [12, 99], 70)], None),  # slower all round
    ],
)
def test_a_stragglers_line_is_one_that_the_others_dont_run(late_stacks, line):
    usual = [("forward", [10, 99], 20), ("backward", [12, 99], 30), ("exchange", [12, 99], 50)]
    prompt = sampled(rank(0, {"waiting": 0.5}, **ON_CPU), *usual)
    late = sampled(rank(1, counts={"late_compute": 50.0}, **ON_CPU), *late_stacks)
    assert [(finding.rank, finding.line) for finding in diagnose(script(prompt, late))] == [(1, line)]


@pytest.mark.parametrize(("waiting", "cause", "line"), [(2, "launch_bound", None), (50, "host_sync", "train.py:30")])
def test_a_sync_costs_no_more_than_the_host_waits_at_it(waiting, cause, line):
    record = rank(readings={"gpu_util": 0.5}, syncs=["train.py:30: loss.item()"])
    (finding,) = diagnose(script(sampled(record, ("rest", [30], waiting), ("backward", [10], 100 - waiting))))
    assert (finding.cause, finding.line, finding.share) == (cause, line, pytest.approx(0.5))


def test_faster_kernels_are_promised_no_more_than_python_can_launch():
    (free,) = diagnose(run(rank(issue_seconds=0.001, **FLOAT32)))
    (bound,) = diagnose(run(rank(issue_seconds=0.07, **FLOAT32)))
    (unknown,) = diagnose(run(rank(issue_seconds=0.099, **FLOAT32)))
    assert free.gain_range[0] > 1.4 and "next limit" not in free.fix
    assert bound.gain_range[1] == pytest.approx(100 / 70) and "Python is the next limit" in bound.fix
    assert unknown.gain_range == (1.0, free.gain_range[1])
    assert "Expect about 1.2 times the speed (1.0 to 1.4)" in finding_outlook(bound)


def float32_at(share_of_peak, **facts):
    """A rank without TF32 whose GPU is busy for 88% of its steps of 100 ms, and reaches that share of its peak then."""
    flops = {"float32": 0.88 * share_of_peak * 67e12 / 2560}
    return rank(0, {"data": 0.05, "rest": 0.03}, {"gpu_util": 0.88}, flops_per_sample=flops, workers=0, **facts)


def test_16_bits_get_only_a_range_unless_the_step_is_all_large_products():
    (mixed,) = diagnose(script(float32_at(0.63)))
    assert mixed.expected_gain is None and mixed.gain_range == pytest.approx((1.93, 4.6), abs=0.05)
    assert "Expect 1.9 to 4.6 times" in finding_outlook(mixed)
    (products,) = diagnose(script(float32_at(0.72)))
    assert products.gain_range[0] < products.expected_gain < products.gain_range[1] < 1.5 * products.gain_range[0]


def test_the_range_for_tf32_allows_for_products_that_run_far_below_their_peak():
    flops = {"float32": 0.5 * 495e12 / 2560}
    (finding,) = diagnose(script(rank(0, {}, {"gpu_util": 1.0}, flops_per_sample=flops, workers=0, tf32=True)))
    assert finding.gain_range == pytest.approx((1.68, 2.6), abs=0.02)


def test_a_frameworks_one_line_isnt_all_taken_for_waiting_at_its_sync():
    record = float32_at(0.72, issue_seconds=0.099, syncs=["train.py:99: trainer.train()"])
    stacks = [
        ("rest", [99], 63),
        ("forward", [99], 12),
        ("backward", [99], 15),
        ("optimizer", [99], 5),
        ("data", [], 5),
    ]
    (finding,) = diagnose(script(sampled(record, *stacks), framework="huggingface"))
    assert "it takes 40.0 ms to launch" in finding.fix and finding.gain_range == pytest.approx((2.5 / 1.4, 2.5))


def test_workers_that_wait_for_storage_limit_a_gain_too():
    record = sampled(rank(readings={"worker_cores": 0.1}, **FLOAT32), ("load", [7], 200))
    assert diagnose(script(record))[0].expected_gain == pytest.approx(1.5)


@pytest.mark.parametrize(("loading", "cause"), [(0, "data_cpu"), (20, "data_cpu"), (290, "data_io")])
def test_a_scripts_idle_workers_arent_taken_for_slow_storage(loading, cause):
    record = sampled(rank(0, {"data": 0.2}, {"worker_cores": 0.2}), ("load", [7], loading))
    (finding,) = diagnose(script(record, framework="torch"))
    assert (finding.cause, finding.line) == (cause, "train.py:7" if cause == "data_io" else None)


def test_new_workers_cost_their_handover_and_must_outlast_a_stall():
    def advice(steps, **counts):
        record = rank(0, {"data": 0.5}, {"gpu_util": 0.5}, {"data_host_seconds": 50} | counts, workers=0)
        record.measured.steps = steps
        return diagnose(script(record))[0]

    assert advice(steps=1000).expected_gain == pytest.approx(100 / 51.5)
    assert advice(steps=50_000).expected_gain is None  # Handing a batch over takes as long as loading it.
    assert "num_workers=2." in advice(steps=1000).fix
    assert "num_workers=7." in advice(steps=1000, stalls=100, stall_seconds=50).fix


@pytest.mark.parametrize(
    ("framework", "workers", "precision", "saving"),
    [
        ("torch", "the DataLoader at train.py:5 num_workers=7", "torch.autocast", "15 times less often."),
        ("lightning", "the DataLoader at train.py:5 num_workers=7", 'precision="bf16-mixed"', "ModelCheckpoint"),
        ("huggingface", "dataloader_num_workers=7", "bf16=True", "save_steps"),
        ("accelerate", "num_workers=7", 'mixed_precision="bf16"', "15 times less often."),
    ],
)
def test_fixes_are_worded_for_the_framework(framework, workers, precision, saving):
    def fix(record):
        return diagnose(script(record, framework=framework))[0].fix

    assert workers in fix(sampled(rank(0, {"data": 0.41}, BUSY, loader_line="train.py:5"), ("load", [7], 300)))
    assert precision in fix(rank(**FLOAT32))
    assert saving in fix(rank(0, {"checkpoint": 0.3}))


def test_no_wording_needs_a_value_that_the_plain_one_lacks():
    def fields(text):
        return {name for _, name, _, _ in Formatter().parse(text) if name} - {"loader"}

    for texts in FIXES.values():
        assert set(texts) <= {*FRAMEWORKS, "monitor"}
        assert all(fields(text) <= fields(texts["torch"]) for text in texts.values())


@pytest.mark.slow
def test_a_real_loops_summary_names_the_line(workdir):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Monitor(model, optimizer, run_dir="run") as monitor:
        for batch in monitor.watch([torch.ones(4, 2)] * 40):
            loss = model(batch).mean()
            time.sleep(0.01)
            loss.backward()
            optimizer.step()
            time.sleep(0.03)  # as a slow logger would
    findings = json.loads((workdir / "run/summary.json").read_text())["findings"]
    (finding,) = [finding for finding in findings if finding["cause"] == "overhead"]
    assert finding["line"].startswith(__file__) and "as a slow logger would" in finding["evidence"]


def test_a_line_is_named_where_the_steps_are_too_short_to_be_sampled():
    (finding,) = diagnose(script(sampled(rank(0, {"gc": 0.91}), ("gc", [7, 20], 95))))
    assert finding.line == "train.py:7"
