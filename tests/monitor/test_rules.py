import pytest

from tests.records import cluster, rank, run
from trainer.monitor.diagnose.rules import diagnose, verdict
from trainer.monitor.measure.efficiency import mfu
from trainer.monitor.reports.stored import read_records, write_records

BUSY = {"worker_cores": 3.0, "gpu_util": 0.59}
SLOW = {"flops_per_sample": {"bfloat16": 1e8}, "profile": {"kernels": [["wgrad_alg0", 80.0, 0.8]]}}
NEW_SHAPES = {"new_shapes": 100, "new_shape_seconds": 55}
WORTH_A_CACHE = {"images": True, "cache_would_pay": True}
RECOMPUTING = {"speed.activation_checkpointing": True}


def recomputing(peak_gb):
    record = rank(0, {"recompute": 0.25})
    record.memory = {"gpu_peak_gb": peak_gb, "gpu_limit_gb": 140.0}
    return record


CASES = {
    "data_cpu": (run(rank(0, {"data": 0.41}, BUSY)), 0.41, ["data.workers=7"]),
    "data_io": (run(rank(0, {"data": 0.5}, {"worker_cores": 0.2, "gpu_util": 0.5})), 0.5, ["data.workers=8"]),
    "data_decoder": (
        run(rank(0, {"data": 0.6}, {"gpu_util": 0.4}, {"decode_seconds": 95, "load_seconds": 30}), **WORTH_A_CACHE),
        0.6,
        ["data.cache=true"],
    ),
    "data_startup": (
        run(rank(0, {"data": 0.2}, counts={"epoch_starts": 10, "epoch_start_seconds": 20})),
        0.2,
        ["data.prefetch=40"],
    ),
    "straggler": (cluster(64, 41), 0.3, ["data.workers=6"]),
    "communication": (
        run(*(rank(n, {"transfer": 0.25}) for n in (0, 1))),
        0.25,
        ["train.batch_size=256", "train.accumulate=4"],
    ),
    "launch_bound": (run(rank(readings={"gpu_util": 0.2})), 0.8, ["speed.cuda_graph=true"]),
    "host_sync": (run(rank(readings={"gpu_util": 0.6}, syncs=["mine.py:12: loss.item()"])), 0.4, []),
    "cpu_oversubscribed": (
        run(rank(readings={"thread_queued": 0.5}, devices=[], capability=None, threads=64)),
        0.5,
        ["speed.threads=15"],
    ),
    "cpu_quota": (
        run(rank(readings={"thread_queued": 0.4, "quota_throttled": 0.9, "gpu_util": 0.5}, quota=2.0)),
        0.4,
        [],
    ),
    "cpu_stolen": (run(rank(readings={"cpu_stolen": 0.3}, devices=[], capability=None)), 0.3, []),
    "overhead": (
        run(rank(0, {"checkpoint": 0.3}), config={"checkpoint.every_steps": 10}),
        0.3,
        ["checkpoint.every_steps=150"],
    ),
    "gc": (run(rank(0, {"gc": 0.2})), 0.2, []),
    "recomputation": (run(recomputing(20), config=RECOMPUTING), 0.25, ["speed.activation_checkpointing=false"]),
    "float64": (run(rank(flops_per_sample={"float64": 10e9})), 0.99, ["speed.precision=bf16"]),
    "no_tensor_cores": (run(rank(flops_per_sample={"float32": 10e9}, capability=7.5)), 0.99, ["speed.precision=fp16"]),
    "slow_kernel": (run(rank(**SLOW)), 0.79, ["speed.cudnn_benchmark=true"]),
    "shape_churn": (
        run(rank(0, {}, {"gpu_util": 0.5}, NEW_SHAPES, cudnn_benchmark=True)),
        0.5,
        ["speed.cudnn_benchmark=false"],
    ),
    "debug_mode": (run(rank(readings={"gpu_util": 0.3}, debug_modes=["CUDA_LAUNCH_BLOCKING"])), 1.0, []),
    "gpu_unused": (run(idle_gpus=[1, 2, 3]), 0.75, []),
    "gpu_throttled": (run(rank(readings={"throttled": 1.0, "sm_clock_mhz": 990.0})), 0.5, []),
    "gpu_shared": (run(rank(readings={"others_util": 0.45})), 0.45, []),
    "dataparallel": (run(rank(0, {"replicate": 0.2}, {"gpu_util": 0.7}, devices=["a", "a"]), strategy="dp"), 0.3, []),
}


