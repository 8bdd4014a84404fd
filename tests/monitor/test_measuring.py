import json
import re
import sys
import threading
import types
from collections import Counter
from pathlib import Path

import pytest
import torch

import trainer
from tests.running import Result, train
from tests.starting import TORCHRUN, spawn, wait_for
from trainer import Monitor
from trainer.monitor.measure.collect import split_meetings
from trainer.monitor.measure.gpu_readings import GpuReader
from trainer.monitor.measure.kernel_summary import category
from trainer.monitor.measure.records import Tally, Window
from trainer.monitor.measure.sensors import Sensor
from trainer.monitor.measure.spans import spans_between
from trainer.monitor.measure.timeline import StepNotes, Timeline

SCRIPT = """
import os, time, torch, torch.distributed as dist
from trainer import Monitor
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
monitor = Monitor(model, optimizer, run_dir="run")
for epoch in range(2):
    for number, batch in enumerate(monitor.watch([torch.randn(8, 4)] * 99)):
        if number == 10:
            break
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        time.sleep(0.002)
        monitor.log(loss=loss)
monitor.close()
dist.barrier()
del model
dist.destroy_process_group()
"""


def test_the_shortest_exchange_is_transfer_and_the_rest_is_waiting_for_the_late_rank():
    rows = [[[0.126, 0.0, 0.0, 0.05]], [[0.021, 0.1, 0.0, 0.055]]]
    windows = [
        Window(rank, tally=Tally(seconds={"exchange": row[0][0]}), meetings=row) for rank, row in enumerate(rows)
    ]
    split_meetings(windows)
    assert windows[0].tally.seconds == pytest.approx({"transfer": 0.021, "waiting": 0.105})
    assert windows[1].tally.seconds == pytest.approx({"transfer": 0.021, "waiting": 0})
    assert windows[1].tally.counts == pytest.approx({"late_data": 0.1, "late_other": 0, "late_compute": 0.005})


def test_host_time_behind_queued_gpu_work_costs_nothing():
    def event(ms):
        return types.SimpleNamespace(ms=ms, elapsed_time=lambda later: later.ms - ms)

    marks = [
        ("data", 0.0, event(50)),
        ("forward", 0.02, event(50)),
        ("backward", 0.021, None),
        ("data", 0.024, event(90)),
    ]
    names, seconds = zip(*spans_between(marks), strict=True)
    assert names == ("data", "unsplit", "unsplit") and seconds == pytest.approx((0, 0.01, 0.03))


class MadeUpStream:
    """A host's clock, and a GPU that works through its queue."""

    def __init__(self):
        self.host = self.busy_until = self.events = 0

    def launch(self, host_ms, gpu_ms):
        self.host += host_ms / 1e3
        self.busy_until = max(self.busy_until + gpu_ms / 1e3, self.host)

    def record(self):
        self.events, at = self.events + 1, max(self.host, self.busy_until)
        return types.SimpleNamespace(at=at, query=lambda: True, elapsed_time=lambda later: 1e3 * (later.at - at))


@pytest.mark.parametrize(
    ("gpu_ms", "stall_every", "data_share", "most_events"),
    [(0.1, None, 0.02, 320), (0.1, 300, 0.075, 900), (0.1, 10, 0.67, 1200), (4, 300, 0.0, 900), (4, 10, 0.0, 1200)],
)
def test_short_steps_share_events_and_keep_the_time_breakdown_true(
    gpu_ms, stall_every, data_share, most_events, monkeypatch
):
    stream, timeline = MadeUpStream(), Timeline(torch.device("cpu"))
    monkeypatch.setattr("trainer.monitor.measure.timeline.perf_counter", lambda: stream.host)
    timeline.on_gpu, timeline._record = True, stream.record
    timeline.adapt_to(1e-3)
    timeline.mark("data")
    for step in range(1, 1004):
        stream.host += 0.02 if stall_every and step % stall_every == 0 else 2e-5
        timeline.mark("forward")
        stream.launch(1, gpu_ms)
        timeline.end_step(StepNotes(step, 1, False, False, False, (0, 0), {}), "data")
    timeline.end_epoch()
    seconds, numbers = Counter(), []
    while notes := timeline.peek():
        numbers.append(notes.number)
        for phase, spent in timeline.pop()[0]:
            seconds[phase] += spent
    assert numbers == list(range(1, 1004)) and stream.events < most_events
    assert seconds.total() == pytest.approx(stream.busy_until)
    assert seconds["data"] / seconds.total() == pytest.approx(data_share, abs=0.02)


def test_a_failing_nvml_field_is_absent_and_the_others_stay(monkeypatch):
    nvml = types.SimpleNamespace(nvmlInit=lambda: None, nvmlDeviceGetHandleByUUID=str)
    nvml.nvmlDeviceGetUtilizationRates = lambda card: types.SimpleNamespace(gpu={"GPU-a": 30, "GPU-b": 70}[card])
    nvml.nvmlDeviceGetPowerUsage = lambda card: 1 / 0
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    assert GpuReader(["GPU-b", "GPU-a"])() == {"gpu_util": 0.7, "gpu_util@1": 0.3}


