"""`python -m benchmarks.published_scaling TABLE.csv`: `scale`'s projection against published efficiencies.

Each row is projected from its one-GPU step, with parameters that were fitted on the other rows. The table needs the
columns gpu, link, nodes, gpus, parameters_millions, one_gpu_step_ms and efficiency. With a column of sources, each
source is also left out whole.
"""

import argparse
import dataclasses
import json
import math
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from statistics import NormalDist, mean, median

import numpy as np
import pandas as pd

from benchmarks.harness import print_markdown
from trainer.config.schema import SpeedConfig
from trainer.messages import UserError
from trainer.recipes.table_files import TableReader, find_column, plain_name
from trainer.tools.scale.projection import BACKWARD_SHARE, FITTED, Parameters, Projection, StepProfile, project
from trainer.tools.scale.projection_links import Link, ethernet, infiniband, limited_by, nvlink, pcie, without_p2p

BUCKET_BYTES = SpeedConfig().bucket_mb * 2**20
GRADIENT_BYTES = 4  # a parameter; mixed precision keeps gradients in float32
BRIDGE_GBPS = 320  # NVLink between a pair of workstation cards, which is sold as 50 to 56 GB/s
COVERAGE = 0.9  # the share of the rows that a range is meant to hold
SMALLEST_LOSS = 0.01  # A published efficiency can be 100% or more, and isn't known more precisely than this.
LARGEST_EFFICIENCY = 2.0  # A larger one is a percentage or a speed-up.
NUMBER_COLUMNS = ("nodes", "gpus", "parameters_millions", "one_gpu_step_ms", "efficiency")
NEEDED_COLUMNS = ("gpu", "link", *NUMBER_COLUMNS)
# The values that the fit chooses among. They span what is plausible for each.
GRID = {
    "overlap_cost": np.linspace(0, 1, 11),
    "step_variation": np.linspace(0.005, 0.06, 23),
    "no_p2p_share": np.linspace(0.15, 0.65, 11),
}
CANDIDATES = [Parameters(**dict(zip(GRID, map(float, values), strict=True))) for values in product(*GRID.values())]


@dataclasses.dataclass(frozen=True)
class Row:
    """One published measurement."""

    label: str
    source: str  # who published it
    step: StepProfile
    link: Link
    has_p2p: bool
    gpus: int
    efficiency: float

    def projected(self, parameters: Parameters) -> Projection:
        link = self.link if self.has_p2p else without_p2p(self.link, parameters.no_p2p_share)
        return project(self.step, link, self.gpus, parameters=parameters)


def read_rows(path: Path) -> list[Row]:
    """The table may be in any form that the tabular recipe reads."""

    def text_columns(titles: list[str]) -> list[str]:
        return [title for title in titles if plain_name(title) not in map(plain_name, NUMBER_COLUMNS)]

    table, _ = TableReader(path, "efficiency", raw_columns=text_columns).read()
    titles = {find_column(path, list(table), name, "this benchmark"): name for name in NEEDED_COLUMNS}
    table = table.rename(columns=lambda title: titles.get(title, title.lower()))
    for name in NEEDED_COLUMNS:
        is_usable = table[name].notna()
        if name in NUMBER_COLUMNS:
            is_usable = pd.to_numeric(table[name], errors="coerce").astype(float).between(0, math.inf, "neither")
        if not is_usable.all():
            raise UserError(f"Row {is_usable.idxmin() + 1} of {path} has no usable {name}. Correct or remove it.")
    if table["efficiency"].max() > LARGEST_EFFICIENCY:
        raise UserError(f"{path} has an efficiency of {table['efficiency'].max():g}. Write shares: 0.84 for 84%.")
    return [read_row(cells.dropna()) for _, cells in table.iterrows()]


def read_row(cells: pd.Series) -> Row:
    gpus = int(cells["gpus"])
    link = cells["link"].strip().lower()
    return Row(
        label=f"{cells.get('model', '')}, {gpus} x {cells['gpu']}, {link}",
        source=cells.get("source", "").partition(" ")[0],
        step=even_step(cells["one_gpu_step_ms"] / 1e3, cells["parameters_millions"] * 1e6),
        link=link_named(link, cells["gpu"].upper(), gpus, int(cells["nodes"])),
        has_p2p=not link.endswith("no-p2p"),
        gpus=gpus,
        efficiency=cells["efficiency"],
    )


def even_step(seconds: float, parameters: float) -> StepProfile:
    """No source says when its gradients are ready, so DDP's buckets are taken to fill evenly over backward."""
    size = GRADIENT_BYTES * parameters
    count = math.ceil(size / BUCKET_BYTES)
    backward_seconds = BACKWARD_SHARE * seconds
    buckets = [[size / count, backward_seconds * left / count] for left in reversed(range(count))]
    return StepProfile(1, seconds, backward_seconds, buckets, loader_seconds=0)


