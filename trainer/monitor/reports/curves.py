"""Chooses the charts of report.html: the job's curves, and each rank's figures over the run."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable

from trainer.monitor.measure.records import RunRecord
from trainer.monitor.reports.chart import PALETTE, Chart, Line, line_chart

_UNCHARTED = ("step", "lr")  # of the values in a run's history
_SPEEDS = {"samples_per_second": "samples/s", "steps_per_second": "steps/s"}
MAX_RANK_LINES = 8  # Past that: the highest, the median and the lowest.
MAX_MARKERS = 30
_RANK_COLOURS = (*PALETTE, "#8c6d31")
# By its name in a rank's history: a chart's title, its unit, and the factor that gives that unit.
_RANK_CHARTS = {
    "gpu_util": ("GPU utilization", "%", 100),
    "cpu_cores": ("CPU cores in use, with the workers", "cores", 1),
    "data": ("Waiting for data", "% of the time", 100),
    "compute": ("Compute", "% of the time", 100),
    "communication": ("Communication", "% of the time", 100),
    "waiting": ("Waiting for other ranks", "% of the time", 100),
    "other": ("Other", "% of the time", 100),
    "host_memory_gb": ("Host memory, with the workers", "GB", 1),
    "worker_memory_gb": ("Host memory of the workers", "GB", 1),
    "gpu_allocated_gb": ("GPU memory held between steps", "GB", 1),
    "gpu_peak_gb": ("GPU memory at its peak so far", "GB", 1),
}
NEGLIGIBLE = 0.01  # A share, or GB, that stays under this all run long gets no chart.

Points = list[tuple[float, float]]


def job_charts(run: RunRecord) -> list[Chart]:
    """A chart of the speed, one of each logged value, such as the loss, and one of each validation metric."""
    charts = []
    for name in dict.fromkeys(name for entry in run.history for name in entry):
        points = _curve(run.history, name)
        if name in _UNCHARTED or len(points) < 2:
            continue
        title = "Training speed" if name in _SPEEDS else f"Training {name}"
        charts.append(line_chart(title, [Line("", points)], "step", _SPEEDS.get(name, name)))
    for name, points in _validation_curves(run).items():
        if len(points) >= 2:
            line = Line("", points, markers=len(points) <= MAX_MARKERS)
            charts.append(line_chart(f"Validation {name}", [line], "step", name))
    return charts


def rank_charts(run: RunRecord) -> list[Chart]:
    """A chart of each figure that was measured, with a line for each rank."""
    charts = []
    for name, (title, unit, factor) in _RANK_CHARTS.items():
        curves = {f"rank {rank.rank}": _curve(rank.history, name) for rank in run.ranks}
        curves = {label: points for label, points in curves.items() if len(points) >= 2}
        highest = max((value for points in curves.values() for _, value in points), default=None)
        if highest is None or (highest < NEGLIGIBLE and name != "gpu_util"):
            continue
        if len(curves) > MAX_RANK_LINES:
            curves = _spread(curves.values())
        lines = []
        for (label, points), colour in zip(curves.items(), _RANK_COLOURS, strict=False):
            scaled = [(step, factor * value) for step, value in points]
            lines.append(Line(label if len(run.ranks) > 1 else "", scaled, colour))
        charts.append(line_chart(title, lines, "step", unit, least_top=100 if factor == 100 else 0))
    return charts


def _validation_curves(run: RunRecord) -> dict[str, Points]:
    """By name. The score, which isn't among `run.metrics`, is left out where it is just a metric, or minus one."""
    curves = {name: _finite((step, value) for step, value in results) for name, results in run.validations.items()}
    of_metrics = [points for name, points in curves.items() if name in run.metrics]
    negated = [[(step, -value) for step, value in points] for points in of_metrics]
    repeats = [*of_metrics, *negated]
    return {name: points for name, points in curves.items() if name in run.metrics or points not in repeats}


def _spread(curves: Iterable[Points]) -> dict[str, Points]:
    """Three curves that sum up many. All ranks have their points at the same steps."""
    by_step = defaultdict(list)
    for points in curves:
        for step, value in points:
            by_step[step].append(value)
    steps = sorted(by_step)
    return {
        "highest rank": [(step, max(by_step[step])) for step in steps],
        "median": [(step, statistics.median(by_step[step])) for step in steps],
        "lowest rank": [(step, min(by_step[step])) for step in steps],
    }


def _curve(history: list[dict[str, float]], name: str) -> Points:
    return _finite((entry["step"], entry.get(name)) for entry in history)


def _finite(points: Iterable[tuple[float, float | None]]) -> Points:
    """A NaN that was stored in JSON comes back as None."""
    return [(step, value) for step, value in points if value is not None and math.isfinite(value)]
