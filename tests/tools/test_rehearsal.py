import os
from pathlib import Path

import pytest

from tests.records import rank, run
from tests.running import command, train
from tests.tools.test_scale import job
from trainer import UserError
from trainer.config.compose import load
from trainer.hardware.cpu import Cpu
from trainer.hardware.launch import Launch
from trainer.images.cache import CACHE_NOT_FILLED
from trainer.monitor.reports.stored import read_records, write_records
from trainer.plan.cores import rehearsal_cores
from trainer.plan.facts import Machine
from trainer.plan.placement import place
from trainer.tools.scale.curve import make_curve
from trainer.tools.scale.projection import FITTED, Link
from trainer.tools.scale.rehearsal import make_rehearsal
from trainer.tools.scale.rehearsal_report import rehearsal_tables
from trainer.tools.scale.report import curve_markdown, read_curve
from trainer.tools.trial_arguments import load_job, tool_parser

QUICK = ["trial.seconds=0.3", "scale.repeats=1", "scale.extra_rounds=0", "scale.what_if=false", "run.dir=run"]
# Uses all that makes ranks meet: a stream that divides itself, a collective, a buffer and an unused parameter.
SOCIABLE = """
import os, torch, torch.distributed as dist
from toy import Toy

class Shard(torch.utils.data.IterableDataset):
    def __iter__(self):
        for number in range(dist.get_rank(), 4000, dist.get_world_size()):
            yield torch.full((6,), number / 4000), torch.zeros(2), number

class Sociable(Toy):
    def dataset(self, split):
        return Shard() if split == "train" else None

    def model(self):
        model = super().model()
        model.register_buffer("shared", torch.ones(3))
        model.register_parameter("unused", torch.nn.Parameter(torch.ones(1)))
        return model

    def loss_items(self, batch):
        return len(batch[0])

    def loss(self, model, batch):
        dist.all_reduce(torch.ones(1))
        with open("steps", "a") as file:
            print(len(os.sched_getaffinity(0)), *batch[2].tolist(), file=file)
        return super().loss(model, batch)
"""
TOO_LARGE = """
import pathlib, torch, layered

class Large(layered.Layered):  # a Recipe
    def model(self):
        if self.config.strategy != "fsdp":
            raise torch.OutOfMemoryError("too large")
        return super().model()

    def before_step(self, model, progress):
        weight = model.embedding.weight
        pathlib.Path("rows").write_text(f"{len(weight.to_local())} of {len(weight)}")
"""


def rehearsed(ranks, batch_size, shares=None, **facts):
    """Steps of 100 ms."""
    settings = {"batch_size": {"value": batch_size, "reason": ""}}
    return run(rank(0, shares, **facts), strategy="ddp", rehearsed_ranks=ranks, settings=settings)


@pytest.mark.parametrize(
    ("cpu", "node", "wanted", "cores"),
    [
        (Cpu(tuple(range(16))), None, None, (0, 8)),
        (Cpu(tuple(range(16))), None, 4, (0, 4, 8, 12)),
        (Cpu((2, 3)), None, None, (2,)),
        (Cpu((2, 3)), None, 12, (2, 3)),
        (Cpu(tuple(range(128)), quota=16), None, None, (0, 64)),
        (Cpu(tuple(range(16)), numa={0: tuple(range(8)), 1: tuple(range(8, 16))}), 1, None, (8, 12)),
    ],
)
def test_one_rank_of_eight_gets_its_share_of_the_cores(cpu, node, wanted, cores):
    assert rehearsal_cores(cpu, node, 8, wanted) == cores


def test_only_the_link_and_the_waiting_are_added_to_the_rehearsed_step():
    alone = job(2560)
    (baseline,) = make_curve([alone]).points
    record = rehearsed(2, 511, {"data": 0.2}, cores=8)  # Rank 0 has 256 samples, and the other 255.
    rehearsal = make_rehearsal([record], baseline, alone, None, Link("mine", 8, 0))
    measured = rehearsal.measured
    assert (measured.batch_size, measured.cores, measured.gpu_memory_gb) == (256, 8, 20)
    assert (measured.step_seconds, measured.compute_seconds, measured.data_seconds) == pytest.approx((0.1, 0.08, 0.02))
    # The exchange takes 100 ms, and the workers load through 20 of them.
    seconds = 0.1 + 0.08 + 0.1 * 0.59 * FITTED.step_variation
    assert rehearsal.modelled[0].samples_per_second == pytest.approx(511 / seconds, rel=1e-4)
    assert rehearsal.modelled[0].efficiency == pytest.approx(511 / seconds / 5120, rel=1e-4)
    assert not rehearsal.notes


