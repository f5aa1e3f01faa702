"""Writing Python. All text from a program passes through here, so none of it can change what the code means."""

import builtins
import keyword
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.literals import Named, Ref, format_literal
from ...ir.symbolic import SYMBOL_NAME, is_symbolic, to_text

# What generated code may use of `runtime.host_support`.
SUPPORT = (
    *("StepwellError", "arranged", "call", "call_once", "common_device", "conform", "copy_of", "expect_constant"),
    *("expect_device", "expect_number", "expect_range", "expect_tensor", "fill", "resolve", "unpack_arguments"),
    *("unpack_mapping", "unpack_sequence", "write_through", "wrong_shape", "empty", "fresh_workspace"),
)
_RESERVED = {
    *SUPPORT,
    *keyword.kwlist,
    *dir(builtins),
    "torch",
    "args",
    "kwargs",
    "device",
    "kernels",
    "flags",
    "KEPT",
    "results",
}
_TORCH_CONSTANTS = {
    "layout": ("strided", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc", "jagged"),
    "memory_format": ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d"),
}


class Code:
    """The lines of a Python file, and the support functions that they use."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.imports: set[str] = set()
        self._depth = 0

    def add(self, line: str = "") -> None:
        self.lines.append("    " * self._depth + line if line else "")

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.add(f"{header}:")
        self._depth += 1
        start = len(self.lines)
        yield
        if len(self.lines) == start:
            self.add("pass")
        self._depth -= 1

    def function(self, name: str, parameters: Iterable[str]) -> Any:
        self.lines += ["", ""]
        return self.block(f"def {name}({', '.join(parameters)})")

    def support(self, name: str, *arguments: str) -> str:
        """The text of a call of a support function."""
        assert name in SUPPORT
        self.imports.add(name)
        return f"{name}({', '.join(arguments)})"

    def literal(self, value: Any, ref: Callable[[int], str] | None = None, region: Callable[[int], str] = str) -> str:
        """Nested constants and sizes. `ref` and `region` give the name of what a position stands for."""

        def text(item: Any) -> str:
            match item:
                case str():
                    return string(item)
                case float() if not math.isfinite(item):
                    return f'float("{item}")'
                case None | bool() | int() | float():
                    return repr(item)
                case DType():
                    return f"torch.{item.torch_name}"
                case list():
                    return f"[{', '.join(map(text, item))}]"
                case tuple():
                    return tuple_of(map(text, item))
                case dict():
                    return "{" + ", ".join(f"{text(key)}: {text(inner)}" for key, inner in item.items()) + "}"
                case Ref(position) if ref:
                    return ref(position)
                case Named("device", place):
                    return "device" if place is None else f"torch.device({text(place)})"
                case Named("region", int(position)):
                    return region(position)
                case Named("operator", str(name)):
                    return self.support("resolve", string(name))
                case Named("complex", (real, imaginary)):
                    return f"complex({text(real)}, {text(imaginary)})"
                case Named(kind, name) if name in _TORCH_CONSTANTS.get(kind, ()):
                    return f"torch.{name}"
                case _ if is_symbolic(item):
                    return to_text(item, python=True)
                case _:
                    raise StepwellError(f"the constant {format_literal(item)} has no meaning here")

        return text(value)


class Names:
    """Hands out variable names that differ from each other, from sizes, and from all that the code itself uses."""

    def __init__(self) -> None:
        self._taken = set(_RESERVED)
        self._counts: dict[str, int] = {}

    def fresh(self, hint: str | None, default: str = "tensor") -> str:
        name = stem = re.sub(r"[^A-Za-z0-9_]", "_", hint or "").lstrip("_0123456789") or default
        while name in self._taken or SYMBOL_NAME.fullmatch(name):
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def string(text: str) -> str:
    escaped = ascii(text)
    return escaped if '"' in text or "'" in text else f'"{escaped[1:-1]}"'


def comment(text: str) -> str:
    return f"# {ascii(text)[1:-1]}"


def tuple_of(items: Iterable[str]) -> str:
    items = list(items)
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


def targets(names: list[str]) -> str:
    """The left side of an assignment that unpacks a sequence."""
    return ", ".join(names) if len(names) > 1 else f"[{''.join(names)}]"
