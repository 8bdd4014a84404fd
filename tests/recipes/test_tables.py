from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from trainer import UserError, messages
from trainer.config import compose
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
    "utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "big-endian with no mark": CLEAN.encode("utf-16-be"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "title": f"Sales, by town\n\n{CLEAN}".encode(),
    "padded title": f"sep=;\nSale Price;;\n;;\n{EUROPEAN}".encode(),
    "empty rows": CLEAN.replace("30\n", "30\n\n,,\n").encode() + b"\n\n",
    "spaces": CLEAN.replace(",", " , ").encode(),
    "trailing separators": CLEAN.replace("\n", ",\n").encode(),
    "row index": "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())).encode(),
    "missing marks": CLEAN.replace("\n,", "\n?,").replace(",,", ",N/A,").encode(),
    "joined files": CLEAN.replace("30\n", "30\narea,town,Sale Price\n").encode(),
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
        ('t\tb\nx\t0\n"one\t1\ny\t2\n5"\t3\nz\t4\n', "b", "Line 3 of table has a quote"),
        ('t,b\nx,0\n"one,1\n' + "y,2\n" * 5, "b", "Line 3 of table has a quote"),
        ("a;b\n" + "0;1\n" * 2100 + "1,099;0\n", "b", "1,099 could have decimals or thousands"),
        ("a;b\n" + "0;1\n" * 2100 + "1.099;0\n", "b", "1.099 could have decimals or thousands"),
        ("a,b\n1,кот\n".encode("utf-16-le"), "b", "recipe.text_encoding"),
        ("a,b\n1,кот\n2,пёс\n".encode("cp1251"), "b", "as cp1252 it has 'êîò'.*recipe.text_encoding"),
        ("a,b\n1,café\n".encode() + "2,café\n".encode("cp1252"), "b", "isn't all UTF-8, and as cp1252 it has 'Ã©'"),
        ("a,b\n1,東京\u3000\n".encode("shift_jis"), "b", "recipe.text_encoding"),
        (EUROPEAN, None, "has: area, town, Sale Price"),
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
        read(content.encode() if isinstance(content, str) else content, target)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("word", ["é", "Järvenpää", "Conceição", "SÃO", "Þýðing", "€€€", "«\u00a0été\u00a0»"])
def test_western_text_is_never_taken_for_garbled(word, encoding):
    assert read(f"t,y\n{word},1\n".encode(encoding), "y")[0]["t"] == [word]


def test_a_late_cell_that_reads_one_way_needs_no_decimal_mark():
    assert read(b"a;y\n" + b"0;1\n" * 2100 + b"1.5;0\n1.099;0\n", "y")[0]["a"][-2:] == [1.5, 1.099]


def test_the_user_settles_an_ambiguous_decimal_mark():
    assert [read(b"a;b\n1,234;5\n", "b", mark)[0]["a"] for mark in ",."] == [[1.234], [1234]]


def test_encoding_uses_the_training_rows_alone():
    encoding = Encoding.fit(pd.DataFrame({"x": [1.0, 3.0, np.nan], "t": pd.array(["b", "a", None], "string")}))
    numbers, codes = encoding(pd.DataFrame({"x": [5.0, np.nan, 2.0], "t": pd.array(["b", "new", None], "string")}))
    assert numbers.tolist() == [[3, 0], [0, 1], [0, 0]]
    assert codes.tolist() == [[2], [0], [0]]
    assert encoding.table_rows == 3
    assert "1 of 3 values of t, such as 'new'" in messages.notices[0]


@pytest.fixture(autouse=True)
def no_earlier_notices():
    messages.notices.clear()


def tabular(content, *options):
    Path("table").write_bytes(content.encode() if isinstance(content, str) else content)
    config, recipe = compose.load(["recipe=tabular", "data.path=table", "recipe.target=y", *options])
    return recipe.from_config(config)


def labelled(labels):
    return "x,y\n" + "".join(f"{row},{label}\n" for row, label in enumerate(labels * 5))


@pytest.mark.slow
@pytest.mark.parametrize(
    "classes",
    [["+", "-"], ["Mild", "None"], ["EU", "NA"], ["1.1", "1.10"], ["007", "7"], [*"0123456789X"], ["x", "y"]],
)
def test_labels_stay_as_typed(classes, capsys):
    recipe = tabular(labelled(classes), "recipe.task=classification")
    assert recipe.classes == classes and recipe.columns[-1].tolist() == list(range(len(classes))) * 5
    assert f"{len(classes)} classes: {classes[0]} (5), {classes[1]} (5)" in capsys.readouterr().out


@pytest.mark.slow
def test_a_marker_among_numbers_and_a_named_word_are_gaps():
    assert tabular(labelled(["0", "1", "NA"]), "recipe.task=classification").classes == [0, 1]
    assert tabular(labelled(["a", "b", "?"]), "recipe.missing_words=['?']").classes == ["a", "b"]
    assert tabular(labelled(["0", "1", "-999"]), "recipe.missing_words=[-999]").classes == [0, 1]


