"""Schedules for kernels that neither reduce nor scan."""

from ...ir.ranges import exact_quotient
from ...ir.symbolic import FloorDiv, Mod, Size, is_symbolic, plain
from ..accesses import ROW, Access
from ..heuristics import next_power_of_two
from .choice import Choice, Workload, clamp, warps_for


def choose_map(work: Workload) -> Choice:
    ranges = work.ranges
    for access in work.main:
        for width in _widths(work, [access]) if abs(access.step(ranges, ROW)) > 1 else ():
            if work.is_contiguous(access, ROW, ranges.hint(width)):
                return _grid(work, width, 64, 4096, "an operand is transposed, so tiles are square")
    # Dividing by a size that is not a constant is slow, and two axes need no division.
    for width in _widths(work, work.accesses):
        if is_symbolic(width) and ranges.hint(width) >= 32:
            return _grid(work, width, 1024, 1024, "an operand is broadcast along a size that varies")
    narrowest = min((access.type.dtype.itemsize for access in work.main), default=4)
    tile = clamp(next_power_of_two(work.rows // (2 * work.processors)), 256, 2048 if narrowest <= 2 else 1024)
    if not is_symbolic(work.kernel.rows):
        tile = min(tile, max(next_power_of_two(work.rows), 32))
    return Choice("flat", (tile, 1), min(warps_for(tile, 2), 4), "no reduction or scan")


def _widths(work: Workload, accesses: list[Access]) -> list[Size]:
    """The row widths at which offsets wrap around, the narrowest first."""
    parts = [part for access in accesses if is_symbolic(access.offset) for part in access.offset.atoms(FloorDiv, Mod)]
    found = {plain(part.args[1]) for part in parts if part.args[0] == ROW}
    widths = [width for width in found if exact_quotient(work.kernel.rows, width) is not None]
    return sorted(widths, key=lambda width: (work.ranges.hint(width), str(width)))


def _grid(work: Workload, width: Size, widest: int, elements: int, reason: str) -> Choice:
    likely_width = max(work.ranges.hint(width), 1)
    height = next_power_of_two(work.rows // likely_width)
    columns = min(next_power_of_two(likely_width), max(widest, elements // height))
    rows = clamp(elements // columns, 1, height)
    warps = warps_for(rows * columns, 8 if elements <= 1024 else 16)
    return Choice("grid", (rows, columns), warps, reason, {"width": width})
