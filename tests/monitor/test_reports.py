import dataclasses
import json
import math
import re
import signal
import sys
from pathlib import Path
from xml.etree import ElementTree

import markdown
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.records import cluster, rank, run
from tests.running import command, train
from tests.starting import Forked, wait_for
from trainer.monitor.loggers.tensorboard import TensorBoardLogger
from trainer.monitor.measure.records import Window
from trainer.monitor.reports import html, terminal
from trainer.monitor.reports.chart import Line, line_chart
from trainer.monitor.reports.curves import job_charts
from trainer.monitor.reports.document import detail_tables
from trainer.monitor.reports.gate import judge
from trainer.monitor.reports.markdown import run_markdown
from trainer.monitor.reports.ownership import set_aside_foreign_reports
from trainer.monitor.reports.progress import ProgressDisplay
from trainer.monitor.reports.stored import read_records, write_records
from trainer.tools.output_files import is_ours
from trainer.tools.scale.curve import make_curve
from trainer.tools.scale.report import curve_html, print_curve

HOSTILE = "<script>alert(1)</script> | ![x](http://e.test/x) **b** _i_ `c`"
RELEASED_PAGE = (
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    "<title>toy</title><style></style></head><body>\n<h1>run</h1></body></html>\n"
)


def charts_in(page):
    return [ElementTree.fromstring(svg) for svg in re.findall(r"<svg.*?</svg>", page, re.DOTALL)]


def curve_of_two_ranks(samples_per_rank, shares=None):
    """Beside one device at 2,560 samples/s, with the same batch per device."""
    ranks = [rank(number, shares, local_ranks=2) for number in range(2)]
    for record in ranks:
        record.measured.samples = samples_per_rank
        record.measured.steps = samples_per_rank // 256
    return make_curve([run(), run(*ranks)])


def test_names_from_users_stay_text():
    record = run(rank(readings={"gpu_util": 0.5}, syncs=[HOSTILE], bad_files={HOSTILE: HOSTILE}, host=HOSTILE))
    record.metrics, record.notices, record.facts.name = {HOSTILE: 1.0}, [HOSTILE], HOSTILE
    record.history = [{"step": step, HOSTILE: step} for step in (1, 2)]
    page = html.page(HOSTILE, html.run_html(HOSTILE, record))
    assert "<script" not in page and "&lt;script&gt;" in page and not re.search(r"(src|href)=", page)
    post = markdown.markdown(run_markdown(HOSTILE, record), extensions=["tables"])
    assert not re.search(r"<(script|img|a |em|code)|<strong>b<", post) and "**b** _i_ `c`" in post


@pytest.mark.slow
def test_a_killed_run_can_be_reported_and_compared():
    process = Forked(
        ["recipe=toy", "train.batch_size=20", "train.epochs=999999", "run.dir=killed"], "log", {}, Path.cwd()
    )
    wait_for(lambda: Path("killed/records.json").exists() and read_records(Path("killed")).ranks[0].measured.steps)
    process.send_signal(signal.SIGKILL)
    finished = train("recipe=toy train.batch_size=10")
    assert "no GPU" not in finished.output and finished.summary["settings"]["cuda_graph"]["value"] is False
    assert "cuda_graph" in Path("run/report.html").read_text()
    post = command(["report", "killed", "run", "--markdown"]).output
    assert "Still running or killed" in post and "| train.batch_size | 20 | 10 |" in post
    assert json.loads(Path("killed/summary.json").read_text())["status"] == "running"
    assert "train.batch_size" in Path("killed/comparison.html").read_text() and Path("killed/report.html").is_file()
    summary = Path("run/summary.json").read_text()
    assert (
        "Finished at step 60" in command(["report", "run"]).output and Path("run/summary.json").read_text() == summary
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "isn't a run folder"), ('{"format": 1, "fac', "damaged"), ('{"format": 99}', "Upgrade")],
)
def test_a_bad_folder_gets_a_clear_error(content, message):
    if content:
        Path("records.json").write_text(content)
    assert message in command(["report", "."], check=False).error()


def test_256_ranks_stay_small_and_readable(tmp_path):
    record = cluster(256, 200)
    record.facts.settings["accumulate"]["basis"] = "auto"  # Reading would add it, as for a run of the first release.
    write_records(tmp_path, record)
    assert read_records(tmp_path) == record and (tmp_path / "records.json").stat().st_size < 500_000
    post = run_markdown("big", record)
    assert "| rank200 |" in post and len(post.splitlines()) < 70
    board = TensorBoardLogger(tmp_path / "board", record)
    board.log_steps([Window(r.rank, 5, tally=r.measured) for r in record.ranks], {"loss": 1.0})
    board.close([])
    assert sorted(path.name for path in (tmp_path / "board").glob("rank*")) == [
        "ranks-max",
        "ranks-median",
        "ranks-min",
    ]
    events = EventAccumulator(str(tmp_path / "board")).Reload()
    assert events.Tags()["images"] == ["time_by_rank"] and "findings/text_summary" in events.Tags()["tensors"]
    assert events.PluginTagToContent("hparams") and events.PluginTagToContent("custom_scalars")


def test_names_stay_text_in_the_scaling_report():
    curve = dataclasses.replace(curve_of_two_ranks(256_000), name=HOSTILE, hardware=HOSTILE, notes=[HOSTILE])
    page = html.page(HOSTILE, curve_html(curve))
    assert "<script" not in page and "&lt;script&gt;" in page and not re.search(r"(src|href)=", page)
    assert len(charts_in(page)) == 3


def test_the_pages_of_every_release_are_known_as_ours():
    path = Path("report.html")
    for page, ours in [(RELEASED_PAGE, True), (html.page("toy"), True), ("<!doctype html>\n<p>mine", False)]:
        path.write_bytes(page.encode())
        assert is_ours(path) == ours
        set_aside_foreign_reports(Path())
        assert path.exists() == ours