@pytest.mark.parametrize("label", ["yes", "1"])
def test_a_single_class_is_refused(label):
    with pytest.raises(UserError, match=rf"only one class, {label} \(5\)"):
        tabular(labelled([label]))


def test_a_row_that_begins_like_the_header_is_kept():
    assert read(b"name,y\nname,1\nage,2\n", "y")[0] == {"name": ["name", "age"], "y": [1, 2]}


def test_only_thousands_are_grouped_inside_a_number():
    table, _ = read(b"height,code,price,y\n5'11,1 2,1'200.5,1\n6'0,3 45,12 000,2\n", "y")
    assert table == {"height": ["5'11", "6'0"], "code": ["1 2", "3 45"], "price": [1200.5, 12000], "y": [1, 2]}


def test_a_cell_may_have_several_lines():
    assert read(b't,y\n"Dear Ann,\nhello",1\nb,2\n', "y")[0] == {"t": ["Dear Ann,\nhello", "b"], "y": [1, 2]}


def test_a_column_named_like_the_labels_or_an_ignored_one_is_still_numbers():
    rows = "".join(f"{row},{row},{row % 7},{row % 2}\n" for row in range(20))
    recipe = tabular(f"X,x,Y,y\n{rows}", "recipe.task=classification", "recipe.ignore=[X]")
    assert list(recipe.encoding.scaling) == ["x", "Y"] and not recipe.encoding.categories


@pytest.mark.slow
def test_an_ignored_column_isnt_read():
    text = "ticket;x;y\nA/5;0;0\n" + "".join(f"1,{row}00;{row};{row}\n" for row in range(1, 10))
    parquet = pd.DataFrame({"ticket": [b"\xff"] * 3, "x": [1, 2, 4], "y": [0.5, 1, 2]}).to_parquet()
    for content in (text, parquet):
        assert tabular(content, "recipe.ignore=[ticket]").encoding.columns == ["x"]
    with pytest.raises(UserError, match="ticket holds bytes"):
        tabular(parquet)


@pytest.mark.parametrize(
    ("content", "rows", "note"),
    [
        (b"t,a,y\n" + b"n,1,2\n" * 6 + b",6,12\n", 6, "is a total"),
        (b"t,a,y\n" + b"n,1,2\n" * 6 + b"n,6,13\n", 7, ""),
        (b"op,y\nsum,1\nmax,2\nsum,3\n", 3, ""),
        (b"a,y\n20,1\nunknown,2\n22,3\n", 3, "Line 3 of table has 'unknown' in a"),
        (b"y,a,b\n1,2,3\n4,5\n", 2, "too few cells, first line 3"),
        (pd.DataFrame({"city": ["a"], "y": [1]}).set_index("city").to_parquet(), 1, "city is the index"),
        ("t,y\n\u0436,1\n".encode("cp1251"), 1, "is read as cp1252"),
    ],
    ids=["sums", "no sums", "a value called sum", "word among numbers", "short row", "index", "not UTF-8"],
)
def test_what_may_be_unintended_gets_a_note(content, rows, note, capsys):
    assert len(read(content, "y")[0]["y"]) == rows
    output = capsys.readouterr().out
    assert note in output if note else not output


@pytest.mark.slow
def test_the_user_names_the_text_encoding():
    content = labelled(["кот", "пёс"]).encode("cp1251")
    assert tabular(content, "recipe.text_encoding=cp1251").classes == ["кот", "пёс"]
    for wrong in ("utf-8", "nonsense"):
        with pytest.raises(UserError, match=f"isn't {wrong} text"):
            tabular(content, f"recipe.text_encoding={wrong}")


def test_the_stored_encoding_gives_pandas_own_frame_the_inputs_of_training():
    recipe = tabular("n,member, town,y\n" + '"$1,200.5",TRUE,Köln ,1.5\n?,FALSE,Bonn,2.5\n3,,Bonn,4\n' * 5)
    numbers, codes = Encoding(**recipe.metadata()["encoding"])(pd.read_csv("table").iloc[:, ::-1])
    assert numbers.equal(recipe.columns[0]) and codes.equal(recipe.columns[1])
    assert codes[:3].tolist() == [[2, 5], [1, 4], [0, 4]]


def test_the_metadata_that_stored_runs_resume_by():
    recipe = tabular("x,t,y\n" + "1,TRUE,0\n3,FALSE,1\n" * 5, "recipe.val_share=0", "recipe.task=classification")
    encoding = {"scaling": {"x": [2, 1]}, "with_gaps": [], "categories": {"t": ["False", "True"]}}
    assert recipe.metadata() == {"target": "y", "encoding": encoding, "classes": [0, 1], "table reader": 2}


def test_a_date_gives_the_same_input_in_any_table():
    frame = pd.DataFrame({"when": pd.date_range("2020-01-01", periods=20), "y": np.arange(20) / 2})
    recipe = tabular(frame.to_parquet())
    encoding = Encoding(**recipe.metadata()["encoding"])
    for last in (frame[-3:], frame[-3:].astype(str)):
        assert encoding(last)[0].equal(recipe.columns[0][-3:])
