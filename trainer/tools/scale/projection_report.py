"""The tables and the chart of what a scaling curve didn't measure. Each says so in its title."""

from itertools import cycle

from trainer.monitor.reports.chart import PALETTE, Chart, Line, line_chart
from trainer.monitor.reports.document import Table
from trainer.plan.cores import RANKS_PER_NODE
from trainer.tools.scale.curve import Curve
from trainer.tools.scale.projection import Projection
from trainer.tools.scale.projection_links import Link
from trainer.tools.scale.rehearsal_report import rehearsal_tables

PROJECTED = "Projected, not measured"


def projection_tables(curve: Curve) -> list[Table]:
    """The rehearsals, if any. Then efficiency by link and number of devices, within one node and across several."""
    baseline = curve.points[0]
    guide = (
        f"The likely range is in brackets. Each device keeps a batch of {baseline.batch_size // baseline.world_size}, "
        "so the global batch grows. Data comes as fast as it did here, which takes the cores in the last row. "
        "Gbit/s is what an all-reduce reaches."
    )
    if not curve.recommendation.conclusive:
        guide = f"That starts from an inconclusive measurement, so don't rely on it. {guide}"
    if not curve.rehearsals:
        guide += " To measure a rank's share of the batch and the cores, add scale.rehearse=[8,64]."
    within_node = [projection for projection in curve.projections if projection.world_size <= RANKS_PER_NODE]
    across_nodes = [projection for projection in curve.projections if projection.world_size > RANKS_PER_NODE]
    tables = rehearsal_tables(curve.rehearsals)
    for place, projections in (("in one node", within_node), (f"on nodes of {RANKS_PER_NODE} devices", across_nodes)):
        if projections:
            explanation = f"{_speedups(projections, baseline.world_size)} {guide}".strip()
            tables.append(_efficiency_table(f"{PROJECTED}: efficiency {place}", projections, explanation))
            guide = ""  # Once is enough.
    return tables


def projected_charts(curve: Curve) -> list[Chart]:
    """One chart with a dashed line of efficiency for each link, or none if the curve has no projections."""
    if not curve.projections:
        return []
    lines = []
    for (link, projections), colour in zip(_by_link(curve.projections).items(), cycle(PALETTE)):
        efficiencies = [(projection.world_size, 100 * projection.efficiency) for projection in projections]
        lines.append(Line(link.name, efficiencies, colour, dashes="7 4"))
    return [line_chart(f"{PROJECTED}: efficiency", lines, "devices", "efficiency, %", logarithmic_x=True)]


def _efficiency_table(title: str, projections: list[Projection], explanation: str) -> Table:
    counts = sorted({projection.world_size for projection in projections})
    rows = []
    for link, of_link in _by_link(projections).items():
        cells = {projection.world_size: projection.efficiency_text() for projection in of_link}
        rows.append([link.name, f"{link.gbps:,.4g}", *(cells.get(count, "") for count in counts)])

    cores_row = ["CPU cores a node, to load data", ""]
    for count in counts:
        cores = max(projection.loader_cores for projection in projections if projection.world_size == count)
        cores_row.append(f"{cores:.1f}")
    columns = ["link", "Gbit/s", *(f"x {count}" for count in counts)]
    return Table(title, columns, [*rows, cores_row], explanation=explanation)


def _speedups(projections: list[Projection], baseline_devices: int) -> str:
    """Reads out the most devices' fastest and slowest link."""
    most = max(projection.world_size for projection in projections)
    on_most = [projection for projection in projections if projection.world_size == most]
    fastest = max(on_most, key=lambda projection: projection.efficiency)
    slowest = min(on_most, key=lambda projection: projection.efficiency)
    growth = most / baseline_devices
    text = f"{most} devices would be about {growth * fastest.efficiency:.2g} times as fast as {baseline_devices}"
    text += f" over {fastest.link.name}"
    if slowest is not fastest:
        text += f", and {growth * slowest.efficiency:.2g} times over {slowest.link.name}"
    return f"{text}."


def _by_link(projections: list[Projection]) -> dict[Link, list[Projection]]:
    groups: dict[Link, list[Projection]] = {}
    for projection in projections:
        groups.setdefault(projection.link, []).append(projection)
    return groups
