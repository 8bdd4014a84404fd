"""What a host may lack or impose, tried for real: bound cores, virtual ranks, no compiler, no Linux."""

import json
import os
import shutil
import subprocess
import sys
import threading
from collections import namedtuple
from pathlib import Path

import psutil
import pytest
from torch.distributed.run import get_args_parser

from tests.pictures import class_tree
from tests.running import TIMEOUT, Result, start, train
from tests.starting import TORCHRUN
from trainer.hardware import triton_needs
from trainer.hardware.cpu import allowed_cores, read_cpu
from trainer.hardware.triton_needs import why_triton_cannot_run
from trainer.monitor.measure.cpu_readings import CpuReader
from trainer.tools.doctor import host_probes

# What torchrun's --numa-binding does through numactl. It refuses to without a GPU.
BOUND = """
import os, runpy
cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, cores[int(os.environ["RANK"]) :: 2][: len(cores) // 2])
runpy.run_module("trainer", run_name="__main__")
"""
TELLS_ITS_PLACE = """
import os, pathlib
from toy import Toy  # a Recipe
from trainer.hardware.launch import read_launch

pathlib.Path(f"rank{os.environ['RANK']}").write_text(f"{os.environ['LOCAL_RANK']} {read_launch().local_rank}")
"""
WITHOUT_LINUX = """
import os, pathlib, signal, sys
import psutil, torch, torch._dynamo, filelock, tensorboard.summary.writer.record_writer

sys.modules["fcntl"] = sys.modules["resource"] = None
for name in ("sched_getaffinity", "sched_setaffinity", "memfd_create", "fork", "getuid", "setpgid"):
    delattr(os, name)
del signal.SIGHUP, signal.SIGKILL
from trainer import Monitor
from trainer.hardware import cpu

cpu.ROOT = pathlib.Path("nowhere")
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters())
with Monitor(model, optimizer, run_dir="run") as monitor:
    for batch in monitor.watch(torch.ones(20, 8, 4)):
        model(batch).sum().backward()
        optimizer.step()
"""
SHORT = ["train.batch_size=20", "train.max_steps=2", "run.dir=run"]
NEW_ENOUGH = (8, 0)


def launch_bound(*arguments):
    if not hasattr(os, "sched_setaffinity") or read_cpu().usable()[0] < max(2, len(allowed_cores())):
        pytest.skip("needs two cores to bind ranks to, and no quota")
    Path("bound.py").write_text(BOUND)
    command = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "bound.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_ranks_that_are_bound_keep_all_their_cores():
    launch_bound("recipe=toy", *SHORT, "data.workers=0")
    half = len(allowed_cores()) // 2
    threads = json.loads(Path("run/summary.json").read_text())["settings"]["threads"]
    assert threads == {"value": half, "reason": f"{half} cores (this rank's part of the launcher's binding)"}
    ranks = json.loads(Path("run/records.json").read_text())["ranks"]
    assert [rank["facts"]["cores"] for rank in ranks] == [2 * half] * 2


@pytest.mark.slow
def test_doctor_counts_the_cores_of_all_bound_ranks():
    checks = {check["name"]: check for check in json.loads(launch_bound("doctor", "--json"))["checks"]}
    assert checks["cores"]["text"].startswith(f"{len(allowed_cores()) // 2 * 2} usable")


@pytest.mark.slow
def test_virtual_local_ranks_know_their_real_place():
    if "--virtual-local-rank" not in get_args_parser().format_help():
        pytest.skip("this torchrun has no --virtual-local-rank")
    Path("placed.py").write_text(TELLS_ITS_PLACE)
    launcher = ["--standalone", "--virtual-local-rank"]
    process = start(["recipe=placed", *SHORT], 2, "log", {"CUDA_VISIBLE_DEVICES": "-1,-1"}, launcher)
    assert process.wait(TIMEOUT) == 0, Path("log").read_text()
    assert [Path(f"rank{rank}").read_text() for rank in range(2)] == ["0 0", "0 1"]


@pytest.mark.slow
def test_the_monitor_needs_nothing_that_only_linux_has():
    Path("loop.py").write_text(WITHOUT_LINUX)
    done = subprocess.run([sys.executable, "loop.py"], capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    assert Result(0, done.stdout, Path("run")).summary["steps"] == 20


def test_stolen_time_is_a_share_of_what_the_cores_asked_for(monkeypatch):
    times = namedtuple("times", "user system idle steal")
    ticks = iter(range(1, 100))

    def cpu_times(percpu):
        tick = next(ticks)
        return [times(5.0 * tick, 1.0 * tick, 9.0 * tick, 2.0 * tick)] * (max(allowed_cores()) + 1)

    monkeypatch.setattr(psutil, "cpu_times", cpu_times)
    monkeypatch.setattr(host_probes, "SPIN_SECONDS", 0.01)
    assert CpuReader(threading.get_native_id(), all_threads=False)()["cpu_stolen"] == pytest.approx(0.25)
    assert host_probes.read_host().stolen == pytest.approx(0.25)


@pytest.mark.parametrize(("local_rank", "is_worker"), [("0", True), ("1", False)])
def test_a_rank_that_this_one_started_isnt_a_loader_worker(local_rank, is_worker):
    read = CpuReader(threading.get_native_id(), all_threads=False)
    command = [sys.executable, "-S", "-c", "sum(range(10**7)); print(flush=True); input()"]
    environment = os.environ | {"LOCAL_RANK": local_rank}  # as Lightning's rank 0 starts the others
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as child:
        child.stdout.readline()
        worker_cores = read()["worker_cores"]
        child.communicate(b"\n")
    assert (worker_cores > 0) == is_worker


def test_what_triton_lacks_is_named(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.delenv("CC", raising=False)
    assert "compute capability 7.0" in why_triton_cannot_run((6, 1)).cause
    monkeypatch.setattr(triton_needs, "_header_folder", lambda: str(tmp_path))
    if shutil.which("gcc"):
        assert "can't include Python.h" in why_triton_cannot_run(NEW_ENOUGH).cause
        Path("Python.h").touch()
        assert why_triton_cannot_run(NEW_ENOUGH) is None
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "neither gcc nor clang" in why_triton_cannot_run(NEW_ENOUGH).cause


@pytest.mark.slow
@pytest.mark.gpu
def test_images_train_with_no_compiler_and_an_empty_triton_cache(monkeypatch, tmp_path):
    for split in ("train", "val"):
        class_tree(f"photos/{split}", 16)
    Path("empty").mkdir()
    monkeypatch.delenv("CC", raising=False)
    env = {"PATH": str(tmp_path / "empty"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    job = "recipe=resnet18 data.path=photos train.batch_size=4 train.epochs=8 train.validate_every=8 data.workers=2"
    result = train(f"{job} optim.lr=0.001", env=env)
    settings = result.summary["settings"]
    assert result.summary["steps"] == 64 and result.summary["ranks"][0]["devices"] != ["cpu"]
    assert (settings["decode"]["value"], settings["compile"]["value"]) == ("cpu", False)
    assert "neither gcc nor clang" in result.output and "apt-get install" in result.output


@pytest.mark.slow
@pytest.mark.gpu
def test_two_ranks_that_see_the_same_gpu_are_refused():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    launcher = ["--standalone", "--virtual-local-rank"]
    process = start(["recipe=toy", *SHORT], 2, "log", {"CUDA_VISIBLE_DEVICES": f"{visible},{visible}"}, launcher)
    assert process.wait(TIMEOUT) != 0
    assert "--nproc-per-node=gpu" in Path("log").read_text()
