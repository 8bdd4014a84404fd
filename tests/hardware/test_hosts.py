"""The plan, messages and doctor's verdicts for hosts that users have. See hosts.py for what is faked."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil
import pytest
import torch

from tests import hosts
from tests.folders import FIXTURES
from tests.hosts import A100, A100_SLICE, GB, GTX_1080, RTX_2080_TI, RTX_3090, RTX_4090, T4, V100, FakeHost, Host
from tests.records import run
from trainer import UserError
from trainer.hardware.cpu import read_cpu
from trainer.hardware.datasheet import peaks
from trainer.hardware.gpu import count_gpus, read_gpus, start_cuda
from trainer.hardware.gpu_problems import why_cuda_is_unavailable
from trainer.hardware.launch import read_launch
from trainer.monitor.diagnose.rules import diagnose
from trainer.monitor.measure.facts import read_rank_facts
from trainer.monitor.measure.gpu_readings import GpuReader
from trainer.monitor.measure.script import describe_script
from trainer.monitor.reports.stored import read_records
from trainer.tools.doctor.procedure import check_this_host
from trainer.tools.trial_arguments import load_job, tool_parser

CUDA_12_COMMAND = "pip install torch===2.10.0 torchvision===0.25.0"
SLURM = {"SLURM_CPUS_PER_TASK": "96", "SLURM_CPUS_ON_NODE": "96", "SLURM_PROCID": "0"}
DGX = Host((A100,) * 8, cores=96, sockets=2, link="nvlink", environment=SLURM)
OLD_DRIVER = Host((V100,) * 8, cores=64, sockets=2, driver="535.104.05", link="nvlink")
MIXED = Host((RTX_4090, RTX_2080_TI), link="no p2p")
SLICE = Host((A100_SLICE,), cores=8, environment={"CUDA_VISIBLE_DEVICES": "MIG-slice0"})
CGROUP = {
    "proc/self/cgroup": "0::/",
    "sys/fs/cgroup/cpu.max": "600000 100000",
    "sys/fs/cgroup/memory.max": str(128 * GB),
    "sys/fs/cgroup/memory.current": str(100 * GB),
    "sys/fs/cgroup/memory.stat": f"anon {60 * GB}\nactive_file {10 * GB}\ninactive_file {30 * GB}",
}
CONTAINER = Host((A100,), cores=64, shm=64 << 20, compiler=False, files=CGROUP)


@dataclass(frozen=True)
class Case:
    """A host, and what it should get from torchrun with one rank for each card."""

    host: Host
    plan: dict = field(default_factory=dict)  # on every rank
    notes: tuple = ()  # some words of each
    error: str = ""
    why_on_cpu: str = ""
    troubles: dict = field(default_factory=dict)  # all of doctor's lines that aren't ok: (status, words) by name
    fine: dict = field(default_factory=dict)  # some words of lines that are


HOSTS = {
    "2 x RTX 3090 with no P2P": Case(
        Host((RTX_3090,) * 2, link="no p2p"),
        plan={"precision": "bf16", "decode": "workers", "workers": 7, "compile": "auto", "numa": False},
        troubles={"peer copies": ("warning", "normal on GeForce")},
        fine={"all-reduce": "nccl, 2 rank(s)", "GPU 1 matmul": "97% of its peak"},
    ),
    "2 x RTX 3090 behind an IOMMU": Case(
        Host((RTX_3090,) * 2, link="broken p2p"),
        plan={"precision": "bf16"},
        troubles={"peer copies": ("failure", "wrong values"), "all-reduce": ("failure", "NCCL_P2P_DISABLE=1")},
    ),
    "a 4090 beside a 2080 Ti": Case(
        MIXED,
        plan={"precision": "fp16", "channels_last": True, "decode": "workers", "workers": 7},
        notes=("RTX 2080 Ti. All compute in fp16",),
        troubles={"cards": ("warning", "slowest one's pace"), "peer copies": ("warning", "through host memory")},
    ),
    "4 x T4": Case(
        Host((T4,) * 4, cores=48),
        plan={"precision": "fp16", "decode": "workers", "workers": 11, "cache": "host"},
        fine={"GPU 3 matmul": "37% of its peak, which this card's power cap", "GPU 3 clocks": "not throttled"},
    ),
    "8 x V100 with an old driver": Case(
        OLD_DRIVER,
        why_on_cpu=f"needs NVIDIA driver 580 or later, and this host has 535.104.05.* {CUDA_12_COMMAND}",
        troubles={"CUDA": ("failure", CUDA_12_COMMAND)},
    ),
    "8 x V100 with a new driver": Case(
        replace(OLD_DRIVER, driver="580.65.06"),
        error=f"no kernels for a card of compute capability 7.0.* {CUDA_12_COMMAND}",
        troubles={"architecture": ("failure", CUDA_12_COMMAND)},
    ),
    "8 x V100 after that command": Case(
        replace(OLD_DRIVER, build=hosts.CUDA_12),
        plan={"precision": "fp16", "workers": 7, "numa": True},
        fine={"topology": "56 over NVLink"},
    ),
    "8 x A100 on two sockets under Slurm": Case(
        DGX,
        plan={"precision": "bf16", "decode": "gpu", "workers": 11, "threads": 1, "numa": True},
        fine={"cores": "12 for each GPU", "NUMA": "2 node(s)"},
    ),
    "a MIG slice": Case(
        SLICE,
        plan={"strategy": "single", "precision": "bf16", "decode": "workers", "workers": 7},
        fine={"MIG": "no data sheet", "GPU 0 matmul": "35.0 TFLOP/s"},
    ),
    "a container with a quota, 64 MB of /dev/shm and no compiler": Case(
        CONTAINER,
        # A quarter of the limit would hold the cache, and a quarter of what is free doesn't.
        plan={"decode": "cpu", "compile": False, "cuda_graph": "auto", "workers": 5, "cache": False},
        notes=("apt-get install build-essential python3.12-dev", "only 64 MB free"),
        troubles={
            "Triton": ("warning", "apt-get install build-essential python3.12-dev"),
            "CPU quota": ("warning", "OMP_NUM_THREADS=6"),
            "/dev/shm": ("warning", "--shm-size"),
        },
    ),
}


@pytest.fixture
def on(monkeypatch, tmp_path):
    return lambda host: FakeHost(host, monkeypatch, tmp_path)


def values(plans, name):
    return [plan.settings()[name].value for plan in plans]


@pytest.mark.parametrize("name", HOSTS)
def test_each_host_gets_its_plan_and_messages(name, on):
    case = HOSTS[name]
    fake = on(case.host)
    ranks = fake.torchrun(len(case.host.cards))
    if case.error:
        with pytest.raises(UserError, match=case.error):
            fake.start(ranks)
        return
    plans, notes = fake.start(ranks)
    if case.why_on_cpu:
        assert re.search(case.why_on_cpu, str(why_cuda_is_unavailable())) and plans[0].placement.devices == ()
        return
    assert {key: values(plans, key) for key in case.plan} == {key: [v] * len(ranks) for key, v in case.plan.items()}
    assert [plan.placement.devices for plan in plans] == [(index,) for index in range(len(ranks))]
    assert len(notes) == len(case.notes), notes
    for note, words in zip(notes, case.notes, strict=True):
        assert words in note


@pytest.mark.parametrize("name", HOSTS)
def test_each_host_gets_its_verdicts_from_doctor(name, on):
    case = HOSTS[name]
    on(case.host)
    checks = list(check_this_host(None))
    troubles = [check for check in checks if check.status != "ok"]
    assert sorted((c.name, c.status) for c in troubles) == sorted((n, t[0]) for n, t in case.troubles.items())
    for check in troubles:
        assert case.troubles[check.name][1] in f"{check.text} {check.cure}"
    texts = {check.name: check.text for check in checks}
    for check_name, words in case.fine.items():
        assert words in texts[check_name]


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_a_user_who_hides_the_gpus_trains_on_the_cpu_undisturbed(hidden, on):
    (plan,), notes = on(OLD_DRIVER).start([{"CUDA_VISIBLE_DEVICES": hidden}])
    assert (plan.placement.devices, notes, why_cuda_is_unavailable()) == ((), [], None)


@pytest.mark.parametrize(
    ("host", "cause", "cure"),
    [
        (Host((RTX_4090,), build=hosts.CPU_ONLY), "built without CUDA", "pip install torch==="),
        (Host((RTX_4090,), environment={"CUDA_VISIBLE_DEVICES": "3"}), "=3 names none", "Correct or unset"),
        (Host((RTX_3090,), driver="470.82.01"), "this host has 470.82.01", "Update it to 525"),
    ],
)
def test_a_run_that_may_be_meant_for_the_cpu_goes_on_and_gives_the_cure(host, cause, cure, on):
    (plan,), _ = on(host).start()
    record = run()
    record.facts = describe_script(torch.nn.Identity(), 1, [], None)
    (finding,) = diagnose(record)
    assert plan.placement.devices == ()
    assert cause in finding.evidence and cure in finding.fix


def test_a_driver_that_fails_isnt_blamed_on_the_build(on, monkeypatch):
    def fail():
        raise RuntimeError("Error 802: system not yet initialized\nmore")

    on(DGX)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", fail)
    assert why_cuda_is_unavailable().cause.endswith("CUDA doesn't start: Error 802: system not yet initialized.")


def test_cards_that_cuda_cant_open_arent_counted(on):
    on(OLD_DRIVER)
    assert torch.cuda.device_count() == 8
    assert (count_gpus(), start_cuda(), read_gpus()) == (0, False, ())
    assert describe_script(torch.nn.Identity(), 1, [], None).idle_gpus == []
    assert load_job(tool_parser("scale", "").parse_args(["recipe=toy"])).gpus == 0


def test_what_works_isnt_refused(on):
    (plan,), _ = on(Host((A100,), driver="535.104.05", forward_compatible=True)).start()
    assert plan.placement.devices == (0,)

    fake = on(Host((RTX_3090, GTX_1080)))
    (plan,), notes = fake.start()
    assert (plan.speed.precision.value, plan.speed.compile.value, notes) == ("bf16", "auto", [])
    with pytest.raises(UserError, match=r"capability 6\.1.*\+cu126"):
        fake.start(strategy="dp")


def test_one_precision_holds_under_dataparallel_and_across_nodes(on):
    fake = on(MIXED)
    assert values(fake.start()[0], "precision") == ["bf16"]
    assert values(fake.start(strategy="dp")[0], "precision") == ["fp16"]
    nodes = [fake.torchrun(1, node=node, nodes=2)[0] | {"CUDA_VISIBLE_DEVICES": str(node)} for node in range(2)]
    plans, _ = fake.start(nodes)
    assert plans[0].speed == plans[1].speed and plans[0].speed.precision.value == "fp16"
    assert values(plans, "workers") == [15, 15]


def test_no_rank_waits_to_compile_if_one_node_has_no_compiler(on):
    fake = on(Host((A100,) * 2))
    first, second = (fake.torchrun(1, node=node, nodes=2)[0] for node in range(2))
    plans, notes = fake.start([first, second | {"CC": "/nowhere/cc"}])
    assert values(plans, "compile") == [False, False] and "CC=/nowhere/cc" in notes[0]


BINDINGS = {
    "exclusive": [range(12 * rank, 12 * rank + 12) for rank in range(8)],
    "node": [DGX.cores_of(rank // 4) for rank in range(8)],
}


@pytest.mark.parametrize("binding", BINDINGS)
@pytest.mark.parametrize("virtual", [False, True])
def test_cores_that_torchrun_has_divided_arent_divided_again(binding, virtual, on):
    fake = on(DGX)
    plans, _ = fake.start(fake.torchrun(8, virtual), BINDINGS[binding])
    assert values(plans, "workers") == [11] * 8
    assert {plan.cores.bound_to for plan in plans} == {()}


def test_a_users_own_loop_counts_the_cores_of_all_bound_ranks(on, monkeypatch):
    fake = on(DGX)
    fake.become(fake.torchrun(8)[3], BINDINGS["exclusive"][3])
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda torchrun: range(96), raising=False)
    facts = read_rank_facts([], None, None)
    assert (facts.cores, facts.local_ranks) == (96, 8)


def test_a_quota_still_limits_ranks_that_are_bound(on):
    fake = on(replace(DGX, files=CGROUP | {"sys/fs/cgroup/cpu.max": "3200000 100000"}))
    assert values(fake.start(fake.torchrun(8), BINDINGS["exclusive"])[0], "workers") == [3] * 8


def srun(rank, **more):
    """One task a rank, from a script that exports only what torch.distributed asks for."""
    torch_variables = {"RANK": str(rank), "WORLD_SIZE": "8", "LOCAL_RANK": str(rank)}
    return torch_variables | {"SLURM_CPUS_PER_TASK": "12", "SLURM_PROCID": str(rank)} | more


@pytest.mark.parametrize("affinities", [None, BINDINGS["exclusive"]])
@pytest.mark.parametrize("gpus_per_task", [False, True])
def test_a_slurm_task_for_each_rank_keeps_its_cores_and_its_gpu(affinities, gpus_per_task, on):
    ranks = [srun(rank, CUDA_VISIBLE_DEVICES=str(rank)) if gpus_per_task else srun(rank) for rank in range(8)]
    plans, _ = on(DGX).start(ranks, affinities)
    assert values(plans, "workers") == [11] * 8
    assert [plan.placement.devices for plan in plans] == [(0 if gpus_per_task else rank,) for rank in range(8)]
    assert read_launch().local_size == 8


def test_virtual_local_ranks_each_get_their_card_and_its_socket(on):
    fake = on(DGX)
    plans, _ = fake.start(fake.torchrun(8, virtual=True))
    assert {plan.placement.devices for plan in plans} == {(0,)} and read_launch().local_rank == 7
    assert sorted(core for plan in plans[4:] for core in plan.cores.bound_to) == list(DGX.cores_of(1))


def test_more_ranks_than_gpus_are_refused_however_they_were_started(on):
    fake = on(Host((T4,)))
    by_hand = [{"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_RANK": str(rank)} for rank in range(2)]
    for ranks in (fake.torchrun(2), fake.torchrun(2, virtual=True), by_hand):
        with pytest.raises(UserError, match="--nproc-per-node=gpu"):
            fake.start(ranks)


@pytest.mark.parametrize("environment", [SLICE.environment, {}])
def test_nvml_is_asked_about_the_slice(environment, on):
    on(replace(SLICE, environment=environment))
    (gpu,) = read_gpus()
    assert GpuReader([gpu.uuid])()["gpu_memory_gb"] == 2


@pytest.mark.parametrize(
    ("files", "free"),
    [
        (CGROUP, 68),
        (CGROUP | {"sys/fs/cgroup/memory.stat": f"file {90 * GB}\nshmem {85 * GB}\ninactive_file {5 * GB}"}, 33),
        (CGROUP | {"sys/fs/cgroup/memory.max": "max"}, 512),
        (
            {
                "proc/self/cgroup": "4:memory:/slurm/job",
                "sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes": "9223372036854771712",
                "sys/fs/cgroup/memory/slurm/memory.limit_in_bytes": str(50 * GB),
                "sys/fs/cgroup/memory/slurm/memory.usage_in_bytes": str(49 * GB),
                "sys/fs/cgroup/memory/slurm/memory.stat": f"inactive_file 0\ntotal_inactive_file {20 * GB}",
            },
            21,
        ),
    ],
)
def test_free_memory_is_the_limit_less_what_cant_be_reclaimed(files, free, on):
    on(replace(CONTAINER, files=files))
    assert read_cpu().free_memory == free * GB


HALF_PEAKS = {
    "NVIDIA B200": 2250,
    "NVIDIA GH200 480GB": 989,
    "NVIDIA GH200 144G HBM3e": 989,
    "NVIDIA H800": 989,
    "NVIDIA H800 PCIe": 756,
    "NVIDIA GeForce RTX 5090": 209.5,
    "NVIDIA RTX 6000 Ada Generation": 364,
    "NVIDIA L4": 121,
    "NVIDIA L40": 181,
    "NVIDIA L40S": 362,
    "NVIDIA A10": 125,
    "NVIDIA A10G": 70,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A30": 165,
}
UNLISTED = ["NVIDIA GB200", "NVIDIA H20", "Quadro RTX 6000", "NVIDIA GeForce RTX 5090 Laptop GPU", A100_SLICE.name]


def test_the_data_sheet_tells_cards_with_like_names_apart():
    assert {name: peaks(name).half for name in HALF_PEAKS} == HALF_PEAKS
    assert [peaks(name).memory_gbs for name in ("NVIDIA H200", "NVIDIA GH200 480GB")] == [4800, 4000]
    assert [name for name in UNLISTED if peaks(name)] == []


def test_an_older_run_that_couldnt_use_its_gpu_still_gets_its_finding():
    stored = json.loads((FIXTURES / "format1/records.json").read_text())
    stored["facts"]["gpu_problem"] = "The host has 1 GPU(s), but torch 2.11.0+cpu is a CPU-only build."
    Path("records.json").write_text(json.dumps(stored))
    finding = diagnose(read_records(Path()))[0]
    assert finding.cause == "gpu_unused" and "CPU-only" in finding.evidence and "doctor" in finding.fix
