"""Reads documents from text, JSON Lines and Parquet files, and packs their tokens into one file in the cache."""

import bz2
import codecs
import gzip
import hashlib
import io
import json
import lzma
import math
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from filelock import FileLock

from trainer import UserError, notice, suggest
from trainer.files import replacing
from trainer.shards import parquet
from trainer.shards.files import File, cache_folder


def _also_compressed(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + packing for suffix in suffixes for packing in ("", ".gz", ".zst", ".xz", ".bz2"))


JSON = _also_compressed(".jsonl", ".ndjson", ".json", ".jsonlines", ".jl")
# Those that are taken from a folder. A plain .json there is more often metadata than text.
SUFFIXES = (*_also_compressed(".txt", ".jsonl", ".ndjson"), ".json.gz", ".json.zst", *parquet.SUFFIXES)
NOT_TEXT = _also_compressed(".csv", ".tsv", ".xlsx", ".arrow", ".tar", ".tgz", ".zip", ".pt", ".npz", ".pdf", ".docx")
DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {  # by a file's first bytes
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": lambda stream: io.BufferedReader(pa.CompressedInputStream(stream, "zstd")),
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
}
READ_BYTES = 4 << 20
PASSAGE_CHARACTERS = 1 << 16  # A long text is tokenized in passages of about this size, side by side.
BATCH_CHARACTERS = 1 << 21
REPORT_SECONDS = 60.0
Passage = tuple[str, bool]  # some text, and whether it ends its document


def tokenized(files: list[File], tokenizer: Any, column: str) -> Path:
    """A .npy file with the tokens of all documents, each followed by the end-of-text token.

    It is made once for the same files and tokenizer. One rank of a node does that, and the others wait.
    """
    if tokenizer.eos_token_id is None:
        raise UserError("The tokenizer has no eos_token to put between documents. Set another recipe.tokenizer.")
    sources = [(file.name if file.is_remote else Path(file.name).resolve(), file.size, file.version) for file in files]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) | {"truncation": 0, "padding": 0} if backend else tokenizer.get_vocab()
    identity = json.dumps(
        [sources, column, rules, _opening(tokenizer), tokenizer.eos_token_id], default=str, sort_keys=True
    )
    path = cache_folder("tokens-1") / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.npy"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                for leftover in path.parent.glob(f".*.{path.name}*"):  # of a job that was killed
                    leftover.unlink()
                size = sum(file.size for file in files) / 1e6
                notice(f"Tokenizing {len(files):,} file(s) of {size:,.1f} MB into {path}, once.", every_rank=True)
                with replacing(path, durable=True) as output:
                    _write_tokens(output, (each for file in files for each in passages(file, column)), tokenizer)
    except OSError as error:
        raise UserError(f"Can't write the tokens to {path.parent}: {error}. Point XDG_CACHE_HOME elsewhere.") from None
    return path


