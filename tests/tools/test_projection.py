import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from tests.running import train
from tests.tools.test_scale import job
from trainer.monitor.measure.inspection import SYNC_STEP, Inspector
from trainer.monitor.measure.records import RankFacts, RunFacts
from trainer.monitor.measure.timeline import StepNotes, Timeline
from trainer.monitor.measure.windows import WindowBuilder
from trainer.monitor.reports.stored import read_records
from trainer.tools.scale.curve import make_curve
from trainer.tools.scale.projection import Link, Parameters, StepProfile, profile_step, project
from trainer.tools.scale.projection_links import ethernet, infiniband, nvlink, pcie
from trainer.tools.scale.projection_report import projection_tables
from trainer.tools.scale.report import read_curve, write_curve

LINK_ALONE = Parameters(overlap_cost=0, step_variation=0)
STEP = StepProfile(100, 0.3, 0.2, [[60e6, 0.15], [40e6, 0.0]], 0)  # At 8 Gbit/s, two devices hide 60 ms of 100.


def test_a_graph_that_ddp_lacks_is_named_and_not_projected():
    graphed, eager = ({"cuda_graph": {"value": on, "reason": "why"}} for on in (True, False))
    alone, two = job(25_600, settings=graphed), job(5120, 2, settings=eager)
    curve = make_curve([alone, job(2560, strategy="ddp", settings=eager), two])
    assert curve.notes == [
        "Unlike single x 1, ddp runs with cuda_graph=false (why). Its efficiency includes the effect of that."
    ]
    assert curve.projections[0].efficiency == pytest.approx(0.1, rel=0.02)
    assert "only over a fast link" in make_curve([alone, two]).notes[-1]


def test_only_the_exchange_that_outlasts_backward_is_projected():
    link = Link("", gbps=8, latency_us=0)  # Between two devices, 1 MB takes 1 ms.
    step = StepProfile(100, 0.3, 0.2, [[50e6, 0.15], [30e6, 0.01], [20e6, 0.0]], loader_seconds=0.68)
    projected = project(step, link, 2, parameters=LINK_ALONE)
    assert (projected.efficiency, projected.samples_per_second) == pytest.approx((0.3 / 0.34, 200 / 0.34))
    assert projected.loader_cores == pytest.approx(4)
    assert Link("", 8, 10).all_reduce_seconds(8e6, 8) == pytest.approx(14 * (1e-3 + 1e-5))


@pytest.mark.parametrize(
    ("devices", "cores", "threads", "lost"),
    [([], 1.0, 1, 0.015), ([], 0.0, 1, 0), ([], 4.0, 4, 0.015 / 4), (["a GPU"], 1.0, 1, 0)],
)
def test_busy_cpu_ranks_pay_for_the_exchange_that_backward_hides(devices, cores, threads, lost):
    record = job(2560)
    record.ranks[0].facts.devices, record.ranks[0].facts.threads = devices, threads
    record.ranks[0].measured.readings["process_cores"] = [cores, 100]
    step = replace(STEP, core_cost=profile_step(record).core_cost)
    # The first bucket is hidden for its 60 ms, in which it needs a quarter of a core.
    projected = project(step, Link("", 8, 0), 2, Link("", 32, 0), LINK_ALONE)
    assert projected.samples_per_second == pytest.approx(200 / (0.34 + lost))


def test_an_exchange_beside_backward_slows_it():
    projected = project(STEP, Link("", 8, 0), 2, parameters=replace(LINK_ALONE, overlap_cost=0.5))
    assert projected.efficiency == pytest.approx(0.3 / (0.3 + 0.04 + 0.03))


@pytest.mark.parametrize(("devices", "expected_maximum"), [(1, 0), (2, 0.564), (8, 1.424), (64, 2.344)])
def test_a_step_lasts_as_long_as_the_slowest_devices(devices, expected_maximum):
    projected = project(replace(STEP, buckets=[]), pcie(4), devices, parameters=Parameters(step_variation=0.1))
    assert 1 / projected.efficiency - 1 == pytest.approx(0.1 * expected_maximum, abs=0.003)


@pytest.mark.parametrize(
    ("devices", "workers", "idle_cores", "hidden"),
    [(["a GPU"], 2, 0.0, 0.05), ([], 2, 0.9, 0.05), ([], 2, 0.0, 0), ([], 0, 0.9, 0)],
)
def test_an_exchange_costs_nothing_while_the_step_would_wait_for_workers(devices, workers, idle_cores, hidden):
    record = job(2560, shares={"data": 0.5})
    record.ranks[0].facts.devices, record.ranks[0].facts.workers = devices, workers
    record.ranks[0].measured.readings["idle_cores"] = [idle_cores, 100]
    projected = project(profile_step(record), Link("", 8, 0), 2, parameters=LINK_ALONE)
    assert projected.efficiency == pytest.approx(0.1 / (0.2 - hidden))


def test_steps_of_unequal_length_make_ranks_wait():
    builder = WindowBuilder(0)
    for number, seconds in enumerate(np.random.default_rng(0).normal(0.1, 0.02, 2000)):
        builder.add(StepNotes(number, 256, False, False, False, (0.0, 0.0), {}), [("backward", seconds)])
    record = job(2560)
    record.ranks[0].measured = builder.take().tally
    step = replace(profile_step(record), buckets=[])
    assert project(step, pcie(4), 8).efficiency == pytest.approx(0.1 / (0.1 + 1.424 * 0.02), rel=0.02)


