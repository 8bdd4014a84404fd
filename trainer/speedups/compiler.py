"""torch.compile that can be switched on and off, and leaves the model's class and state dict as they are."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import MethodType
from typing import Any

import psutil
import torch
from torch import nn

from trainer import torch_compat
from trainer.speedups.rewrites.backend import Rewriting
from trainer.speedups.stem import folded_forward, is_stem


class Compiler:
    """Sets a compiled `forward` on each module's instance, and takes it off again to run eagerly."""

    def __init__(self) -> None:
        self.on = False
        self._compiled_at = 0
        self._fast: dict[nn.Module, Any] = {}
        self._eager: dict[nn.Module, Any] = {}
        self._compile_plainly: Callable[[int], None] | None = None

    def compile(
        self,
        modules: list[nn.Module],
        fold_stems: bool,
        draws: bool,
        step_number: int = 0,
        rewrites: tuple[str, ...] = (),
    ) -> None:
        """Switch compiled code on for `modules`. torch does the work in their next call.

        `draws` says that the model uses random numbers. `rewrites` are names in rewrites/backend.py.
        """
        self._compiled_at = step_number
        self._compile_plainly = partial(self.compile, modules, fold_stems, draws) if rewrites else None
        # Inductor's own generator gives other numbers, and a resumed run's first steps are eager.
        options: dict[str, Any] = {"options": {"fallback_random": True}} if draws else {}
        if rewrites:
            options["backend"] = Rewriting(tuple(rewrites))
        parts = dict.fromkeys(part for module in modules for part in _callable_parts(module))
        self._fast = {}
        if fold_stems:
            stems = [layer for part in parts for layer in part.modules() if is_stem(layer)]
            self._fast = {stem: MethodType(folded_forward, stem) for stem in stems}
        for part in parts:
            forward = self._fast.get(part, part.forward)
            self._fast[part] = torch.compile(forward, **options)
        self._eager = {module: vars(module).get("forward") for module in self._fast}
        self.switch(True)

    def drop_rewrites(self, step_number: int) -> bool:
        """Compile again without them. False if there are none."""
        if self._compile_plainly is None:
            return False
        self.switch(False)
        self._compile_plainly(step_number)
        return True

    def may_have_caused(self, error: Exception, step_number: int) -> bool:
        """A compiled model's first steps can fail with any kind of error."""
        is_new = step_number <= self._compiled_at + 1
        return self.on and (is_new or isinstance(error, torch_compat.CompileError))

    def switch(self, on: bool) -> None:
        if on == self.on:
            return
        self.on = on
        forwards = self._fast if on else self._eager
        for module, forward in forwards.items():
            if forward is None:  # The class's own shows again.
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


def stop_compile_workers() -> None:
    """Left to torch's exit handler, they can hold a finished run for up to five minutes."""
    shut_down = torch_compat.compile_workers_shutdown()
    if shut_down is None:
        return
    workers: list[psutil.Process] = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "compile_worker" in " ".join(child.cmdline()):
                workers += [child, *child.children(recursive=True)]
    if workers:
        # Asked first, so that torch doesn't report their end as a crash.
        asking = threading.Thread(target=shut_down, daemon=True)
        asking.start()
        asking.join(0.5)
        for worker in workers:
            with suppress(psutil.Error):
                worker.kill()
        asking.join(2)


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    """The module, or its children if it is only a container."""
    if isinstance(module, torch.jit.ScriptModule) or type(module).forward is not nn.Module.forward:
        return [module]
    return [part for child in module.children() for part in _callable_parts(child)]