def passages(file: File, column: str) -> Iterator[Passage]:
    """A text file is one document, and so is a line of JSON or a row of Parquet."""
    if file.ends_in(NOT_TEXT):
        raise UserError(f"{file.name} isn't text, JSON Lines or Parquet. Unpack it, or convert it to one of those.")
    try:
        if file.ends_in(parquet.SUFFIXES):
            yield from _documents(_parquet_rows(file, column), column)
        elif file.ends_in(JSON):
            yield from _documents(_json_values(file, column), column)
        else:
            yield from _plain_passages(file)
    except UnicodeError as error:
        raise UserError(f"{file.name} isn't UTF-8 text ({error}). Convert it, as with iconv.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:  # from a decompressor
        raise file.damaged(error) from None


def _open_text(file: File) -> io.TextIOWrapper:
    stream: Any = io.BufferedReader(file.open(), READ_BYTES)
    for mark, decompress in DECOMPRESSORS.items():
        if stream.peek(len(mark)).startswith(mark):
            stream = decompress(stream)
    head = stream.peek(4)
    is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if (b"\0" in head[:4] and not is_utf16) or head.startswith(codecs.BOM_UTF32_LE):
        raise UnicodeError("it has zero bytes")
    return io.TextIOWrapper(stream, "utf-16" if is_utf16 else "utf-8-sig")


def _plain_passages(file: File) -> Iterator[Passage]:
    text = _open_text(file)
    passage = text.read(PASSAGE_CHARACTERS)
    while passage:
        following = text.read(PASSAGE_CHARACTERS)
        # Before a space that is followed by a word, where a tokenizer would begin a new token anyway.
        cut = passage.rfind(" ", 0, -1) if following else -1
        while cut > 0 and not (passage[cut - 1].isalnum() and passage[cut + 1].isalnum()):
            cut = passage.rfind(" ", 0, cut)
        if cut > 0:
            following = passage[cut:] + following
            passage = passage[:cut]
        yield passage, not following
        passage = following


def _json_records(file: File) -> Iterator[tuple[str, Any]]:
    """Each with its place, for messages. A file has a record on each line, or one array of them."""
    text = _open_text(file)
    for number, line in enumerate(text, 1):
        line = line.removeprefix("\N{BYTE ORDER MARK}")  # Files that were joined keep theirs.
        if not line.strip():
            continue
        is_array = number == 1 and line.lstrip().startswith("[")
        try:
            parsed = json.loads(line + text.read() if is_array else line)
        except json.JSONDecodeError as error:
            raise UserError(
                f"Line {error.lineno if is_array else number} of {file.name} isn't JSON "
                f"({error.msg}: column {error.colno}). Write one object a line."
            ) from None
        if is_array:
            yield from ((f"Item {item} of {file.name}", record) for item, record in enumerate(parsed, 1))
        else:
            yield f"Line {number} of {file.name}", parsed


def _json_values(file: File, column: str) -> Iterator[tuple[str, Any]]:
    for place, record in _json_records(file):
        if not isinstance(record, dict):
            raise UserError(f'{place} is no object. Write lines like {{"{column}": "..."}}.')
        if column not in record:
            raise UserError(f"{place} has no recipe.column={column}. {suggest(column, record)}")
        yield place, record[column]


def _parquet_rows(file: File, column: str) -> Iterator[tuple[str, Any]]:
    footer = parquet.read_footer(file)
    names = footer.schema.to_arrow_schema().names
    if column not in names:
        raise UserError(f"{file.name} has no recipe.column={column}. {suggest(column, names)}")
    groups = (parquet.read_groups(file, footer, range(n, n + 1), [column]) for n in range(footer.num_row_groups))
    values = (value.as_py() for group in groups for value in group[column])
    return ((f"Row {number} of {file.name}", value) for number, value in enumerate(values, 1))


def _documents(values: Iterable[tuple[str, Any]], column: str) -> Iterator[Passage]:
    for place, value in values:
        if value is None or (isinstance(value, float) and math.isnan(value)):  # NaN is pandas' empty cell.
            continue
        if not isinstance(value, str):
            raise UserError(
                f"{place} has a {type(value).__name__} in '{column}'. Set recipe.column to one that holds text."
            )
        if value:
            # JSON can hold half of a surrogate pair, which is no character.
            yield value.encode(errors="replace").decode(), True


def _opening(tokenizer: Any) -> list[int]:
    """The token that begins a document, for a model that was trained with one."""
    first = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


def _write_tokens(output: BinaryIO, texts: Iterator[Passage], tokenizer: Any) -> None:
    dtype = np.dtype("<u2" if len(tokenizer) <= 1 << 16 else "<u4")
    opening = _opening(tokenizer)
    total = 0
    _write_header(output, dtype, total)
    is_at_start = True
    reported_at = time.monotonic()
    for batch in _batches(texts):
        encoded = tokenizer([text for text, _ in batch], add_special_tokens=False, verbose=False)["input_ids"]
        for tokens, (_, is_end) in zip(encoded, batch, strict=True):
            tokens = (opening if is_at_start else []) + tokens + ([tokenizer.eos_token_id] if is_end else [])
            output.write(np.array(tokens, dtype).tobytes())
            total += len(tokens)
            is_at_start = is_end
        if time.monotonic() - reported_at > REPORT_SECONDS:
            reported_at = time.monotonic()
            print(f"{total:,} tokens so far", flush=True)
    output.seek(0)
    _write_header(output, dtype, total)


def _write_header(output: BinaryIO, dtype: np.dtype, total: int) -> None:
    """NumPy leaves room for the length to grow, so the header's size stays the same."""
    np.lib.format.write_array_header_1_0(output, {"descr": dtype.str, "fortran_order": False, "shape": (total,)})


def _batches(texts: Iterator[Passage]) -> Iterator[list[Passage]]:
    batch = []
    characters = 0
    for passage in texts:
        batch.append(passage)
        characters += len(passage[0])
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch
