"""Compiles a program and gathers what became of it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass

from ...compiler import Options, compile_program
from ...dialects import host, kernel, prim, scalar
from ...dialects.calls import CallOp
from ...dialects.program import launches_of, main_of, ranges_of, target_of, top_level
from ...ir.origins import marking_origins, origin_of, split_marks
from ...ir.ranges import Ranges
from ...ir.remarks import Remark
from ...ir.symbolic import is_symbolic, substitute, to_text
from ...ir.types import dtype_of
from ...lowering.emit import emit_kernel
from ...lowering.importer import Program
from ...lowering.launcher import emit_host
from ...runtime.report import Kernel
from .listings import NO_FILE, Line, Origin, SteadyNames, number_ops
from .work import NO_WORK, work_of, work_of_launch

JSON_FORMAT = 1
_STRUCTURE = ("prim.kernel", "prim.fusion", "prim.materialize", "kernel.func")  # which compute nothing


@dataclass
class KernelFacts:
    """Sizes and times are those of one launch."""

    name: str
    backend: str
    strategy: str
    schedule: dict[str, Any]
    launches: int  # in the text of `@main`, at the hinted sizes
    ops: list[str]
    sources: list[str]
    bytes_read: int
    bytes_written: int
    operations: int | None
    remarks: list[str]
    code: str
    time_ms: float | None = None
    floor_ms: float | None = None


@dataclass
class Step:
    """A launch or a call, as the host runs them."""

    kind: str  # "kernel", "library", "fallback", or "control" for a branch or loop whose bodies are compiled
    name: str
    source: str | None
    needs: list[int]  # the steps whose results it reads
    origins: list[int]


@dataclass
class Explanation:
    program: str
    arch: int
    kernels: list[KernelFacts]
    steps: list[Step]
    remarks: list[Remark]
    timings: dict[str, float]
    module: ModuleOp
    origins: dict[int, Origin]
    levels: list[tuple[str, list[Line]]] = field(default_factory=list)
    code: dict[str, list[Line]] = field(default_factory=dict)  # of each kernel, and under "" the host's
    timed_on: str | None = None

    def grouped(self, kind: str) -> list[dict[str, Any]]:
        """The remarks of a kind. A model's layers repeat them, so equal ones are counted."""
        counts = Counter((remark.source, remark.message) for remark in self.remarks if remark.kind == kind)
        return [{"source": source, "reason": reason, "count": count} for (source, reason), count in counts.items()]

    def calls(self, kind: str) -> list[dict[str, Any]]:
        counts = Counter((step.name, step.source) for step in self.steps if step.kind == kind)
        return [{"op": name, "source": source, "count": count} for (name, source), count in counts.items()]

    def fallbacks(self) -> list[dict[str, Any]]:
        reasons = {
            (remark.message.partition(" ")[0], remark.source): remark.message.partition(": ")[2]
            for remark in self.remarks
            if remark.kind == "fallback"
        }
        unknown = "it is inside another fallback, or the IR came with it"
        return [
            call | {"reason": reasons.get((call["op"], call["source"]), unknown)} for call in self.calls("fallback")
        ]

    def as_json(self) -> dict[str, Any]:
        return {
            "format": JSON_FORMAT,
            "program": self.program,
            "arch": f"sm_{self.arch}",
            "timed_on": self.timed_on,
            "kernels": list(map(asdict, self.kernels)),
            "unfused": self.grouped("unfused"),
            "fallbacks": self.fallbacks(),
            "library_calls": self.calls("library"),
            "steps": [{key: value for key, value in vars(step).items() if key != "origins"} for step in self.steps],
            "remarks": [{"pass": each.origin, "source": each.source, "message": each.message} for each in self.remarks],
            "seconds": self.timings,
        }


class _Import(ModulePass):
    """Does nothing, so that the hook after it sees the module that the first real pass gets."""

    name = "import"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        pass


class _FromImport(Options):
    def passes(self) -> list[ModulePass]:
        return [_Import(), *super().passes()]


class _Witness:
    """Keeps what later passes erase."""

    def __init__(self, origins: dict[int, Origin], keeps_text: bool) -> None:
        self.origins, self.keeps_text, self.names = origins, keeps_text, SteadyNames()
        self.levels: list[tuple[str, list[Line]]] = []
        self.untiled: dict[str, prim.KernelOp] = {}
        self.fused: dict[Attribute, list[int]] = {}  # by a fusion's location: a shared kernel knows only one layer
        self.called: set[int | None] = set()  # the ops that stay calls. Kernels only store operands for them.

    def after_pass(self, step: ModulePass, module: ModuleOp) -> None:
        ops = list(main_of(module).walk())
        calls = {origin_of(op): op.callee for op in ops if isinstance(op, prim.PrimCallOp)}
        self.called = {number for number, origin in self.origins.items() if calls.get(number) == origin.name}
        self.untiled.update({op.sym_name: op.clone() for op in top_level(module, prim.KernelOp)})
        self.fused.update({op.location: self.computed_in(op) for op in ops if isinstance(op, prim.FusionOp)})
        if self.keeps_text:
            self.levels.append((step.name, self.names.lines_of(module)))

    def computed_in(self, op: Operation) -> list[int]:
        found = {origin_of(inner) for inner in op.walk() if not _is_shared(inner)}
        return sorted(number for number in (found - self.called) or found if number in self.origins)


