"""The driver: program -> pipeline -> executable."""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from types import UnionType
from typing import Any, Literal

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from . import torch_api
from .autotune import Autotune
from .dialects import host, kernel, prim
from .dialects.aten import AtenCallOp
from .dialects.calls import CallOp
from .dialects.program import DEFAULT_PROCESSORS, kernels_of, main_of, signature_of, top_level
from .dialects.text import make_context
from .ir.builder import erase, terminator
from .ir.errors import StepwellError
from .ir.literals import leaves
from .ir.op import source_of
from .ir.passes import AfterPass, Pipeline, pipeline_text, resolve_pipeline, run_pipeline
from .ir.remarks import collect_remarks, remark
from .ir.symbolic import free_symbols
from .ir.types import TensorType, dtype_of, sizes_in
from .lowering.emit import emit_kernel
from .lowering.fuse import Fuse
from .lowering.importer import Program, read_program
from .lowering.importer.mlir import blaming_edits
from .lowering.importer.program import main_arguments
from .lowering.launcher import emit_host
from .lowering.pipeline import PASSES, complete, default_pipeline
from .lowering.reproducer import saving_reproducer
from .lowering.roundings import PinRoundings
from .lowering.scatter import ChooseScatter, LowerScatter, PartitionScatter
from .lowering.scatter.choose import STRATEGIES, depends_on_order
from .lowering.tile import Tile
from .profile_scatters import ScatterSampler
from .runtime.cache import cache_folder
from .runtime.cutedsl import OLDEST_ARCHITECTURE, cutedsl_version, require_cutedsl
from .runtime.executable import Compiled, Engine, Executable, architecture_of, usable_device
from .runtime.levels import Level
from .runtime.report import Kernel, Report
from .runtime.tuning import GpuTimer, Timer
from .tensor_memory import move_tensors

Backend = Literal["auto", "triton", "cutedsl"]
Numerics = Literal["fused", "eager"]

_CHOICES: dict[str, tuple[Any, ...]] = {
    "backend": ("auto", "triton", "cutedsl"),
    "engine": ("auto", "gpu", "prim", "kernel"),
    "numerics": ("fused", "eager"),
    "scatter": ("auto", *STRATEGIES),
    **dict.fromkeys(("autotune", "deterministic", "strict"), (False, True)),
}


@dataclass(frozen=True)
class Options:
    """The options of `compile`, and the architecture to compile for if that is not the device's."""

    backend: Backend = "auto"
    engine: Engine | Literal["auto"] = "auto"
    pipeline: Pipeline | None = None
    autotune: bool = False
    deterministic: bool = False
    numerics: Numerics = "fused"
    strict: bool = False
    scatter: str = "auto"
    arch: int | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise StepwellError(f"unknown {name} {value!r}; choose from {', '.join(map(repr, choices))}")

    @property
    def is_deterministic(self) -> bool:
        return self.deterministic or torch.are_deterministic_algorithms_enabled()

    def as_flags(self) -> list[str]:
        """For a command that lowers a program in the same way."""
        return ["-p", pipeline_text(self.passes()), "--backend", self.backend]

    def passes(self) -> list[ModulePass]:
        choice = ChooseScatter(self.scatter, self.is_deterministic)
        if self.pipeline is None:
            passes = resolve_pipeline(default_pipeline(self.numerics), PASSES)
            return [choice if isinstance(step, ChooseScatter) else step for step in passes]
        passes, pin = complete(resolve_pipeline(self.pipeline, PASSES)), PinRoundings(everywhere=True)
        if choice != ChooseScatter():
            passes = _insert_before(passes, ChooseScatter | PartitionScatter | LowerScatter, choice)
        return _insert_before(passes, Fuse, pin) if self.numerics == "eager" else passes


def _insert_before(passes: list[ModulePass], kind: type[ModulePass] | UnionType, new: ModulePass) -> list[ModulePass]:
    position = next(at for at, step in enumerate(passes) if isinstance(step, kind))
    return [*passes[:position], new, *passes[position:]]


