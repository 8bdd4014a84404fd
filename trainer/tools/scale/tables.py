"""A scaling curve's content as tables and sentences, for the terminal, Markdown and HTML."""

from trainer.monitor.measure.records import GROUPS
from trainer.monitor.reports.columns import rate_text
from trainer.monitor.reports.document import Table
from trainer.monitor.units import duration_text
from trainer.tools.scale.curve import Curve
from trainer.tools.scale.points import LOST_TO, Point
from trainer.tools.scale.what_if import TITLES
from trainer.tools.trials.doubt import QUIETER_OR_LONGER

BATCH_TITLES = {"global": "fixed global batch", "per_device": "fixed batch per device"}
NOISY_RATIO = 1.2  # of a point's fastest repeat to its slowest


def device_counts(curve: Curve) -> list[int]:
    """The numbers of devices that were measured, from the fewest."""
    return sorted({point.world_size for point in curve.points})


def series(curve: Curve) -> dict[str, list[Point]]:
    """The lines of a chart by name, one for each strategy and way to size the batch. Each starts at the baseline."""
    baseline = curve.points[0]
    lines: dict[str, list[Point]] = {}
    for point in curve.points:
        if point.world_size > baseline.world_size:
            name = f"{point.strategy}, {BATCH_TITLES[point.batch]}"
            lines.setdefault(name, [baseline]).append(point)
    return lines or {baseline.label: [baseline]}


def measured_title(curve: Curve) -> str:
    """How the titles of tables and charts start, so that one that is copied alone still carries the warning."""
    return "Measured" if curve.recommendation.conclusive else "Measured, but inconclusive"


def measured_tables(curve: Curve) -> list[Table]:
    """The speeds first. Then, if there are any, where the lost efficiency went and the trials that check that."""
    tables = [_speed_table(curve), _loss_table(curve), _what_if_table(curve)]
    return [table for table in tables if table.rows]


def remarks(curve: Curve) -> list[str]:
    """What to know before trusting the tables: the first and the last point's findings, notes and caveats."""
    with_finding = [point for point in curve.points if point.finding]
    if len(with_finding) > 2:
        with_finding = [with_finding[0], with_finding[-1]]
    sentences = [f"At {point.label}, batch {point.batch_size}, {point.finding}" for point in with_finding]
    sentences += curve.notes

    noisiest = max(curve.points, key=_repeat_ratio)
    if curve.recommendation.conclusive and _repeat_ratio(noisiest) > NOISY_RATIO:
        sentences.append(
            f"The repeats of {noisiest.label} differ by {_repeat_ratio(noisiest) - 1:.0%}, so its figures are rough. "
            f"{QUIETER_OR_LONGER}"
        )
    if not all(check.agrees for check in curve.what_ifs):
        sentences.append(
            "Where a trial differs from its prediction, trust the trial. The time breakdown counts two costs as "
            "compute: DDP's copying of gradients, and the CPU time that loader workers or a gradient exchange in the "
            "background take from the step."
        )
    return sentences


def _speed_table(curve: Curve) -> Table:
    rows = [
        [
            point.label,
            f"{point.batch_size:,}",
            rate_text(point.samples_per_second),
            _spread_text(point),
            f"{point.speedup:.2f}",
            f"{point.efficiency:.0%}",
            duration_text(point.epoch_seconds) if point.epoch_seconds else "",
        ]
        for point in curve.points
    ]
    columns = ["", "batch", "samples/s", "spread", "speed-up", "efficiency", "epoch"]
    explanation = "At 100% efficiency, twice the devices give twice the speed of the first row."
    return Table(f"{measured_title(curve)}: {curve.hardware}", columns, rows, explanation=explanation)


def _loss_table(curve: Curve) -> Table:
    points = curve.points[1:]  # The baseline loses nothing.
    rows = []
    for point in points:
        shares = [1 - point.efficiency, *(point.lost[group] for group in GROUPS)]
        rows.append([point.label, f"{point.batch_size:,}", *(f"{_percent(share)}%" for share in shares)])
    columns = ["", "batch", "lost in all", *GROUPS]
    return Table("Where the lost efficiency went", columns, rows, explanation=_explain_losses(points))


def _explain_losses(points: list[Point]) -> str:
    """Reads out the row of the least efficient point, as an example of how to read the others."""
    sentences = []
    worst = min(points, key=lambda point: point.efficiency, default=None)
    if worst and _percent(1 - worst.efficiency) > 0:
        group = worst.main_loss
        sentences.append(
            f"{worst.label} reaches {worst.efficiency:.0%} efficiency. The table shows where the other "
            f"{_percent(1 - worst.efficiency)}% went: the largest part, {_percent(worst.lost[group])}%, "
            f"to {LOST_TO[group]}."
        )
    if any(_percent(share) < 0 for point in points for share in point.lost.values()):
        sentences.append("A negative figure is a gain: that part costs less per sample than in the first run.")
    return " ".join(sentences)


def _what_if_table(curve: Curve) -> Table:
    rows = []
    for check in curve.what_ifs:
        predicted = rate_text(check.predicted)
        rows.append(
            [
                f"{check.point} with {TITLES[check.name]}",
                f"at least {predicted}" if check.at_least else predicted,
                rate_text(check.samples_per_second),
                "agrees" if check.agrees else "differs",
            ]
        )
    explanation = (
        "Each trial leaves out one part of the work. If the time breakdown is right, it predicts the trial's samples/s."
    )
    return Table("A check of the time breakdown", ["trial", "predicted", "measured", ""], rows, explanation=explanation)


def _spread_text(point: Point) -> str:
    if len(point.repeats) > 1:
        return f"{rate_text(min(point.repeats))} to {rate_text(max(point.repeats))}"
    return "one run"


def _repeat_ratio(point: Point) -> float:
    return max(point.repeats) / min(point.repeats)


def _percent(share: float) -> int:
    """An integer, since a float that is just below zero would be written as -0."""
    return round(100 * share)
