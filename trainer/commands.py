"""Commands for the user to copy."""

import shlex
from collections.abc import Sequence


def with_overrides(overrides: Sequence[str], changes: Sequence[str]) -> list[str]:
    """`overrides`, with the keys in `changes` replaced."""
    changed = {change.partition("=")[0] for change in changes}
    return [given for given in overrides if given.partition("=")[0].lstrip("+") not in changed] + list(changes)


def command_line(overrides: Sequence[str], processes: int | str = 1) -> str:
    """Without run.dir, which would resume the old run instead of starting a new one."""
    launcher = "torchrun" if processes == 1 else f"torchrun --nproc-per-node={processes}"
    return f"{launcher} -m trainer {shlex.join(o for o in overrides if not o.lstrip('+').startswith('run.dir='))}"
