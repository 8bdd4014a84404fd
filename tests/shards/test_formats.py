import io
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.shards.stored import Remote, bytes_read, numbered, url, write_tar
from trainer import UserError, messages
from trainer.shards import ParquetShards, TarShards, TokenShards, files, tar_members

THREE = [(f"{number}.txt", b"x" * 600) for number in range(3)]


def png(mode):
    output = io.BytesIO()
    Image.new(mode, (2, 3), 7).save(output, "png")
    return output.getvalue()


def change(path, edit):
    Path(path).write_bytes(edit(Path(path).read_bytes()))


@pytest.mark.parametrize(("name", "mode"), [("a.tar", "w"), ("a.tgz", "w:gz")])
def test_a_tars_fields_are_grouped_and_decoded(name, mode):
    key = f"./v1.0/{'é' * 120}"
    fields = {"PNG": png("L"), "mask.png": png("L"), "cls": b"3\n", "json": b'{"a": 1}', "raw": b"\0"}
    litter = [("./v1.0/._x.png", b"a Mac's"), ("README", b"")]
    litter += [("./.ipynb_checkpoints/x-checkpoint.txt", b""), ("./@eaDir/x.png/THUMB.jpg", b"")]
    write_tar(name, [*litter, *((f"{key}.{field}", value) for field, value in fields.items()), ("b.txt", b"hi")], mode)
    first, second = pickle.loads(pickle.dumps(TarShards(name)))
    assert first.pop("png").getpixel((1, 2)) == (7, 7, 7) and first.pop("mask.png").getpixel((1, 2)) == 7
    assert first == {"__key__": key, "cls": 3, "json": {"a": 1}, "raw": b"\0"}
    assert second == {"__key__": "b", "txt": "hi"}
    assert TarShards(name, decode=False)[0]["cls"] == b"3\n"


@pytest.mark.parametrize(
    "edit",
    [
        lambda content: content[:1536],  # between two members
        lambda content: content[:2300],
        lambda content: content[:1536] + b"?" + content[1537:],
        lambda content: content[:1536] + bytes(1536) + content[3072:],
        lambda content: content + content,
        lambda content: b"",
        lambda content: b"<html>Not found</html>",
    ],
)
def test_a_damaged_tar_is_named_and_never_taken_for_a_shorter_one(edit):
    write_tar("data/good.tar", THREE)
    write_tar("data/bad.tar", THREE)
    assert len(TarShards("data")) == 6
    change("data/bad.tar", edit)
    with pytest.raises(UserError, match=r"bad\.tar is damaged"):
        TarShards("data")


@pytest.mark.parametrize(
    ("names", "message"),
    [("a.jpg b.jpg a.cls b.cls", "--sort=name"), ("a.jpg a.jpg", "twice"), ("a b", "KEY.EXTENSION")],
)
def test_a_tar_that_isnt_in_the_format_is_refused(names, message):
    write_tar("a.tar", [(name, b"1") for name in names.split()])
    with pytest.raises(UserError, match=message):
        TarShards("a.tar")


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("key", ["a", "é", f"{'folder/' * 20}a"])
def test_each_form_of_header_gives_the_same_sample_and_plain_ones_need_no_tarfile(form, key, monkeypatch):
    fields = {"empty": b"", "block": b"x" * 512, "raw": b"y" * 513}
    with tarfile.open("a.tar", "w", format=form) as archive:
        for field, content in fields.items():
            member = tarfile.TarInfo(f"{key}.{field}")
            member.size = len(content)
            member.mtime = 0.5  # That takes a pax header.
            archive.addfile(member, io.BytesIO(content))
    dataset = TarShards("a.tar")
    if key == "a":
        monkeypatch.delattr(tar_members, "_any_members")
    assert dataset[0] == {"__key__": key, **fields}


@pytest.mark.parametrize(
    ("name", "mode", "message"),
    [("a.tar", "w:gz", "is compressed"), ("a.tar", "w:bz2", "is compressed"), ("a.tar.gz", "w", "isn't compressed")],
)
def test_a_tar_with_the_wrong_name_isnt_called_damaged(name, mode, message):
    write_tar(name, THREE, mode)
    with pytest.raises(UserError, match=message):
        TarShards(name)


@pytest.mark.parametrize("open_shards", [TarShards, ParquetShards, lambda name: TokenShards(name, 8)])
def test_a_clone_without_git_lfs_is_told_so(open_shards):
    Path("a").write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456789\n")
    with pytest.raises(UserError, match="git lfs pull"):
        open_shards("a")


def test_a_tar_of_links_is_refused():
    Path("a.jpg").symlink_to("elsewhere.jpg")
    with tarfile.open("a.tar", "w") as archive:
        archive.add("a.jpg")
    with pytest.raises(UserError, match="--dereference"):
        TarShards("a.tar")


def test_a_sample_that_fails_names_its_shard():
    write_tar("a.tar", [("1.png", png("L")[:45]), ("2.cls", b"2")])
    dataset = TarShards("a.tar", lambda sample: sample["label"])
    with pytest.raises(UserError, match=r"1\.png in a\.tar can't be decoded"):
        dataset[0]
    with pytest.raises(KeyError, match=r"sample 1 of a\.tar"):
        dataset[1]
    change("a.tar", lambda content: content[:1024] + b"?" + content[1025:])
    with pytest.raises(UserError, match=r"a\.tar is damaged"):
        dataset.hold_out(1)[1][0]


def test_a_tar_is_indexed_once_and_a_saved_index_serves_another_machine():
    dataset, size = numbered("tar")
    assert bytes_read() >= size
    assert len(TarShards(url("data"))) == 403 and bytes_read() == 0
    dataset.save_index()
    shutil.rmtree("cache")
    assert len(TarShards(url("data"))) == 403 and bytes_read() < size / 50
    write_tar("data/0.tar", THREE)
    assert len(TarShards(url("data"))) == 156