@pytest.mark.parametrize("cause", CASES)
def test_each_cause_is_the_only_finding_of_its_record(cause):
    record, share, overrides = CASES[cause]
    (finding,) = diagnose(record)
    assert (finding.cause, finding.share, finding.overrides) == (cause, pytest.approx(share, abs=0.01), overrides)
    assert finding.changes_results == (cause in ("communication", "float64", "no_tensor_cores"))


def test_recomputation_that_the_memory_needs_is_no_finding():
    assert diagnose(run(recomputing(100), config=RECOMPUTING)) == []
    assert diagnose(run(recomputing(20))) == []  # The trainer turned it on when memory ran out.


def test_a_healthy_run_at_the_power_cap_says_what_bounds_it():
    record = run(rank(0, {"data": 0.02, "validation": 0.05}, {"sm_clock_mhz": 1500.0}))
    assert diagnose(record) == [] and "bound by compute, 93%" in verdict(record, [])[0]


def test_a_straggler_is_named_with_its_host_and_its_reason():
    (finding,) = diagnose(cluster(64, 41))
    assert finding.rank == 41 and "rank 41 on node5" in finding.evidence and "100% CPU" in finding.evidence
    hot = rank(1, readings={"sm_clock_mhz": 1200.0}, counts={"late_compute": 30.0})
    assert "1,200 MHz" in diagnose(run(rank(0, {"waiting": 0.3}), hot))[0].evidence
    taking_turns = run(*(rank(n, {"waiting": 0.15}, counts={"late_compute": 15.0}) for n in (0, 1)))
    assert [(f.rank, "rotating" in f.evidence) for f in diagnose(taking_turns)] == [(None, True)]


@pytest.mark.parametrize(("queued", "cure"), [(0.0, "Make batches cost the same"), (0.3, "Stop other programs")])
def test_ranks_that_take_turns_on_a_busy_host_arent_told_to_even_out_their_batches(queued, cure):
    readings = {"thread_queued": queued}
    ranks = [rank(n, {"waiting": 0.2}, readings, {"late_compute": 14.0}, devices=[], workers=0) for n in range(2)]
    (finding,) = [finding for finding in diagnose(run(*ranks)) if finding.cause == "straggler"]
    assert finding.fix.startswith(cure)


def test_a_slower_kind_of_card_isnt_taken_for_a_hot_one():
    fast = rank(0, {"waiting": 0.5}, {"sm_clock_mhz": 2700.0}, devices=["NVIDIA GeForce RTX 4090"])
    slow = rank(1, {}, {"sm_clock_mhz": 1800.0}, {"late_compute": 50.0}, devices=["NVIDIA GeForce RTX 2080 Ti"])
    (finding,) = diagnose(run(fast, slow))
    assert "RTX 2080 Ti, against NVIDIA GeForce RTX 4090" in finding.evidence
    assert "MHz" not in finding.evidence and "cooling" not in finding.fix


def test_advice_on_precision_suits_the_oldest_card():
    ranks = [rank(n, flops_per_sample={"float32": 10e9}, capability=c) for n, c in enumerate((8.9, 7.5))]
    assert diagnose(run(*ranks))[0].overrides == ["speed.precision=fp16"]


def test_the_peak_of_mixed_cards_is_their_sum():
    both = rank(devices=["NVIDIA GeForce RTX 4090", "NVIDIA GeForce RTX 2080 Ti"])
    assert mfu(both.facts, both.tally) == pytest.approx(60e9 * 2560 / 218.8e12)


def on_two_cores(process, workers, queued, pool_queued, workers_queued):
    """The one finding of a CPU run whose cores are both busy, by the job or by others."""
    readings = {"process_cores": process, "worker_cores": workers, "busy_cores": 1.9, "idle_cores": 0.02}
    readings |= {"thread_queued": queued, "threads_queued": pool_queued, "worker_queued": workers_queued}
    (finding,) = diagnose(run(rank(readings=readings, devices=[], capability=None, threads=2, cores=2)))
    return finding


@pytest.mark.parametrize("readings", [(0.29, 0.22, 0.59, 1.11, 0.85), (1.08, 0.0, 0.39, 0.86, 0.0)])
def test_cores_that_other_programs_take_are_blamed_on_them(readings):
    finding = on_two_cores(*readings)
    assert "other programs" in finding.evidence
    assert not finding.overrides


