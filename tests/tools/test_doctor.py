import json
import os
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.running import command
from trainer import UserError
from trainer.hardware.cpu import Cpu
from trainer.hardware.gpu import Gpu
from trainer.tools.doctor import gpu_probes
from trainer.tools.doctor.data_probe import read_data
from trainer.tools.doctor.gpu_checks import check_cards, check_link, check_peers
from trainer.tools.doctor.host_checks import check_data, check_host
from trainer.tools.doctor.links import reading_of, retrying_without_p2p
from trainer.tools.doctor.readings import CardReading, DataReading, HostReading, LinkReading, PeerReading
from trainer.tools.trials.children import Failure, call_in_children

H200 = Gpu("NVIDIA H200", (9, 0), 141 << 30, numa_node=0)
B300 = Gpu("NVIDIA B300", (10, 3), 288 << 30, numa_node=0)
CPU = Cpu(tuple(range(32)), numa={0: tuple(range(32)), 1: tuple(range(32, 64))})
HOST = HostReading(CPU, 64 << 30, [("openblas", 32)], "2.11", "12.8", ["sm_80", "sm_90a"], "580", (H200, H200))
CARD = CardReading(0, H200.name, None, 700.0, 4200.0, 52.0, (5, 16), 16, False, 0)
PEER = PeerReading(0, 1, True, True, 350.0, "NVLink")
LINK = LinkReading(2, "nccl", 2500.0, 6.0)
DATA = DataReading("photos", 200, 22_000_000, 0.1, 400.0)


def host(**changes):
    return check_host(replace(HOST, **changes))


def card(**changes):
    return check_cards([replace(CARD, **changes)])


def sibling(**changes):
    return check_cards([CARD, replace(CARD, index=1, **changes)])


def peer(**changes):
    return check_peers([PEER, replace(PEER, source=1, target=0, **changes)])


def link(nodes=None, **changes):
    return [check_link(replace(LINK, **changes), nodes)]


def data(**changes):
    return check_data(replace(DATA, **changes), HOST)


def test_a_healthy_machine_is_all_ok():
    checks = [*host(), *sibling(), *peer(), *link("a to b"), *data(), *card(name="an unknown card", tflops=3.0)]
    assert {(check.status, check.cure) for check in checks} == {("ok", None)}


@pytest.mark.parametrize(
    ("checks", "status", "name", "words"),
    [
        (host(gpus=()), "warning", "CUDA", "--gpus all"),
        (host(gpus=(), gpu_problem="torch is a CPU-only build."), "failure", "CUDA", "Install a CUDA build"),
        (host(gpus=(), gpu_problem="9 names none.", gpu_cure="Correct or unset it."), "failure", "CUDA", "unset"),
        (host(stolen=0.3), "warning", "steal time", "took 30%"),
        (card(name="Tesla T4", tflops=9.0, memory_gbs=240.0), "warning", "GPU 0 matmul", "14% of its peak"),
        (host(architectures=["sm_80", "sm_100"]), "failure", "architecture", "is for sm_80, sm_100"),
        (host(gpus=(B300,), architectures=["sm_100a"]), "failure", "architecture", "is for sm_100a"),
        (host(gpus=(B300,), architectures=["compute_90a"]), "failure", "architecture", "is for compute_90a"),
        (host(architectures=["sm_80", "compute_80"]), "warning", "architecture", "has to compile"),
        (host(gpus=(H200, replace(H200, name="NVIDIA A40", capability=(8, 6)))), "warning", "cards", "slowest"),
        (host(gpus=(H200,) * 16), "warning", "cores", "2 for each GPU"),
        (host(cpu=replace(CPU, quota=12.0), blas=[("mkl", 1)]), "warning", "CPU quota", "OMP_NUM_THREADS=12"),
        (host(gpus=(H200, replace(H200, numa_node=1))), "warning", "NUMA", "next to GPU 1"),
        (host(shm_free=64 << 20), "warning", "/dev/shm", "--shm-size"),
        (host(blas=[]), "warning", "numpy's BLAS", "OpenBLAS"),
        (host(blas=[("mkl", 64)]), "warning", "numpy's BLAS", "OMP_NUM_THREADS=32"),
        (card(problem="no kernel image"), "failure", "GPU 0", "no kernel image"),
        (card(tflops=300.0), "warning", "GPU 0 matmul", "30% of its peak"),
        (card(memory_gbs=2400.0), "warning", "GPU 0 memory", "50% of its peak"),
        (card(upload_gbs=12.0), "warning", "GPU 0 upload", "slot"),
        (sibling(tflops=560.0), "warning", "GPU 1 matmul", "80% of the fastest card"),
        (sibling(memory_gbs=3360.0), "warning", "GPU 1 memory", "80% of the fastest card"),
        (sibling(upload_gbs=26.0), "warning", "GPU 1 upload", "50% of the fastest card"),
        (card(pcie=(5, 4), upload_gbs=13.0), "warning", "GPU 0 PCIe", "4 lanes of 16"),
        (card(throttled=True), "warning", "GPU 0 clocks", "fans"),
        (card(other_processes=2), "warning", "GPU 0 users", "2 other"),
        (peer(correct=False), "failure", "peer copies", "wrong values arrive from GPU 1 to 0"),
        (peer(direct=False), "warning", "peer copies", "through host memory"),
        (peer(gbs=100.0), "warning", "topology", "slow from GPU 1 to 0"),
        (link(problem="the sums are wrong"), "failure", "all-reduce", "It failed: the sums are wrong"),
        (link(problem="RuntimeError: the sums are wrong"), "failure", "all-reduce", "NCCL_P2P_DISABLE=1"),
        (link(problem="Connection refused"), "failure", "all-reduce", "NCCL_SOCKET_IFNAME"),
        (link(problem="no result", hung=True, without_p2p=True), "failure", "all-reduce", "without P2P too"),
        (link("a to b", gbps=0.94), "warning", "all-reduce", "NCCL_SOCKET_IFNAME"),
        (data(read_seconds=8.0), "warning", "reading", "local disk"),
        (data(unreadable=["a.jpg: empty"]), "warning", "images", "a.jpg"),
        (data(decoded_per_second=20.0), "warning", "decoding", "data.decode=gpu"),
    ],
)
def test_each_trouble_is_one_line_with_a_cure(checks, status, name, words):
    (found,) = [check for check in checks if check.status != "ok"]
    assert (found.status, found.name) == (status, name)
    assert found.cure and words in f"{found.text} {found.cure}"


