"""Finding the in-place ops that PyTorch gets wrong when it makes a graph functional.

It rebuilds a tensor from its changed view, as if each element had a place of its own. Through `expand` it adds the
difference, which rounds and turns infinities into NaNs, and through `unfold` it zeroes what the windows leave out.
"""

import inspect
import operator
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from ... import torch_api
from ...ir.op import source_at
from ...tensor_memory import may_repeat_places, shares_memory
from .locations import location_of
from .nodes import all_nodes, example_of
from .outside_tensors import RESHAPES_IN_PLACE, tensors_in, written_by
from .sizes import hint_of

_KEEP_VALUES = (*RESHAPES_IN_PLACE, "detach_", "requires_grad_")
_LOSSY_VIEWS = (
    *("expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid", "unfold", "as_strided"),
    *("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"),  # which it takes for copies
)


class LostWrite(NamedTuple):
    description: str
    source: str | None


def find_lost_write(graph_module: GraphModule) -> LostWrite | None:
    """The first such op in a graph from export or Dynamo."""
    checked: set[Node] = set()
    for node in all_nodes(graph_module):
        for view in _views_behind(node, checked):
            if _name_of(view) in _LOSSY_VIEWS:
                reason = f"writes through {_name_of(view)}"
            elif _is_expanded_by_vmap(view):
                reason = "writes through a result that vmap has expanded"
            elif any(_may_repeat(tensor, guards=_is_dynamos_input(view)) for tensor in _tensors_of(view)):
                reason = "writes to a tensor whose elements may share memory"
            else:
                continue
            return LostWrite(f"{_name_of(node)} {reason}", source_at(location_of(node.meta.get("stack_trace"))))
    return None


def _name_of(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    is_operator = getattr(node.target, "__module__", None) == "_operator"
    return f"__{name.rstrip('_')}__" if is_operator else name.partition(".")[0]


def _tensors_of(node: Node) -> list[Tensor]:
    return tensors_in(example_of(node))


def _targets(node: Node) -> list[Node]:
    """The nodes whose tensors a call changes."""
    if node.op not in ("call_function", "call_method") or _name_of(node) in _KEEP_VALUES:
        return []
    args, kwargs = node.args, dict(node.kwargs)
    if inspect.isfunction(node.target):  # which may take `inplace` by position
        with suppress(TypeError):
            kwargs |= inspect.signature(node.target).bind(*args, **kwargs).arguments
    written: list[Any] = [written_by(_name_of(node), args, kwargs, kind=Node)]
    if len(overloads := torch_api.overloads_of(node.target)) == 1:  # a custom op's name tells nothing
        parameters = torch_api.schema_of(overloads[0]).arguments
        given = {parameter.name: value for parameter, value in zip(parameters, args)} | kwargs
        written += [given.get(item.name) for item in parameters if item.alias_info and item.alias_info.is_write]
    targets: list[Node] = []
    map_arg(written, targets.append)
    return targets


def _views_behind(writer: Node, checked: set[Node]) -> Iterator[Node]:
    """The nodes that a call changes, and those that they are views of, up to the owners of the memory."""
    waiting = _targets(writer)
    # The examples of a saved export share no memory, not even an in-place op's with its target's.
    is_saved = "val" in writer.meta and not any(_shares_memory(writer, target) for target in waiting)
    is_view_of = _may_be_view_of if is_saved else _shares_memory
    while waiting:
        if (view := waiting.pop()) not in checked:
            checked.add(view)
            yield view
            waiting += [source for source in view.all_input_nodes if is_view_of(view, source)]


def _shares_memory(view: Node, source: Node) -> bool:
    return any(shares_memory(new, old) for new in _tensors_of(view) for old in _tensors_of(source))


def _may_be_view_of(view: Node, source: Node) -> bool:
    """As far as the op's schema tells."""
    if source is not next(iter(view.args), None):
        return False
    if view.target is operator.getitem:
        return _name_of(source) in _LOSSY_VIEWS or any(_may_be_view_of(source, each) for each in source.all_input_nodes)
    schema = torch_api.schema_of(view.target)
    if schema is None or not any(result.alias_info for result in schema.returns):
        return False
    return not any(_is_copy(new, old) for new in _tensors_of(view) for old in _tensors_of(source))


def _is_copy(new: Tensor, old: Tensor) -> bool:
    """Whether an op that gives a view if it can, such as `reshape` or `to`, has plainly not given one."""
    return hint_of(new.numel()) == hint_of(old.numel()) and _may_repeat(old) and not _may_repeat(new)


def _is_expanded_by_vmap(view: Node) -> bool:
    """A result that does not depend on the batch gains that dimension by `expand`."""
    if _name_of(view) != "_remove_batch_dim":
        return False
    nodes: list[Node] = list(view.graph.nodes)
    needed, level = {view.all_input_nodes[0]}, view.args[1]
    for node in reversed(nodes):
        if node in needed:
            if _name_of(node) == "_add_batch_dim" and node.args[2] == level:
                return False
            needed.update(node.all_input_nodes)
    return True


def _is_dynamos_input(node: Node) -> bool:
    return node.op == "placeholder" and "example_value" in node.meta


def _may_repeat(tensor: Tensor, guards: bool = False) -> bool:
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
