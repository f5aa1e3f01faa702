"""The tensors that a program leaves in Python objects while it is traced. No graph records those assignments."""

import gc
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

from ... import torch_api

_MOST_ITEMS = 1_000_000  # that are looked at, nearest first
_LONGEST_CONTAINER = 100_000  # a longer one is data, not state
_OPAQUE = ("torch", "logging", "builtins", "threading", "stepwell")  # the packages whose objects are not looked into
_PLAIN = int | float | str | None
_CONTAINERS = dict | list | deque | tuple
_CachedFunction = type(lru_cache(len))
_MISSING = object()
_TABLES = ("_modules", "_parameters", "_buffers")  # whose items are a module's attributes


@dataclass(frozen=True)
class Assignment:
    name: str
    holder: Any  # a dict or a list, a class, a function with its captured and global variables, or an object with slots
    key: Any
    old: Any  # None if there was nothing
    new: Any


class Snapshot:
    """The contents of the containers, objects and variables that can be reached from some roots."""

    def __init__(self, roots: dict[str, Any], follows_code: bool = True) -> None:
        self.tensors: list[Tensor] = []
        self._holders: dict[int, tuple[str, Any, dict[Any, Any]]] = {}
        pending, budget = deque(roots.items()), _MOST_ITEMS
        while pending and budget > 0:
            name, value = pending.popleft()
            is_code = _is(value, FunctionType | type)
            if _is(value, Tensor):
                self.tensors.append(value)
            elif id(value) not in self._holders and (follows_code or not is_code) and _may_hold_state(value):
                name, items = value.__name__ if _is(value, type) else "" if is_code else name, _items_of(value)
                self._holders[id(value)], budget = (name, value, items), budget - len(items) - 1
                pending += ((_member(name, key), item) for key, item in items.items() if not _is(item, _PLAIN))
                pending += ((name, part) for part in _parts_of(value))

    def assignments(self) -> Iterator[Assignment]:
        """Since it was taken, of values that hold a tensor of the trace."""
        for name, holder, before in self._holders.values():
            for key, new in _items_of(holder).items():
                if (old := before.get(key)) is not new and _holds_a_fake(new):
                    yield Assignment(_member(name, key), holder, key, old, new)

    def restore(self, holder: Any) -> None:
        """All of it, since a flag or a length may stand for the tensor that goes."""
        _, _, before = self._holders[id(holder)]
        if _is(holder, list | deque):
            holder.clear()
            return holder.extend(before.values())
        now = _items_of(holder)
        for key in [key for key in now | before if now.get(key, _MISSING) is not before.get(key, _MISSING)]:
            _put(holder, key, before.get(key, _MISSING))

    def clear_caches_of_fakes(self) -> None:
        for _, holder, _ in self._holders.values():
            if _is(holder, _CachedFunction) and _holds_a_fake(gc.get_referents(holder)):
                holder.cache_clear()


def tensors_in(value: Any) -> list[Tensor]:
    return Snapshot({"": value}, follows_code=False).tensors


def _holds_a_fake(value: Any) -> bool:
    return any(map(torch_api.is_fake, tensors_in(value)))


def _is(value: Any, kinds: Any) -> bool:
    """`isinstance` would ask the value, which may be a proxy."""
    return issubclass(type(value), kinds)


def _may_hold_state(value: Any) -> bool:
    if _is(value, _CONTAINERS):
        return len(value) <= _LONGEST_CONTAINER
    if _is(value, Module | MethodType | classmethod | staticmethod | property):
        return True
    if _is(value, type):
        return not is_installed(str(value.__module__))  # to follow a library's classes and globals would take a second
    is_plain_object = not _is(value, ModuleType) and str(type(value).__module__).partition(".")[0] not in _OPAQUE
    return is_plain_object or _is(value, FunctionType)


@lru_cache(maxsize=4096)
def is_installed(module: str) -> bool:
    """Whether a module is a library's, and not the program's own."""
    if module.partition(".")[0] in (*sys.stdlib_module_names, "stepwell"):
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    return module != "__main__" and any(folder in str(file) for folder in ("/site-packages/", "/dist-packages/"))


def _items_of(value: Any) -> dict[Any, Any]:
    """What can be assigned to, by its key."""
    if _is(value, _CONTAINERS):
        return dict(dict.items(value) if _is(value, dict) else enumerate(value))
    if _is(value, type):
        return dict(vars(value))
    items = {}
    if _is(value, FunctionType):
        if not is_installed(str(value.__globals__.get("__name__"))):
            items = {name: value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__}
        for name, cell in _cells_of(value).items():
            with suppress(ValueError):  # it is not assigned yet
                items[name] = cell.cell_contents
    elif hasattr(type(value), "__slots__"):
        for name, slot in (item for kind in type(value).__mro__ for item in vars(kind).items()):
            if _is(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    items[name] = slot.__get__(value)
    return items


def _put(holder: Any, key: Any, value: Any) -> None:
    if _is(holder, FunctionType):
        cells = _cells_of(holder)
        holder, key = (cells[key], "cell_contents") if key in cells else (holder.__globals__, key)
    if _is(holder, dict):
        return holder.__delitem__(key) if value is _MISSING else holder.__setitem__(key, value)
    kind: Any = type if _is(holder, type) else object  # whose own setters a frozen class does not refuse
    return kind.__delattr__(holder, key) if value is _MISSING else kind.__setattr__(holder, key, value)


def _parts_of(value: Any) -> tuple[Any, ...]:
    """What else leads on."""
    if _is(value, MethodType):
        return value.__self__, value.__func__
    if _is(value, classmethod | staticmethod | property):
        return (value.fget if _is(value, property) else value.__func__,)
    if _is(value, partial):
        return value.func, value.args, value.keywords
    if _is(value, FunctionType):
        return value.__defaults__, value.__kwdefaults__
    if _is(value, type):
        return value.__bases__
    with suppress(AttributeError):
        return object.__getattribute__(value, "__dict__"), type(value)
    return (type(value),)


def _cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def _member(name: str, key: Any) -> str:
    if isinstance(key, str):
        return name if key in _TABLES else f"{name}.{key}".removeprefix(".")
    return f"{name}[{key if isinstance(key, int) else '...'}]"
