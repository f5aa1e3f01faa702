"""Catching the in-place ops that PyTorch gets wrong, while it makes a graph functional.

It rebuilds a tensor from its changed view, as if each element had a place of its own. Through `expand` it adds the
difference, which rounds and turns infinities into NaNs, and through `unfold` it zeroes what the windows leave out.
Watching it at work shows the views and writes that hide inside other ops.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import traceback

from ... import torch_api
from ...ir.literals import leaves
from ...ir.op import source_at
from ...tensor_memory import may_repeat_places
from .locations import location_of
from .sizes import hint_of

aten = torch.ops.aten
_LOSSY_VIEWS = ("expand", "unfold", "as_strided")
_UNDECLARED_VIEWS = {  # which it would take for copies
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}
_ORIGIN = "_stepwell_view_of"  # an attribute of each view: the name of its op, and that one's operand


class LostWrite(Exception):
    def __init__(self, description: str, source: str | None = None) -> None:
        super().__init__(description)
        self.description, self.source = description, source


@contextmanager
def catching_lost_writes() -> Iterator[None]:
    """Raises the first `LostWrite` when it ends. To stop a graph halfway would leave its transforms switched on."""
    found: list[LostWrite] = []
    try:
        with torch_api.wrap_functional_ops(partial(_watched, found)):
            yield
    finally:
        if found:
            raise found[0]


def _watched(found: list[LostWrite], run: Callable[..., Any], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    operands, schema = _tensors_in(args), torch_api.schema_of(op)
    if schema is None or torch_api.is_in_builtin_gradient() or any(map(torch_api.is_wrapper, operands)):
        return run(op, args, kwargs)  # a wrapper comes back with the tensors inside it
    op, name = _UNDECLARED_VIEWS.get(op, op), schema.name.partition("::")[2]
    targets = [] if torch.Tag.inplace_view in op.tags else _tensors_in(written_arguments(op, args, kwargs))
    for reason in filter(None, map(_why_lost, targets)):
        source = source_at(location_of(traceback.get_current_meta().get("stack_trace")))
        found.append(LostWrite(f"{name} {reason}", source))
    if name.startswith("_foreach_") and targets and _have_memory_in_common(targets, operands):
        is_listed = [isinstance(arg, list) or item.name == "scalars" for arg, item in zip(args, schema.arguments)]
        for at in range(len(args[0])):  # since it would read all before it wrote any
            run(op, tuple(arg[at : at + 1] if listed else arg for arg, listed in zip(args, is_listed)), kwargs)
        return None
    before = _places_of(args[0]) if name == "as_strided_" else None
    result = run(op, args, kwargs)
    if before and before != _places_of(args[0]):
        setattr(args[0], _ORIGIN, ("as_strided", None))
    for view in _tensors_in(result) if op.is_view else ():
        if view is not args[0]:
            setattr(view, _ORIGIN, (name, args[0]))
    return result


def _places_of(tensor: Tensor) -> list[Any]:
    """Pooling to one pixel sets the strides of dimensions of size 1, which moves no element."""
    steps = [(hint_of(size), hint_of(step)) for size, step in zip(tensor.shape, tensor.stride())]
    return [hint_of(tensor.storage_offset()), *(step for step in steps if step[0] != 1)]


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Those that the schema of an overload marks as changed."""
    parameters = torch_api.schema_of(op).arguments
    given = {parameter.name: value for parameter, value in zip(parameters, args)} | kwargs
    return [given.get(item.name) for item in parameters if item.alias_info and item.alias_info.is_write]


def _tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(values) if isinstance(leaf, Tensor)]


def _have_memory_in_common(targets: list[Tensor], operands: list[Tensor]) -> bool:
    changed = {target.untyped_storage() for target in targets}
    return sum(operand.untyped_storage() in changed for operand in operands) > len(changed)


def _why_lost(tensor: Tensor) -> str | None:
    while origin := getattr(tensor, _ORIGIN, None):
        name, tensor = origin
        if name in _LOSSY_VIEWS:
            return f"writes through {name}"
    return "writes to a tensor whose elements may share memory" if may_repeat(tensor) else None


def may_repeat(tensor: Tensor, guards: bool = False) -> bool:
    """At the example's sizes. With `guards`, Dynamo traces again for a call at whose sizes the answer may differ."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    shape, strides = [hint_of(size) for size in tensor.shape], [hint_of(step) for step in tensor.stride()]
    if 0 in shape:
        return False
    if guards and None not in (*shape, *strides):
        return may_repeat_places(tensor.shape, tensor.stride())
    # A size that depends on data may be more than 1. A stride that does is taken to keep its elements apart.
    known = [(2 if size is None else size, step) for size, step in zip(shape, strides) if step is not None]
    return may_repeat_places([size for size, _ in known], [step for _, step in known])
