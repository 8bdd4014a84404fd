"""Turns a table's cells into columns of numbers, dates or text."""

import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_datetime64_any_dtype, is_numeric_dtype, is_string_dtype

from trainer import UserError, notice

MISSING = ["", "?", "-", "--", "NA", "N/A", "n/a", "na", "#N/A", "NaN", "nan", "NULL", "null", "None"]
MOSTLY = 0.8  # A column with this share of numbers is a column of numbers, and the rest are mistakes.
OFTEN = 0.3  # With this share it is text, and the user is told.
SAMPLE_CELLS = 100_000
_SPACES = " '\u00a0\u202f\u2019"  # Between digits they can only group thousands, so 5'11 is no number.


def column_name(title: object) -> str:
    return unicodedata.normalize("NFC", str(title)).strip()


def as_text(values: pd.Series) -> pd.Series:
    """One spelling for each value, whether it comes from a file or from pandas' own reading of it."""
    try:
        text = values.convert_dtypes() if is_numeric_dtype(values) else values  # 1.0 was typed as 1
        text = text.astype("string").str.strip()
    except UnicodeDecodeError:
        raise UserError(f"{values.name} holds bytes, not text or numbers. Add it to recipe.ignore.") from None
    if text.str.contains(r"[^\x00-\x7f]").any():
        text = text.str.normalize("NFC")
    return text