def compile(
    program: Any,
    example_inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    backend: Backend = "auto",
    engine: Engine | Literal["auto"] = "auto",
    pipeline: Pipeline | None = None,
    autotune: bool = False,
    deterministic: bool = False,
    numerics: Numerics = "fused",
    strict: bool = False,
    scatter: str = "auto",
) -> Executable:
    """Compiles a program to a function that gives the same results, and makes the same changes to its inputs.

    Args:
        program: An `ExportedProgram`, an FX graph, a module or function, an xDSL module, or a `.pt2` or `.mlir` path.
        example_inputs: What to trace a module or function with. The program's weights are moved to their device.
        dynamic_shapes: The sizes that may vary, as `torch.export.export` takes them.
        backend: The language that kernels are written in.
        engine: "gpu" launches kernels, "prim" and "kernel" interpret that level, and "auto" goes by the inputs' device.
        pipeline: Passes to run in place of the default ones. Those that it lacks to reach kernels are added.
        autotune: Whether to choose schedules by timing a few on the GPU. The times are cached on disk.
        deterministic: Whether every op must give the same bits on every run.
        numerics: "fused" keeps f32 between fused 16-bit ops, and "eager" rounds after each.
        strict: Whether an op that has no lowering is an error, rather than left to eager PyTorch.
        scatter: The strategy for scatters whose writes may meet. "auto" estimates which is fastest.
    """
    options = Options(
        backend=backend,
        engine=engine,
        pipeline=pipeline,
        autotune=autotune,
        deterministic=deterministic,
        numerics=numerics,
        strict=strict,
        scatter=scatter,
    )
    start = time.perf_counter()
    imported = read_program(program, example_inputs, dynamic_shapes)
    import_seconds = time.perf_counter() - start
    device = None if example_inputs is None else _device_of_examples(imported)
    with saving_reproducer(imported.module, options.as_flags(), cache_folder()):
        executable = compile_program(imported, options, device=device, owns_weights=isinstance(program, str | PathLike))
    executable.report.timings = {"import": import_seconds} | executable.report.timings
    return executable


def import_program(program: Any, example_inputs: Any = None, *, dynamic_shapes: Any = None) -> ModuleOp:
    """The IR of a program, before any pass."""
    return read_program(program, example_inputs, dynamic_shapes).module


def run_passes(module: ModuleOp, pipeline: Pipeline) -> ModuleOp:
    """Runs passes, given as a string or as objects, on `module` in place, and returns it."""
    if not isinstance(module, ModuleOp):
        raise StepwellError(f"passes run on a module from import_program, not on a {type(module).__name__}")
    run_pipeline(module, resolve_pipeline(pipeline, PASSES), make_context())
    return module


def compile_program(
    program: Program,
    options: Options,
    *,
    device: torch.device | str | None = None,
    after_pass: AfterPass | None = None,
    owns_weights: bool = False,
    sample: tuple[list[Any], torch.device] | None = None,
) -> Executable:
    """Lowers a copy of the program's module. With `owns_weights`, the weights follow the inputs to any device.

    `sample` holds arguments of `@main`, and their device, to take in place of the example inputs.
    """
    passes = options.passes()
    _check_can_compile(program, options)
    if device is not None:
        device = usable_device(device)
        program = to_device(program, device)
    report = Report([], [], [], {})
    module = program.module.clone()
    _return_sizes_of_outputs(module)
    aten = Level(module.clone()) if _is_as_imported(module) else None
    target = sample[1] if sample else device or _device_of_examples(program)
    sampler = ScatterSampler(module, sample or _sample_of_examples(program, target))

    with collect_remarks(report.remarks), blaming_edits(program):
        _set_target(module, target, options)
        if options.autotune:
            passes = _with_autotuning(passes, options, target)
        tensor_level = _lower(module, passes, report, after_pass, sampler)
        report.fallbacks = _fallbacks(module, options.strict)
        with _timed(report, "emit"):
            kernels = _emit_kernels(module)
            host_source = emit_host(module)
    report.kernels = list(kernels.values())
    executable = Executable(
        Compiled(host_source, kernels, Level(module), tensor_level, aten),
        report,
        program.weights,
        owns_weights=owns_weights,
        engine=options.engine,
        device=device,
        example_inputs=program.example_inputs,
        rebuild_outputs=program.rebuild_outputs,
    )
    if sampler.lacked_data:
        again = dataclasses.replace(program, module=program.module.clone())
        executable.recompile = lambda *sample: compile_program(again, options, sample=sample)
    return executable


