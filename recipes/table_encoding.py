"""Turns a table's columns into a model's inputs, with statistics from the training rows alone."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from trainer import UserError, notice
from trainer.recipes.table_files import MISSING, as_numbers, as_text

MOST_CATEGORIES = 1000  # in a column; rarer values count as missing
MOST_DEVIATIONS = 10.0  # Standardized numbers are clipped to this.


@dataclass(frozen=True)
class Encoding:
    """How each column becomes an input. `fit` learns it from the training rows, and calling it encodes any table.

    The fields are plain values, so a checkpoint can hold them: `Encoding(**checkpoint["metadata"]["encoding"])`.
    """

    scaling: dict[str, list[float]]  # numeric column: [mean, standard deviation]
    with_gaps: list[str]  # numeric columns that also get an input for "missing"
    categories: dict[str, list[str]]  # text column: its known values, sorted
    origins: dict[str, str] = field(default_factory=dict)  # date column: the moment that its seconds count from

    @classmethod
    def fit(cls, frame: pd.DataFrame, origins: dict[str, str] | None = None) -> Self:
        """Learns from the training rows in `frame`. A date column counts from `origins`, or else from its first."""
        origins = first_dates(frame) | (origins or {})
        scaling = {}
        with_gaps = []
        categories = {}
        for name, values in frame.items():
            if name in origins:
                values = seconds_since(values, origins[name])
            if pd.api.types.is_numeric_dtype(values):
                scaling[name] = mean_and_spread(values)
                if not np.isfinite(values).all():
                    with_gaps.append(name)
                continue
            counts = as_text(values).value_counts().sort_index()
            if len(counts) > max(50, len(values) / 2):
                notice(f"{name} has other text in most rows, like a name or an identifier, and is left out.")
            else:
                categories[name] = sorted(counts.nlargest(MOST_CATEGORIES).index)
        return cls(scaling, with_gaps, categories, origins)

    def __call__(self, frame: pd.DataFrame) -> tuple[torch.Tensor, torch.Tensor]:
        """Standardized numbers, and each text cell's row in one embedding table. Unseen text counts as missing.

        Columns go by name, and may come from `read_table` or straight from pandas.
        """
        tidy_names = dict(zip(frame, as_text(frame.columns.to_series()), strict=True))
        frame = frame.rename(columns=lambda name: name if name in self.columns else tidy_names[name])
        for name in self.columns:
            if name not in frame:
                raise UserError(f"The table has no column '{name}', which the model was trained on. Add it.")
        return self._encode_numbers(frame), self._encode_categories(frame)

    def _encode_numbers(self, frame: pd.DataFrame) -> torch.Tensor:
        """The standardized columns, with 0 for a missing value, and then a 0-or-1 flag for each of `with_gaps`."""
        numbers = np.empty((len(frame), len(self.scaling) + len(self.with_gaps)), np.float32)
        for column, (name, (mean, spread)) in enumerate(self.scaling.items()):
            values = self.as_numbers(frame[name]).to_numpy(float, na_value=np.nan)
            scaled = np.nan_to_num((values - mean) / spread, nan=0, posinf=0, neginf=0)
            numbers[:, column] = scaled.clip(-MOST_DEVIATIONS, MOST_DEVIATIONS)
            if name in self.with_gaps:
                flag_column = len(self.scaling) + self.with_gaps.index(name)
                numbers[:, flag_column] = ~np.isfinite(values)
        return torch.from_numpy(numbers)

    def _encode_categories(self, frame: pd.DataFrame) -> torch.Tensor:
        """In the embedding table, each column has one row for "missing", followed by one for each known value."""
        codes = np.empty((len(frame), len(self.categories)), np.int64)
        first_known_row = 1
        for column, (name, known) in enumerate(self.categories.items()):
            text = match_spelling(frame[name], known)
            positions = pd.Index(known).get_indexer(text.fillna(""))  # -1 if unknown, which is the "missing" row
            unseen = text[(positions < 0) & text.notna() & ~text.isin(MISSING)]
            if len(unseen):
                notice(
                    f"{len(unseen):,} of {len(text):,} values of {name}, such as '{unseen.iloc[0]}', are new to the "
                    "model, and count as missing."
                )
            codes[:, column] = first_known_row + positions
            first_known_row += len(known) + 1
        return torch.from_numpy(codes)

    def as_numbers(self, values: pd.Series) -> pd.Series:
        """A column that was numbers or dates in training, in training's units."""
        name = values.name
        if name in self.origins:
            return seconds_since(values, self.origins[name])
        if pd.api.types.is_datetime64_any_dtype(values):
            notice(
                f"This encoding doesn't say which date {name} counts from, so it counts from this table's first. "
                f"For any but the training table, give Encoding that one's, as in origins={{'{name}': '2020-01-01'}}."
            )
            return (values - values.min()).dt.total_seconds()
        if pd.api.types.is_numeric_dtype(values):
            return values
        text = as_text(values).reset_index(drop=True)
        numbers = as_numbers(text[~text.isin(MISSING)])["."]
        if numbers.hasnans:
            word = text[numbers.isna().idxmax()]
            raise UserError(f"{name} was numbers in training, and now holds '{word}'. Empty or correct such cells.")
        return numbers.reindex(text.index).set_axis(values.index)

    def as_dict(self) -> dict[str, Any]:
        """The fields for a checkpoint. Empty `origins` are left out, so that older checkpoints still match."""
        fields = asdict(self)
        if not self.origins:
            del fields["origins"]
        return fields

    @property
    def columns(self) -> list[str]:
        """The names of the columns that the model uses."""
        return [*self.scaling, *self.categories]

    @property
    def table_rows(self) -> int:
        """The size of the embedding table that the codes index."""
        return sum(len(known) + 1 for known in self.categories.values())


def match_spelling(values: pd.Series, known: list[str]) -> pd.Series:
    """As text that can be looked up in `known`, even if pandas has made 1.0 of 1, or True of TRUE."""
    if pd.api.types.is_numeric_dtype(values):
        values = values.convert_dtypes()
    text = as_text(values)
    spellings = {word.lower(): word for word in known}
    if len(spellings) == len(known) and spellings.keys() <= {"true", "false"}:
        return text.str.lower().map(spellings).fillna(text).astype("string")
    return text


def mean_and_spread(values: pd.Series) -> list[float]:
    """The mean and standard deviation of the finite values. A constant column gets a deviation of 1, to divide by."""
    finite = values[np.isfinite(values)]
    if not len(finite):
        return [0.0, 1.0]
    # Rounded, so that a resume on another processor finds the same numbers.
    mean = float(f"{finite.mean():.12g}")
    spread = float(f"{finite.std(ddof=0):.9g}")
    return [mean, spread or 1.0]


def first_dates(frame: pd.DataFrame) -> dict[str, str]:
    """{column: its earliest moment, in ISO format} for each column of dates."""
    dates = frame.select_dtypes(["datetime", "datetimetz"])
    return {name: values.min().isoformat() for name, values in dates.items()}


def seconds_since(values: pd.Series, origin: str) -> pd.Series:
    """Dates, or ISO text such as 2024-01-31, as the seconds since `origin`."""
    if pd.api.types.is_numeric_dtype(values) and values.notna().any():
        raise UserError(f"{values.name} was dates in training, and now holds numbers. Give it as dates.")
    try:
        dates = pd.to_datetime(values, utc=True, format="ISO8601")
    except ValueError:
        raise UserError(f"{values.name} was dates in training. Write each as in 2024-01-31, or use Parquet.") from None
    return (dates - pd.to_datetime(origin, utc=True)).dt.total_seconds()
