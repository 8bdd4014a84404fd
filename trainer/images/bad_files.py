"""Unreadable images: replaced in training, left out of validation, named and counted."""

import random
from collections.abc import Callable
from typing import TypeVar

from trainer.data.order import FILLING, VALIDATION, Ticket, derive_seed
from trainer.images.decode import BadImage, Files
from trainer.messages import UserError, notice

T = TypeVar("T")
MOST_REPLACEMENTS = 100
MOST_NAMED = 20
ALWAYS_TOLERATED = 3
FEWEST_TO_JUDGE = 1000


def read_each(
    files: Files, ticket: Ticket, seed: int, read: Callable[[int, random.Random], T]
) -> tuple[list[T], list[int], dict[str, str]]:
    """Call `read` for each sample. Returns the results, their indices, and {path: reason} for the files that failed."""
    results, indices, problems = [], [], {}
    for index in ticket.indices.tolist():
        rng = random.Random(derive_seed(seed, ticket.epoch, index))
        for _ in range(MOST_REPLACEMENTS):
            try:
                results.append(read(index, rng))
                indices.append(index)
                break
            except BadImage as error:
                problems[files.path(index)] = str(error)
                if ticket.epoch in (VALIDATION, FILLING):
                    break
                index = rng.randrange(len(files))
        else:
            raise _too_many(problems, f"{MOST_REPLACEMENTS} images in a row can't be read")
    return results, indices, problems


def require_one_size(files: Files, indices: list[int], sizes: list[tuple[int, int]]) -> None:
    """`sizes` are the finished images' widths and heights."""
    for index, size in zip(indices, sizes, strict=False):
        if size != sizes[0]:
            first, other = ("{} x {}".format(*sides) for sides in (sizes[0], size))
            raise UserError(
                f"The images of a batch differ in size after their transforms: {files.path(indices[0])} is {first}, "
                f"and {files.path(index)} is {other}. Add a crop, or give Resize both sides."
            )


class BadFiles:
    def __init__(self, total: int, most_share: float, training: bool, register: dict[str, str]) -> None:
        self.found: dict[str, str] = {}
        self._register = register  # of both splits, for summary.json
        self._total, self._most_share, self._seen = total, most_share, 0
        self._fate = "Another image takes its place" if training else "Validation leaves it out"

    def count(self, samples: int, problems: dict[str, str]) -> None:
        self._seen += samples
        for path, reason in problems.items():
            if path not in self.found and len(self.found) < MOST_NAMED:
                notice(f"{path} can't be used: {reason}. {self._fate}.", every_rank=True)
            self.found[path] = self._register[path] = reason
        judged = min(self._total, max(self._seen, FEWEST_TO_JUDGE))
        if len(self.found) > max(ALWAYS_TOLERATED if self._most_share else 0, self._most_share * judged):
            raise _too_many(
                self.found,
                f"{len(self.found)} of {judged} images can't be read, more than data.max_bad_share={self._most_share}",
            )


def _too_many(problems: dict[str, str], what: str) -> UserError:
    path, reason = next(iter(problems.items()))
    return UserError(f"{what}. The first is {path}: {reason}. Repair or remove them, or raise data.max_bad_share.")
