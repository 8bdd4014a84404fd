"""Files of token numbers, cut into sequences of one length: nanoGPT's .bin, llm.c's with its header, and .npy."""

import io
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from trainer.messages import UserError
from trainer.shards.dataset import Layout, Shards
from trainer.shards.files import File
from trainer.shards.listing import Paths, find_files, in_threads

SUFFIXES = (".bin", ".npy")
BLOCK_MB = 0.5  # a quarter of a million tokens
PROBED_BYTES = 4096
ZIP_MARK = b"PK\x03\x04"
LLMC_HEADER_BYTES = 1024  # 256 int32: a magic number, a version, the number of tokens, and zeros
LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by magic number: GPT-2's and Llama 3's


class Tokens(NamedTuple):
    """Where a file's tokens are."""

    offset: int
    total: int
    dtype: np.dtype


class TokenShards(Shards):
    """Sequences of `length` tokens, each as an int64 tensor. What is left at a file's end is dropped.

    Args:
        paths: A file, a folder, a glob, a range such as "web-{00..15}.bin", or a list of those. Any may be a URL.
        length: The tokens in a sequence.
        transform: Is called on each tensor, and returns the sample.
        overlap: The tokens that a sequence shares with the next. With 1, every token is some sequence's target.
        dtype: The type of the numbers in a file with no header. By default, uint16.
        vocabulary: If given, a token of this number or more is an error that names its file.
        block_mb: How much is read in one go.
        window_mb: How much is shuffled together, over all ranks.
        storage_options: For fsspec, such as an endpoint.
    """

    def __init__(
        self,
        paths: Paths,
        length: int,
        transform: Callable[[torch.Tensor], Any] | None = None,
        *,
        overlap: int = 0,
        dtype: Any = None,
        vocabulary: int | None = None,
        block_mb: float = BLOCK_MB,
        window_mb: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not 0 <= overlap < length:
            raise UserError(f"length={length} must be more than overlap={overlap}, which must be 0 or more.")
        files = find_files(paths, SUFFIXES, storage_options)
        self.length = length
        self._stride = length - overlap
        self._vocabulary = vocabulary
        self._tokens = in_threads(partial(_find_tokens, dtype=_integer_type(dtype)), files)
        layouts = []
        for tokens in self._tokens:
            samples = max(0, tokens.total - overlap) // self._stride
            layouts.append(Layout(samples, samples * self._stride * tokens.dtype.itemsize))
        super().__init__(files, layouts, transform, block_mb, window_mb)

    def _read(self, number: int, start: int, stop: int) -> Any:
        offset, _, dtype = self._tokens[number]
        end = (stop - 1) * self._stride + self.length
        return self._files[number].read(offset + start * self._stride * dtype.itemsize, offset + end * dtype.itemsize)

    def _sample(self, number: int, first: int, row: int, content: Any) -> torch.Tensor:
        dtype = self._tokens[number].dtype
        tokens = np.frombuffer(content, dtype, self.length, row * self._stride * dtype.itemsize).astype(np.int64)
        if self._vocabulary is not None and not 0 <= tokens.min() <= tokens.max() < self._vocabulary:
            token = tokens.min() if tokens.min() < 0 else tokens.max()
            raise UserError(
                f"{self._files[number].name} has the token {token:,}, and the vocabulary has only "
                f"{self._vocabulary:,}. Check that the model's own tokenizer wrote it, as {dtype.name}."
            )
        return torch.from_numpy(tokens)


def _integer_type(dtype: Any) -> np.dtype | None:
    if dtype is None:
        return None
    try:
        found = np.dtype(str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype)
    except TypeError:
        found = np.dtype(object)
    if found.kind not in "iu":
        raise UserError(f"dtype={dtype} is no type of whole numbers. Use one such as uint16 or uint32.")
    return found


def _find_tokens(file: File, dtype: np.dtype | None) -> Tokens:
    head = file.read(0, PROBED_BYTES)
    magic = int.from_bytes(head[:4], "little")
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        tokens = _read_npy_header(file, head)
    elif magic in LLMC_TYPES and not any(head[12:LLMC_HEADER_BYTES]):
        tokens = Tokens(LLMC_HEADER_BYTES, int.from_bytes(head[8:12], "little"), np.dtype(LLMC_TYPES[magic]))
    else:
        if dtype is None:
            _refuse_other_types(file, head)
            dtype = np.dtype("<u2")
        if not file.size or file.size % dtype.itemsize:
            raise file.damaged(f"its {file.size:,} bytes are no whole number of {dtype.name} tokens")
        return Tokens(0, file.size // dtype.itemsize, dtype)
    expected = tokens.offset + tokens.total * tokens.dtype.itemsize
    if file.size != expected:
        raise file.damaged(f"it has {file.size:,} bytes, and its header says {expected:,}")
    return tokens


def _read_npy_header(file: File, head: bytes) -> Tokens:
    stream = io.BytesIO(head)
    try:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_by_columns, dtype = read(stream)
    except ValueError as error:
        raise file.damaged(error) from None
    if dtype.kind not in "iu" or (is_by_columns and len(shape) > 1):
        raise UserError(f"{file.name} holds {dtype.name} of shape {list(shape)}. Save the tokens as integers in a row.")
    return Tokens(stream.tell(), int(np.prod(shape)), dtype)


def _refuse_other_types(file: File, head: bytes) -> None:
    """Read as uint16, wider numbers would be valid tokens with a zero after each, and a model would train on them."""
    is_text = len(head) >= 64 and all(32 <= byte < 127 or byte in b"\t\r\n" for byte in head)
    if is_text or head.startswith(ZIP_MARK):  # such as a server's error page, or what torch.save wrote
        raise UserError(f"{file.name} begins with {head[:32]!r}, so it is no token file. Leave it out, or set a dtype.")
    middle = file.size // 2 // 8 * 8
    probe = head[: len(head) // 8 * 8] + file.read(middle, middle + PROBED_BYTES)
    for name in ("uint64", "uint32"):
        halves = np.dtype(name).itemsize // 2
        wide = np.frombuffer(probe, "<u2", len(probe) // 8 * 4).reshape(-1, halves)
        low = np.unique(wide[:, 0])
        high = wide[:, 1:].max(initial=0)
        # A vocabulary of up to half a million leaves the upper part below 8.
        if (len(low) > 2 and high == 0) or (len(low) > 32 and high < 8):
            raise UserError(
                f"{file.name} seems to hold {name} tokens, and has no header that says so. "
                f"Set recipe.token_dtype, or TokenShards' dtype, to {name}, or to uint16 if that is right."
            )
