from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from trainer import UserError
from trainer.recipes.table_encoding import Encoding
from trainer.recipes.table_files import read_table

CLEAN = "area,town,Sale Price\n1.5,Zürich,1200.25\n,Köln,30\n-2.25,,4.5\n7,Köln,6\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
EXPECTED = {
    "area": [1.5, None, -2.25, 7],
    "town": ["Zürich", "Köln", None, "Köln"],
    "Sale Price": [1200.25, 30, 4.5, 6],
}
FORMS = {
    "clean": CLEAN.encode(),
    "semicolons and decimal commas": EUROPEAN.encode(),
    "thousands": EUROPEAN.replace("1200", "1.200").encode(),
    "quoted thousands": CLEAN.replace("1200.25", '"$1,200.25"').encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows": EUROPEAN.replace("\n", "\r\n").encode("cp1252"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "title": f"Sales, by town\n\n{CLEAN}".encode(),
    "padded title": f"sep=;\nSale Price;;\n;;\n{EUROPEAN}".encode(),
    "empty rows": CLEAN.replace("30\n", "30\n\n,,\n").encode() + b"\n\n",
    "spaces": CLEAN.replace(",", " , ").encode(),
    "trailing separators": CLEAN.replace("\n", ",\n").encode(),
    "row index": "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())).encode(),
    "missing marks": CLEAN.replace("\n,", "\n?,").replace(",,", ",N/A,").encode(),
    "total": f"{CLEAN}Total,,1240.75\n".encode(),
}


def read(content, target="sale_price", decimal=None):
    Path("table").write_bytes(content)
    frame, name = read_table(Path("table"), target, decimal)
    return {column: [None if pd.isna(v) else v for v in values] for column, values in frame.items()}, name


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_table(form):
    assert read(FORMS[form]) == (EXPECTED, "Sale Price")


def test_parquet_gives_the_same_table():
    assert read(pd.DataFrame(EXPECTED).to_parquet(), " SALE price") == (EXPECTED, "Sale Price")


@pytest.mark.parametrize(
    ("content", "target", "message"),
    [
        ("a;b\n1,234;5\n", "b", "1,234 could have decimals or thousands"),
        ("a,b\n" + "1.5,2\n" * 9 + "3 kg,4\n", "b", "Line 11 of table has '3 kg' in a"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "b", "Line 4 of table has more cells"),
        ("a,a,b\n1,2,3\n", "b", "two columns named 'a'"),
        ("a,Bb,bB\n1,2,3\n", "bb", "could mean Bb or bB"),
        (CLEAN, "sale prise", "Did you mean Sale Price"),
        (CLEAN, None, "Set recipe.target"),
        ("a,b\n", "b", "no rows"),
        ("", "b", "is empty"),
        ("PK\x03\x04", "b", "Save or unpack it as CSV"),
    ],
)
def test_an_ambiguous_or_broken_table_names_the_cause(content, target, message):
    with pytest.raises(UserError, match=message):
        read(content.encode(), target)


def test_the_user_settles_an_ambiguous_decimal_mark():
    assert [read(b"a;b\n1,234;5\n", "b", mark)[0]["a"] for mark in ",."] == [[1.234], [1234]]


def test_encoding_uses_the_training_rows_alone():
    encoding = Encoding.fit(pd.DataFrame({"x": [1.0, 3.0, np.nan], "t": pd.array(["b", "a", None], "string")}))
    numbers, codes = encoding(pd.DataFrame({"x": [5.0, np.nan, 2.0], "t": pd.array(["b", "new", None], "string")}))
    assert (
        numbers.tolist() == [[3, 0], [0, 1], [0, 0]] and codes.tolist() == [[2], [0], [0]] and encoding.table_rows == 3
    )