def test_pandas_files_give_their_rows():
    frame = pd.DataFrame({"x": [[1.0, 2.0], [3.0, 4.0]], "grid": [[[1], [2]]] * 2, "text": ["a", None]}, index=[5, 1])
    frame["kind"] = pd.Categorical(["b", "c"])
    frame.iloc[[0, 1, 0]].to_parquet("a.parquet", row_group_size=2)
    frame[:0].to_parquet("b.parquet")
    rows = list(ParquetShards("*.parquet"))
    assert [row.pop("x").tolist() for row in rows] == [[1, 2], [3, 4], [1, 2]]
    assert {row.pop("grid").shape for row in rows} == {(2, 1)}
    assert rows[:2] == [{"text": "a", "kind": "b"}, {"text": None, "kind": "c"}]
    assert ParquetShards("a.parquet", columns=["kind"])[-1] == {"kind": "b"}
    with pytest.raises(UserError, match=r"a\.parquet has no column 'txt'\. Did you mean text\?"):
        ParquetShards("a.parquet", columns=["txt"])


def test_tensors_nested_lists_and_gaps_can_be_collated():
    grids = np.arange(12.0).reshape(2, 2, 3)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(grids)
    pq.write_table(pa.table({"grid": tensors, "audio": [{"array": [1, 2]}] * 2, "x": [1.5, None]}), "a.parquet")
    row = ParquetShards("a.parquet")[1]
    assert np.array_equal(row["grid"], grids[1]) and row["audio"]["array"].shape == (2,) and np.isnan(row["x"])


@pytest.mark.parametrize("edit", [lambda content: content[:-9], lambda content: content[:4] + bytes(50) + content[54:]])
def test_a_damaged_parquet_file_is_named(edit):
    pd.DataFrame({"x": range(100)}).to_parquet("a.parquet")
    change("a.parquet", edit)
    with pytest.raises(UserError, match=r"a\.parquet is damaged"):
        ParquetShards("a.parquet")[0]


def write_llmc(path, magic, tokens):
    header = np.zeros(256, np.int32)
    header[:3] = magic, 1, len(tokens)
    Path(path).write_bytes(header.tobytes() + tokens.tobytes())


def test_each_kind_of_token_file_gives_the_same_sequences():
    tokens = np.arange(50_000, 50_100)
    tokens.astype(np.uint16).tofile("nanogpt.bin")
    tokens.astype(np.uint32).tofile("wide.bin")
    write_llmc("gpt2.bin", 20240520, tokens.astype(np.uint16))
    write_llmc("llama.bin", 20240801, tokens.astype(np.uint32))
    np.save("rows.npy", tokens.reshape(4, 25).astype(">i4"))
    expected = [list(range(start, start + 33)) for start in (50_000, 50_032, 50_064)]
    for name in ("nanogpt.bin", "gpt2.bin", "llama.bin", "rows.npy", "wide.bin"):
        dataset = TokenShards(name, 33, overlap=1, dtype="uint32" if name == "wide.bin" else None)
        assert [sequence.tolist() for sequence in dataset] == expected
    Path("pointer.bin").write_text(f"version 1\noid sha256:{'0' * 64}\n")
    with pytest.raises(UserError, match="no token file"):
        TokenShards("pointer.bin", 8)
    np.append(np.full(2000, 50_256), np.tile(tokens, 30)).astype(np.uint32).tofile("padded.bin")
    for name in ("wide.bin", "padded.bin"):
        with pytest.raises(UserError, match="seems to hold uint32"):
            TokenShards(name, 8)
    with pytest.raises(UserError, match=r"gpt2\.bin has the token 50,007"):
        TokenShards("gpt2.bin", 8, vocabulary=50_007)[0]
    for name, cut in (("nanogpt.bin", 1), ("gpt2.bin", 2), ("rows.npy", 4)):
        change(name, lambda content, cut=cut: content[:-cut])
        with pytest.raises(UserError, match=f"{name} is damaged"):
            TokenShards(name, 8)


@pytest.mark.parametrize("locate", [str, url])
def test_folders_globs_ranges_and_lists_name_the_same_files(locate):
    for number, name in enumerate(["a/08.bin", "a/09.bin", "b/10.bin", ".cache/11.bin", "a/._08.bin", "a/notes.txt"]):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        np.uint16([number]).tofile(Path("data", name))
    listed = [locate("data/a/{08..09}.bin"), locate("data/b/10.bin")]
    for paths in (locate("data"), locate("data/*/*.bin"), locate("data/**/*"), listed):
        assert [int(sequence) for sequence in TokenShards(paths, 1)] == [0, 1, 2]
    for missing in ("nowhere", "data/*.bin", "data/a/{08..10}.bin"):
        with pytest.raises(UserError, match=missing[:7].replace("*", r"\*")):
            TokenShards(locate(missing), 1)


def test_a_folder_with_both_splits_is_pointed_out():
    for name in ("train.bin", "val.bin"):
        np.uint16([1]).tofile(name)
    TokenShards("./*.bin", 1)
    assert "both ./train.bin and ./val.bin" in messages.notices[0]


@pytest.mark.parametrize("kind", ["tar", "parquet", "tokens"])
def test_a_remote_read_is_retried_and_then_given_up(kind, monkeypatch):
    dataset, _ = numbered(kind, counts=(9, 9))
    Remote.failures = 3
    assert dataset[4] == 4 and "Trying again" in messages.notices[-1]
    Remote.failures = 1
    monkeypatch.setattr(files, "RETRY_SECONDS", 0)
    with pytest.raises(UserError, match=r"Can't read remote://.*/data/1\..*the server went away"):
        dataset[15]
