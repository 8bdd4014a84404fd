"""Reads Parquet, and CSV as spreadsheets and people really write it."""

import csv
import io
import re
import unicodedata
from collections import Counter
from itertools import islice
from pathlib import Path

import pandas as pd

from trainer import UserError, notice, suggest

MISSING = ["", "?", "-", "--", "NA", "N/A", "n/a", "na", "#N/A", "NaN", "nan", "NULL", "null", "None"]
SAMPLE_ROWS = 2000
MOSTLY = 0.8  # A column with this share of numbers is a column of numbers, and the rest are mistakes.
_ORNAMENTS = "[$€£¥% '\u00a0\u202f\u2019]"


def plain_name(name: object) -> str:
    return "".join(unicodedata.normalize("NFKC", str(name)).casefold().replace("_", " ").split())


def read_table(path: Path, target: str | None, decimal: str | None = None) -> tuple[pd.DataFrame, str]:
    """The rows that have a target, with each column as numbers or as text, and the target's name in the file."""
    if not path.is_file():
        raise UserError(f"{path} isn't a file. Point data.path at a CSV or Parquet file.")
    with path.open("rb") as file:
        magic = file.read(4)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or magic[:2] == b"\x1f\x8b":
        raise UserError(f"{path} is a workbook or an archive. Save or unpack it as CSV.")
    try:
        frame, decimal = (pd.read_parquet(path), ".") if magic == b"PAR1" else _read_csv(path, target, decimal)
    except (ValueError, OSError, csv.Error) as error:
        raise UserError(
            f"Can't read {path}: {' '.join(str(error).split())}. Mend that, or export the table again."
        ) from None
    frame.columns = [unicodedata.normalize("NFC", str(name)).strip() for name in frame.columns]
    if repeated := [name for name, count in Counter(frame.columns).items() if count > 1]:
        raise UserError(f"{path} has two columns named '{repeated[0]}'. Rename one.")
    name = find_column(path, list(frame.columns), target, "recipe.target")

    frame = frame.dropna(how="all")
    frame[name] = _tidied(frame[name])
    if unlabelled := int(frame[name].isna().sum()):
        notice(f"{unlabelled:,} row(s) of {path} have no {name}, and are left out.")
        frame = frame[frame[name].notna()]
    if frame.empty:
        raise UserError(f"{path} has no rows with a value for {name}. Check the file and recipe.target.")
    if re.fullmatch(r"(grand )?totals?:?|sum", str(frame.iloc[-1, 0]).strip(), re.IGNORECASE):
        notice(f"The last row of {path} is a total, and is left out.")
        frame = frame.iloc[:-1]
    columns = {
        column: _typed(_tidied(values), decimal, path) for column, values in frame.items() if values.notna().any()
    }
    return pd.DataFrame(columns).reset_index(drop=True), name


def find_column(path: Path, columns: list[str], wanted: str | None, key: str) -> str:
    if wanted is None:
        raise UserError(f"Set {key} to the column to predict. {path} has: {', '.join(columns)}.")
    matches = [wanted] if wanted in columns else [name for name in columns if plain_name(name) == plain_name(wanted)]
    if len(matches) > 1:
        raise UserError(f"{key}={wanted} could mean {' or '.join(matches)} in {path}. Give the exact name.")
    if not matches:
        raise UserError(f"{path} has no column '{wanted}', which {key} names. {suggest(wanted, columns)}")
    return matches[0]


def _read_csv(path: Path, target: str | None, decimal: str | None) -> tuple[pd.DataFrame, str]:
    content = _as_utf8(path.read_bytes())
    lines = content[: 1 << 20].decode(errors="ignore").split("\n")[:SAMPLE_ROWS]
    separator = max(",;\t|", key=lambda separator: _regularity(lines, separator, target))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = [(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)]
    if not rows:
        raise UserError(f"{path} is empty. Check data.path.")
    # A title above the header fills fewer cells than the rows below it do.
    filled = [sum(bool(cell.strip()) for cell in row) for _, row in rows]
    usual = Counter(filled).most_common(1)[0][0]
    named = (
        n for n, (_, row) in enumerate(rows[:50]) if filled[n] >= usual - 1 and _names(row, target) and filled[n] > 1
    )
    start = next(named, next(n for n, count in enumerate(filled) if count >= usual))
    header_line, header = rows[start]
    decimal = decimal or _decimal_mark([cell for _, row in rows[start + 1 :] for cell in row], separator, path)

    # Room for a trailing separator, and for one cell too many, which pandas would otherwise take for an index.
    names = list(range(len(header) + 1))
    body = content.split(b"\n", header_line)[-1] if content.count(b"\n") >= header_line else b""
    frame = pd.read_csv(
        io.BytesIO(b"\n" * header_line + body),
        sep=separator,
        names=names,
        header=None,
        index_col=False,
        decimal=decimal,
        skipinitialspace=True,
        skip_blank_lines=False,
        keep_default_na=False,
        na_values=MISSING,
        low_memory=False,
    )
    frame.index += 1  # Line numbers, for messages.
    if len(extra := frame.index[frame[names[-1]].notna()]):
        raise UserError(
            f"Line {extra[0]} of {path} has more cells than the header. Quote values that contain '{separator}'."
        )
    titled = [number for number, title in enumerate(header) if title.strip()]
    if untitled := [number for number in range(len(header)) if number not in titled and frame[number].notna().any()]:
        notice(f"Column {untitled[0] + 1} of {path} has no name, as a saved row index doesn't, and is left out.")
    frame = frame[titled].set_axis([header[number] for number in titled], axis=1)
    return frame[frame.iloc[:, 0] != header[titled[0]]], decimal  # Joined files repeat the header.


