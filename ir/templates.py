"""The templates that this process has defined. IR names one by its key, and never holds its code."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from .dtypes import DType
from .errors import StepwellError

HOOK_LANES = 65521  # the length of the vectors that hooks are traced on: a prime, which few real sizes are
PROBE_LANES = 65519  # a second trace on this length shows whether a hook reads it


@dataclass(frozen=True)
class Definition:
    name: str  # of the function in `source` that launches the kernel
    source: str
    path: str
    hooks: Mapping[str, tuple[tuple[DType, ...], DType]]  # the dtypes of each one's arguments, and of its result
    shape: Callable[..., Any]
    reference: Callable[..., Any]


_DEFINED: dict[str, Definition] = {}


def define_template(definition: Definition) -> str:
    """Returns its key. Templates that share a kernel, but not their functions, are numbered as they come."""
    hooks = [(name, *map(str, (*given, result))) for name, (given, result) in definition.hooks.items()]
    key = stem = f"{definition.name}:{hashlib.sha256(repr((definition.source, hooks)).encode()).hexdigest()[:12]}"
    count = 1
    while (other := _DEFINED.get(key)) and not (
        _is_same(other.shape, definition.shape) and _is_same(other.reference, definition.reference)
    ):
        count += 1
        key = f"{stem}:{count}"
    _DEFINED[key] = definition
    return key


def _is_same(left: Any, right: Any) -> bool:
    """Also for a function that was made again because its file ran twice."""
    if left is right or not (isinstance(left, FunctionType) and isinstance(right, FunctionType)):
        return left is right
    holds_nothing = not any(each.__closure__ or each.__defaults__ or each.__kwdefaults__ for each in (left, right))
    code = left.__code__
    if not holds_nothing or (code, code.co_filename) != (right.__code__, right.__code__.co_filename):
        return False
    read = [(left.__globals__.get(name), right.__globals__.get(name)) for name in code.co_names]
    return all(a is b or callable(a) or (isinstance(a, int | float | str) and a == b) for a, b in read)


def template_named(key: str) -> Definition:
    if key not in _DEFINED:
        name = key.partition(":")[0]
        if any(other.name == name for other in _DEFINED.values()):
            raise StepwellError(f"the template {name} has changed since this program was traced; trace it again")
        raise StepwellError(f"the template {name} is not defined; import the module that defines it first")
    return _DEFINED[key]
