"""PyTorch's descriptions of nested inputs and outputs, as plain tuples, lists and dicts."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from ... import torch_api
from ...ir.literals import leaves


def member_names(context: Any, count: int) -> list[Any] | None:
    """The keys of a container's members, if its context lists them, as that of a dict or a dataclass does."""
    if not isinstance(context, list | tuple):
        return None
    if len(context) == 2 and all(isinstance(part, list) for part in context):
        context = context[0]  # a dataclass lists the fields that are set, then those that are None
    are_keys = all(type(key) in (str, int, bool, float, tuple, type(None)) for key in context)
    return list(context) if are_keys and len(context) == count == len(set(context)) else None


def nest(spec: Any, values: Iterator[Any], name_fields: bool = False) -> Any:
    """`values`, nested as `spec` says. With `name_fields`, a named tuple is a dict by both position and name."""
    if spec.is_leaf():
        return next(values)
    members = [nest(child, values, name_fields) for child in spec.children()]
    if spec.type is list:
        return members
    if name_fields and hasattr(spec.context, "_fields"):
        return dict(enumerate(members)) | dict(zip(spec.context._fields, members))
    names = member_names(spec.context[1] if spec.type is defaultdict else spec.context, len(members))
    return tuple(members) if names is None else dict(zip(names, members))


def _is_plain(spec: Any) -> bool:
    if spec.type is dict and member_names(spec.context, spec.num_children) is None:
        return False
    return spec.is_leaf() or (spec.type in (tuple, list, dict) and all(map(_is_plain, spec.children())))


def rebuilder(spec: Any) -> Callable[[Any], Any] | None:
    """The inverse of `nest`, or None where that loses nothing."""
    return None if _is_plain(spec) else lambda nested: torch_api.tree_unflatten(list(leaves(nested)), spec)
