"""Catching the in-place ops that PyTorch gets wrong, while it makes a graph functional.

It rebuilds a tensor from its changed view, as if each element had a place of its own. Through `expand` it adds the
difference, which rounds and turns infinities into NaNs, and through `unfold` it zeroes what the windows leave out.
Watching it at work shows the views and writes that hide inside other ops.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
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

_UNDECLARED_VIEWS = ("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes")  # which it takes for copies
_LOSSY_VIEWS = ("expand", "unfold", "as_strided", *_UNDECLARED_VIEWS)
_ORIGIN = "_stepwell_view_of"  # an attribute of each view: the name of its op, and that one's operand


class LostWrite(Exception):
    def __init__(self, description: str, source: str | None = None) -> None:
        super().__init__(description)
        self.description, self.source = description, source


def catching_lost_writes() -> AbstractContextManager[Any]:
    """Inside it, making a graph functional raises `LostWrite` at the first such op."""
    return torch_api.wrap_functional_ops(_watched)


def _watched(op: Any, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if (schema := torch_api.schema_of(op)) is None or torch_api.is_in_builtin_gradient():
        return run(*args, **kwargs)
    name = schema.name.partition("::")[2]
    written = [] if torch.Tag.inplace_view in op.tags else written_arguments(op, args, kwargs)
    for target in _tensors_in(written):
        if reason := _why_lost(target):
            source = source_at(location_of(traceback.get_current_meta().get("stack_trace")))
            raise LostWrite(f"{name} {reason}", source)
    if name.startswith("_foreach_") and written and _have_memory_in_common(_tensors_in(written), _tensors_in(args)):
        for at in range(len(args[0])):  # since it would read all before it wrote any
            is_listed = (isinstance(arg, list) or item.name == "scalars" for arg, item in zip(args, schema.arguments))
            run(*(arg[at : at + 1] if listed else arg for arg, listed in zip(args, is_listed)), **kwargs)
        return None
    result = run(*args, **kwargs)
    if op.is_view or name in _UNDECLARED_VIEWS or name == "as_strided_":
        for view in _tensors_in(result):
            if view is not args[0]:
                setattr(view, _ORIGIN, (name, args[0]))
            elif name == "as_strided_":
                setattr(view, _ORIGIN, ("as_strided", None))
    return result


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
