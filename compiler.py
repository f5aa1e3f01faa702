"""The driver: program -> pipeline -> executable."""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from .autotune import Autotune
from .dialects import host, kernel, prim
from .dialects.aten import AtenCallOp
from .dialects.calls import CallOp
from .dialects.program import DEFAULT_PROCESSORS, kernels_of, main_of, signature_of, target_of, top_level
from .dialects.text import make_context
from .example_inputs import device_of_examples, sample_of_examples, to_device
from .freeze import Freeze
from .ir.builder import erase, terminator
from .ir.errors import StepwellError
from .ir.garbage import without_full_collections
from .ir.literals import leaves
from .ir.op import source_of
from .ir.passes import AfterPass, Pipeline, resolve_pipeline, run_pipeline
from .ir.remarks import collect_remarks, remark
from .ir.symbolic import free_symbols
from .ir.types import dtype_of, sizes_in
from .lowering.emit import emit_kernel
from .lowering.fuse import Fuse
from .lowering.importer import Program, read_program
from .lowering.importer.mlir import blaming_edits
from .lowering.launcher import emit_host
from .lowering.matmul import ChooseMatmul
from .lowering.merge_products import MergeProducts
from .lowering.pipeline import PASSES
from .lowering.reproducer import saving_reproducer
from .lowering.scatter.choose import depends_on_order
from .lowering.tile import Tile
from .options import Backend, Numerics, Options, insert_before
from .profile_scatters import ProfileScatters, ScatterSampler
from .program_cache import entry_for, read_program_entry, write_program
from .runtime.cache import cache_folder
from .runtime.cutedsl import OLDEST_ARCHITECTURE, cutedsl_version, require_cutedsl
from .runtime.cutedsl.helper import start_helper
from .runtime.executable import Compiled, Engine, Executable, architecture_of, usable_device
from .runtime.levels import Level
from .runtime.parallel import prepare_to_build
from .runtime.progress import progress
from .runtime.report import Kernel, Report
from .runtime.tuning import GpuTimer, Timer


@without_full_collections()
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
    cuda_graphs: bool = True,
    freeze: bool = False,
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
        cuda_graphs: Whether calls that repeat are replayed as a CUDA graph, where that is safe and saves time.
        freeze: Whether weights are constants, which are then copied, and folded and repacked while compiling.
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
        cuda_graphs=cuda_graphs,
        freeze=freeze,
    )
    start = time.perf_counter()
    if torch.cuda.is_initialized():
        prepare_to_build()
    imported = read_program(program, example_inputs, dynamic_shapes)
    import_seconds = time.perf_counter() - start
    device = None if example_inputs is None else device_of_examples(imported)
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


@without_full_collections()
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
    report, weights = Report([], [], [], {}), dict(program.weights)
    module = program.module.clone()
    _return_sizes_of_outputs(module)
    is_as_imported = _is_as_imported(module)
    aten = Level(module.clone()) if is_as_imported and not options.freeze else None
    target = sample[1] if sample else device or device_of_examples(program)
    sampler = ScatterSampler(module, sample or sample_of_examples(program, target))

    with collect_remarks(report.remarks), blaming_edits(program):
        _set_target(module, target, options)
        entry = None
        if options.freeze:
            passes = _with_freezing(passes, weights, target)
        elif is_as_imported and after_pass is None:
            timer = timer_for(target) if options.autotune else None
            entry = entry_for(module, passes, options.strict, options.autotune, timer and timer.card)
        if options.autotune:
            passes = _with_autotuning(passes, options, target)
        compiled = _from_cache(entry, module, passes, report) if entry else None
        if compiled is None:
            if target is not None and target.type == "cuda" and _may_need_cutedsl(module):
                start_helper()
            tensor_level = _lower(module, passes, report, after_pass, sampler)
            report.fallbacks = _fallbacks(module, options.strict)
            with _timed(report, "emit"):
                kernels = _emit_kernels(module)
                compiled = Compiled(emit_host(module), kernels, Level(module), tensor_level, None)
            if entry and not sampler.lacked_data and ProfileScatters.name not in report.timings:  # which go by data
                write_program(entry, compiled.host_source, kernels, report)
    report.kernels = list(compiled.kernels.values())
    executable = Executable(
        dataclasses.replace(compiled, aten=aten),
        report,
        weights,
        owns_weights=owns_weights,
        engine=options.engine,
        cuda_graphs=options.cuda_graphs,
        device=device,
        example_inputs=program.example_inputs,
        rebuild_outputs=program.rebuild_outputs,
    )
    if sampler.lacked_data and not options.freeze:
        again = dataclasses.replace(program, module=program.module.clone())
        executable.recompile = lambda *sample: compile_program(again, options, sample=sample)
    return executable


