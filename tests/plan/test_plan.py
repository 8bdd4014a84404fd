import dataclasses
from pathlib import Path

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from tests.running import train
from trainer import UserError
from trainer.config.compose import replace
from trainer.config.schema import Config, OptimConfig
from trainer.data.order import Order
from trainer.hardware.cpu import Cpu, read_cpu
from trainer.hardware.gpu import Gpu
from trainer.hardware.launch import Launch
from trainer.optim import build_optimizer, lr_factor, suits_fused_kernels
from trainer.plan.facts import Machine, Workload
from trainer.plan.placement import place
from trainer.plan.plan import make_plan
from trainer.plan.speed import after_timing, rewrite_names, rewrites_after_timing
from trainer.speedups.rewrites.backend import REWRITES
from trainer.step.model import is_mostly_pointwise
from trainer.training.image_inputs import cache_filling

GB = 10**9
IMAGES = Workload("images", 50_000, 28 * GB, frozenset({2}), jpeg_engine=True, free_gpu_memory=80 * GB)
SOCKETS = {0: tuple(range(64)), 1: tuple(range(64, 128))}


def host(ranks=1, rank=0, gpus=8, capability=(9, 0), user_threads=None, **cpu):
    cards = tuple(Gpu("card", capability, 80 * GB, numa_node=index // 4) for index in range(gpus))
    cpu = Cpu(**{"allowed": tuple(range(128)), "numa": SOCKETS, "free_memory": 500 * GB} | cpu)
    return Machine(Launch(rank, ranks, rank, ranks, user_threads), cpu, cards)


def plan(machine, work=IMAGES, **changes):
    config = replace(Config(), {key.replace("__", "."): value for key, value in changes.items()})
    return make_plan(config, machine, place(config, machine), work)


def values(*arguments, **changes):
    return {name: setting.value for name, setting in plan(*arguments, **changes).settings().items()}


def test_eight_ranks_share_a_containers_quota_on_their_own_sockets():
    plans = [plan(host(8, rank, quota=48.0)) for rank in range(8)]
    assert sum(p.cores.workers.value + p.cores.threads.value for p in plans) == 48
    assert "cgroup quota" in plans[0].cores.workers.reason
    assert sorted(core for p in plans[:4] for core in p.cores.bound_to) == list(SOCKETS[0])
    assert sorted(core for p in plans[4:] for core in p.cores.bound_to) == list(SOCKETS[1])


def test_ranks_arent_bound_when_that_would_cost_them_cores():
    assert plan(host(4)).cores.bound_to == ()


def test_precision_follows_the_card():
    assert [values(host(capability=c))["precision"] for c in ((7, 5), (8, 0))] == ["fp16", "bf16"]
    on_cpu = values(host(gpus=0))
    assert on_cpu["precision"] == "fp32" and not any(on_cpu[k] for k in ("compile", "channels_last", "cudnn_benchmark"))


@pytest.mark.parametrize(
    ("model", "is_fused"),
    [
        (torch.nn.Embedding(4, 2), True),
        (torch.nn.Embedding(4, 2, sparse=True), False),
        (torch.nn.Linear(2, 2, dtype=torch.complex64), False),
    ],
)
def test_the_plan_claims_a_fused_optimizer_only_where_one_is_built(model, is_fused):
    work = dataclasses.replace(IMAGES, suits_fused_optimizer=suits_fused_kernels(model))
    assert values(host(), work)["fused_optimizer"] is is_fused


def test_explicit_values_win():
    chosen = values(
        host(user_threads=3), speed__threads=5, data__workers=0, speed__channels_last=False, data__decode="cpu"
    )
    assert [chosen[name] for name in ("threads", "workers", "channels_last", "decode")] == [5, 0, False, "cpu"]
    assert values(host(user_threads=3))["threads"] == 3


def test_a_resnet_50_skips_cudnns_search_and_folds_its_stem_where_that_was_seen_to_pay():
    resnet = dataclasses.replace(IMAGES, mostly_pointwise=True, has_stem=True)
    cases = [(host(), IMAGES), (host(), resnet), (host(capability=(8, 0)), resnet)]
    chosen = [*(values(*case) for case in cases), values(host(), resnet, speed__precision="fp32")]
    assert [settings["cudnn_benchmark"] for settings in chosen] == [True, False, False, True]
    assert [settings["fold_stem"] for settings in chosen] == [False, True, False, False]
    with torch.device("meta"):
        models = map(torchvision.models.get_model, ["resnet50", "resnet18", "mobilenet_v2"])
        assert list(map(is_mostly_pointwise, models)) == [True, False, False]


def test_rewrites_are_on_where_they_were_seen_to_pay_and_python_has_time_to_launch_them():
    speed = plan(host(), IMAGES).speed
    assert rewrite_names(speed.rewrites.value) == tuple(REWRITES)
    assert values(host(capability=(8, 0)))["rewrites"] is False
    cases = [(0.3, False), (0.9, True), (0.4, False)]
    assert [bool(rewrites_after_timing(speed, issue, 1, graph).value) for issue, graph in cases] == [True, True, False]
    chosen = plan(host(capability=(8, 0)), IMAGES, speed__rewrites=("gelu",)).speed
    assert rewrites_after_timing(chosen, 0.9, 1, graph=False).value == ("gelu",)


@pytest.mark.parametrize(
    ("value", "names"), [(True, tuple(REWRITES)), (False, ()), ((), ()), (("gelu", "patches"), ("gelu", "patches"))]
)
def test_rewrites_are_switched_all_at_once_or_by_name(value, names):
    for capability in [(8, 0), (9, 0)]:
        assert rewrite_names(plan(host(capability=capability), speed__rewrites=value).speed.rewrites.value) == names


def test_the_cache_goes_where_it_fits():
    assert [values(host(), **c)["cache"] for c in ({}, {"data__cache": True}, {"data__decode": "cpu"})] == [
        False,
        "gpu",
        "host",
    ]
    assert values(host(free_memory=GB), data__decode="cpu", data__cache=True)["cache"] is False


@pytest.mark.parametrize("kind", ["images", "tensors"])
def test_a_cache_that_the_user_turned_off_is_known_as_the_users_choice(kind):
    work = dataclasses.replace(IMAGES, kind=kind)
    assert plan(host(), work, data__cache=False).cache.is_users
    assert not plan(host(), work).cache.is_users


def test_the_gpu_cache_is_on_only_if_it_saves_more_decoding_than_filling_it_on_every_rank_takes():
    small = dataclasses.replace(IMAGES, data_bytes=GB)
    assert [values(host(ranks), small, train__epochs=5)["cache"] for ranks in (1, 4, 8)] == ["gpu", "gpu", False]
    assert "each of 8 GPUs" in plan(host(8), small, train__epochs=5).cache.reason
    assert values(host(8), small, train__epochs=5, data__decode="workers")["cache"] == "host"


def test_each_of_several_caches_is_filled_with_every_image_before_the_first_step():
    def filled(ranks, rank, steps_done=0):
        chosen = plan(host(ranks, rank), dataclasses.replace(IMAGES, data_bytes=GB))
        return [index for ticket in cache_filling(range(200), chosen, steps_done) or () for index in ticket.indices]

    assert filled(1, 0) == [] and filled(4, 0) == filled(4, 3) == list(range(200))
    assert filled(4, 0, steps_done=7 * 781) == []  # The three epochs that are left wouldn't repay it.


def test_decoding_follows_the_card():
    def decode(**facts):
        return plan(host(), dataclasses.replace(IMAGES, **facts)).decode

    assert [decode().value, decode(jpeg_engine=False).value] == ["gpu", "workers"]
    assert decode(kernel_problem="Triton can't run here").value == "cpu"
    assert "the transform Lambda" in decode(kind="samples", kept_on_cpu="the transform Lambda").reason
    with pytest.raises(UserError, match="there is no GPU"):
        plan(host(gpus=0), data__decode="workers")


def test_norms_and_biases_can_be_spared_from_weight_decay():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
    for parameter in model.parameters():
        parameter.data.fill_(1)
        parameter.grad = torch.zeros_like(parameter)
    optim = OptimConfig(name="sgd", lr=1, weight_decay=0.5, decay_norms=False)
    build_optimizer(model, Config(optim=optim)).step()
    assert [parameter.mean().item() for parameter in model.parameters()] == [0.5, 1, 1, 1]


def test_one_process_names_the_idle_gpus():
    assert plan(host(gpus=3)).placement.idle_gpus == (1, 2)
    assert plan(host(gpus=3), devices=[1]).placement.idle_gpus == ()
    assert plan(host(gpus=3), strategy="dp").placement.devices == (0, 1, 2)


@pytest.mark.parametrize(
    ("machine", "changes", "cure"),
    [
        (host(4, gpus=2), {}, "--nproc-per-node=gpu"),
        (host(2), {"strategy": "dp"}, "strategy=ddp"),
        (host(gpus=2), {"devices": [2]}, "GPUs 0 to 1"),
        (host(gpus=0), {"data__decode": "gpu"}, "data.decode=auto"),
        (host(3), {"train__batch_size": 2}, "train.batch_size=3"),
    ],
)
def test_an_impossible_launch_names_its_cure(machine, changes, cure):
    with pytest.raises(UserError, match=cure):
        plan(machine, **changes)


def test_compile_and_graph_are_decided_by_the_timed_step():
    speed = plan(host()).speed
    decide = lambda *timing: [setting.value for setting in after_timing(speed, *timing)]  # noqa: E731
    assert decide(0.008, 0.054, 17_000, None) == [True, False]
    assert decide(0.015, 0.054, 17_000, None) == [True, True]  # Rewritten, BatchNorm takes Python longer.
    assert not after_timing(plan(host(), speed__rewrites=()).speed, 0.015, 0.054, 17_000, None)[1].value
    assert decide(0.015, 0.054, 1_000, None) == [False, False]
    # Python's 28 ms are under half of this step only until it is compiled.
    assert [decide(0.028, 0.057, steps, None) for steps in (17_000, 1_000)] == [[True, True], [False, False]]
    assert decide(0.001, 0.001, 17_000, None) == [False, True]
    assert decide(0.001, 0.001, 17_000, "it prints") == [False, False]
    assert decide(0.002, 0.002, 17_000, None, 0.0001) == [False, True]
    assert [decide(0.04, 0.06, 17_000, None, exchange)[1] for exchange in (0.0006, 0.005)] == [True, False]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box",
            "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/cpu.max": "150000 100000",
        },
        {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "75000 50000"},
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/docker/abc\n2:cpuset:/",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "150000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_quotas_are_read_from_either_cgroup_version(files, tmp_path):
    for name, text in (files | {"sys/devices/system/node/node1/cpulist": "0-1,4"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    cpu = read_cpu(tmp_path, {"SLURM_CPUS_PER_TASK": "6"})
    assert (cpu.quota, cpu.slurm, cpu.numa, cpu.usable()[0]) == (1.5, 6, {1: (0, 1, 4)}, 1)


@pytest.mark.slow
def test_a_users_omp_threads_win_and_torchruns_default_doesnt():
    Path("pools.py").write_text("""
import threadpoolctl, torch
from toy import Toy, Noisy  # a Recipe
fetch = Noisy.__getitem__
def checked(self, index):
    assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} | {torch.get_num_threads()} == {1}
    return fetch(self, index)
Noisy.__getitem__ = checked
""")
    short = "train.batch_size=20 train.max_steps=2"
    assert "OMP" not in train(f"recipe=toy {short}", 2, fresh=True).summary["settings"]["threads"]["reason"]
    own = train(f"recipe=toy {short}", 2, folder="own", env={"OMP_NUM_THREADS": "1"}).summary["settings"]["threads"]
    assert own == {"value": 1, "reason": "your OMP_NUM_THREADS"}
    train(f"recipe=pools {short} speed.threads=3 data.workers=1", folder="workers")


@given(st.integers(1, 5), st.integers(5, 30), st.integers(30, 99), st.integers(0, 2))
def test_ranks_together_get_the_batches_of_one(ranks, batch, samples, skipped):
    def steps(rank, size):
        order = Order(3, batch, rank, size, first_position=skipped, epochs=2)
        return [ticket.indices.tolist() for ticket in order.requests(samples) if ticket]

    shares = [steps(rank, ranks) for rank in range(ranks)]
    assert [[index for share in step for index in share] for step in zip(*shares, strict=True)] == steps(0, 1)
    validation = [Order(3, batch, rank, ranks, training=False, epochs=1).requests(samples) for rank in range(ranks)]
    assert [i for requests in validation for t in requests if t for i in t.indices] == list(range(samples))


def test_schedules():
    assert [lr_factor(OptimConfig(schedule="cosine"), step, 0, 14, 4) for step in (0, 3, 4, 9)] == [0.25, 1, 1, 0.5]
    assert [lr_factor(OptimConfig(schedule="step"), 0, e, None, 0) for e in (29, 30, 60)] == pytest.approx(
        [1, 0.1, 0.01]
    )
