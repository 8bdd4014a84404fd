"""Finds a language model's files."""

import glob
import os
from pathlib import Path

from trainer import notice
from trainer.recipes import lm_text
from trainer.shards import tokens
from trainer.shards.files import File
from trainer.shards.listing import find_files


def find(path: str | Path) -> list[File]:
    """Either token files or text. A folder with both, as nanoGPT leaves it, has the text's tokens already."""
    suffixes = (*lm_text.SUFFIXES, *tokens.SUFFIXES)
    own_suffix = Path(path).suffix.lower()
    if own_suffix and glob.has_magic(Path(path).stem):  # such as *.md, or *.json, which in a folder may be metadata
        suffixes = (*suffixes, own_suffix)
    files = find_files(path, suffixes)
    token_files = list(filter(holds_tokens, files))
    if 0 < len(token_files) < len(files):
        notice(f"{path} has token files, such as {token_files[0].name}, so its text files are left out.")
    return token_files or files


def holds_tokens(file: File) -> bool:
    return file.ends_in(tokens.SUFFIXES)


def without(files: list[File], others: list[File]) -> list[File]:
    """The `files` that aren't among the `others`, however their paths are spelt."""
    places = {os.path.realpath(file.name) for file in others}
    return [file for file in files if os.path.realpath(file.name) not in places]
