"""The `schedule` pass: a strategy, a tile and a number of warps for each kernel."""

import math
from dataclasses import dataclass, field
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass

from ..dialects import host, prim
from ..dialects.program import kernels_of, launches_of, processors_of, ranges_of, top_level
from ..ir.builder import Builder, erase
from ..ir.op import source_of
from ..ir.ranges import Ranges, exact_quotient
from ..ir.remarks import remark
from ..ir.symbolic import Condition, FloorDiv, Mod, Size, compare, is_symbolic, plain
from ..ir.types import dtype_of
from . import heuristics
from .accesses import ALONG, ROW, Access, accesses_of
from .heuristics import next_power_of_two
from .outline import unused_name


@dataclass(frozen=True)
class Choice:
    """A schedule, the reason for it, and the sizes for which it is taken."""

    strategy: str
    tile: tuple[int, int]
    warps: int
    reason: str
    when: Condition = True
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Schedule(ModulePass):
    """Picks a schedule for each kernel that has none. Where sizes vary, it may pick several for the host to choose from."""

    name = "schedule"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        ranges, launches, taken = ranges_of(op), launches_of(op), set(kernels_of(op))
        for kernel in top_level(op, prim.KernelOp):
            if kernel.strategy is not None:
                continue
            choices = _Scheduler(kernel, ranges, processors_of(op)).choose()
            variants = [kernel, *(Builder.before(kernel).add(kernel.clone()) for _ in choices[1:])]
            for variant, choice in zip(variants, choices):
                if variant is not kernel:
                    variant.sym_name = unused_name(f"{kernel.sym_name}_{choice.strategy}", taken)
                    taken.add(variant.sym_name)
                settings = {"strategy": choice.strategy, "tile": list(choice.tile), "warps": choice.warps}
                for key, value in (settings | choice.extras).items():
                    variant.set(key, value)
                remark(self.name, f"{variant.sym_name} is {choice.strategy}: {choice.reason}", source_of(kernel))
            for launch in launches.get(kernel.sym_name, []) if len(choices) > 1 else ():
                for variant, choice in zip(variants, choices):
                    branch = launch.clone()
                    branch.kernel = variant.sym_name
                    Builder.before(launch).add(host.WhenOp.make([], [], [Block([branch])], condition=choice.when))
                erase(launch)


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def _warps_for(elements: int, per_thread: int) -> int:
    return _clamp(elements // (32 * per_thread), 1, 16)


class _Scheduler:
    def __init__(self, kernel: prim.KernelOp, ranges: Ranges, processors: int) -> None:
        self.kernel, self.ranges, self.processors = kernel, ranges, processors
        self.accesses = accesses_of(kernel, ranges)
        self.rows, self.length = max(ranges.hint(kernel.rows), 1), max(ranges.hint(kernel.length or 1), 1)
        largest = max((access.bytes(ranges) for access in self.accesses), default=0)
        self.main = [access for access in self.accesses if 8 * access.bytes(ranges) >= largest]
        self.sweeps = [op for op in kernel.block.ops if isinstance(op, prim.SweepOp)]
        self.scans = [op for op in self.sweeps if isinstance(op, prim.ScanOp)]

    def choose(self) -> list[Choice]:
        return self._choose_sweep() if self.kernel.length is not None else [self._choose_map()]

    def _moves_by_one(self, access: Access, variable: Size, by: int = 1) -> bool:
        return abs(access.step(self.ranges, variable, by)) == 1

    def _choose_map(self) -> Choice:
        for access in self.main:
            if abs(access.step(self.ranges, ROW)) > 1:
                for width in self._widths([access]):
                    if self._moves_by_one(access, ROW, self.ranges.hint(width)):
                        return self._grid(width, 64, 4096, "an operand is transposed, so tiles are square")
        # Dividing by a size that is not a constant is slow, and two axes need no division.
        for width in self._widths(self.accesses):
            if is_symbolic(width) and self.ranges.hint(width) >= 32:
                return self._grid(width, 1024, 1024, "an operand is broadcast along a size that varies")
        narrowest = min((access.type.dtype.itemsize for access in self.main), default=4)
        full = 2048 if narrowest <= 2 else 1024
        tile = _clamp(next_power_of_two(self.rows // (2 * self.processors)), 256, full)
        tile = min(tile, max(next_power_of_two(self.rows), 32)) if isinstance(self.kernel.rows, int) else tile
        return Choice("flat", (tile, 1), min(_warps_for(tile, 2), 4), "no reduction or scan")

    def _widths(self, accesses: list[Access]) -> list[Size]:
        """The row widths at which offsets wrap around, the narrowest first."""
        offsets = [access.offset for access in accesses if is_symbolic(access.offset)]
        found = {
            plain(part.args[1]) for offset in offsets for part in offset.atoms(FloorDiv, Mod) if part.args[0] == ROW
        }
        widths = [width for width in found if exact_quotient(self.kernel.rows, width) is not None]
        return sorted(widths, key=lambda width: (self.ranges.hint(width), str(width)))

    def _grid(self, width: Size, widest: int, elements: int, reason: str) -> Choice:
        height = next_power_of_two(self.rows // max(self.ranges.hint(width), 1))
        columns = min(next_power_of_two(self.ranges.hint(width)), max(widest, elements // height))
        rows = _clamp(elements // columns, 1, height)
        return Choice(
            "grid",
            (rows, columns),
            _warps_for(rows * columns, 8 if elements <= 1024 else 16),
            reason,
            True,
            {"width": width},
        )

    def _choose_sweep(self) -> list[Choice]:
        def contiguous_bytes(variable: Size) -> int:
            return sum(item.bytes(self.ranges) for item in self.main if self._moves_by_one(item, variable))

        is_inner = self.rows == 1 or contiguous_bytes(ALONG) >= contiguous_bytes(ROW)
        longest = self._scan_tile() if self.scans else heuristics.LONGEST_BLOCK_ROW
        longest = longest if is_inner else heuristics.LONGEST_BLOCK_COLUMN
        least, most = self.ranges.bounds(self.kernel.length)
        held = (
            next_power_of_two(int(most))
            if most <= longest and most <= 4 * self.length
            else next_power_of_two(self.length)
        )
        held = max(held, 2) if held <= longest else min(longest, 2048)
        choices = []
        if least <= held:
            choices.append(self._block(held, is_inner, compare("le", self.kernel.length, held)))
        if most > held:
            choices += self._long_rows(is_inner, compare("gt", self.kernel.length, held))
        return choices

    def _rows_per_tile(self, wanted: int, is_inner: bool) -> int:
        """Up to `wanted` rows, but few enough to leave a block for every processor, if coalescing allows."""
        spread = next_power_of_two(math.ceil(self.rows / (2 * self.processors)))
        return _clamp(min(wanted, max(spread, 1 if is_inner else 16)), 1, next_power_of_two(self.rows))

    def _block(self, length: int, is_inner: bool, when: Condition) -> Choice:
        rows = self._rows_per_tile((2048 if is_inner else 4096) // length, is_inner)
        is_scarce = self.rows < 2 * self.processors * rows
        warps = _warps_for(rows * length, 8 if is_scarce else 32 if self.scans else 16)
        return Choice("block", (rows, length), warps, f"rows of up to {length} fit in one block", when)

    def _scan_tile(self) -> int:
        """The most elements whose running values fit in the registers of four warps, with room for several blocks."""
        carried = sum(max(dtype_of(value).itemsize, 4) for scan in self.scans for value in scan.inputs)
        return max(heuristics.LONGEST_BLOCK_SCAN * 4 // next_power_of_two(carried), 1024)

    def _long_rows(self, is_inner: bool, when: Condition) -> list[Choice]:
        rows = 1 if is_inner else self._rows_per_tile(heuristics.COLUMNS_PER_BLOCK * (1 if self.scans else 2), False)
        carried = sum(len(sweep.inputs) for sweep in self.sweeps)
        elements = 2048 if self.scans or carried > 2 or self.length < 8192 else 4096
        length = max(elements // rows, 2)
        loop = ("loop", (rows, length), _warps_for(rows * length, 16), "a block walks along its rows")
        if len(self.scans) < len(self.sweeps):
            return [Choice(*loop, when)]
        enough = heuristics.rows_to_fill(self.processors, is_inner)
        fewest, most = self.ranges.bounds(self.kernel.rows)
        is_short = not heuristics.splits_scan(
            0, int(min(self.ranges.bounds(self.kernel.length)[1], 2**62)), self.processors, is_inner
        )
        if fewest >= enough or (is_short and not is_inner):
            return [Choice(*loop, when)]
        rows = 1 if is_inner else min(next_power_of_two(self.rows), heuristics.COLUMNS_PER_BLOCK)
        window = {"window": _clamp(512 // rows, 16, 128)}
        split = ("split", (rows, self._scan_tile() // rows), 4, "too few rows to fill the GPU, so blocks share each")
        if most < enough:
            return [Choice(*split, when, window)]
        few, many = compare("lt", self.kernel.rows, enough), compare("ge", self.kernel.rows, enough)
        return [Choice(*split, when & few, window), Choice(*loop, when & many)]
