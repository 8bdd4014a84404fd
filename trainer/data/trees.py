"""Walks the tensors of a batch, whatever its structure.

A batch is a tree. Its branches are lists, tuples, mappings, dataclasses and plain objects, and all else is a leaf. A
"plain object" is an instance of any other class that holds tensors in its attributes and has no `to` method.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from enum import Enum
from types import MemberDescriptorType, ModuleType
from typing import Any, TypeGuard

import torch
from torch.utils.data import Dataset

_SEQUENCES = (list, tuple)
_COMMON_LEAVES = (int, str, torch.Tensor)  # Checked early, to spare them the slower tests.
SHAPE_TENSORS = 4  # The shapes of a batch's first few tensors stand for the batch's.
MAX_DEPTH = 8  # of a plain object. A deeper one, such as a tree whose nodes know their parents, isn't looked into.


def leaves(data: Any) -> Iterator[Any]:
    """Every leaf of `data`, tensor or not, depth first."""
    children = children_of(data)
    if children is None:
        yield data
    else:
        for child in children:
            yield from leaves(child)


def tensors(data: Any) -> list[torch.Tensor]:
    """The tensors among the leaves of `data`, depth first."""
    if isinstance(data, torch.Tensor):
        return [data]
    found = []
    for child in children_of(data) or ():  # Not through `leaves`: this runs at every step.
        found += tensors(child)
    return found


def map_tensors(function: Callable[[torch.Tensor], Any], data: Any) -> Any:
    """A copy of `data`'s structure, with `function(tensor)` in place of each tensor."""
    if isinstance(data, torch.Tensor):
        return function(data)
    children = children_of(data)
    if children is None:
        return data
    return rebuild(data, [map_tensors(function, child) for child in children])


def map_leaves(function: Callable[[Any], Any], data: Any) -> Any:
    """A copy of `data`'s structure, with `function(leaf)` in place of each leaf, tensor or not."""
    children = children_of(data)
    if children is None:
        return function(data)
    return rebuild(data, [map_leaves(function, child) for child in children])


def is_dense(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether `value` is a tensor that isn't sparse. `is_sparse` alone would miss the compressed layouts."""
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def is_sharded(value: Any) -> bool:
    """Whether `value` is a DTensor, of which this rank has a part. Importing that class takes long."""
    return isinstance(value, torch.Tensor) and hasattr(type(value), "placements")


def map_plain_objects(function: Callable[[Any], Any], data: Any) -> Any:
    """Apply `function` to each object that holds tensors and is neither a tuple, list, dict nor dataclass."""
    children = None if moves_itself(data) else children_of(data)
    if children is None:
        return data
    if not is_container(data):
        return function(data)
    return rebuild(data, [map_plain_objects(function, child) for child in children])


def is_container(data: Any) -> bool:
    return isinstance(data, list | tuple | Mapping) or dataclasses.is_dataclass(data)


def moves_itself(data: Any) -> bool:
    """Whether it has its own `to`, which knows what must stay on the CPU.

    A PackedSequence, a tokenizer's output and a graph batch all do.
    """
    return callable(getattr(data, "to", None))


def children_of(data: Any) -> list[Any] | None:
    """What is one level down in the tree, in the order that `rebuild` takes. None for a leaf."""
    if isinstance(data, _SEQUENCES):
        return list(data)
    if isinstance(data, _COMMON_LEAVES):
        return None
    if isinstance(data, Mapping):
        return list(data.values())
    if dataclasses.is_dataclass(data) or _is_plain_object(data):
        return list(_fields(data).values())
    return None


def _fields(data: Any) -> dict[str, Any]:
    """The children of a dataclass or a plain object, by name."""
    attributes = _attributes(data)
    if not dataclasses.is_dataclass(data):
        return attributes
    declared = {field.name: getattr(data, field.name) for field in dataclasses.fields(data)}
    # __post_init__ may have added more, such as a mask.
    tensor_attributes = {name: value for name, value in attributes.items() if isinstance(value, torch.Tensor)}
    return declared | tensor_attributes


def _attributes(data: Any) -> dict[str, Any]:
    """An object's own attributes, whether it keeps them in `__dict__` or in slots."""
    attributes = dict(getattr(data, "__dict__", {}))
    for owner in type(data).__mro__:
        if "__slots__" in vars(owner):
            slots = [name for name, member in vars(owner).items() if isinstance(member, MemberDescriptorType)]
            attributes |= {name: getattr(data, name) for name in slots if hasattr(data, name)}
    return attributes


def _is_plain_object(data: Any) -> bool:
    """Whether it is a plain object that holds tensors. One with a `to` of its own may hold more than can be seen."""
    if moves_itself(data):
        return False
    holds_tensors = False
    waiting = [(data, 0)]
    while waiting:
        value, depth = waiting.pop()
        if depth > MAX_DEPTH:
            return False
        if isinstance(value, torch.Tensor):
            holds_tensors = True
        elif isinstance(value, _SEQUENCES):
            waiting += [(item, depth + 1) for item in value]
        elif isinstance(value, Mapping):
            waiting += [(item, depth + 1) for item in value.values()]
        elif not (callable(value) or isinstance(value, str | int | float | Enum | ModuleType | Dataset)):
            waiting += [(item, depth + 1) for item in _attributes(value).values()]
    return holds_tensors


def rebuild(original: Any, children: list[Any]) -> Any:
    """A new object like `original`, with `children` in place of its own."""
    if isinstance(original, list | tuple):
        is_named_tuple = hasattr(original, "_fields")
        return type(original)(*children) if is_named_tuple else type(original)(children)
    if isinstance(original, Mapping):
        return _rebuild_mapping(original, dict(zip(original, children, strict=True)))
    rebuilt = copy.copy(original)
    for name, child in zip(_fields(original), children, strict=True):
        object.__setattr__(rebuilt, name, child)  # This works on a frozen dataclass too.
    return rebuilt


def _rebuild_mapping(original: Any, items: dict[Any, Any]) -> Any:
    """Copy and update where that is possible, since a subclass's constructor may take other arguments."""
    if not isinstance(original, MutableMapping):
        return type(original)(items)
    rebuilt = copy.copy(original)
    if not isinstance(original, dict | UserDict):  # The copy would share the dict that holds its items.
        for name, value in _attributes(original).items():
            if isinstance(value, dict):
                object.__setattr__(rebuilt, name, copy.copy(value))
    rebuilt.update(items)
    return rebuilt
