"""One description of a traced program, whether it came as an `ExportedProgram` or as a bare FX graph."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node

from ... import torch_api
from ...ir.errors import StepwellError
from ..decompose.schemas import schema_of
from .lost_writes import LostWrite, catching_lost_writes
from .mistyped import is_mistyped, right_types
from .nodes import all_nodes, redirect_calls
from .program import Inputs
from .quiet import quietly, summary
from .size_tests import SizeTest
from .stand_ins import STAND_INS


@dataclass
class Trace:
    graph_module: GraphModule
    inputs: list[Node]  # the placeholders that the caller fills, as the leaves of `input_spec`
    input_spec: Any  # how (args, kwargs) nest
    outputs: list[Any]  # nodes and constants, as the leaves of `output_spec`
    output_spec: Any
    weights: dict[Node, tuple[str, torch.Tensor]] = field(default_factory=dict)
    mutations: list[tuple[Node, Node]] = field(default_factory=list)  # (placeholder, the value it is left with)
    ranges: dict[Any, Any] = field(default_factory=dict)  # by torch's symbol
    guard_code: list[str] | None = None  # None where the guards are still in the graph's shape environment
    size_tests: list[SizeTest] = field(default_factory=list)
    is_guarded: bool = False  # by the caller, so a guard that the IR cannot hold may be left out
    autocast: dict[str, torch.dtype] = field(default_factory=dict)  # by device, where it was on around the trace
    parameter_names: list[str] = field(default_factory=list)
    example_inputs: Inputs | None = None


def _placeholders(graph_module: GraphModule) -> list[Node]:
    return [node for node in graph_module.graph.nodes if node.op == "placeholder"]


def _retraced_if_need_be(exported: ExportedProgram) -> ExportedProgram:
    """Tracing again corrects types, and leaves plain ops for a transform such as `torch.func.jvp`."""
    targets = {node.target for node in all_nodes(exported.graph_module)}
    has_transform = any(torch_api.is_function_transform(each) and not torch_api.vmap_step(each) for each in targets)
    if not has_transform and not is_mistyped(exported.graph_module):
        return exported
    task = "trace through the program's use of torch.func" if has_transform else "correct the types that it exported"
    restore = redirect_calls(exported.graph_module, STAND_INS)
    try:
        with quietly(), torch.no_grad(), right_types(), torch_api.without_guard_code(exported), catching_lost_writes():
            return exported.run_decompositions(_showing_views_and_writes(targets))
    except LostWrite as write:
        advice = "write to the tensor that it is a view of"
        raise StepwellError(f"PyTorch cannot {task}, since {write.description}; {advice}", write.source) from None
    except Exception as error:
        raise StepwellError(f"PyTorch cannot {task}: {summary(error)}") from error
    finally:
        restore()  # since the graph may be the user's


def _showing_views_and_writes(targets: Iterable[Any]) -> dict[Any, Any]:
    """Decompositions for the ops that may give a view or change statistics, although their schemas do not say so."""
    known = torch.export.default_decompositions()
    schemas = {op: schema_of(str(op)) for op in targets if isinstance(op, torch_api.OpOverload) and op in known}
    hiding = (op for op, schema in schemas.items() if schema.has_view_rule or schema.op_name == "instance_norm")
    return {op: known[op] for op in hiding if not op.is_view}


def trace_of_export(original: ExportedProgram) -> Trace:
    exported = _retraced_if_need_be(original)
    graph_module, call = exported.graph_module, exported.module_call_graph[0].signature
    assert call is not None
    trace = Trace(graph_module, [], call.in_spec, [], call.out_spec)
    trace.ranges = dict(exported.range_constraints)
    trace.guard_code = torch_api.guard_code(original)
    trace.parameter_names = list(call.forward_arg_names or ())
    if original.example_inputs and len(torch_api.tree_leaves(original.example_inputs)) == call.in_spec.num_leaves:
        trace.example_inputs = tuple(original.example_inputs[0]), dict(original.example_inputs[1] or {})

    stored = {**exported.constants, **exported.state_dict}
    for node, spec in zip(_placeholders(graph_module), exported.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            trace.inputs.append(node)
        elif spec.kind is not InputKind.TOKEN:
            weight = stored.get(spec.target or "")
            if spec.target and isinstance(weight, torch.Tensor):
                trace.weights[node] = spec.target, weight
            elif node.users:
                raise StepwellError(f"the program uses '{spec.target}', which is not a tensor that it holds")

    _warn_of_merged_inputs(trace)
    _check_assigned_buffers(trace)

    inputs = {node.name: node for node in trace.inputs}
    weights = {name: node for node, (name, _) in trace.weights.items()}
    results: Any = graph_module.graph.output_node().args[0]
    for result, spec in zip(results, exported.graph_signature.output_specs, strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            trace.outputs.append(result)
        elif spec.kind.name.endswith("_MUTATION"):
            targets = inputs if spec.kind is OutputKind.USER_INPUT_MUTATION else weights
            trace.mutations.append((targets[spec.target or ""], result))
        elif spec.kind is not OutputKind.TOKEN:
            raise StepwellError("the program computes gradients, and only inference can be compiled")
    return trace


def _check_assigned_buffers(trace: Trace) -> None:
    """Export turns an assignment into a copy, and records for that the type of the new value."""
    for node, (name, weight) in trace.weights.items():
        for copy in (user for user in node.users if user.target is torch.ops.aten.copy_.default):
            if copy.args[0] is node and (new := copy.meta.get("val", weight).dtype) is not weight.dtype:
                raise StepwellError(f"the program assigns {new} to the buffer '{name}', which holds {weight.dtype}")


def _warn_of_merged_inputs(trace: Trace) -> None:
    """Where one tensor is the example of several inputs, export reads one of them in place of all."""
    nodes_by_example: dict[int, list[Node]] = {}
    for node, example in zip(trace.inputs, torch_api.tree_leaves(trace.example_inputs)):
        if isinstance(example, torch.Tensor):
            nodes_by_example.setdefault(id(example), []).append(node)
    for nodes in nodes_by_example.values():
        read, unread = ([node.name for node in nodes if bool(node.users) == is_read] for is_read in (True, False))
        if read and unread:
            cause = f"'{unread[0]}' and '{read[0]}' were one tensor when this program was exported"
            warnings.warn(f"{cause}, and it reads only '{read[0]}'; export it with distinct examples", stacklevel=2)


def trace_of_graph(graph_module: GraphModule) -> Trace:
    inputs = _placeholders(graph_module)
    outputs, output_spec = torch_api.tree_flatten(_thaw(graph_module.graph.output_node().args[0]))
    call: Any = (tuple(inputs), {})
    if (specs := torch_api.graph_call_specs(graph_module.graph)) is not None:
        call = torch_api.tree_unflatten(inputs, specs[0])
        if [type(part) for part in call] != [tuple, dict]:
            call = (tuple(call), {})
        output_spec = specs[1] or output_spec
    return Trace(graph_module, inputs, torch_api.tree_flatten(call)[1], outputs, output_spec)


def _thaw(value: Any) -> Any:
    """FX holds lists and dicts in immutable classes of its own, which the program itself does not return."""
    if isinstance(value, dict):
        return {key: _thaw(item) for key, item in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        return (list if isinstance(value, list) else tuple)(map(_thaw, value))
    return value


def parameters(trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by the names of the parameters that take them. The members of `*rest` are `rest_0`, ..."""
    named = dict(zip(trace.parameter_names, args))
    starred: dict[str, dict[int, Any]] = {}
    for name, value in named.items():
        if match := re.fullmatch(r"(.+)_(\d+)", name):
            starred.setdefault(match[1], {})[int(match[2])] = value
    return starred | named | kwargs
