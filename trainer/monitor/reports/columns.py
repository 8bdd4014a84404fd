"""The per-rank figures that every output shows, and how numbers are written.

A figure that is added to one of the lists here appears in the reports' tables and in TensorBoard.
"""

from collections.abc import Callable
from typing import NamedTuple

from trainer.monitor.measure.records import Tally

ReadFigure = Callable[[Tally], float | None]  # None where the figure wasn't measured


class Column(NamedTuple):
    """One figure of a rank, such as its GPU's utilization."""

    tag: str  # in TensorBoard
    title: str  # in a table
    pattern: str  # for str.format
    read: ReadFigure

    def text(self, tally: Tally) -> str:
        """The figure with its unit, or "" where it wasn't measured."""
        value = self.read(tally)
        return "" if value is None else self.pattern.format(value)


def _reading(name: str, factor: float = 1.0) -> ReadFigure:
    def read(tally: Tally) -> float | None:
        value = tally.reading(name)
        return None if value is None else value * factor

    return read


def _share(group: str) -> ReadFigure:
    return lambda tally: 100 * tally.shares()[group] if tally.wall else None


def _step_ms(tally: Tally) -> float | None:
    return 1e3 * tally.wall / tally.steps if tally.steps else None


STEP = Column("time/step_ms", "step", "{:,.2f} ms", _step_ms)
DATA_WAIT = Column("time/data_wait_percent", "data", "{:.0f}%", _share("data"))
SHARES = [
    DATA_WAIT,
    Column("time/compute_percent", "compute", "{:.0f}%", _share("compute")),
    Column("time/communication_percent", "comm.", "{:.0f}%", _share("communication")),
    Column("time/waiting_percent", "waiting", "{:.0f}%", _share("waiting")),
    Column("time/other_percent", "other", "{:.0f}%", _share("other")),
]
HARDWARE = [
    Column("gpu/utilization_percent", "GPU", "{:.0f}%", _reading("gpu_util", 100)),
    Column("gpu/memory_gb", "memory", "{:.1f} GB", _reading("gpu_memory_gb")),
    Column("gpu/power_watts", "power", "{:.0f} W", _reading("power_watts")),
    Column("cpu/cores_in_use", "cores", "{:.1f}", lambda tally: tally.cpu_cores),
]
DETAILS = [
    Column("gpu/sm_activity_percent", "SM activity", "{:.0f}%", _reading("sm_activity", 100)),
    Column("gpu/tensor_core_percent", "tensor cores", "{:.0f}%", _reading("tensor_activity", 100)),
    Column("gpu/clock_mhz", "clock", "{:.0f} MHz", _reading("sm_clock_mhz")),
    Column("gpu/throttled_percent", "throttled", "{:.0f}%", _reading("throttled", 100)),
    Column("cpu/worker_cores", "worker cores", "{:.1f}", _reading("worker_cores")),
    Column("cpu/quota_throttled_percent", "quota hit", "{:.0f}%", _reading("quota_throttled", 100)),
    Column("cpu/stolen_percent", "CPU stolen", "{:.0f}%", _reading("cpu_stolen", 100)),
]
MEMORY = [
    Column("memory/host_gb", "host", "{:.2f} GB", _reading("host_memory_gb")),
    Column("memory/workers_gb", "workers", "{:.2f} GB", _reading("worker_memory_gb")),
    Column("memory/host_free_gb", "host free", "{:.2f} GB", _reading("host_free_gb")),
    Column("memory/gpu_between_steps_gb", "GPU between steps", "{:.2f} GB", _reading("gpu_allocated_gb")),
    Column("memory/gpu_peak_gb", "GPU peak", "{:.2f} GB", _reading("gpu_peak_gb")),
    Column("memory/gpu_reserved_gb", "GPU reserved", "{:.2f} GB", _reading("gpu_reserved_gb")),
]
LIVE = [STEP, *SHARES, *HARDWARE]
ALL = [*LIVE, *DETAILS, *MEMORY]


def device_rows(rank: int, tally: Tally) -> list[tuple[str, Tally]]:
    """A rank's row, and under DataParallel one more for each further device, with only its readings.

    A further device's readings are named like "gpu_util@1".
    """
    by_device: dict[str, Tally] = {}
    for full_name, reading in tally.readings.items():
        name, _, device = full_name.partition("@")
        if device:
            by_device.setdefault(device, Tally()).readings[name] = reading
    further_rows = [(f"rank{rank}-device{device}", readings) for device, readings in by_device.items()]
    return [(f"rank{rank}", tally), *further_rows]


def measured_columns(columns: list[Column], tallies: list[Tally]) -> list[Column]:
    """The columns that at least one tally has a figure for. A CPU run so loses those about GPUs."""
    return [column for column in columns if any(column.read(tally) is not None for tally in tallies)]


def rate_text(rate: float) -> str:
    """Such as "7,235" or "12.3"."""
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
