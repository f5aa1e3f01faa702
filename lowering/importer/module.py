"""Building a whole module from a trace: `@main`, its signature, its symbols and its guards."""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from xdsl.dialects import func
from xdsl.ir import Block, BlockArgument, Region, SSAValue

from ... import torch_api
from ...dialects import host
from ...dialects.text import new_module
from ...ir.builder import terminator
from ...ir.errors import StepwellError
from ...ir.literals import Ref, leaves
from ...ir.op import name_value
from ..decompose.autocast import resolve_autocast
from .arguments import element_type, literal
from .containers import nest, rebuilder
from .graph import GraphImporter
from .guards import import_guard
from .hooks import outline_hooks
from .locations import location_at
from .nodes import all_nodes
from .program import Program
from .settled import TESTS_A_SIZE, assumed_by_test
from .sizes import Sizes
from .trace import Trace, parameters


class _MainImporter(GraphImporter):
    """In `@main`, the tensors that a program holds are its first arguments."""

    def __init__(self, sizes: Sizes, device: str) -> None:
        super().__init__(Block(), sizes, device)
        self.weights: dict[str, torch.Tensor] = {}

    def constant(self, name: str, tensor: torch.Tensor) -> SSAValue:
        block = self.builder.block
        for argument, held in zip(block.args, self.weights.values()):
            if held is tensor:  # tied weights, or one that is fetched twice
                return argument
        while name in self.weights:
            name += "_"
        self.weights[name] = tensor
        return name_value(block.insert_arg(self.type_for(tensor), len(self.weights) - 1), name)


def import_trace(trace: Trace) -> Program:
    importer = _MainImporter(Sizes(trace.ranges), _device_of(trace.graph_module))
    block, importer.autocast = importer.builder.block, trace.autocast.get(importer.device)
    mutated = {target for target, _ in trace.mutations}
    for node in trace.graph_module.graph.find_nodes(op="placeholder"):
        if node not in trace.weights or not (node.users or node in mutated):
            importer.values[node] = None
        else:
            importer.values[node] = importer.held(node, *trace.weights[node])
    inputs = _import_inputs(trace, importer)
    _import_guards(trace, importer)
    _import_size_tests(trace, importer)
    importer.run(trace.graph_module)
    for target, value in map(importer.value_of, trace.mutations):
        importer.call("aten.copy_.default", [target, value], {}, [target.type])

    results: list[SSAValue] = []
    # A functional graph returns an input's new value where the program returned the input.
    inputs_by_value = {value: target for target, value in trace.mutations if target not in trace.weights}
    outputs = importer.value_of(
        [inputs_by_value.get(each, each) if isinstance(each, Node) else each for each in trace.outputs]
    )
    for position, output in enumerate(outputs):
        if isinstance(output, SSAValue):
            outputs[position] = Ref(len(results))
            results.append(output)
    block.add_op(func.ReturnOp(*results))
    outline_hooks(block, dict(zip(block.args, importer.weights.values())))
    results = list(terminator(block).operands)

    signature = host.SignatureOp.make(
        device=importer.device,
        weights=list(importer.weights),
        inputs=nest(
            trace.input_spec, (Ref(leaf.index) if isinstance(leaf, BlockArgument) else leaf for leaf in inputs)
        ),
        outputs=nest(trace.output_spec, iter(outputs)),
    )
    main = func.FuncOp("main", (block.arg_types, [result.type for result in results]), Region(block))
    module = new_module([signature, *importer.sizes.declarations(), main])
    if importer.device in trace.autocast:
        resolve_autocast(block, around=element_type(trace.autocast[importer.device]))
    return Program(module, importer.weights, trace.example_inputs, rebuilder(trace.output_spec))


def _device_of(graph_module: GraphModule) -> str:
    values = leaves([node.meta.get("val") for node in all_nodes(graph_module)])
    gpus = {value.device.index or 0 for value in values if isinstance(value, torch.Tensor) and value.is_cuda}
    if len(gpus) > 1:
        raise StepwellError(f"the program uses {len(gpus)} GPUs, and can be compiled for only one")
    return "cuda" if gpus else "cpu"


def _import_inputs(trace: Trace, importer: GraphImporter) -> list[Any]:
    """Adds the caller's arguments. Gives, for each input, its argument or the constant that it was traced as."""
    traced = [node.meta.get("val") for node in trace.inputs]
    samples: list[Any] = torch_api.tree_leaves(trace.example_inputs) if trace.example_inputs else [None] * len(traced)
    sizes: list[tuple[Any, int | None, bool]] = []
    for value, sample in zip(traced, samples):
        if isinstance(value, torch.Tensor):
            is_alike = isinstance(sample, torch.Tensor) and sample.ndim == value.ndim
            sizes += [(size, sample.shape[dim] if is_alike else None, True) for dim, size in enumerate(value.shape)]
        else:
            sizes.append((value, sample if type(sample) is int else None, False))
    importer.sizes.bind_inputs(sizes)

    inputs = []
    for node, value in zip(trace.inputs, traced):
        if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
            inputs.append(importer.add_argument(node, value))
        else:
            importer.values[node] = literal(value, importer.device)
            inputs.append(importer.values[node])
    return inputs


def _import_size_tests(trace: Trace, importer: GraphImporter) -> None:
    outer = importer.builder.location
    # Each layer of a model makes the same tests.
    lines = {each: test.line for test in trace.size_tests for each in assumed_by_test(test, importer.sizes)}
    for condition, line in lines.items():
        importer.builder.location = location_at(line)
        importer.guard(condition, TESTS_A_SIZE)
    importer.builder.location = outer


def _import_guards(trace: Trace, importer: GraphImporter) -> None:
    if trace.guard_code is not None:
        values = [importer.values[node] for node in trace.inputs]
        named = {"flat_args": values} | parameters(trace, *nest(trace.input_spec, iter(values), name_fields=True))
        for code in dict.fromkeys(trace.guard_code):
            import_guard(code, named, importer)
        return
    traced = [node.meta.get("val") for node in trace.inputs]
    sizes = (size for value in traced for size in getattr(value, "shape", [value]) if isinstance(size, torch.SymInt))
    if (size := next(sizes, None)) is None:
        return
    for assumed in filter(importer.sizes.are_bound, torch_api.size_guards(size)):
        if (condition := importer.sizes.condition(assumed)) is None:
            if trace.is_guarded:
                continue
            raise StepwellError(f"the graph was traced assuming {assumed}, which cannot be checked; export it instead")
        importer.sizes.note_guard(condition)
        importer.guard(condition, "the graph was traced for sizes that these do not match")
