"""Turns a table's columns into a model's inputs, with statistics from the training rows alone."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch

from trainer import notice

MOST_CATEGORIES = 1000
MOST_DEVIATIONS = 10.0


@dataclass(frozen=True)
class Encoding:
    """Plain values, so that a checkpoint can hold it: `Encoding(**checkpoint["metadata"]["encoding"])`."""

    scaling: dict[str, list[float]]  # numeric column: [mean, standard deviation]
    with_gaps: list[str]  # numeric columns that also get an input for "missing"
    categories: dict[str, list[str]]

    @classmethod
    def fit(cls, frame: pd.DataFrame) -> Self:
        scaling, with_gaps, categories = {}, [], {}
        for name, values in frame.items():
            if pd.api.types.is_numeric_dtype(values):
                scaling[name] = mean_and_spread(values)
                with_gaps += [name] * (not np.isfinite(values).all())
            elif len(counts := values.value_counts().sort_index()) > max(50, len(values) / 2):
                notice(f"{name} has other text in most rows, like a name or an identifier, and is left out.")
            else:
                categories[name] = sorted(counts.nlargest(MOST_CATEGORIES).index)
        return cls(scaling, with_gaps, categories)

    def __call__(self, frame: pd.DataFrame) -> tuple[torch.Tensor, torch.Tensor]:
        """Standardized numbers, and each text cell's row in one embedding table. Unseen text counts as missing."""
        numbers = np.empty((len(frame), len(self.scaling) + len(self.with_gaps)), np.float32)
        for column, (name, (mean, spread)) in enumerate(self.scaling.items()):
            scaled = np.nan_to_num((frame[name].to_numpy() - mean) / spread, nan=0, posinf=0, neginf=0)
            numbers[:, column] = scaled.clip(-MOST_DEVIATIONS, MOST_DEVIATIONS)
        numbers[:, len(self.scaling) :] = ~np.isfinite(frame[self.with_gaps].to_numpy(float))
        codes, first = np.empty((len(frame), len(self.categories)), np.int64), 1
        for column, (name, known) in enumerate(self.categories.items()):
            codes[:, column] = first + pd.Index(known).get_indexer(frame[name].fillna(""))
            first += len(known) + 1
        return torch.from_numpy(numbers), torch.from_numpy(codes)

    @property
    def table_rows(self) -> int:
        return sum(len(known) + 1 for known in self.categories.values())


def mean_and_spread(values: pd.Series) -> list[float]:
    finite = values[np.isfinite(values)]
    mean, spread = (finite.mean(), finite.std(ddof=0)) if len(finite) else (0.0, 1.0)
    # Rounded, so that a resume on another processor finds the same numbers.
    return [float(f"{mean:.12g}"), float(f"{spread:.9g}") or 1.0]