def test_the_range_covers_the_spread_of_the_trials():
    alone = job(2560)
    records = [rehearsed(2, 512, gradient_bytes=0) for _ in range(3)]
    for record, seconds in zip(records, (80, 100, 160), strict=True):
        record.ranks[0].measured.seconds["backward"] = seconds
    modelled = make_rehearsal(records, make_curve([alone]).points[0], alone, None, None).modelled[0]
    efficiencies = (modelled.efficiency_low, modelled.efficiency, modelled.efficiency_high)
    waiting = 0.59 * 41.63  # for the slower of two, whose steps vary as these do
    spread = FITTED.spread
    expected = (100 / (160 + waiting * spread), 100 / (100 + waiting), 100 / (80 + waiting / spread))
    assert efficiencies == pytest.approx(expected, rel=0.002)


def test_a_rehearsal_says_what_limits_it():
    alone = job(2560)
    record = rehearsed(64, 256, cores=4, readings={"others_util": 0.5})
    record.notices = [CACHE_NOT_FILLED]
    notes = " ".join(make_rehearsal([record], make_curve([alone]).points[0], alone, None, None).notes)
    assert "inconclusive" in notes and "a first epoch" in notes and "a node with 32 cores" in notes


@pytest.mark.slow
def test_a_rehearsal_never_stands_in_for_a_real_run():
    with pytest.raises(UserError, match="would spoil a real run"):
        load(["recipe=toy", "trial.rehearse=8"])
    trial = ["recipe=toy", "trial.rehearse=8", "trial.seconds=1"]
    with pytest.raises(UserError, match="Drop --nproc-per-node"):
        place(load(trial)[0], Machine(Launch(world_size=2), Cpu((0,))))
    with pytest.raises(UserError, match="Only DDP"):
        place(load([*trial, "strategy=single"])[0], Machine(Launch(), Cpu((0,))))
    with pytest.raises(UserError, match="isn't for this command"):
        load_job(tool_parser("tune", "").parse_args(trial))


@pytest.mark.slow
def test_report_makes_no_point_of_a_rehearsal():
    records = {"one": job(2560), "two": job(4608, 2), "rehearsal": job(9000, strategy="ddp", rehearsed_ranks=8)}
    for name, record in records.items():
        Path(name).mkdir()
        write_records(Path(name), record)
    assert "a rehearsal of one rank of 8" in command(["report", *records]).output
    assert [point.label for point in read_curve(Path("one/scale")).points] == ["single x 1", "ddp x 2"]