def test_a_graphs_exchange_overlaps_nothing():
    record = job(2560, settings={"cuda_graph": {"value": True, "reason": ""}})
    record.ranks[0].facts.buckets = [[6e7, 0.3], [4e7, 0.0]]
    assert profile_step(record).buckets == [[1e8, 0]]


@pytest.mark.parametrize(
    ("source", "longest", "shortest"), [("measured", 40, 40), ("wire", 80, 40), ("typical", 80, 20)]
)
def test_the_range_allows_for_what_is_unknown_about_the_link(source, longest, shortest):
    projected = project(STEP, Link("", 8, 0, source), 2, parameters=replace(LINK_ALONE, spread=2))
    assert projected.efficiency_low == pytest.approx(300 / (300 + longest))
    assert projected.efficiency_high == pytest.approx(300 / (300 + shortest))


@pytest.mark.parametrize(
    ("link", "devices", "megabytes", "published_gbs"),
    [  # The sources are in docs/projection.md.
        (nvlink("NVIDIA H200"), 8, 1, 39.93),
        (nvlink("NVIDIA H200"), 8, 32, 275.84),
        (pcie(4), 6, 32, 24.58),
        (ethernet(100), 16, 32, 7.17),
        (ethernet(100), 16, 1024, 8.82),
        (infiniband(200, cards=8), 16, 1024, 192),
    ],
)
def test_bandwidth_grows_with_the_message_as_published(link, devices, megabytes, published_gbs):
    size = megabytes << 20
    bus_gbs = size * 2 * (devices - 1) / devices / link.all_reduce_seconds(size, devices) / 1e9
    assert bus_gbs == pytest.approx(published_gbs, rel=0.3)


@pytest.mark.parametrize(
    ("cards", "kinds"),
    [
        ([], {"Ethernet"}),
        (["NVIDIA GeForce RTX 4090"], {"PCIe", "InfiniBand", "Ethernet"}),
        (["NVIDIA RTX A1000"], {"PCIe", "InfiniBand", "Ethernet"}),
        (["NVIDIA A100-PCIE-40GB"], {"PCIe", "InfiniBand", "Ethernet"}),
        (["NVIDIA H100 PCIe"], {"PCIe", "InfiniBand", "Ethernet"}),
        (["NVIDIA H100 NVL"], {"PCIe", "InfiniBand", "Ethernet"}),
        (["Tesla V100-SXM2-16GB"], {"NVLink", "PCIe", "InfiniBand", "Ethernet"}),
    ],
)
def test_a_run_is_projected_only_onto_links_that_its_device_can_have(cards, kinds):
    record = job(2560)
    record.ranks[0].facts.devices = cards
    projections = make_curve([record]).projections
    assert {projection.link.name.split()[0] for projection in projections} == kinds
    assert all(each.efficiency_low < each.efficiency < each.efficiency_high < 1 for each in projections)


def test_a_second_node_doesnt_hide_the_latency_within_each():
    record = job(2560)
    record.ranks[0].facts.devices = []
    record.ranks[0].facts.gradient_bytes = 10**5
    projections = make_curve([record], local_link=Link("this host's link", 6, 300)).projections
    efficiencies = [projection.efficiency for projection in projections]
    assert len(efficiencies) == 6 and efficiencies == sorted(efficiencies, reverse=True)


def test_a_curve_stored_without_ranges_is_still_shown():
    write_curve(Path(), make_curve([job(2560)]))
    assert " to " in projection_tables(read_curve(Path()))[0].rows[0][2]
    stored = json.loads(Path("scale.json").read_text())
    for projection in stored["projections"]:
        del projection["efficiency_low"], projection["efficiency_high"], projection["link"]["source"]
    Path("scale.json").write_text(json.dumps(stored))
    assert projection_tables(read_curve(Path()))[0].rows[0][2].endswith("%")


@pytest.mark.slow
def test_buckets_are_measured_in_the_order_that_they_fill():
    record = read_records(
        train("recipe=known_truth recipe.layers=4 recipe.width=512 speed.bucket_mb=2 train.max_steps=8").folder
    )
    # FLOPs are the clock: so short a run measures its third step, which timing the buckets would slow.
    # Of 11 products, 4 are forward and 2 belong to each layer's backward but the first's.
    assert record.ranks[0].facts.buckets == [[2 << 20, pytest.approx(3 / 11, abs=1e-3)], [2 << 20, 0]]
    assert profile_step(record).samples == 64


def test_on_a_cpu_work_without_flops_delays_a_bucket():
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(2)))
    facts, clock = RankFacts(), [0.0]
    about = RunFacts("", config={"speed.bucket_mb": 1e-6})
    inspector = Inspector(facts, about, Timeline(torch.device("cpu")), model, None)

    def spend(seconds):
        clock[0] += seconds

    with (
        mock.patch("trainer.monitor.measure.flop_counter.perf_counter", lambda: clock[0]),
        inspector.probe(SYNC_STEP, lambda: 1),
    ):
        output = model[1](hidden := model[0](torch.ones(1, 4)))
        output.register_hook(lambda _: spend(3))
        hidden.register_hook(lambda _: spend(1))
        output.sum().backward()
    assert facts.buckets == [[64, 0.25], [64, 0]]
