"""The command line of a tool that takes the same overrides as training."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from trainer.arguments import Parser
from trainer.config import compose
from trainer.config.schema import Config
from trainer.config.usage import key_lines


class Given(NamedTuple):
    config: Config
    arguments: list[str]  # as training takes them


def tool_parser(tool: str, description: str) -> Parser:
    parser = Parser(
        f"python -m trainer {tool}", description=description, epilog="\n".join(key_lines(Config(), f"{tool}."))
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for training")
    parser.add_argument("--config", type=Path, metavar="FILE", help="start from a YAML file")
    return parser


def read_given(tool: str, description: str, arguments: Sequence[str]) -> Given:
    given = tool_parser(tool, description).parse_intermixed_args(arguments)
    flags = [f"--config={given.config}"] if given.config else []
    return Given(compose.load(given.overrides, given.config)[0], [*flags, *given.overrides])
