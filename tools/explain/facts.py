"""Compiles a program and gathers what became of it."""

from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ...compiler import Options, compile_program
from ...dialects import host, kernel, prim
from ...dialects.calls import CallOp
from ...dialects.program import launches_of, main_of, ranges_of, target_of, top_level
from ...ir.origins import marking_origins, origin_of, split_marks
from ...ir.ranges import Ranges
from ...ir.remarks import Remark
from ...ir.symbolic import is_symbolic, substitute, to_text
from ...lowering.emit import emit_kernel
from ...lowering.importer import Program
from ...lowering.launcher import emit_host
from ...runtime.report import Report
from .listings import NO_FILE, Line, Origin, SteadyNames, number_ops
from .work import Work, work_of, work_of_launch

JSON_FORMAT = 1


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

    kind: str  # "kernel", "library" or "fallback"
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
        unknown = "the IR came with this call"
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


def explain(name: str, program: Program, options: Options, device: torch.device, listings: bool) -> Explanation:
    """With `listings`, it also keeps the text of every level."""
    program = replace(program, module=program.module.clone())
    origins, names = number_ops(program.module), SteadyNames()
    levels: list[tuple[str, list[Line]]] = []
    untiled: dict[str, prim.KernelOp] = {}
    fused: dict[Any, list[int]] = {}  # by a fusion's location, since a shared kernel knows only its first layer

    def after_pass(step: ModulePass, module: ModuleOp) -> None:
        untiled.update({op.sym_name: op.clone() for op in top_level(module, prim.KernelOp)})
        fusions = (op for op in main_of(module).walk() if isinstance(op, prim.FusionOp))
        fused.update({fusion.location: _origins_in(fusion) for fusion in fusions})
        if listings:
            levels.append((step.name, names.lines_of(module)))

    executable = compile_program(program, _FromImport(**vars(options)), device=device, after_pass=after_pass)
    del executable.report.timings[_Import.name]
    module, report = executable.compiled.final.module, executable.report
    report.remarks = [
        replace(each, source=None) if (each.source or "").startswith(NO_FILE) else each for each in report.remarks
    ]
    ranges, launches = ranges_of(module), launches_of(module)
    kernels = [
        _describe(
            function,
            untiled.get(function.sym_name),
            launches.get(function.sym_name, []),
            ranges,
            origins,
            report,
            emitted.source,
        )
        for function, emitted in zip(top_level(module, kernel.FuncOp), report.kernels)
    ]
    steps = _steps(module, ranges, origins, fused)
    found = Explanation(
        name, target_of(module).capability, kernels, steps, report.remarks, report.timings, module, origins, levels
    )
    if listings:
        with marking_origins():
            found.code = {
                op.sym_name: split_marks(emit_kernel(op)["source"]) for op in top_level(module, kernel.FuncOp)
            }
            found.code[""] = split_marks(emit_host(module))
    return found


def _origins_in(op: Operation) -> list[int]:
    return sorted({origin for inner in op.walk() if (origin := origin_of(inner))})


def _describe(
    function: kernel.FuncOp,
    untiled: prim.KernelOp | None,
    launches: list[host.LaunchOp],
    ranges: Ranges,
    origins: dict[int, Origin],
    report: Report,
    code: str,
) -> KernelFacts:
    name = function.sym_name
    fused = [origins[number] for number in _origins_in(untiled or function) if number in origins]
    work = (
        work_of(untiled, ranges) if untiled else work_of_launch(launches[0], ranges) if launches else Work(0, 0, None)
    )
    settings = (untiled or function).settings() | {"warps": function.warps}
    return KernelFacts(
        name,
        function.backend,
        function.strategy,
        {
            key: to_text(value) if is_symbolic(value) else value
            for key, value in settings.items()
            if key not in ("sym_name", "strategy", "backend")
        },
        sum(_runs_at_hints(launch, ranges) for launch in launches),
        [origin.name for origin in fused],
        list(dict.fromkeys(origin.source for origin in fused if origin.source)),
        **asdict(work),
        remarks=[remark.message for remark in report.remarks if remark.message.startswith(f"{name} ")],
        code=code,
    )


def _runs_at_hints(op: Operation, ranges: Ranges) -> bool:
    parent, hints = op.parent_op(), {symbol: declared.hint for symbol, declared in ranges.sizes}
    return not isinstance(parent, host.WhenOp) or substitute(parent.condition, hints) is not False


def _steps(module: ModuleOp, ranges: Ranges, origins: dict[int, Origin], fused: dict[Any, list[int]]) -> list[Step]:
    steps: list[Step] = []
    makers: dict[SSAValue, list[int]] = {}
    for op in main_of(module).walk():
        needs = sorted({step for operand in op.operands for step in makers.get(operand, ())})
        if isinstance(op, host.LaunchOp) and _runs_at_hints(op, ranges):
            kind, name, made = "kernel", op.kernel, op.buffers[len(op.buffers) - op.outputs :]
            own = fused.get(op.location)
        elif isinstance(op, CallOp):
            kind, name, made = "library" if getattr(op, "library", False) else "fallback", op.callee, op.results
            own = None
        else:
            makers.update(dict.fromkeys(op.results, needs))
            continue
        makers.update(dict.fromkeys(made, [len(steps)]))
        origin = origins.get(origin_of(op) or 0)
        steps.append(Step(kind, name, origin and origin.source, needs, own or _origins_in(op)))
    return steps
