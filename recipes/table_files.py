"""Reads Parquet, and CSV as spreadsheets and people really write it."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from charset_normalizer import from_bytes

from trainer import UserError, notice, suggest

MISSING = ["", "?", "-", "--", "NA", "N/A", "n/a", "na", "#N/A", "NaN", "nan", "NULL", "null", "None"]
SAMPLE_ROWS = 2000  # Their cells vote on the decimal mark.
MOSTLY = 0.8  # A column with this share of numbers is a column of numbers, and the rest are mistakes.
SPACES = " '\u00a0\u202f\u2019"  # Between digits they can only group thousands, so 5'11 is no number.
TOTAL = r"(?i)\s*((grand )?totals?:?|sum)\s*"
GARBLED = r"[À-ÿ]((?<=[ÂÃ])[^\0-\x7f]|(?<!\w.)[^\0-\x7f]{2,}(?!\w))"  # UTF-8, or another script's word, as cp1252
CSV_OPTIONS = {"index_col": False, "skip_blank_lines": False, "keep_default_na": False, "low_memory": False}


@dataclass
class TableReader:
    path: Path
    target: str | None
    decimal: str | None = None  # "." or ","; by default the cells decide
    text_encoding: str | None = None
    missing_words: Sequence[str] = ()  # They stand for an empty cell, as those in MISSING do.
    raw_columns: Callable[[list[str]], list[str]] = lambda titles: []  # picks the columns to leave unconverted

    def read(self) -> tuple[pd.DataFrame, str]:
        """The rows that have a target, with columns of numbers, dates or text, and the target's name in the file."""
        frame = self._read_cells().dropna(how="all")
        self.target = name = find_column(self.path, list(frame), self.target, "recipe.target")
        frame[name] = self._mark_missing(frame[name])
        if frame[name].isna().all():
            raise UserError(f"{self.path} has no rows with a value for {name}. Check the file and recipe.target.")
        if frame[name].hasnans:
            notice(f"{frame[name].isna().sum():,} row(s) of {self.path} have no {name}, and are left out.")
        return self._typed(self._without_total(frame.dropna(subset=name))), name

    def _typed(self, frame: pd.DataFrame) -> pd.DataFrame:
        typed = {title: self._convert(frame[title]) for title in frame.columns.drop(self.raw_columns(list(frame)))}
        return pd.DataFrame(dict(frame.items()) | typed).reset_index(drop=True)

    def _read_cells(self) -> pd.DataFrame:
        try:
            content = self.path.read_bytes()
            if not content.strip():
                raise UserError(f"{self.path} is empty. Check data.path.")
            if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):  # zip or .xlsx, .xls, gzip
                raise UserError(f"{self.path} is a workbook or an archive. Save or unpack it as CSV.")
            frame = pd.read_parquet(self.path) if content.startswith(b"PAR1") else self._parse(self._decode(content))
        except (ValueError, OSError, csv.Error) as error:
            raise UserError(f"Can't read {self.path}: {str(error).strip()}. Check the file and data.path.") from None
        for level in filter(None, frame.index.names):
            notice(f"{level} is the index of {self.path}, and is left out. To use it, save after reset_index().")
        frame.columns = as_text(frame.columns.to_series()).tolist()
        if frame.columns.has_duplicates:
            raise UserError(f"{self.path} has two columns named '{frame.columns.value_counts().idxmax()}'. Rename one.")
        return frame.reset_index(drop=True) if content.startswith(b"PAR1") else frame  # A CSV's index counts its lines.

    def _decode(self, content: bytes) -> list[str]:
        allowed = [self.text_encoding] if self.text_encoding else ["utf_8", "utf_16", "cp1252"]
        # The first that fits. The library's scoring is turned off, since it takes some valid UTF-8 for cp1252.
        found = from_bytes(content, cp_isolation=allowed, steps=1, chunk_size=1, threshold=100).best()
        text = str(found).rstrip("\0\x1a").replace("\ufeff", "")
        advice = "Save it as UTF-8, or name its encoding, as in recipe.text_encoding=cp1251 or utf-16-le"
        if found is None or len(text) / 10 < text.count("\0") < len(text) // 2:  # UTF-16 taken for UTF-8
            raise UserError(f"{self.path} isn't {self.text_encoding or 'UTF-8'} text. {advice}.")
        if found.encoding == "cp1252" and not self.text_encoding:
            if garbled := re.search(GARBLED, text):
                raise UserError(f"{self.path} isn't all UTF-8, and as cp1252 it has '{garbled[0]}'. {advice}.")
            notice(f"{self.path} isn't UTF-8, and is read as cp1252. Is that wrong? {advice}.")
        return text.replace("\0", "").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").split("\n")

    def _find_header(self, lines: list[str]) -> tuple[str, int, list[str]]:
        """The separator, and the header's line and cells. Rows that name the target win, then the wordiest."""
        scored = []
        for separator in ",;\t|":
            reader = csv.reader(lines[:50], delimiter=separator, skipinitialspace=True)
            for row in reader:
                names_target = plain_name(self.target) in map(plain_name, row) and sum(map(bool, row)) > 1
                words = sum(any(map(str.isalpha, cell)) for cell in row)
                scored.append(((names_target, words), (separator, reader.line_num, row)))
        return max(scored, key=lambda pair: pair[0])[1]

    def _parse(self, lines: list[str]) -> pd.DataFrame:
        csv.field_size_limit(2**31 - 1)  # A stray quote makes one huge cell.
        separator, start, header = self._find_header(lines)
        target = header.index(find_column(self.path, header, self.target, "recipe.target"))
        self._check_lines(dict(enumerate(lines[start:], start + 1)), separator, len(header) - 1)
        sample = csv.reader(lines[start : start + SAMPLE_ROWS], delimiter=separator, skipinitialspace=True)
        votes = as_numbers(pd.Series([cell for row in sample for cell in row], dtype="string")).count()
        self.decimal = self.decimal or (votes.idxmax() if votes["."] != votes[","] else None)
        options = {"sep": separator, "names": range(len(header) + 1), "skipinitialspace": True, **CSV_OPTIONS}
        options["dtype"] = {header.index(title): "string" for title in self.raw_columns(header)}
        options["na_values"] = dict.fromkeys(range(len(header) + 1), MISSING) | {target: [""]}
        options["decimal"] = self.decimal or ("\a" if separator == ";" else ".")  # \a: leave 1.234 to _convert.
        frame = pd.read_csv(io.BytesIO("\n".join([""] * start + lines[start:]).encode()), **options)
        for row in frame.pop(len(header)).dropna().index:  # The spare column may only take a trailing separator.
            raise UserError(f"Line {row + 1} of {self.path} has more cells than the header. Check its quotes.")
        titles = {number: title for number, title in enumerate(header) if title.strip()}
        for number in frame.dropna(axis=1, how="all").columns.difference(titles):
            notice(f"Column {number + 1} of {self.path} has no name, as a saved row index doesn't, and is left out.")
        frame = frame[list(titles)].rename(columns=titles)
        return frame[~frame.apply(lambda cells: cells == cells.name).all(axis=1)]  # Joined files repeat the header.

    def _check_lines(self, lines: dict[int, str], separator: str, expected: int) -> None:
        short = [number for number, line in lines.items() if line.count(separator) < expected and line.strip()]
        unclosed = [number for number, line in lines.items() if line.count('"') % 2]
        merged = len(lines) - len(list(csv.reader(lines.values(), delimiter=separator))) if unclosed else 0
        if merged and set(unclosed).isdisjoint(short) and merged * expected > 1:  # Lines that are whole rows merge.
            raise UserError(f"Line {unclosed[0]} of {self.path} has a quote that swallows rows. Remove or close it.")
        if short:
            notice(f"{len(short):,} line(s) of {self.path} are in quotes or have too few cells, first line {short[0]}.")

    def _mark_missing(self, cells: pd.Series) -> pd.Series:
        if cells.dtype.kind in "iufM":  # numbers or dates
            return cells.mask(cells.isin(pd.to_numeric(list(self.missing_words), errors="coerce")))
        text = as_text(cells).replace(["", *self.missing_words], pd.NA)
        has_classes = cells.name == self.target and as_numbers(text[~text.isin(MISSING)]).isna().all(axis=1).any()
        return text if has_classes else text.mask(text.isin(MISSING))  # "-" or "None" may be a class.

    def _convert(self, cells: pd.Series) -> pd.Series:
        if (cells := self._mark_missing(cells)).dtype.kind in "iufM":  # numbers, or dates (M)
            return cells if cells.dtype.kind == "M" else cells.astype("float64")
        readings = as_numbers(cells)
        numbers = readings[self.decimal or "."]
        if not self.decimal and readings.notna().all(axis=None) and not numbers.equals(readings[","]):
            unclear = cells[numbers.ne(readings[","]).idxmax()]
            raise UserError(f"{unclear} could have decimals or thousands. Set recipe.decimal to point or comma.")
        if not numbers.hasnans:
            return numbers
        row = numbers.isna().idxmax()
        found = f"Line {row + 1} of {self.path} has '{cells[row]}' in {cells.name}, among numbers. If it is a gap,"
        if (share := readings.notna().any(axis=1).mean()) >= MOSTLY:
            raise UserError(f"{found} set recipe.missing_words. Else fix it, or set recipe.decimal, task or ignore.")
        if share >= 0.3:
            notice(f"{found} set recipe.missing_words. For now the column is taken as text.")
        return cells

    def _without_total(self, frame: pd.DataFrame) -> pd.DataFrame:
        is_named = re.fullmatch(TOTAL, str(frame.iat[-1, 0])) and not frame.iloc[:, 0].duplicated().iloc[-1]
        last = frame.select_dtypes("number").iloc[-1].dropna()
        above = frame[last.index].iloc[:-1]
        is_sum = (last / above.sum()).between(0.9999, 1.0001) & (last > above.max()) & (above.gt(0).sum() >= 5)
        if is_named or (is_sum.any() and is_sum.sum() >= min(2, len(last))):
            notice(f"The last row of {self.path} is a total of the rows above, and is left out.")
            return frame.iloc[:-1]
        return frame


