"""`torch.compile(model, backend="stepwell")`.

Dynamo cuts the Python into graphs and guards them, and AOTAutograd makes a forward and a backward graph of each. Both
are plain programs of ATen ops, which compile as any other does.
"""

import atexit
import logging
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from . import torch_api
from .changed_inputs import SHARES_MEMORY, ChangedInputs
from .compiler import Options, compile_program
from .dialects.text import print_module
from .ir.errors import StepwellError
from .ir.literals import leaves
from .lowering.importer.custom_ops import LOWERINGS
from .lowering.importer.lost_writes import LostWrite, catching_lost_writes
from .lowering.importer.mistyped import right_types
from .lowering.importer.module import import_trace
from .lowering.importer.nodes import all_nodes, example_of, redirect_calls
from .lowering.importer.outside_tensors import tensors_in
from .lowering.importer.stand_ins import STAND_INS
from .lowering.importer.trace import trace_of_graph
from .lowering.reproducer import saving_reproducer
from .returned_views import ReturnedViews
from .runtime.cache import cache_folder
from .runtime.executable import Executable
from .scan_gradient import use_own_gradients
from .training_formulas import formulas
from .whole_files import write_whole

_OPTIONS = [*(field.name for field in fields(Options) if field.name not in ("arch", "freeze")), "dump_ir"]
_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {},
    "max-autotune": {"autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True, "cuda_graphs": False},
}
_log = logging.getLogger("stepwell")
_graph_numbers = count()
# The graphs that can meet a bad index. Their callers cannot ask them, and may never call them again.
_indexing: list[weakref.ref[Executable]] = []


def compile_graph(
    graph: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """What `torch.compile` calls. `options` are those of `stepwell.compile`, and `dump_ir`, a folder for the graphs."""
    if mode is not None and mode not in _MODES:
        raise StepwellError(f"unknown mode {mode!r}; choose from {', '.join(_MODES)}")
    chosen = {**_MODES[mode or "default"], **(options or {})}
    if unknown := chosen.keys() - set(_OPTIONS):
        raise StepwellError(f"unknown option {unknown.pop()!r}; choose from {', '.join(_OPTIONS)}")
    folder = chosen.pop("dump_ir", None)
    settings, number = Options(**chosen), next(_graph_numbers)
    compilers = [
        partial(_compile, f"{number}-{role}", settings, folder) for role in ("inference", "forward", "backward")
    ]
    trains = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)
    table = formulas(trains, draws_as_eager=settings.numerics == "eager")
    decompositions = {op: function for op, function in table.items() if op not in LOWERINGS}

    def in_eager(reason: StepwellError) -> Callable[..., Any]:
        if settings.strict:
            raise reason from None
        warnings.warn(f"graph {number} runs in eager PyTorch: {reason}", stacklevel=3)
        return graph.forward

    if any(tensor.is_nested for node in all_nodes(graph) for tensor in tensors_in(example_of(node))):
        return in_eager(StepwellError("nested tensors are not supported"))
    changed = ChangedInputs(graph, inputs)
    use_own_gradients(graph)
    redirect_calls(graph, STAND_INS)
    try:
        changed.check_examples(inputs)
        views = ReturnedViews(graph, changed.nodes)
        with right_types(), catching_lost_writes():
            compiled = torch_api.compile_with_autograd(graph, inputs, decompositions, *compilers)
    except LostWrite as write:
        return in_eager(StepwellError(f"{write.description}, which AOTAutograd can get wrong", write.source))
    if not changed.nodes:
        return compiled

    def run(*arguments: Any) -> Any:
        if not changed.overlap_others(arguments):
            return views.put_right(compiled(*arguments), arguments)
        warnings.warn(f"a call of graph {number} runs in eager PyTorch: {SHARES_MEMORY}", stacklevel=2)
        return graph.forward(*arguments)

    return run


def _compile(name: str, options: Options, folder: Any, graph: GraphModule, inputs: Sequence[Any]) -> Any:
    trace = trace_of_graph(graph)
    trace.is_guarded = True
    program = import_trace(trace)
    if folder is not None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_whole(Path(folder) / f"{name}.mlir", print_module(program.module))
    values = leaves([node.meta.get("val") for node in graph.graph.nodes])
    gpu = next((value.device for value in values if isinstance(value, torch.Tensor) and value.is_cuda), None)
    with torch_api.with_real_tensors(), saving_reproducer(program.module, options.as_flags(), cache_folder()):
        executable = compile_program(program, options, device=gpu or "cpu")
    report = executable.report
    _log.info("graph %s: %d kernels; fallbacks: %s", name, len(report.kernels), ", ".join(report.fallbacks) or "none")

    if executable.host.FAULTS:
        _indexing[:] = [*(known for known in _indexing if known()), weakref.ref(executable)]

    def run(arguments: list[Any]) -> Any:
        for known in _indexing:
            if (other := known()) and other.has_met_fault():
                other.check()
        with torch.no_grad():
            return executable(*arguments)

    return torch_api.taking_a_list(run)


@atexit.register
def _report_last_faults() -> None:
    for executable in filter(None, (known() for known in _indexing)):
        try:
            executable.check()
        except StepwellError as error:
            _log.error("stepwell: the results of a compiled call were not valid: %s", error)
