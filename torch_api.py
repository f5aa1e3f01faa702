"""The one module that reaches PyTorch's private APIs, so that a new release of it breaks in one place."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

OpOverload = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
TreeSpec = pytree.TreeSpec
tree_leaves = pytree.tree_leaves
tree_flatten = pytree.tree_flatten
tree_unflatten = pytree.tree_unflatten
tree_map_only = pytree.tree_map_only


def schema_of(op: Any) -> Any:
    """The schema of an operator overload, or None for any other callable."""
    return op._schema if isinstance(op, OpOverload) else None


def is_random(op: Any) -> bool:
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


def tree_children(container: Any) -> tuple[list[Any], Any] | None:
    """The members and context of a container class that is registered with PyTorch."""
    node = pytree.SUPPORTED_NODES.get(pytree._get_node_type(container))
    return None if node is None else node.flatten_fn(container)


def is_known_container(serialized_name: str) -> bool:
    return serialized_name in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE


def size_node(value: Any) -> Any:
    """The `.expr`, `.hint` and `.shape_env` behind a `SymInt`, `SymFloat` or `SymBool`."""
    return value.node


def guard_code(exported: torch.export.ExportedProgram) -> list[str]:
    """Conditions on input sizes that tracing assumed, as Python text. It must be parsed, never run."""
    return list(getattr(exported, "_guards_code", ()))


def current_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def current_device() -> int:
    return torch._C._cuda_getDevice()


def higher_order_op(name: str) -> Callable[..., Any] | None:
    import torch._higher_order_ops  # noqa: F401 (registers them)

    return torch._ops._higher_order_ops.get(name)


# The Python functions that exported graphs apply to sizes and other numbers.
NUMBER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in "add sub mul truediv floordiv mod pow neg pos abs lshift rshift and_ or_ xor not_".split()  # noqa: SIM905
    },
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(torch, name) for name in dir(torch) if name.startswith(("sym_", "_sym_"))},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc")},
    "round": round,
}