def _sample_of_examples(program: Program, device: torch.device | None) -> tuple[list[Any], torch.device] | None:
    if program.example_inputs is None:
        return None
    arguments = main_arguments(program, program.example_inputs)
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    if not tensors or not all(map(torch_api.holds_data, tensors)):
        return None
    return arguments, device or tensors[0].device


def to_device(program: Program, device: torch.device | str) -> Program:
    """The program with its weights and example inputs on `device`, but for those whose types name their own."""
    device = usable_device(device)
    types = dict(zip(signature_of(program.module).weights, main_of(program.module).body.block.arg_types))
    weights = {name: tensor for name, tensor in program.weights.items() if not getattr(types.get(name), "device", None)}
    moved = move_tensors({id(tensor): tensor for tensor in _roaming_examples(program)}, device)
    examples = torch_api.tree_map_only(
        torch.Tensor, lambda tensor: moved.get(id(tensor), tensor), program.example_inputs
    )
    return dataclasses.replace(
        program, weights=program.weights | move_tensors(weights, device), example_inputs=examples
    )


def _roaming_examples(program: Program) -> list[torch.Tensor]:
    """The example inputs that lie on the program's own device, whichever that is."""
    tensors = [leaf for leaf in torch_api.tree_leaves(program.example_inputs) if isinstance(leaf, torch.Tensor)]
    types = main_of(program.module).body.block.arg_types[len(signature_of(program.module).weights) :]
    named = {type_.device for type_ in types if isinstance(type_, TensorType)}
    return [tensor for tensor in tensors if not named & {tensor.device.type, str(tensor.device)}]


def _device_of_examples(program: Program) -> torch.device | None:
    return next((tensor.device for tensor in _roaming_examples(program) if not tensor.is_meta), None)


def _check_can_compile(program: Program, options: Options) -> None:
    if missing := [name for name in signature_of(program.module).weights if name not in program.weights]:
        raise StepwellError(
            f"the weight '{missing[0]}' is missing: IR only names its weights, "
            "and their values come from a weights.safetensors beside the .mlir file, as --dump-ir writes one"
        )
    if options.numerics == "eager" and (
        kernels_of(program.module) or any(isinstance(op, prim.FusionOp) for op in program.module.walk())
    ):
        raise StepwellError("numerics='eager' comes too late for IR that is fused already; start from an earlier level")
    settled = [op for op in program.module.walk() if isinstance(op.parent_op(), prim.FusedOp) or _is_atomic_write(op)]
    scatters = [op for op in settled if isinstance(op, prim.ScatterOp) and not op.unique]
    atomics = [op for op in settled if isinstance(op, kernel.AtomicOp)]
    is_unordered = any(map(depends_on_order, scatters)) or any(dtype_of(op.value).is_float for op in atomics)
    if (options.is_deterministic and is_unordered) or (options.scatter != "auto" and (scatters or atomics)):
        option = "deterministic" if options.scatter == "auto" else "scatter"
        raise StepwellError(f"'{option}' comes too late for a scatter that is fused; start from an earlier level")


def _is_atomic_write(op: Operation) -> bool:
    return isinstance(op, kernel.AtomicOp) and not op.result.uses


def timer_for(device: torch.device | None) -> Timer | None:
    """A program that was traced on a CPU is tuned for this machine's GPU, which is where its kernels can run."""
    if not torch.cuda.is_available():
        return None
    return GpuTimer(usable_device(device if device is not None and device.type == "cuda" else "cuda"))