def test_a_chart_has_labelled_axes_and_its_points_lie_at_their_ticks():
    record = run()
    losses = {0: 2.0, 100: math.nan, 200: None, 300: math.inf, 500: 0.5}
    record.history = [{"step": step, "loss": loss, "lr": 0.1} for step, loss in losses.items()]
    (chart,) = charts_in(html.run_html("run", record))
    texts = {text.text: text for text in chart.iter("text")}
    assert {"step", "loss", "100", "500", "0.5", "1.5", "2"} <= texts.keys()
    first, last = chart.find("polyline").get("points").split()
    assert first.split(",")[1] == texts["2"].get("y")
    assert last.split(",") == [texts["500"].get("x"), texts["0.5"].get("y")]


@given(st.lists(st.tuples(st.integers(0, 10**7), st.floats(-1e300, 1e300)), min_size=1, max_size=5))
def test_axes_cover_any_values_with_a_few_distinct_ticks(points):
    chart = line_chart("", [Line("", points)], "", "")
    for axis, values in zip((chart.x_axis, chart.y_axis), zip(*points, strict=True), strict=True):
        assert len({axis.tick_text(tick) for tick in axis.ticks}) == len(axis.ticks) <= 8
        assert all(-1e-6 <= axis.fraction(value) <= 1 + 1e-6 for value in values)


def test_the_scaling_report_says_where_the_lost_efficiency_went(capsys):
    print_curve(curve_of_two_ranks(179_200, {"data": 0.18, "transfer": 0.12}))
    output = capsys.readouterr().out
    assert "3,584 (perfect scaling: 5,120)" in output and "negative" not in output
    assert "70% efficiency. The table shows where the other 30% went: the largest part, 18%, to waiting for" in output
    print_curve(curve_of_two_ranks(512_000))
    output = capsys.readouterr().out
    assert "10,240 (perfect scaling: 5,120)" in output and "is a gain" in output and "where the other" not in output


@pytest.mark.parametrize(
    ("has_gpu", "config", "precision", "shown"),
    [
        (False, {}, "fp32", ["workers"]),
        (False, {"speed.cuda_graph": True}, "fp32", ["workers", "cuda_graph"]),
        (False, {"speed.precision": "fp32"}, "fp32", ["workers", "precision"]),
        (False, {}, "fp64", ["workers", "precision"]),
        (True, {}, "fp32", ["workers", "precision", "cuda_graph"]),
    ],
)
def test_without_a_gpu_the_terminal_leaves_out_its_settings_unless_they_were_chosen(
    has_gpu, config, precision, shown, capsys
):
    values = {"workers": 0, "precision": precision, "cuda_graph": False}
    record = run(config=config, settings={name: {"value": value, "reason": ""} for name, value in values.items()})
    ProgressDisplay(Path("run"), record, has_gpu)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]] == shown


def test_a_line_is_printed_above_a_scripts_progress_bar(capsys):
    tqdm = pytest.importorskip("tqdm")
    with tqdm.tqdm(total=2, file=sys.stdout, desc="bar"):
        terminal.say("a finding")
    before, _, after = capsys.readouterr().out.partition("a finding")
    assert before.endswith("\r") and "bar" in after


@pytest.mark.parametrize(
    ("scores", "charted"),
    [
        ([0.5, 0.75], ["accuracy", "loss"]),
        ([-2.0, -1.0], ["accuracy", "loss"]),
        ([-1.5, -0.25], ["accuracy", "loss", "score"]),
    ],
)
def test_the_score_has_a_chart_only_if_no_metric_shows_it(scores, charted):
    record = run()
    record.metrics = {"accuracy": 0.75, "loss": 1.0}
    values = {"accuracy": [0.5, 0.75], "loss": [2.0, 1.0], "score": scores}
    record.validations = {name: [[10, first], [20, second]] for name, (first, second) in values.items()}
    assert [chart.title for chart in job_charts(record)] == [f"Validation {name}" for name in charted]


def test_a_run_with_an_infinite_score_can_be_reported():
    record = run()
    record.best = {"name": "psnr", "score": math.inf, "step": 8}
    write_records(Path(), record)
    assert "| score inf (psnr), at step 8 |" in run_markdown("run", read_records(Path()))


@pytest.mark.parametrize(
    ("count", "title"), [(3, "Unreadable files"), (60, "Unreadable files (50 of the 60 that summary.json lists)")]
)
def test_a_file_that_several_ranks_cant_read_is_listed_once(count, title):
    problems = {f"{number}.jpg": "the file is empty" for number in range(count)}
    record = run(rank(0, bad_files=problems), rank(1, bad_files=problems))
    tables = {table.title: table for table in detail_tables(record)}
    assert [path for path, _ in tables[title].rows] == list(problems)[:50]


@pytest.mark.parametrize(
    ("config", "settings", "difference"),
    [
        ({"optim.name": "adamw"}, {}, "optim.name was sgd and is adamw"),
        ({"recipe.accumulate": 4}, {}, "recipe.accumulate was 2 and is 4"),
        ({}, {"accumulate": 2}, "train.accumulate was 1 and is 2"),
        ({}, {"activation_checkpointing": True}, "speed.activation_checkpointing was auto and is true"),
    ],
)
def test_the_gate_names_each_setting_that_differs(config, settings, difference):
    usual = {"optim.name": "sgd", "recipe.accumulate": 2}
    record = run(config=usual | config)
    record.facts.settings |= {name: {"value": value, "reason": ""} for name, value in settings.items()}
    assert judge(record, run(config=usual), None).remarks == [f"Note: The settings differ: {difference}."]