def test_an_all_reduce_that_hangs_is_tried_again_without_p2p():
    def broken_p2p(env):
        return reading_of(
            call_in_children([lambda: LINK if env else time.sleep(1000)], 5 if env else 0.3), 2, on_gpu=True
        )

    check = check_link(retrying_without_p2p(broken_p2p))
    assert check.status == "failure" and "It hung, and works without P2P" in check.text
    assert "NCCL_P2P_DISABLE=1" in check.cure


def test_a_probe_that_crashes_is_a_result():
    assert call_in_children([lambda: time.sleep(1000), lambda: os._exit(7)], 20) == Failure(
        "the process died with code 7"
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_copy_that_delivers_nothing_is_noticed(device, monkeypatch):
    device = torch.device(device)
    assert gpu_probes.matmul_tflops(device, torch.float32, 64, 0.01) > 0
    assert gpu_probes.copy_between(device, device, 4096)[0]
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, source, non_blocking: target)
    assert not gpu_probes.copy_between(device, device, 4096)[0]


@pytest.mark.parametrize(("path", "files"), [("shards", 3), ("shards/*.tar", 3), ("shards/{08..09}.tar", 2)])
def test_data_is_found_as_training_finds_it(path, files):
    Path("shards").mkdir()
    for name in ("08", "09", "10"):
        Path(f"shards/{name}.tar").write_bytes(bytes(1000))
    reading = read_data(path)
    assert (reading.files, reading.read_bytes) == (files, 1000 * files)
    with pytest.raises(UserError, match=r"no files that end in \.parquet"):
        read_data("shards/*.parquet")


@pytest.mark.slow
def test_a_url_isnt_taken_for_a_missing_folder():
    found = json.loads(command(["doctor", "recipe=resnet18", "data.path=memory://shards", "--json"]).output)
    (reading,) = [check for check in found["checks"] if check["name"] == "reading"]
    assert found["ok"] and reading["status"] == "warning" and "is a URL" in reading["text"]


@pytest.mark.slow
def test_doctor_needs_no_recipe_and_no_gpu():
    Path("photos").mkdir()
    Image.new("RGB", (64, 64)).save("photos/good.jpg")
    Path("photos/bad.jpg").touch()
    found = json.loads(command(["doctor", "data.path=photos", "--json"]).output)
    checks = {check["name"]: check for check in found["checks"]}
    assert found["ok"] and checks["CUDA"]["status"] == "warning" and "bad.jpg" in checks["images"]["text"]
    assert "gloo, 2 rank(s): right sums" in checks["all-reduce"]["text"] and "decoding" in checks


@pytest.mark.slow
def test_under_torchrun_a_failure_is_told_once_and_sets_the_exit_code():
    result = command(["doctor", "data.path=no|where", "--markdown"], ranks=2, check=False)
    assert result.code and result.output.count("no&#124;where doesn't exist") == 1
    assert "| ok | all-reduce | gloo, 2 rank(s): right sums" in result.output


@pytest.mark.slow
@pytest.mark.gpu
def test_doctor_measures_a_real_card():
    checks = {check["name"]: check for check in json.loads(command(["doctor", "--json"]).output)["checks"]}
    assert checks["architecture"]["status"] == checks["all-reduce"]["status"] == "ok"
    assert checks["Triton"]["status"] == "ok" and "with driver" in checks["CUDA"]["text"]
    assert {"GPU 0 matmul", "GPU 0 memory", "GPU 0 upload"} <= checks.keys()
