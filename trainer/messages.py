"""What the trainer says to the user outside its displays: errors and notices."""

import difflib
import os
import sys
from collections.abc import Iterable

notices: list[str] = []


class UserError(Exception):
    """A problem that the user can mend. Its message names the cause and the cure, and is shown with no traceback."""


def notice(text: str, *, every_rank: bool = False) -> None:
    """Print `text` once for the job and keep it for the report. `every_rank` is for what only this rank knows."""
    if text not in notices and (every_rank or os.environ.get("RANK", "0") == "0"):
        notices.append(text)
        sys.stdout.write(f"note: {text}\n")
        sys.stdout.flush()


def suggest(word: object, valid: Iterable[str]) -> str:
    """A sentence that points from a misspelt name to the nearest valid one."""
    by_lower = {name.lower(): name for name in valid}
    typed = str(word).lower()
    same_ending = [name for name in by_lower if name.rpartition(".")[2] == typed.rpartition(".")[2]]
    close = difflib.get_close_matches(typed, same_ending or by_lower, n=1, cutoff=0 if same_ending else 0.5)
    if close:
        return f"Did you mean {by_lower[close[0]]}?"
    names = list(by_lower.values())
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else '.'}"
