"""The templates that this process has defined. IR names one by its key, and never holds its code."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .dtypes import DType
from .errors import StepwellError

HOOK_LANES = 65521  # the length of the vectors that hooks are traced on: a prime, which few real sizes are


@dataclass(frozen=True)
class Definition:
    name: str  # of the function in `source` that launches the kernel
    source: str
    path: str
    hooks: Mapping[str, tuple[tuple[DType, ...], DType]]  # the dtypes of each one's arguments, and of its result
    shape: Callable[..., Any]
    reference: Callable[..., Any]

    @cached_property
    def key(self) -> str:
        text = repr(
            (self.source, [(name, *map(str, (*given, result))) for name, (given, result) in self.hooks.items()])
        )
        return f"{self.name}:{hashlib.sha256(text.encode()).hexdigest()[:12]}"


_DEFINED: dict[str, Definition] = {}


def define_template(definition: Definition) -> None:
    _DEFINED[definition.key] = definition


def template_named(key: str) -> Definition:
    if key not in _DEFINED:
        name = key.partition(":")[0]
        if any(other.name == name for other in _DEFINED.values()):
            raise StepwellError(f"the template {name} has changed since this program was traced; trace it again")
        raise StepwellError(f"the template {name} is not defined; import the module that defines it first")
    return _DEFINED[key]