def _with_autotuning(passes: list[ModulePass], options: Options, device: torch.device | None) -> list[ModulePass]:
    if options.is_deterministic:
        remark(Autotune.name, "timing would decide the order of sums, so a deterministic program keeps the heuristics")
    elif (timer := timer_for(device)) is None:
        remark(Autotune.name, "there is no GPU to time kernels on, so schedules are chosen by heuristics")
    else:
        return _insert_before(passes, Tile, Autotune(timer))
    return passes


def _is_as_imported(module: ModuleOp) -> bool:
    ops = main_of(module).body.block.ops
    return all(op.dialect_name() in ("aten", "func") or isinstance(op, host.GuardOp) for op in ops)


def _return_sizes_of_outputs(module: ModuleOp) -> None:
    """Where an output is a data-dependent size that no result shows, `@main` also returns the value that shows it."""
    main = main_of(module)
    block, end = main.body.block, terminator(main.body.block)
    shown = free_symbols(*(size for type_ in block.arg_types for size in sizes_in(type_)))
    shown |= {size for type_ in end.operand_types for size in sizes_in(type_)}
    missing = free_symbols(*leaves(signature_of(module).outputs)) - shown
    for value in (result for op in block.ops for result in op.results) if missing else ():
        if revealed := missing & free_symbols(*sizes_in(value.type)):
            missing -= revealed
            end.operands = [*end.operands, value]
            main.update_function_type()


def _set_target(module: ModuleOp, device: torch.device | None, options: Options) -> None:
    """With no GPU to ask, a target in the text stands, so that a dump continues to the same kernels."""
    written = top_level(module, host.TargetOp)
    target = written[0].clone() if written else host.TargetOp.make(processors=DEFAULT_PROCESSORS, backend="auto")
    if device is not None and device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        target.processors, target.memory = card.multi_processor_count, card.total_memory
        target.capability = architecture_of(device)
    elif not written and cutedsl_version() and torch.cuda.is_available():  # which is where its kernels can run
        target.capability = architecture_of(usable_device("cuda"))
    target.capability = options.arch or target.capability
    if options.backend != "auto":
        target.backend = options.backend
    if target.backend == "cutedsl":
        require_cutedsl()
    if cutedsl_version() is None or target.capability < OLDEST_ARCHITECTURE:
        if target.backend == "cutedsl":
            remark("target", f"CuteDSL needs sm_{OLDEST_ARCHITECTURE} or later, so all kernels go to Triton")
        target.backend = "triton"
    for op in written:
        erase(op)
    first = module.ops.first
    assert first is not None
    module.body.block.insert_op_before(target, first)


def _lower(
    module: ModuleOp, passes: list[ModulePass], report: Report, after_pass: AfterPass | None, sampler: ScatterSampler
) -> Level | None:
    """Runs the passes, and returns the module as it was before `outline`, unless it held built kernels by then."""
    context = make_context()
    cut = next((position for position, step in enumerate(passes) if step.name == "outline"), 0)
    report.timings |= run_pipeline(module, sampler.among(passes[:cut]), context, after_pass)
    tensor_level = None if top_level(module, kernel.FuncOp) else Level(module.clone())
    for name, seconds in run_pipeline(module, passes[cut:], context, after_pass).items():
        report.timings[name] = report.timings.get(name, 0.0) + seconds
    return tensor_level


def _fallbacks(module: ModuleOp, strict: bool) -> list[str]:
    calls: list[CallOp] = [
        op
        for op in main_of(module).walk()
        if isinstance(op, AtenCallOp) or (isinstance(op, prim.PrimCallOp) and not op.library)
    ]
    if strict and calls:
        raise StepwellError(
            f"{calls[0].callee} has no lowering, and strict=True forbids a fallback", source_of(calls[0])
        )
    return list(dict.fromkeys(op.callee for op in calls))


def _emit_kernels(module: ModuleOp) -> dict[str, Kernel]:
    kernels = {}
    for name, op in kernels_of(module).items():
        if not isinstance(op, kernel.FuncOp):
            raise StepwellError(f"the pipeline ended before it tiled the kernel @{name}", source_of(op))
        kernels[name] = Kernel(**emit_kernel(op))
    return kernels


@contextmanager
def _timed(report: Report, step: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    report.timings[step] = time.perf_counter() - start