def test_a_job_that_mostly_sleeps_isnt_told_that_other_programs_slow_it():
    readings = {"process_cores": 0.13, "busy_cores": 1.58, "idle_cores": 0.41}
    readings |= {"thread_queued": 0.07, "threads_queued": 0.12}
    assert diagnose(run(rank(readings=readings, devices=[], capability=None, threads=2, cores=2))) == []


def test_workers_that_crowd_the_threads_are_named():
    assert "0.5 busy workers" in on_two_cores(1.55, 0.28, 0.16, 0.39, 0.2).evidence


def test_stolen_time_costs_nothing_while_the_gpu_stays_busy():
    assert diagnose(run(rank(readings={"cpu_stolen": 0.3}))) == []


def test_without_triton_the_advice_is_a_compiler_and_not_a_compile():
    settings = {"compile": {"value": False, "reason": ""}, "decode": {"value": "cpu", "reason": ""}}
    facts = {"images": True, "settings": settings, "triton_problem": "No compiler. Install one."}
    assert "speed.compile" not in " ".join(verdict(run(**facts), []))
    starved = rank(0, {"data": 0.41}, BUSY | {"idle_cores": 0.0}, cores=4)
    assert diagnose(run(starved, **facts))[0].fix.endswith("No compiler. Install one.")


def test_more_workers_are_advised_only_when_cores_are_free():
    assert diagnose(CASES["data_cpu"][0])[0].expected_gain == pytest.approx(1 / 0.59)
    full = run(rank(0, {"data": 0.41}, BUSY | {"idle_cores": 0.0}, cores=4), config={"data.decode": "cpu"}, images=True)
    assert diagnose(full)[0].overrides == ["data.decode=auto"]


def test_a_saturated_decoder_isnt_taken_for_busy_workers():
    counts = {"decode_seconds": 95, "prefetch_seconds": 99, "load_seconds": 140}
    (finding,) = diagnose(run(rank(0, {"data": 0.66}, {"gpu_util": 0.34}, counts, workers=14), images=True))
    assert finding.cause == "data_decoder" and "more cores" not in finding.fix
    assert "decoder is busy 95% of the time, and the 14 worker(s) 10%" in finding.evidence


def test_a_gpu_that_idles_behind_a_saturated_loader_is_the_loaders_doing():
    readings = {"gpu_util": 0.33, "worker_cores": 13.5, "idle_cores": 0.2}
    counts = {"load_seconds": 1390, "load_cpu_seconds": 1350}
    starved = rank(0, {"data": 0.18}, readings, counts, workers=14)
    (finding,) = diagnose(run(starved, config={"data.decode": "cpu"}, images=True))
    assert (finding.cause, finding.overrides) == ("data_cpu", ["data.decode=auto"])
    assert (finding.share, finding.expected_gain) == pytest.approx((0.67, 1 / 0.33))


def test_faster_launches_are_promised_no_more_than_the_loader_can_feed():
    (finding,) = diagnose(run(rank(0, {}, {"gpu_util": 0.2}, {"load_seconds": 200})))
    assert (finding.cause, finding.expected_gain) == ("launch_bound", pytest.approx(1.5))


def test_what_keeps_images_on_the_cpu_is_named_with_its_cost():
    counts = {"load_seconds": 1400, "load_cpu_seconds": 1280}
    busy = rank(0, {"data": 0.5}, {"gpu_util": 0.5, "worker_cores": 13.5, "idle_cores": 0.2}, counts, workers=14)
    findings = diagnose(record := run(busy, kept_on_cpu="the transform Lambda"))
    assert "Drop or replace the transform Lambda" in findings[0].fix
    assert "the transform Lambda. That costs 5.0 ms an image, or 12.8 cores" in " ".join(verdict(record, findings))


def test_two_causes_come_in_the_order_in_which_their_fixes_help():
    shares = {"data": 0.15, "gc": 0.3}
    between_steps = run(rank(0, shares, counts={"data_host_seconds": 15, "data_cpu_seconds": 15}, workers=0))
    assert [finding.cause for finding in diagnose(between_steps)] == ["gc", "data_cpu"]
    loader, collector = diagnose(run(rank(0, shares, BUSY)))  # A shorter step would only wait longer for these workers.
    assert (loader.cause, collector.cause, collector.expected_gain) == ("data_cpu", "gc", 1.0)


