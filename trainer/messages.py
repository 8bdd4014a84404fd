"""What the trainer says to the user outside its displays: errors and notices."""

import difflib
import os
import sys
from collections.abc import Iterable, Sequence

MAX_LISTED_NAMES = 20
FEW = 4

notices: list[str] = []  # all that this process has printed, for the report


class UserError(Exception):
    """A problem that the user can fix. Its message names the cause and the cure, and is shown with no traceback."""


def notice(text: str, *, every_rank: bool = False) -> None:
    """Print `text` as a note, and keep it for the report. The same text is never printed twice.

    Only rank 0 prints, so every rank may call this. Pass `every_rank` for something that only this rank knows.
    """
    may_print = every_rank or os.environ.get("RANK", "0") == "0"
    if may_print and text not in notices:
        notices.append(text)
        sys.stdout.write(f"note: {text}\n")
        sys.stdout.flush()


def first_few(names: Sequence[str]) -> str:
    """Such as "a, b, c, d and 7 more"."""
    more = f" and {len(names) - FEW} more" if len(names) > FEW else ""
    return ", ".join(names[:FEW]) + more


def suggest(word: object, valid: Iterable[str]) -> str:
    """A sentence for the error about a misspelt name.

    It is "Did you mean optim.lr?" if one of the `valid` names is near `word`, and otherwise "Choose from: a, b, c."
    """
    names = list(_by_lower_case(valid).values())
    nearest = nearest_name(word, names)
    if nearest is not None:
        return f"Did you mean {nearest}?"
    ending = ", ..." if len(names) > MAX_LISTED_NAMES else "."
    return f"Choose from: {', '.join(names[:MAX_LISTED_NAMES])}{ending}"


def nearest_name(word: object, valid: Iterable[str]) -> str | None:
    """The valid name that `word` was probably meant to be, whatever its case. None if no name is near."""
    names = _by_lower_case(valid)
    typed = str(word).lower()
    # The right key in the wrong group, such as train.lr for optim.lr, is a match however unlike the groups are.
    last_part = typed.rpartition(".")[2]
    same_last_part = [name for name in names if name.rpartition(".")[2] == last_part]
    if same_last_part:
        matches = difflib.get_close_matches(typed, same_last_part, n=1, cutoff=0)
    else:
        matches = difflib.get_close_matches(typed, names, n=1, cutoff=0.5)
    return names[matches[0]] if matches else None


def _by_lower_case(names: Iterable[str]) -> dict[str, str]:
    return {name.lower(): name for name in names}