def link_named(name: str, gpu: str, gpus: int, nodes: int) -> Link:
    """The link for a name such as nvswitch, pcie4, ib200x8 or efa100. An unknown one gets a common link's speed."""
    within_node = nvlink(gpu) or pcie(4)
    numbers = [int(number) for number in re.findall(r"\d+", name.removesuffix("no-p2p"))]
    if name.startswith("nv"):
        bridge = dataclasses.replace(pcie(4), name="NVLink bridge", gbps=BRIDGE_GBPS)
        return nvlink(gpu) or (bridge if gpus == 2 else pcie(4))
    if name.startswith("pcie"):
        return pcie(numbers[0] if numbers else 4)
    if numbers and name.startswith(("ib", "infiniband", "roce")):
        return limited_by(infiniband(math.prod(numbers)), within_node)
    if numbers and nodes > 1:
        return limited_by(ethernet(math.prod(numbers)), within_node)
    stand_in = ethernet(100) if nodes > 1 else pcie(4)
    print(f"The link '{name}' is unknown, and is taken for {stand_in.name}.", file=sys.stderr)
    return stand_in


class Fit:
    """Least squares on the logarithm of the time lost, so that a row at 95% counts as much as one at 50%."""

    def __init__(self, rows: list[Row]) -> None:
        projected = np.array([[row.projected(candidate).efficiency for row in rows] for candidate in CANDIDATES])
        published = np.array([row.efficiency for row in rows])
        self._squares = (_log_loss(published) - _log_loss(projected)) ** 2  # by candidate and row

    def on(self, indices: Sequence[int]) -> Parameters:
        """The parameters that suit those rows best, with the spread of what they leave unexplained."""
        sums = self._squares[:, indices].sum(axis=1)
        best = np.flatnonzero(np.isclose(sums, sums.min()))
        chosen = best[len(best) // 2]  # A parameter that no row depends on gets the middle of its span.
        deviation = math.sqrt(sums[chosen] / (len(indices) - len(GRID)))
        spread = math.exp(NormalDist().inv_cdf((1 + COVERAGE) / 2) * deviation)
        return dataclasses.replace(CANDIDATES[chosen], spread=spread)


def _log_loss(efficiencies: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(1 / efficiencies - 1, SMALLEST_LOSS))


def left_out(rows: list[Row], fit: Fit, groups: Sequence[object]) -> list[Projection] | None:
    """Each row's projection, fitted without the rows of its group. None if that leaves too few rows to fit."""
    projections = []
    for row, own_group in zip(rows, groups, strict=True):
        others = [index for index, group in enumerate(groups) if group != own_group]
        if len(others) <= len(GRID):
            return None
        projections.append(row.projected(fit.on(others)))
    return projections


def range_of(projection: Projection) -> tuple[float, float]:
    assert projection.efficiency_low and projection.efficiency_high
    return projection.efficiency_low, projection.efficiency_high


def score(rows: list[Row], projections: list[Projection]) -> dict[str, float]:
    errors = []
    inside = []
    widths = []
    for row, projection in zip(rows, projections, strict=True):
        low, high = range_of(projection)
        errors.append(abs(projection.efficiency / row.efficiency - 1))
        inside.append(float(low <= row.efficiency <= high))
        widths.append(high - low)
    return {"median_error": median(errors), "inside_range": mean(inside), "median_width": median(widths)}


def print_details(rows: list[Row], fit: Fit, by_row: list[Projection]) -> None:
    lines = []
    for row, projection in zip(rows, by_row, strict=True):
        low, high = range_of(projection)
        lines.append([row.label, f"{row.efficiency:.0%}", f"{projection.efficiency:.0%}", f"{low:.0%} to {high:.0%}"])
    print_markdown(["left out", "published", "projected", "range"], lines)

    methods = {
        "fitted without the row": by_row,
        "fitted without the row's whole source": left_out(rows, fit, [row.source for row in rows]),
        "as shipped": [row.projected(FITTED) for row in rows],
    }
    lines = []
    for method, projections in methods.items():
        if projections:
            error, inside, width = score(rows, projections).values()
            lines.append([method, f"{error:.1%}", f"{inside:.0%}", f"{width:.3f}"])
    print()
    print_markdown(["parameters", "median error", "inside the range", "median width"], lines)
    fitted = dataclasses.asdict(fit.on(range(len(rows))))
    print("\nFitted on all rows:", ", ".join(f"{name}={value:.3g}" for name, value in fitted.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--json", action="store_true", help="print only the three figures of leaving one row out")
    options = parser.parse_args()
    try:
        with redirect_stdout(sys.stderr):  # The reader's notes would spoil --json.
            rows = read_rows(options.table)
    except UserError as error:
        parser.error(str(error))
    fit = Fit(rows)
    by_row = left_out(rows, fit, range(len(rows)))
    if not by_row:
        parser.error(f"It takes {len(GRID) + 2} rows or more to fit the parameters with one left out.")
    if options.json:
        print(json.dumps(score(rows, by_row)))
    else:
        print_details(rows, fit, by_row)


if __name__ == "__main__":
    main()