def test_idle_gpus_get_the_ddp_command():
    assert diagnose(CASES["gpu_unused"][0])[0].fix.endswith("torchrun --nproc-per-node=gpu -m trainer recipe=resnet50")


def test_what_isnt_known_isnt_guessed():
    known, unknown = rank(), rank(devices=["NVIDIA H200 Laptop"], readings={"gpu_util": None})
    assert mfu(known.facts, known.tally) == pytest.approx(60e9 * 2560 / 989e12)
    assert mfu(unknown.facts, unknown.tally) is None and diagnose(run(unknown)) == []


def test_memory_and_utilization_are_explained():
    assert "Memory in use isn't utilization" in verdict(CASES["launch_bound"][0], [])[-1]
    assert "utilization isn't speed" in verdict(run(rank(readings={"sm_activity": 0.07})), [])[-1]


def test_workers_with_nothing_to_do_arent_taken_for_slow_storage():
    def cause(counts):
        (finding,) = diagnose(run(rank(0, {"data": 0.28}, {"worker_cores": 2.6, "gpu_util": 0.7}, counts, workers=14)))
        return finding.cause, bool(finding.overrides)

    assert cause({"load_seconds": 200, "load_cpu_seconds": 190}) == ("data_cpu", False)
    assert cause({"load_seconds": 1400, "load_cpu_seconds": 190}) == ("data_io", True)


@pytest.mark.parametrize(
    "counts", [{"load_seconds": 200, "data_cpu_seconds": 8}, {"load_seconds": 60, "data_cpu_seconds": 1}]
)
def test_a_steady_wait_for_the_hand_over_isnt_blamed_on_storage(counts):
    counts |= {"data_host_seconds": 13, "load_cpu_seconds": 20, "stalls": 9, "stall_seconds": 0.3}
    (finding,) = diagnose(run(rank(0, {"data": 0.13}, {"worker_cores": 0.3}, counts)))
    assert (finding.cause, finding.overrides) == ("data_cpu", []) and "handing each batch" in finding.evidence
    (images,) = diagnose(run(rank(0, {"data": 0.13}, {"worker_cores": 0.3}, counts), images=True))
    assert "separate tensors" in finding.fix and "One thread" in images.fix


def test_a_loader_that_sleeps_gets_workers_also_on_a_busy_host():
    readings = {"idle_cores": 0.0, "process_cores": 0.1, "worker_cores": 0.0}
    counts = {"data_host_seconds": 70, "data_cpu_seconds": 3}
    (finding,) = diagnose(run(rank(0, {"data": 0.7}, readings, counts, workers=0, devices=[], cores=2)))
    assert (finding.cause, finding.overrides) == ("data_io", ["data.workers=3"])


@pytest.mark.parametrize(
    ("graph", "fix"),
    [
        ({"reason": "it calls print()", "basis": "unsafe"}, "Change that in the recipe"),
        ({"reason": "it takes 9 ms", "basis": "exchange"}, "Train on one GPU"),
        ({"reason": "safe exchange failed", "basis": "auto"}, "speed.cuda_graph=true"),
        ({"reason": "capture isn't safe: stored by the first release"}, "Change that in the recipe"),
    ],
)
def test_the_fix_for_launch_bound_follows_from_why_there_is_no_graph(graph, fix, workdir):
    record = run(rank(readings={"gpu_util": 0.2}))
    record.facts.settings["cuda_graph"] = {"value": False, **graph}
    write_records(workdir, record)
    assert fix in diagnose(read_records(workdir))[0].fix


@pytest.mark.parametrize(("steps", "causes"), [(1, []), (2, []), (6, ["shape_churn"])])
def test_one_late_compile_is_no_churn(steps, causes):
    record = run(rank(0, {"compile": 0.4}, counts={"compiling_steps": steps}))
    assert [finding.cause for finding in diagnose(record)] == causes


def test_workers_that_would_crowd_a_scripts_threads_come_with_fewer_threads_and_no_promise():
    readings = {"gpu_util": None, "process_cores": 1.3, "worker_cores": 0.0, "idle_cores": 0.7}
    counts = {"data_host_seconds": 60.0, "data_cpu_seconds": 60.0}
    record = run(rank(0, {"data": 0.6}, readings, counts, devices=[], cores=2, threads=2, workers=0), framework="torch")
    record.facts.config = {}
    (finding,) = diagnose(record)
    assert "num_workers=1" in finding.fix and "set_num_threads(1)" in finding.fix and finding.expected_gain is None