@pytest.mark.slow
def test_a_rehearsed_rank_has_its_share_and_meets_nobody():
    Path("sociable.py").write_text(SOCIABLE)
    job = "recipe=sociable data.stream=sharded train.batch_size=128 speed.compress_gradients=bf16"
    result = train(f"{job} checkpoint.every_steps=1 trial.seconds=0.3 trial.rehearse=64")
    cores = max(1, len(os.sched_getaffinity(0)) // 8)
    assert Path("steps").read_text().splitlines()[:2] == [f"{cores} 0 64", f"{cores} 128 192"]
    assert (result.summary["world_size"], result.summary["rehearsed_ranks"]) == (1, 64)
    assert result.summary["measured_steps"] >= 4 and not list(Path("run").rglob("*.pt"))


@pytest.mark.slow
def test_a_rehearsed_step_can_be_replayed_as_a_graph():
    result = train("recipe=cpu_graphs train.batch_size=16 speed.cuda_graph=true trial.seconds=0.3 trial.rehearse=8")
    assert "replayed by OneExchange" in result.output and result.summary["settings"]["cuda_graph"]["value"] is True


@pytest.mark.slow
def test_scale_keeps_rehearsals_apart_from_what_it_measured():
    result = command(
        ["scale", "recipe=toy", "train.batch_size=20", "scale.world_sizes=[1]", "scale.rehearse=[4,64]", *QUICK]
    )
    curve = read_curve(Path("run"))
    (rehearsal,) = curve.rehearsals
    assert (rehearsal.world_size, rehearsal.batch_size, rehearsal.measured.batch_size) == (4, 20, 5)
    assert [projection.link.name for projection in rehearsal.modelled] == ["this host's link"]
    assert {point.world_size for point in curve.points} == {curve.recommendation.world_size} == {1}
    assert any("one rank of 64, batch 20 failed: A batch of 20 can't be split" in note for note in curve.notes)
    for text in (result.output, curve_markdown(curve), Path("run/report.html").read_text()):
        assert "measured on one rank alone" in text and "modelled and not measured" in text and "NVLink" not in text
    assert not list(Path("run").rglob("*.pt"))


def test_an_fsdp_rehearsal_says_whether_it_fits_and_models_nothing():
    alone = job(2560)
    record = rehearsed(8, 2048)
    record.facts.strategy = "fsdp"
    record.facts.predicted_peak_gb = 31.0
    answers = {30.1: "It fits: its peak is 30.1 GB of this card's 80 GB.", 78: "It only just fits", 0.02: "is 20 MB"}
    for peak, answer in answers.items():
        record.ranks[0].memory = {"gpu_peak_gb": peak, "gpu_limit_gb": 80.0}
        (table,) = rehearsal_tables([make_rehearsal([record], make_curve([alone]).points[0], alone, None, None)])
        assert answer in table.explanation and "neither measured nor modelled" in table.explanation
        assert "predicted for a GPU is 31 GB" in table.explanation


@pytest.mark.slow
def test_a_model_too_large_for_one_device_is_still_rehearsed_with_its_shards():
    Path("large.py").write_text(TOO_LARGE)
    job = ["recipe=large", "strategy=fsdp", "train.batch_size=16", "train.clip_norm=1"]
    output = command(["scale", *job, "scale.world_sizes=[1]", "scale.rehearse=[16]", *QUICK]).output
    assert "Only the rehearsals ran" in output and "fsdp x 16, batch 16: The peak that was predicted" in output
    log = max(Path("run/trials").iterdir()) / "output.log"
    assert "over 8 rank(s), and each of the 2 nodes has a copy" in log.read_text()
    assert Path("rows").read_text() == "1 of 7"


@pytest.mark.gpu
@pytest.mark.slow
def test_one_gpu_rehearses_fsdp():
    result = train("recipe=layered strategy=fsdp train.batch_size=16 trial.seconds=1 trial.rehearse=8")
    assert read_records(result.folder).ranks[0].memory["gpu_peak_gb"] and result.summary["measured_steps"] >= 4
    assert result.summary["predicted_peak_gb"], result.output


@pytest.mark.gpu
@pytest.mark.slow
def test_one_gpu_rehearses_a_rank_of_many():
    toy = "recipe=toy recipe.tensors=true recipe.samples=4096 train.batch_size=512 speed.compile=false"
    alone = job(2560)
    for ranks, graph in ((8, False), (64, True)):  # through DDP's hooks, and then with one exchange after a graph
        trial = f"trial.seconds=1.5 trial.rehearse={ranks} speed.cuda_graph={str(graph).lower()}"
        result = train(f"{toy} {trial}", folder=f"of{ranks}")
        record = read_records(result.folder)
        assert record.ranks[0].facts.devices and record.facts.setting("cuda_graph") is graph, result.output
        rehearsal = make_rehearsal([record], make_curve([alone]).points[0], alone, None, None)
        assert (rehearsal.world_size, rehearsal.measured.batch_size) == (ranks, 512 // ranks)
        without_exchange = 512 / rehearsal.measured.step_seconds
        assert 0 < max(projection.samples_per_second for projection in rehearsal.modelled) < without_exchange
    assert rehearsal.measured.gpu_memory_gb and not list(Path().rglob("*.pt"))
