"""torch.compile that can be switched on and off, and leaves the model's class and state dict as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


class Compiler:
    def __init__(self, modules: list[nn.Module]) -> None:
        self.on = False
        self._modules = list(dict.fromkeys(part for module in modules for part in _callable_parts(module)))
        self._forwards: dict[nn.Module, tuple[Any, Any]] = {}  # eager and compiled

    def switch(self, on: bool) -> None:
        if on == self.on:
            return
        self.on = on
        for module in self._modules:
            if module not in self._forwards:
                self._forwards[module] = vars(module).get("forward"), torch.compile(module.forward)
            forward = self._forwards[module][on]
            if forward is None:
                del module.forward
            else:
                module.forward = forward

    @contextmanager
    def off(self) -> Iterator[None]:
        was_on = self.on
        self.switch(False)
        try:
            yield
        finally:
            self.switch(was_on)


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    """The module, or its children if it is only a container."""
    if type(module).forward is not nn.Module.forward:
        return [module]
    return [part for child in module.children() for part in _callable_parts(child)]