def with_plain_numbers(cells: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Converts those of the named columns that need no tidying. That is the usual case, and many times as fast."""
    columns = dict(cells.items())
    for name in names:
        with suppress(ValueError):
            columns[name] = _floats(cells[name].replace("", None))
    return pd.DataFrame(columns)


def with_plain_booleans(text: pd.Series) -> pd.Series:
    """A CSV column of TRUE and FALSE, in any letter case, as pandas and Parquet spell them."""
    if not is_string_dtype(text):
        return text
    words = text[~text.isin(MISSING)].dropna()
    if len(words) and words.str.fullmatch("true|false", case=False).all():
        return text.where(text.isin(MISSING), text.str.capitalize())
    return text


def tidied(values: pd.Series, missing_words: Collection[str]) -> pd.Series:
    if is_datetime64_any_dtype(values):
        return values
    if is_numeric_dtype(values) and not is_bool_dtype(values):
        if not missing_words:
            return values
        return values.mask(values.isin(pd.to_numeric(list(missing_words), errors="coerce")))
    text = as_text(values)
    return text.mask(text.isin(["", *missing_words]))


def with_gaps(frame: pd.DataFrame, target: str, path: Path) -> pd.DataFrame:
    """Empties the cells that say "missing", and leaves out the rows with no target."""
    for name, values in frame.select_dtypes("string").items():
        unmarked = values.mask(values.isin(MISSING))
        # Among numbers, "-" or "None" is a gap. Among labels it is a class like any other.
        if name != target or _number_share(unmarked) == 1:
            frame[name] = unmarked
    if unlabelled := int(frame[target].isna().sum()):
        notice(f"{unlabelled:,} row(s) of {path} have no {target}, and are left out.")
    if unlabelled == len(frame):
        raise UserError(f"{path} has no rows with a value for {target}. Check the file and recipe.target.")
    return frame.dropna(subset=[target]).copy()


def without_total(frame: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Leaves out a last row that calls itself a total."""
    first = frame.iloc[:, 0]
    if frame.empty or not re.fullmatch(r"(?i)\s*((grand )?totals?:?|sum)\s*", str(first.iloc[-1])):
        return frame
    if (first == first.iloc[-1]).sum() > 1:  # It is an ordinary value.
        return frame
    notice(f"The last row of {path} is a total, and is left out.")
    return frame.iloc[:-1]


def without_sums(frame: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Leaves out a last row that holds the sums of the rows above, whatever it calls itself."""
    numbers = frame.select_dtypes("number")
    above, last = numbers.iloc[:-1], numbers.iloc[-1]
    # A few small numbers add up by chance.
    summed = np.isclose(last, above.sum(), rtol=1e-4, atol=0) & (above.abs().gt(0).sum() >= 5) & last.ne(0)
    beyond_the_rest = summed & (last.abs() > above.abs().max())
    if not beyond_the_rest.any() or summed.sum() < min(2, last.count()):
        return frame
    notice(f"The last row of {path} holds the sums of the rows above, and is left out.")
    return frame.iloc[:-1]


def decimal_mark(frame: pd.DataFrame, separator: str, path: Path) -> str:
    if not separator or frame.empty:  # Parquet has no separator.
        return "."
    fits: dict[str, set[str]] = {".": set(), ",": set()}
    everything = pd.concat([values for _, values in frame.items()], ignore_index=True)
    for mark in fits:
        cells = everything[everything.str.contains(mark, regex=False, na=False)]
        cells = _bare(cells.iloc[:: len(cells) // SAMPLE_CELLS + 1].str.strip())
        for reading, fitting in fits.items():
            fitting.update(cells[cells.str.fullmatch(_number_pattern(reading))])
    only_point, only_comma = fits["."] - fits[","], fits[","] - fits["."]
    if only_point or only_comma:
        return "." if len(only_point) >= len(only_comma) else ","
    # What is left reads both ways, like 1.234. Between commas or tabs, a point is a decimal point.
    if unclear := next((cell for cell in sorted(fits["."]) if "," in cell or separator == ";"), None):
        raise UserError(
            f"In {path}, {unclear} could have decimals or thousands. Set recipe.decimal=point or recipe.decimal=comma."
        )
    return "."


def typed(values: pd.Series, decimal: str, source: Path | str) -> pd.Series:
    """The column as floats if every cell is a number, and otherwise as it is."""
    if not is_string_dtype(values):
        return values.astype("float64") if is_numeric_dtype(values) else values
    if decimal == ".":
        with suppress(ValueError):
            return _floats(values)
    bare = _bare(values)
    numeric = bare.str.fullmatch(_number_pattern(decimal)).fillna(True).astype(bool)
    if numeric.all():
        thousands = "," if decimal == "." else "."
        return _floats(bare.str.replace(f"[{thousands}{_SPACES}]", "", regex=True).str.replace(",", "."))
    line = numeric.idxmin()
    found = f"Line {line} of {source} has '{values[line]}' in {values.name}"
    share = _number_share(values)
    if share >= MOSTLY:
        raise UserError(
            f"{found}, a column of numbers with '{decimal}' as the decimal mark. Mend or empty that cell, or set "
            "recipe.decimal, recipe.missing_words or recipe.ignore. For labels, set recipe.task=classification."
        )
    if share >= OFTEN:
        notice(
            f"{found}, so the column is taken as text, though {share:.0%} of it is numbers. "
            "If that word means no value, add it to recipe.missing_words."
        )
    return values


def as_labels(values: pd.Series) -> pd.Series:
    """Numbers where that loses nothing. Codes such as 007, or 1.1 beside 1.10, stay text."""
    if not is_string_dtype(values):
        return values.astype("float64") if is_numeric_dtype(values) else values
    with suppress(ValueError):
        numbers = {label: float(label) for label in values.unique()}
        plain = all(label in (repr(number), f"{number:.0f}") for label, number in numbers.items())
        if plain and len(set(numbers.values())) == len(numbers):
            return values.map(numbers).astype("float64")
    return values


def _floats(text: pd.Series) -> pd.Series:
    return text.astype("float64[pyarrow]").astype("float64")


def _bare(text: pd.Series) -> pd.Series:
    """Without the currency or percent signs around a number."""
    signs = f"[$€£¥%{_SPACES}]+"
    text = text.str.replace("\u2212", "-").str.replace(f"^([-+(]?){signs}|{signs}([-)]?)$", r"\1\2", regex=True)
    return text.str.replace(r"^\((.*)\)$|^(.*\d)-$", r"-\1\2", regex=True)  # as accountants write a loss


def _number_share(text: pd.Series) -> float:
    """The share of the filled cells that are numbers, with either decimal mark."""
    numeric = _bare(text.dropna()).str.fullmatch(f"(?:{_number_pattern('.')}|{_number_pattern(',')})")
    return float(numeric.mean()) if len(numeric) else 1.0


def _number_pattern(mark: str) -> str:
    group = "," if mark == "." else "."
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+"
    return rf"[-+]?(?:(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?|[iI]nf)"