def _may_need_cutedsl(module: ModuleOp) -> bool:
    backend, callees = target_of(module).backend, (op.callee for op in module.walk() if isinstance(op, CallOp))
    return backend == "cutedsl" or (backend == "auto" and any("attention" in callee for callee in callees))


def _with_freezing(
    passes: list[ModulePass], weights: dict[str, torch.Tensor], device: torch.device | None
) -> list[ModulePass]:
    device = device or next((tensor.device for tensor in weights.values()), torch.device("cpu"))
    passes = [MergeProducts(frozen=True) if step == MergeProducts() else step for step in passes]
    return insert_before(passes, ChooseMatmul | Fuse, Freeze(weights, device))


def _from_cache(entry: Path, module: ModuleOp, passes: list[ModulePass], report: Report) -> Compiled | None:
    """An entry holds no IR. Only interpreting and saving need that, and they run the passes after all."""
    with _timed(report, "cache"):
        if (cached := read_program_entry(entry)) is None:
            return None
    host_source, kernels, found = cached
    report.fallbacks, report.remarks[:] = found.fallbacks, found.remarks

    @cache
    def lowered() -> tuple[ModuleOp, ModuleOp]:
        final = module.clone()
        tensor_level = _lower(final, passes, Report([], [], [], {}), None, ScatterSampler(final, None))
        assert tensor_level is not None
        return final, tensor_level.module

    return Compiled(host_source, kernels, Level(lambda: lowered()[0]), Level(lambda: lowered()[1]), None)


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
    if options.freeze and not _is_as_imported(program.module):
        raise StepwellError("freeze=True comes too late for IR that is lowered already; start from the program")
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
        return insert_before(passes, Tile, Autotune(timer))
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
    elif not written and torch.cuda.is_available():  # which is where its kernels can run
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
    coming = (step.name for step in passes[1:])
    with progress("lowering", len(passes)) as advance:

        def after_each(step: ModulePass, module: ModuleOp) -> None:
            if not isinstance(step, ProfileScatters):
                advance(next(coming, ""))
            if after_pass:
                after_pass(step, module)

        report.timings |= run_pipeline(module, sampler.among(passes[:cut]), context, after_each)
        tensor_level = None if top_level(module, kernel.FuncOp) else Level(module.clone())
        for name, seconds in run_pipeline(module, passes[cut:], context, after_each).items():
            report.timings[name] = report.timings.get(name, 0.0) + seconds
    return tensor_level


def _fallbacks(module: ModuleOp, strict: bool) -> list[str]:
    calls: list[CallOp] = [
        op
        for op in main_of(module).walk()
        if (isinstance(op, AtenCallOp) and not _is_in_attention_gradient(op))
        or (isinstance(op, prim.PrimCallOp) and not op.library)
    ]
    if strict and calls:
        raise StepwellError(
            f"{calls[0].callee} has no lowering, and strict=True forbids a fallback", source_of(calls[0])
        )
    return list(dict.fromkeys(op.callee for op in calls))


def _is_in_attention_gradient(op: Operation) -> bool:
    """That library call runs the modifications of the scores itself."""
    return getattr(op.parent_op(), "callee", None) == "higher_order.flex_attention_backward"


def _emit_kernels(module: ModuleOp) -> dict[str, Kernel]:
    kernels = {}
    for name, op in kernels_of(module).items():
        if not isinstance(op, kernel.FuncOp):
            raise StepwellError(f"the pipeline ended before it tiled the kernel @{name}", source_of(op))
        kernels[name] = Kernel(**emit_kernel(op), target=target_of(module).capability)
    return kernels


@contextmanager
def _timed(report: Report, step: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    report.timings[step] = time.perf_counter() - start
