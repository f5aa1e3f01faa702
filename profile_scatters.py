"""The `profile-scatters` pass. It joins the passes, which choose by the keys, to the interpreter, which finds them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from .dialects import host, prim
from .dialects.program import main_of
from .ir.builder import erase, terminator
from .ir.errors import StepwellError
from .ir.op import source_of
from .ir.remarks import remark
from .ir.symbolic import free_symbols
from .ir.types import sizes_in
from .lowering.scatter import ChooseScatter, PartitionScatter
from .lowering.scatter.profile import CHUNKS, Profile, rows_per_region
from .lowering.scatter.writes import Writes, scatters_in
from .runtime.interpreter import interpret

_FEWEST_ELEMENTS = 2**16  # below this, a scatter is over in about the time of a launch, whatever its keys
_WINDOW = 16384  # about as many writes as run at the same time
_WINDOWS = 16


@dataclass(frozen=True)
class ProfileScatters(ModulePass):
    """Runs as much of the program as gives its scatters' keys, and writes their skew and order into the IR."""

    name = "profile-scatters"

    arguments: Sequence[Any]
    device: torch.device

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not (scatters := scatters_to_profile(op)):
            return
        probe = op.clone()
        keys = [writes.keys.value for writes in scatters_to_profile(probe)]
        _return_only(probe, keys)
        try:
            found = interpret(probe, self.arguments, self.device)
        except (StepwellError, RuntimeError) as error:  # the program's own run reports this, if it happens there too
            return remark(self.name, f"the indices could not be sampled: {error}", source_of(scatters[0].op))
        for writes, sample in zip(scatters, found):
            row_bytes = writes.ranges.hint(writes.width) * writes.dtype.itemsize
            writes.op.profile = profile_of(sample, row_bytes).as_setting() if len(sample) > 1 else None
        return None


@dataclass
class ScatterSampler:
    """Puts the pass into a running pipeline, if the program turns out to need it."""

    module: ModuleOp
    sample: tuple[Sequence[Any], torch.device] | None
    lacked_data: bool = False

    def among(self, passes: Iterable[ModulePass]) -> Iterator[ModulePass]:
        is_due = True
        for step in passes:
            if is_due and isinstance(step, ChooseScatter | PartitionScatter):
                is_due = False
                is_needed = not getattr(step, "deterministic", False) and bool(scatters_to_profile(self.module))
                self.lacked_data = is_needed and self.sample is None
                if is_needed and self.sample is not None:
                    yield ProfileScatters(*self.sample)
            yield step


def scatters_to_profile(module: ModuleOp) -> list[Writes]:
    """Those whose strategy depends on their keys, and whose keys can be found without a side effect."""
    block = main_of(module).body.block
    scatters = [
        writes
        for writes in scatters_in(module)
        if writes.op.parent is block
        and writes.op.combine in ("add", "max", "min")
        and (writes.op.strategy, writes.op.profile) == (None, None)
        and writes.ranges.hint(writes.source.numel) >= _FEWEST_ELEMENTS
    ]
    if not scatters:
        return []
    tainted = _after_effects(module)
    return [writes for writes in scatters if tainted.isdisjoint(writes.op.operands[2:])]


def _after_effects(module: ModuleOp) -> set[SSAValue]:
    """The values that depend on a call that is random, or must otherwise not run twice."""
    block, tainted, sizes = main_of(module).body.block, set(), set()
    known = free_symbols(*(size for type_ in block.arg_types for size in sizes_in(type_)))
    for op in block.ops:
        has_effect = isinstance(op, prim.PrimCallOp) and op.ordered and op.callee != "aten.item.default"
        used = _sizes_of(op)
        if has_effect or not tainted.isdisjoint(op.operands) or not sizes.isdisjoint(used):
            tainted.update(op.results)
            sizes |= used - known
        known |= used
    return tainted


def _sizes_of(op: Operation) -> set[Any]:
    return free_symbols(*(size for result in op.results for size in sizes_in(result.type)))


def _return_only(module: ModuleOp, values: list[SSAValue]) -> None:
    """Leaves what the values need, the calls that reveal sizes, and the guards."""
    main, tainted = main_of(module), _after_effects(module)
    end = terminator(main.body.block)
    end.operands = values
    main.update_function_type()
    for op in reversed(list(main.body.block.ops)[:-1]):
        reveals = isinstance(op, prim.PrimCallOp) and op.ordered and tainted.isdisjoint(op.results) and op.results
        if not any(result.uses for result in op.results) and not reveals and not isinstance(op, host.GuardOp):
            erase(op)


def profile_of(keys: torch.Tensor, row_bytes: int) -> Profile:
    count = len(keys)
    length = min(_WINDOW, count)
    starts = torch.linspace(0, count - length, min(_WINDOWS, count // length), dtype=torch.float64).long()
    windows = torch.stack([keys[start : start + length] for start in starts.tolist()]).cpu()
    shares = [_busiest(windows), _busiest(windows // rows_per_region(row_bytes)), _share_of_changes(windows)]
    chunks = [windows.unfold(1, min(chunk, length), min(chunk, length)).flatten(0, 1) for chunk in CHUNKS]
    distinct = [_share_of_changes(chunk.sort().values) for chunk in chunks] + [len(keys.unique()) / count]
    hottest, crowded, changes = map(_rounded, shares)
    return Profile(hottest, crowded, changes, list(map(_rounded, distinct)))


def _busiest(rows: torch.Tensor) -> float:
    return sum(int(row.unique(return_counts=True)[1].max()) for row in rows) / rows.numel()


def _share_of_changes(rows: torch.Tensor) -> float:
    return (int((rows[:, 1:] != rows[:, :-1]).sum()) + len(rows)) / rows.numel()


def _rounded(share: float) -> float:
    return float(f"{share:.3g}")