def _is_shared(op: Operation) -> bool:
    """Equal constants and widenings are merged across the program, so their origins tell nothing."""
    widens = isinstance(op, scalar.CastOp) and dtype_of(op.source).math_type is dtype_of(op.result)
    return widens or isinstance(op, scalar.ConstantOp)


def explain(name: str, program: Program, options: Options, device: torch.device, listings: bool) -> Explanation:
    """With `listings`, it also keeps the text of every level."""
    program = replace(program, module=program.module.clone())
    witness = _Witness(number_ops(program.module), listings)
    executable = compile_program(program, _FromImport(**vars(options)), device=device, after_pass=witness.after_pass)
    module, report = executable.compiled.final.module, executable.report
    del report.timings[_Import.name]
    remarks = [replace(each, source=None) if NO_FILE in str(each.source) else each for each in report.remarks]
    ranges, launches, functions = ranges_of(module), launches_of(module), top_level(module, kernel.FuncOp)
    kernels = [
        _describe(op, executable.compiled.kernels[op.sym_name], launches.get(op.sym_name, []), ranges, witness)
        for op in functions
    ]
    for facts in kernels:
        facts.remarks = [each.message for each in remarks if each.message.startswith(f"{facts.name} ")]
    arch, steps = target_of(module).capability, _steps(module, ranges, witness)
    remarks += _around_templates(steps, kernels)
    found = Explanation(name, arch, kernels, steps, remarks, report.timings, module, witness.origins, witness.levels)
    if listings:
        with marking_origins():
            found.code = {op.sym_name: split_marks(emit_kernel(op)["source"]) for op in functions}
            found.code[""] = split_marks(emit_host(module))
    return found


def _describe(
    function: kernel.FuncOp, emitted: Kernel, launches: list[host.LaunchOp], ranges: Ranges, witness: _Witness
) -> KernelFacts:
    untiled = witness.untiled.get(function.sym_name)
    fused = [witness.origins[number] for number in witness.computed_in(untiled or function)]
    work = work_of(untiled, ranges) if untiled else work_of_launch(launches[0], ranges) if launches else NO_WORK
    settings = (untiled or function).settings() | {"warps": function.warps}
    schedule = {key: to_text(value) if is_symbolic(value) else value for key, value in settings.items()}
    return KernelFacts(
        name=function.sym_name,
        backend=emitted.backend,
        strategy=emitted.strategy,
        schedule={key: value for key, value in schedule.items() if key not in ("sym_name", "strategy", "backend")},
        launches=sum(_runs_at_hints(launch, ranges) for launch in launches),
        ops=[origin.name for origin in fused if origin.name not in _STRUCTURE],
        sources=list(dict.fromkeys(origin.source for origin in fused if origin.source)),
        **asdict(work),
        remarks=[],
        code=emitted.source,
    )


def _runs_at_hints(op: Operation, ranges: Ranges) -> bool:
    parent, hints = op.parent_op(), {symbol: declared.hint for symbol, declared in ranges.sizes}
    return not isinstance(parent, host.WhenOp) or substitute(parent.condition, hints) is not False


def _kind_of(call: CallOp) -> str:
    if not getattr(call, "library", False):
        return "fallback"
    return "control" if call.callee in ("higher_order.cond", "higher_order.while_loop") else "library"


def _around_templates(steps: list[Step], kernels: list[KernelFacts]) -> Iterator[Remark]:
    """`fuse` leaves templates alone, and so has nothing to say of them."""
    templates = {facts.name for facts in kernels if facts.strategy == "template"}
    for step in steps:
        for maker in (steps[need] for need in step.needs):
            if step.kind == maker.kind == "kernel" and templates & {step.name, maker.name}:
                message = f"what {maker.name} stores, {step.name} reads back: only its hooks fuse into a template"
                yield Remark("explain", message, step.source, "unfused")


def _steps(module: ModuleOp, ranges: Ranges, witness: _Witness) -> list[Step]:
    steps: list[Step] = []
    makers: dict[SSAValue, list[int]] = {}
    for op in main_of(module).walk():
        needs = sorted({step for operand in op.operands for step in makers.get(operand, ())})
        origins = witness.computed_in(op)
        if isinstance(op, host.LaunchOp) and _runs_at_hints(op, ranges):
            kind, name, made = "kernel", op.kernel, op.buffers[len(op.buffers) - op.outputs :]
            origins = witness.fused.get(op.location, origins)
        elif isinstance(op, CallOp):
            kind, name, made = _kind_of(op), op.callee, op.results
        else:
            makers.update({result: needs for result in op.results})
            continue
        makers.update({value: [len(steps)] for value in made})
        own = witness.origins.get(origin_of(op) or 0)
        steps.append(Step(kind, name, own and own.source, needs, origins))
    return steps