def test_a_sensor_that_is_missing_or_stuck_blocks_nobody():
    entered, release = threading.Event(), threading.Event()
    stuck, missing = (
        Sensor(lambda: lambda: (entered.set(), release.wait(), {})[-1]),
        Sensor(lambda: __import__("no_nvml")),
    )
    wait_for(entered.is_set)
    assert stuck.take(0, 1e12) == missing.take(0, 1e12) == {}
    stuck.close()
    release.set()


@pytest.mark.slow
def test_a_slow_rank_is_named_in_a_real_run():
    Path("slow.py").write_text("""
import os, time, toy
class Slow(toy.Toy):  # a Recipe
    def loss(self, model, batch):
        time.sleep(0.2 * int(os.environ["RANK"]))
        return super().loss(model, batch)
""")
    run = train("recipe=slow train.batch_size=20 train.max_steps=12 recipe.val_samples=0", ranks=2)
    assert ("straggler", 1) in [(finding["cause"], finding["rank"]) for finding in run.summary["findings"]]
    first, second = (rank["time"] for rank in run.summary["ranks"])
    assert max(first, key=first.get) == "waiting" and max(second, key=second.get) == "compute"
    assert "straggler (rank 1)" in run.output and "straggler (rank 1)" in Path("run/report.html").read_text()


@pytest.mark.slow
def test_a_users_own_ddp_loop_gets_the_time_breakdown():
    Path("loop.py").write_text(SCRIPT)
    process = spawn([*TORCHRUN, "--standalone", "--nproc-per-node=2", "loop.py"], "log", {}, ".")
    run = Result(process.wait(120), Path("log").read_text(), Path("run"))
    assert (run.summary["steps"], run.summary["strategy"], run.summary["name"]) == (20, "ddp", "loop"), run.output
    for rank in run.summary["ranks"]:
        assert {"data", "forward", "backward", "optimizer", "transfer", "rest"} <= rank["phases"].keys()
        assert sum(rank["time"].values()) == pytest.approx(1) and rank["tflops"] > 0 and "mfu" not in rank
    assert run.scalars("train/loss") and Path("run/report.html").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=pytest.mark.gpu)])
def test_a_profile_has_traces_and_plain_categories(ranks):
    run = train("recipe=convs train.batch_size=8 train.max_steps=20 profile=true data.workers=0", ranks)
    for rank in run.summary["ranks"]:
        assert json.loads(Path(f"run/profile/rank{rank['rank']}.json").read_text())["traceEvents"]
        categories = {name: share for name, _, share in rank["profile"]["categories"]}
        assert "convolution" in categories and sum(categories.values()) == pytest.approx(1, abs=0.03)
        assert "conv (Conv2d)" in [name for name, _, _ in rank["profile"]["modules"]]
    assert "Top kernels" in run.output and run.summary["measured_steps"] > 0
    print(run.output)


def test_an_unknown_kernel_goes_by_its_own_name():
    assert category("void my_ns::fancy_scan<float, 4>(float*)") == "my_ns::fancy_scan"
    assert category("sm90_xmma_wgrad_implicit_gemm_bf16") == "convolution"


def test_each_of_our_own_kernels_has_a_category():
    sources = "".join(path.read_text() for path in Path(trainer.__file__).parent.rglob("*.py"))
    kernels = re.findall(r"^@(?:\w*kernel|triton\.jit\(.*)\ndef (\w+)", sources, re.MULTILINE)
    assert set(map(category, kernels)) == {
        "image decoding and cropping",
        "augmentation",
        "normalization",
        "pooling and resizing",
        "elementwise",
    }


@pytest.mark.slow
def test_a_forked_worker_leaves_the_timeline_alone():
    Path("loop.py").write_text("""
import gc, torch
from trainer import Monitor
def collate(samples):
    monitor.timeline.on_mark = print
    gc.collect()
    return torch.tensor(samples)
with Monitor(run_dir="run") as monitor:
    for batch in monitor.watch(torch.utils.data.DataLoader(range(8), 2, num_workers=1, collate_fn=collate)):
        pass
""")
    run = Result(spawn([sys.executable, "loop.py"], "log", {}, ".").wait(120), Path("log").read_text(), Path("run"))
    assert run.summary["steps"] == 4 and "gc" not in run.output.splitlines()


def test_a_reporter_that_pauses_for_long_still_runs_tasks_and_reads_every_step(monkeypatch):
    monkeypatch.setattr("trainer.monitor.measure.reporter.SHORTEST_PAUSE_SECONDS", 3600)
    done = threading.Event()
    with Monitor(run_dir="run") as monitor:
        for _ in monitor.watch([torch.ones(2)] * 30):
            pass
        monitor.reporter.submit(done.set)
        assert done.wait(60)
    assert monitor.run.step == 30
