"""The tensors that a program leaves in Python objects while it is traced. No graph records those assignments."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from ... import torch_api

_MOST_ITEMS = 1_000_000  # that are looked at, nearest first
_LONGEST_CONTAINER = 100_000  # a longer one is data, not state
_NOT_THE_PROGRAMS = ("torch", "logging", "builtins", "threading")  # the packages whose objects are not looked into
_TABLES = ("_modules", "_parameters", "_buffers")  # whose items are a module's attributes


@dataclass(frozen=True)
class Assignment:
    name: str
    holder: Any  # a dict or a list, a function with its captured and global variables, or an object with slots
    key: Any
    old: Any  # None if there was nothing
    new: Any


class Snapshot:
    """The contents of the containers, objects and variables that can be reached from some roots."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._holders: dict[int, tuple[str, Any, dict[Any, Any]]] = {}
        pending, budget = deque(roots.items()), _MOST_ITEMS
        while pending and budget > 0:
            name, value = pending.popleft()
            if not _is_leaf(value) and id(value) not in self._holders:
                name, items = "" if isinstance(value, FunctionType) else name, _items_of(value)
                self._holders[id(value)], budget = (name, value, items), budget - len(items) - 1
                pending += ((_member(name, key), item) for key, item in items.items() if not _is_leaf(item))
                pending += ((name, part) for part in _parts_of(value))

    def assignments(self) -> Iterator[Assignment]:
        """Since it was taken, of values that hold a tensor of the trace."""
        for name, holder, before in self._holders.values():
            for key, new in _items_of(holder).items():
                if (old := before.get(key)) is not new and any(map(torch_api.is_fake, tensors_in(new))):
                    yield Assignment(_member(name, key), holder, key, old, new)

    def undo(self, assignment: Assignment) -> None:
        holder, key = assignment.holder, assignment.key
        _, _, before = self._holders[id(holder)]
        if isinstance(holder, list | deque):
            holder.clear()
            holder.extend(before.values())
        elif isinstance(holder, FunctionType) and key in _cells_of(holder):
            _cells_of(holder)[key].cell_contents = assignment.old
        elif isinstance(holder, dict | FunctionType):
            table = holder if isinstance(holder, dict) else holder.__globals__
            if key in before:
                table[key] = assignment.old
            else:
                table.pop(key, None)
        else:
            object.__setattr__(holder, key, assignment.old)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in torch_api.tree_leaves(value) if isinstance(leaf, Tensor)]


def _is_leaf(value: Any) -> bool:
    if value is None or isinstance(value, int | float | str | Tensor | type | ModuleType):
        return True
    if isinstance(value, dict | list | deque | tuple):
        return len(value) > _LONGEST_CONTAINER
    owner = value.__globals__.get("__name__") if isinstance(value, FunctionType) else type(value).__module__
    return not isinstance(value, torch.nn.Module | MethodType) and str(owner).partition(".")[0] in _NOT_THE_PROGRAMS


def _items_of(value: Any) -> dict[Any, Any]:
    """What can be assigned to, by its key."""
    if isinstance(value, dict | list | deque | tuple):
        return dict(dict.items(value) if isinstance(value, dict) else enumerate(value))
    items = {}
    if isinstance(value, FunctionType):
        items = {name: value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__}
        for name, cell in _cells_of(value).items():
            with suppress(ValueError):  # it is not assigned yet
                items[name] = cell.cell_contents
    elif hasattr(type(value), "__slots__"):
        for name, slot in (item for kind in type(value).__mro__ for item in vars(kind).items()):
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    items[name] = slot.__get__(value)
    return items


def _parts_of(value: Any) -> tuple[Any, ...]:
    """What else leads on."""
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        return value.__defaults__, value.__kwdefaults__
    code = getattr(type(value), "forward" if isinstance(value, torch.nn.Module) else "__call__", None)
    return vars(value) if type(value).__dictoffset__ else None, code


def _cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def _member(name: str, key: Any) -> str:
    if isinstance(key, str):
        return name if key in _TABLES else f"{name}.{key}".removeprefix(".")
    return f"{name}[{key if isinstance(key, int) else '...'}]"
