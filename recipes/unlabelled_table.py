"""Reads a table to predict for. It needs no target, and keeps every row, so that predictions line up with the file."""

import csv

import pandas as pd

from trainer import UserError, notice
from trainer.recipes.table_files import TableReader


class UnlabelledReader(TableReader):
    """`target` is any of the model's input columns, and only serves to find the header."""

    def read_rows(self) -> pd.DataFrame:
        """All rows, even those with no values, with columns of numbers, dates or text."""
        frame = self._read_cells()
        if not len(frame):
            raise UserError(f"{self.path} has no rows. Check data.path.")
        self.target = None  # No column holds classes.
        return self._typed(frame)

    def _parse(self, lines: list[str]) -> pd.DataFrame:
        """Only blank lines and repeats of the header aren't rows."""
        separator, start, header = self._find_header(lines)
        self.raw_columns(header)  # This names a missing column.
        frame = super()._parse(lines)
        records = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
        rows = []
        for number, cells in enumerate(records, start):
            is_blank = not cells or (len(header) > 1 and cells == [""])
            if cells == header:
                notice(f"{self.path} repeats its header. Such lines get no prediction, and aren't counted as rows.")
            elif not is_blank:
                rows.append(number)
        return frame.reindex(rows)