def _as_utf8(content: bytes) -> bytes:
    if content[:2] in (b"\xff\xfe", b"\xfe\xff"):
        text = content.decode("utf-16")
    elif content[:100].count(0) > len(content[:100]) / 3:
        text = content.decode("utf-16-le" if content[0] else "utf-16-be")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252", errors="replace")
    return (
        text.replace("\0", "").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a").encode()
    )


def _names(row: list[str], target: str | None) -> bool:
    return plain_name(target) in map(plain_name, row)


def _regularity(lines: list[str], separator: str, target: str | None) -> tuple[bool, bool, int, int]:
    rows = list(islice(csv.reader(lines, delimiter=separator, skipinitialspace=True), 200))
    cells, count = max(Counter(len(row) for row in rows if row).items(), key=lambda item: item[1], default=(0, 0))
    return any(len(row) > 1 and _names(row, target) for row in rows[:50]), cells > 1, count, cells


def _decimal_mark(cells: list[str], separator: str, path: Path) -> str:
    bare = [re.sub(_ORNAMENTS, "", cell) for cell in cells if "," in cell or "." in cell]
    fits = {mark: {cell for cell in bare if re.fullmatch(_number_pattern(mark), cell)} for mark in ".,"}
    only_point, only_comma = fits["."] - fits[","], fits[","] - fits["."]
    if only_point or only_comma:
        return "." if len(only_point) >= len(only_comma) else ","
    # What is left reads both ways, like 1.234. Between commas or tabs, a point is a decimal point.
    if unclear := next((cell for cell in sorted(fits["."]) if "," in cell or separator == ";"), None):
        raise UserError(
            f"In {path}, {unclear} could have decimals or thousands. Set recipe.decimal=point or recipe.decimal=comma."
        )
    return "."


def _number_pattern(mark: str) -> str:
    decimal, group = (r"\.", ",") if mark == "." else (",", r"\.")
    return rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)(?:{decimal}\d*)?|{decimal}\d+)(?:[eE][-+]?\d+)?"


def _tidied(values: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(values) or pd.api.types.is_datetime64_any_dtype(values):
        return values
    text = values.astype("string").str.strip().str.normalize("NFC")
    return text.mask(text.isin(MISSING))


def _typed(values: pd.Series, decimal: str, path: Path) -> pd.Series:
    if pd.api.types.is_datetime64_any_dtype(values):
        return (values - values.min()).dt.total_seconds()
    if pd.api.types.is_bool_dtype(values):
        return values.astype("string")
    if pd.api.types.is_numeric_dtype(values):
        return values.astype("float64")
    bare = values.str.replace(_ORNAMENTS, "", regex=True).str.replace("\u2212", "-")
    bare = bare.str.replace(r"^\((.*)\)$|^(.*\d)-$", r"-\1\2", regex=True)  # as accountants write a loss
    numeric = bare.str.fullmatch(_number_pattern(decimal)).fillna(True).astype(bool)
    either = (numeric | bare.str.fullmatch(_number_pattern("," if decimal == "." else ".")))[values.notna()]
    if numeric.all():
        return (
            bare.str.replace("," if decimal == "." else ".", "")
            .str.replace(",", ".")
            .astype("Float64")
            .astype("float64")
        )
    if either.mean() >= MOSTLY:
        line = numeric.idxmin()
        raise UserError(
            f"Line {line} of {path} has '{values[line]}' in {values.name}, a column of numbers with '{decimal}' as the "
            "decimal mark. Mend or empty that cell, or set recipe.decimal to point or comma."
        )
    return values
