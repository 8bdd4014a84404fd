"""argparse, with mistakes reported like any other."""

import argparse
from typing import NoReturn

from trainer.messages import UserError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")
