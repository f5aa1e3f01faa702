"""Tracing whatever the user holds in memory: an export, an FX graph, a module or a function."""

import inspect
import traceback
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from ... import torch_api
from ...ir.errors import StepwellError
from .arguments import callee_name
from .locations import innermost
from .mistyped import is_mistyped
from .program import Inputs
from .quiet import summary
from .size_tests import SizeTest
from .trace import Trace, trace_of_export, trace_of_graph
from .tracing import export_faithfully

_TENSOR_AS_NUMBER = "for a size or a slice's bound use `i.item()`; in a scan's combine, index by `i[None]`"
_ADVICE = {  # by a phrase in PyTorch's error
    "guard on data-dependent": "to branch on a tensor's value use torch.cond, and to assume something torch._check",
    "missing nn_module_stack": "if the program assigns an input to a buffer, assign its clone",
    "fake tensor in the exported program constant": "in place of .data use detach(), and of out_dims, movedim()",
    "transformers.cache_utils": "call the model with use_cache=False, or return only tensors",
    "flex_attention.BlockMask": "a function can capture a BlockMask, or take its tensors, but not take it whole",
    **dict.fromkeys(("Pending unbacked symbols", "Could not extract specialized integer"), _TENSOR_AS_NUMBER),
    **dict.fromkeys(("Constraints violated", "Cannot create Dim"), "use Dim.AUTO, or narrow the Dim's min and max"),
}


def capture(program: Any, inputs: Inputs | None, dynamic_shapes: Any) -> Trace:
    if isinstance(program, ExportedProgram):
        if dynamic_shapes is not None:
            raise StepwellError("dynamic_shapes applies to a module or function; this program is already traced")
        return trace_of_export(program)
    if not callable(program) or isinstance(program, type):
        kinds = "an ExportedProgram, an FX graph, a module, a function, an xDSL module or a path"
        given = f"the class {program.__name__}" if isinstance(program, type) else type(program).__name__
        raise StepwellError(f"a program is {kinds}, not {given}")
    if isinstance(program, GraphModule) and dynamic_shapes is None and _is_traced(program):
        trace = trace_of_graph(program)
        if not is_mistyped(program) and (inputs is None or _was_traced_for(trace, inputs)):
            return trace
    if inputs is None:
        name = getattr(program, "__name__", type(program).__name__)
        raise StepwellError(f"example inputs are needed to trace {name}")
    exported, size_tests = _export(program, inputs, dynamic_shapes)
    trace = trace_of_export(exported)
    trace.size_tests = size_tests
    if trace.graph_module is exported.graph_module:  # or it was traced again, which recorded the casts
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        trace.autocast = {device: torch.get_autocast_dtype(device) for device in devices}
    return trace


def _is_traced(graph_module: GraphModule) -> bool:
    """Whether a graph already calls ATen ops and records the shape of each value."""

    def is_ready(node: Node) -> bool:
        if node.op == "call_function":
            return callee_name(node.target) is not None and ("val" in node.meta or not node.users)
        if node.op == "call_module":  # export's check of the inputs, which with static shapes their types repeat
            return node.target == "_guards_fn" and not is_dynamic
        return node.op != "call_method" and (node.op != "placeholder" or "val" in node.meta or not node.users)

    values = [node.meta.get("val") for node in graph_module.graph.nodes if node.op == "placeholder"]
    is_dynamic = any(isinstance(size, torch.SymInt) for value in values for size in getattr(value, "shape", [value]))
    return all(map(is_ready, graph_module.graph.nodes))


def _was_traced_for(trace: Trace, inputs: Inputs) -> bool:
    def fits(traced: Any, given: Any) -> bool:
        if isinstance(traced, torch.Tensor) and isinstance(given, torch.Tensor):
            alike = (traced.dtype, traced.device, traced.ndim) == (given.dtype, given.device, given.ndim)
            return alike and all(map(fits, traced.shape, given.shape))
        return isinstance(traced, torch.SymInt) or (type(traced) is type(given) and traced == given)

    given, spec = torch_api.tree_flatten(inputs)
    return spec == trace.input_spec and all(
        fits(node.meta.get("val"), value) for node, value in zip(trace.inputs, given)
    )


def _export(program: Any, inputs: Inputs, dynamic_shapes: Any) -> tuple[ExportedProgram, list[SizeTest]]:
    module = program if isinstance(program, torch.nn.Module) else _as_module(program)
    if not _has_signature(program) and isinstance(dynamic_shapes, tuple | list):
        dynamic_shapes = (tuple(dynamic_shapes),)  # all of them go to *args
    try:
        if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # which knows the tensors by identity
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *inputs)
        return export_faithfully(module, program, _unrelated(inputs), dynamic_shapes)
    except StepwellError:
        raise
    except Exception as error:  # tracing runs the user's code, which may raise anything
        frame = innermost([(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)])
        advice = next((f"; {text}" for symptom, text in _ADVICE.items() if symptom in str(error)), "")
        raise StepwellError(
            f"torch.export failed: {summary(error)}{advice}", frame and f"{frame[0]}:{frame[1]}"
        ) from error


def _unrelated(inputs: Inputs) -> Inputs:
    """Export takes one tensor given twice to mean that the two arguments are always the same. And it fails on the base
    of a view that a modification of attention captures.
    """
    seen: set[int] = set()

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        is_repeat = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.detach() if is_repeat or torch_api.is_view(tensor) else tensor

    return torch_api.tree_map_only(torch.Tensor, distinct, inputs)


def _has_signature(function: Any) -> bool:
    try:
        inspect.signature(function)
    except (TypeError, ValueError):
        return False
    return True


def _as_module(function: Any) -> torch.nn.Module:
    """A module whose `forward` has the function's own parameters, which name its inputs and its dynamic shapes."""
    owner = function.__self__ if isinstance(function, MethodType) else None

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    if isinstance(function, FunctionType):
        entry = named_forward(function)
    elif owner is not None and isinstance(function.__func__, FunctionType):
        entry = MethodType(named_forward(function.__func__), owner)
    else:
        entry = forward
        if _has_signature(function):
            vars(forward)["__signature__"] = inspect.signature(function)
    module = type("Function", (torch.nn.Module,), {"forward": staticmethod(entry)})()
    if isinstance(owner, torch.nn.Module):
        module.owner = owner  # so that its parameters and buffers are traced as such
    return module


def named_forward(function: FunctionType) -> FunctionType:
    """Export records source lines only from frames that are named `forward`."""
    code = function.__code__.replace(co_name="forward")
    clone = FunctionType(code, function.__globals__, "forward", function.__defaults__, function.__closure__)
    clone.__kwdefaults__ = function.__kwdefaults__
    vars(clone).update(vars(function))
    return clone