def read_table(path: Path, target: str | None, decimal: str | None = None) -> tuple[pd.DataFrame, str]:
    frame, name = TableReader(path, target, decimal).read()
    return frame.dropna(axis=1, how="all"), name


def plain_name(name: object) -> str:
    return "".join(unicodedata.normalize("NFKC", str(name)).casefold().replace("_", " ").split())


def find_column(path: Path, columns: list[str], wanted: str | None, key: str) -> str:
    if wanted is None:
        raise UserError(f"Set {key} to the column to predict. {path} has: {', '.join(columns)}.")
    matches = [wanted] if wanted in columns else [name for name in columns if plain_name(name) == plain_name(wanted)]
    if len(matches) > 1:
        raise UserError(f"{key}={wanted} could mean {' or '.join(matches)} in {path}. Give the exact name.")
    if not matches:
        raise UserError(f"{path} has no column '{wanted}', which {key} names. {suggest(wanted, columns)}")
    return matches[0]


def as_text(cells: pd.Series) -> pd.Series:
    try:
        return cells.astype("string").str.strip().str.normalize("NFC")
    except UnicodeDecodeError:
        raise UserError(f"{cells.name} holds bytes, not text or numbers. Add it to recipe.ignore.") from None


def as_numbers(text: pd.Series) -> pd.DataFrame:
    """The filled cells, read with "." and with "," as the decimal mark. NaN is no number; (5) and 5- are -5."""
    bare = text[text.str.contains(r"\d|inf", na=False)].str.replace(f"[{SPACES}]*[$€£¥%][{SPACES}]*", "", regex=True)
    bare = bare.str.strip(SPACES).str.replace(r"^\((.*)\)$|^(.*\d)-$", r"-\1\2", regex=True).str.replace("\u2212", "-")
    readings = {}
    for mark, group in ((".", f"[,{SPACES}]"), (",", f"[.{SPACES}]")):
        integer = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
        numbers = bare.where(bare.str.fullmatch(rf"[-+]?(({integer}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?|inf)"))
        readings[mark] = numbers.str.replace(group, "", regex=True).str.replace(",", ".").astype("float64")
    return pd.DataFrame(readings).reindex(text.dropna().index)
