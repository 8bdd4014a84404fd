"""Remembers the state of a recipe and its model, so that what a call changes there can be put back."""

import inspect
import random
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer.data.trees import is_dense

MAX_BYTES = 256 << 20  # of tensors and arrays. The smallest are kept, since the largest are data or plain weights.
MAX_ITEMS = 10_000  # The items of a longer container are data, and aren't looked into.
MAX_OBJECTS = 200_000
_PLAIN = (type(None), bool, int, float, str, bytes, ModuleType)
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), *torch.__path__)


class Undo:
    """Follows containers, modules and the user's own objects, classes and globals. A library's objects are left be."""

    def __init__(self, *roots: object) -> None:
        self.is_possible = True  # False with state that can't be wound back, such as an iterator or an open file
        self._steps: list[Callable[[], object]] = []
        self._arrays: list[torch.Tensor | np.ndarray] = []
        seen: dict[int, object] = {}
        waiting = deque(roots)
        while waiting and len(seen) < MAX_OBJECTS:
            value = waiting.popleft()
            if not isinstance(value, _PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._remember(value)
        self._copy_arrays()

    def __call__(self) -> None:
        for step in self._steps:
            step()

    def _remember(self, value: Any) -> list[Any]:
        """Returns the objects that `value` holds."""
        if isinstance(value, torch.Tensor | np.ndarray):
            self._arrays.append(value)
        elif isinstance(value, dict | list | set | deque | tuple):
            return self._remember_container(value)
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self._steps.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            self._steps.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._steps.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, Iterator):
            self.is_possible = False
        elif isinstance(value, MethodType | BuiltinMethodType | MethodWrapperType):
            return [value.__self__]
        elif isinstance(value, partial):
            return [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, type):
            return self._remember_class(value) if _is_users(value.__module__) else []
        elif isinstance(value, FunctionType):
            return self._remember_closure(value) if _is_users(value.__module__) else []
        elif isinstance(value, nn.Module | SimpleNamespace) or _is_users(type(value).__module__):
            return [getattr(value, "__dict__", None), type(value)]
        return []

    def _remember_container(self, container: Any) -> list[Any]:
        content = _stored_items(container) if isinstance(container, dict) else list(container)
        if not isinstance(container, tuple):
            self._steps.append(partial(_refill, container, content))
        if len(content) > MAX_ITEMS:
            return []
        if isinstance(content, dict):
            return [item for key, item in content.items() if not (isinstance(key, str) and key.startswith("__"))]
        return content

    def _remember_class(self, kind: type) -> list[Any]:
        attributes = {name: value for name, value in vars(kind).items() if not name.startswith("__")}
        self._steps.append(partial(_reset_class, kind, attributes))
        return [*attributes.values(), *kind.__bases__]

    def _remember_closure(self, function: FunctionType) -> list[Any]:
        held: list[Any] = [function.__globals__]
        for cell in function.__closure__ or ():
            try:
                held.append(cell.cell_contents)
            except ValueError:  # It has no value yet.
                continue
            self._steps.append(partial(setattr, cell, "cell_contents", cell.cell_contents))
        return held

    def _copy_arrays(self) -> None:
        room = MAX_BYTES
        for array in sorted(filter(_is_copyable, self._arrays), key=lambda array: array.nbytes):
            room -= array.nbytes
            if room < 0:
                return
            if isinstance(array, np.ndarray):
                self._steps.append(partial(np.copyto, array, array.copy()))
            else:
                self._steps.append(partial(_reset_tensor, array, array.detach().clone()))


@cache
def _is_users(module_name: str | None) -> bool:
    if module_name == "__main__":  # A notebook has no file.
        return True
    file = inspect.getattr_static(sys.modules.get(module_name or ""), "__file__", None)
    is_trainers = (module_name or "").partition(".")[0] == "trainer"
    return isinstance(file, str) and not _is_installed(file) and not is_trainers


def _is_installed(file: str) -> bool:
    """An environment may borrow another's packages, through a .pth file or PYTHONPATH."""
    return file.startswith(_LIBRARIES) or bool({"site-packages", "dist-packages"} & set(Path(file).parts))


def _is_copyable(array: torch.Tensor | np.ndarray) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.writeable and not isinstance(array, np.memmap)
    is_plain = type(array) in (torch.Tensor, nn.Parameter) and is_dense(array) and not array.is_nested
    return is_plain and not array.is_meta and 0 not in array.stride()


def _stored_items(container: dict[Any, Any]) -> dict[Any, Any]:
    """Read past a subclass, which may load or build an item whenever it is asked for one."""
    return dict(dict.items(container))


def _refill(container: Any, content: Any) -> None:
    if isinstance(container, dict):
        # Key by key, since other threads may be reading a module's globals.
        now = _stored_items(container)
        for key in now.keys() - content.keys():
            del container[key]
        for key, value in content.items():
            if key not in now or now[key] is not value:
                container[key] = value
    elif len(container) != len(content) or any(now is not was for now, was in zip(container, content, strict=True)):
        container.clear()
        add = container.update if isinstance(container, set) else container.extend
        add(content)


def _reset_class(kind: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if vars(kind).get(name) is not value:
            setattr(kind, name, value)


def _reset_tensor(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (saved.shape, saved.dtype, saved.device):
        tensor.data = saved
    elif not torch.equal(tensor, saved):
        tensor.data.copy_(saved)
