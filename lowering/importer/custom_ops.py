"""Lowerings that users register: PyTorch functions that say what an op computes, in ops that Stepwell can fuse.

The importer traces one into a region of the op's call. Eager runs of the IR still call the op itself, so `--verify`
holds the lowering to it, and `decompose` puts the region in the call's place.
"""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from ... import torch_api
from ...ir.errors import StepwellError
from ...ir.literals import leaves
from .locations import innermost
from .mistyped import right_types
from .nodes import distinct_example_of
from .quiet import quietly, summary

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

LOWERINGS: dict[Any, Callable[..., Any]] = {}  # by overload


class _Declined(Exception):
    pass


def register_lowering(op: Any) -> Callable[[FunctionT], FunctionT]:
    """A decorator for a function that takes an op's arguments and computes its results with other PyTorch ops.

    The function may return `NotImplemented` to leave a call as it is.

    Args:
        op: `torch.ops.library.name`, one of its overloads, what `torch.library.custom_op` gives, or `"library::name"`.
    """
    overloads = torch_api.overloads_of(op)
    if not overloads:
        raise StepwellError(f"register_lowering takes an op such as torch.ops.library.name, and {op!r} is none")
    fresh = [each for each in overloads if not any(item.alias_info for item in torch_api.schema_of(each).returns)]
    if not fresh:
        raise StepwellError(f"{overloads[0]} returns an argument or a view of one, so it cannot be given a lowering")

    def register(function: FunctionT) -> FunctionT:
        if not callable(function):
            raise StepwellError(f"a lowering is a function, not {type(function).__name__}")
        LOWERINGS.update(dict.fromkeys(fresh, function))
        return function

    return register


def trace_lowering(node: Node) -> tuple[GraphModule | None, list[Any]]:
    """The graph of a node's lowering, unless that declines, and the conditions on sizes that tracing it assumed."""
    examples = [source.meta["val"] for source in node.all_input_nodes]
    sizes = [size for each in examples for size in getattr(each, "shape", [each]) if isinstance(size, torch.SymInt)]
    known = len(torch_api.size_guards(sizes[0])) if sizes else 0
    graph = _trace(node)
    assumptions = torch_api.size_guards(sizes[0])[known:] if sizes else []
    if not all(condition.free_symbols for condition in assumptions):
        raise StepwellError(f"the lowering of {node.target} fixes a dynamic size, as len() and int() do")
    return graph, assumptions


def _trace(node: Node) -> GraphModule | None:
    """The graph has a placeholder for each of the node's input nodes."""
    sources, function = node.all_input_nodes, LOWERINGS[node.target]

    def lower(*values: Any) -> list[Any]:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(sources, values)).__getitem__)
        results = _call_with_defaults(function, node.target, args, kwargs)
        if results is NotImplemented:
            raise _Declined
        given, expected = (
            [leaf for leaf in leaves(each) if leaf is not None] for each in (results, node.meta.get("val"))
        )
        if len(given) != len(expected):
            raise ValueError(f"it gives {len(given)} results, and the op {len(expected)}")
        return [_as_the_op_gives(result, example) for result, example in zip(given, expected)]

    try:
        with quietly(), torch.no_grad(), right_types():
            return make_fx(lower, tracing_mode="symbolic")(*map(distinct_example_of, sources))
    except _Declined:
        return None
    except Exception as error:  # tracing runs the user's code, which may raise anything
        frames = traceback.extract_tb(error.__traceback__)
        frame = innermost([(each.filename, each.lineno or 0) for each in frames if each.filename != "<string>"])
        message = f"the lowering of {node.target} failed: {summary(error)}"
        raise StepwellError(message, frame and f"{frame[0]}:{frame[1]}") from error


def _call_with_defaults(function: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> Any:
    """A graph leaves out the arguments that have their defaults, and names others as it likes."""
    rest = torch_api.schema_of(op).arguments[len(args) :]
    values = {item.name: kwargs.get(item.name, torch_api.default_of(item)) for item in rest}
    return function(*args, *[values.pop(item.name) for item in rest if not item.kwarg_only], **values)


def _as_the_op_gives(result: Any, example: Any) -> Any:
    """In memory of its own, with the strides that the rest of the program was traced for. Fusion removes the copy."""
    if not isinstance(example, Tensor):
        return result
    if not isinstance(result, Tensor) or _describe(result) != _describe(example):
        raise ValueError(f"it gives {_describe(result)}, and the op {_describe(example)}")
    layout = {"dtype": example.dtype, "device": example.device}
    if example.is_contiguous():
        return result.clone(memory_format=torch.contiguous_format)
    return torch.empty_strided(result.shape, example.stride(), **layout).copy_(result)


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} on {value.device.type}"
