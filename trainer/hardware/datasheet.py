"""NVIDIA's published peaks: dense TFLOP/s, and memory bandwidth. A card that isn't listed gets no percentage."""

import re
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Peaks(NamedTuple):
    half: float  # bf16 or fp16 on tensor cores, accumulating in fp32
    tf32: float
    fp32: float
    fp64: float

    def of(self, dtype: str, tf32: bool) -> float:
        return {"float64": self.fp64, "float32": self.tf32 if tf32 else self.fp32}.get(dtype, self.half)


# By the whole name, because a PCIe, NVL or laptop part of the same family has other peaks.
_CARDS = {
    r"H200|H100 80GB HBM3": Peaks(989, 495, 67, 67),
    r"H100 PCIe": Peaks(756, 378, 51, 51),
    r"H100 NVL|H200 NVL": Peaks(835, 418, 60, 60),
    r"A100[- ](SXM4|PCIE)-[48]0GB|A100 80GB PCIe": Peaks(312, 156, 19.5, 19.5),
    r"A40": Peaks(150, 75, 37.4, 0.58),
    r"A10": Peaks(125, 62.5, 31.2, 0.49),
    r"L40S": Peaks(362, 183, 91.6, 1.4),
    r"L4": Peaks(121, 60, 30.3, 0.47),
    r"RTX A6000": Peaks(155, 77, 38.7, 0.6),
    r"RTX A5000": Peaks(111, 56, 27.8, 0.43),
    r"GeForce RTX 4090": Peaks(165, 83, 82.6, 1.3),
    r"GeForce RTX 3090": Peaks(71, 35.6, 35.6, 0.56),
    r"V100-SXM2-(16|32)GB": Peaks(125, 15.7, 15.7, 7.8),
    r"V100-PCIE-(16|32)GB": Peaks(112, 14, 14, 7),
    r"T4": Peaks(65, 8.1, 8.1, 0.25),
}


_MEMORY_GBS = {
    r"H200|H200 NVL": 4800,
    r"H100 NVL": 3900,
    r"H100 80GB HBM3": 3350,
    r"H100 PCIe": 2000,
    r"A100-SXM4-80GB": 2039,
    r"A100 80GB PCIe|A100-PCIE-80GB": 1935,
    r"A100-(SXM4|PCIE)-40GB": 1555,
    r"GeForce RTX 4090": 1008,
    r"GeForce RTX 3090": 936,
    r"V100-(SXM2|PCIE)-(16|32)GB": 900,
    r"L40S": 864,
    r"RTX A[56]000": 768,
    r"A40": 696,
    r"A10": 600,
    r"L4|T4": 300,
}


def peaks(name: str) -> Peaks | None:
    return _look_up(_CARDS, name)


def memory_bandwidth(name: str) -> float | None:
    """In GB/s."""
    return _look_up(_MEMORY_GBS, name)


def _look_up(table: dict[str, T], name: str) -> T | None:
    return next((row for pattern, row in table.items() if re.fullmatch(f"(NVIDIA |Tesla )?({pattern})", name)), None)
