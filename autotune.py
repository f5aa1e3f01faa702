"""The `autotune` pass. It joins the passes, which know what may be tried, to the runtime, which can time it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from .dialects import host, kernel, prim
from .dialects.program import launches_of, main_of, processors_of, ranges_of, target_of, top_level
from .ir.errors import StepwellError
from .ir.layout import span
from .ir.op import source_of
from .ir.remarks import remark
from .ir.symbolic import Size, free_symbols, substitute
from .ir.types import sizes_in, type_of
from .lowering.candidates import Candidate, candidates_for, launching_alone
from .lowering.cutedsl.distribute import Distribute
from .lowering.emit import emit_kernel
from .lowering.prologues.packed import PackConversions
from .lowering.tile import Tile
from .runtime.report import Kernel
from .runtime.tuning import Buffer, Timer, Trial, read_times, times_entry, write_times

_LEAST_GAIN = 0.02  # a smaller one may be noise, and the heuristic also allows for sizes that were not timed


@dataclass
class _Contest:
    """A kernel's candidates, its own schedule first, with their times in microseconds once those are known."""

    kernel: prim.KernelOp
    candidates: list[Candidate]
    entry: Path
    times: list[float] | None
    trials: dict[Candidate, Trial]  # those that remain to be timed

    @property
    def names(self) -> list[str]:
        return list(map(str, self.candidates))


@dataclass(frozen=True)
class Autotune(ModulePass):
    """Gives each scheduled kernel the fastest of a few schedules, timed at the sizes of the example inputs."""

    name = "autotune"

    timer: Timer

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        contests = list(self._contests(ctx, op))
        trials = [trial for contest in contests for trial in contest.trials.values()]
        measured = iter(self.timer.measure(trials) if trials else ())  # all at once, so that all build in parallel
        for contest in contests:
            times = contest.times
            if times is None:
                times = [next(measured) if item in contest.trials else math.inf for item in contest.candidates]
                if math.isfinite(times[0]):
                    write_times(contest.entry, contest.names, times)
            self._decide(contest, times)

    def _contests(self, ctx: Context, module: ModuleOp) -> Iterator[_Contest]:
        ranges, launches, processors = ranges_of(module), launches_of(module), processors_of(module)
        symbols, hints = [target_of(module), *top_level(module, host.SymbolOp)], _hints_of_inputs(module)
        for op in top_level(module, prim.KernelOp):
            launch = next((item for item in launches.get(op.sym_name, []) if _may_run(item, hints)), None)
            if launch is None or op.strategy is None:
                self._keep(op, "the example sizes do not launch it")
                continue
            if any(isinstance(inner, prim.ScatterOp | prim.SortOp) for inner in op.block.ops):
                self._keep(op, "its time depends on indices, which a trial does not have")
                continue
            candidates = candidates_for(op, ranges, processors)
            if (own := _trial(ctx, launching_alone(op, launch, candidates[0], symbols), hints)) is None:
                self._keep(op, "its sizes depend on the data, or no example shows them")
                continue
            names = list(map(str, candidates))
            entry = times_entry(own, names, self.timer.card)
            contest = _Contest(op, candidates, entry, read_times(entry, names), {})
            if contest.times is None:
                contest.trials[candidates[0]] = own
                for candidate in candidates[1:]:
                    with suppress(StepwellError):  # `tile` refuses a schedule that does not suit the kernel
                        if trial := _trial(ctx, launching_alone(op, launch, candidate, symbols), hints):
                            contest.trials[candidate] = trial
            yield contest

    def _keep(self, op: prim.KernelOp, reason: str) -> None:
        remark(self.name, f"{op.sym_name} keeps its schedule: {reason}", source_of(op))

    def _decide(self, contest: _Contest, times: list[float]) -> None:
        if not math.isfinite(times[0]):
            return self._keep(contest.kernel, "it could not be timed")
        best = times.index(min(times)) if min(times) < times[0] * (1 - _LEAST_GAIN) else 0
        contest.candidates[best].write_to(contest.kernel)
        texts = [f"{time:.1f} µs" if math.isfinite(time) else "failed" for time in times]
        listed = "; ".join(f"{name}: {text}" for name, text in zip(contest.names, texts))
        origin = "timed" if contest.times is None else "cached"
        message = f"{contest.kernel.sym_name} is {contest.names[best]} ({origin} on {self.timer.card}: {listed})"
        remark(self.name, message, source_of(contest.kernel))


def _hints_of_inputs(module: ModuleOp) -> dict[Size, int]:
    """The sizes that are safe to launch with. A guess at any other might send a kernel outside its buffers."""
    block = main_of(module).body.block
    shown = free_symbols(*(size for type_ in block.arg_types for size in sizes_in(type_)))
    hints = {symbol: declared.hint for symbol, declared in ranges_of(module).sizes if symbol in shown}
    guards = (op for op in block.ops if isinstance(op, host.GuardOp))
    return {} if any(substitute(guard.condition, hints) is False for guard in guards) else hints


def _may_run(launch: host.LaunchOp, hints: dict[Size, int]) -> bool:
    parent = launch.parent_op()
    return not isinstance(parent, host.WhenOp) or substitute(parent.condition, hints) is not False


def _trial(ctx: Context, module: ModuleOp, hints: dict[Size, int]) -> Trial | None:
    """Lowers a program of one launch. None if it needs a size that `hints` lacks."""
    Tile().apply(ctx, module)
    PackConversions().apply(ctx, module)
    Distribute().apply(ctx, module)
    (function,) = top_level(module, kernel.FuncOp)
    (launch,) = launches_of(module)[function.sym_name]
    types = list(map(type_of, launch.buffers))
    spans = [span(type_.shape, type_.strides) for type_ in types]
    if not free_symbols(launch.grid, *launch.sizes, *spans) <= hints.keys():
        return None
    zeroed = [isinstance(value.owner, host.AllocOp) and value.owner.zeroed for value in launch.buffers]
    buffers = [
        Buffer(type_.dtype.torch_name, substitute(elements, hints), is_zeroed)
        for type_, elements, is_zeroed in zip(types, spans, zeroed)
    ]
    sizes = [substitute(size, hints) for size in launch.sizes]
    return Trial(Kernel(**emit_kernel(function)), substitute(launch.grid, hints), buffers, sizes)
