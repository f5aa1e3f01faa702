"""Schedules for the kernels that the scatter strategies give rise to."""

import math

from xdsl.ir import Block, Operation

from ...dialects import prim
from ...ir.ranges import exact_quotient
from ...ir.symbolic import Size, free_symbols, product
from ...ir.types import shape_of, type_of
from ..accesses import ALONG, ROW
from ..heuristics import BANKS, NARROWEST_SERIAL, SERIAL_COLUMNS, bins_held, bytes_for_bins, next_power_of_two, padded
from ..scatter.writes import columns_of
from .choice import Choice, Workload, clamp, warps_for

_FEWEST_STEPS, _MOST_STEPS = 8, 32  # of a serial scan, whose loads are in flight together
_BYTES_IN_FLIGHT = 1024  # for each thread; more would spill registers
_THREAD_COLUMNS = SERIAL_COLUMNS // 32
_LONGEST_SERIAL = 1024


def choose_for_scatter(work: Workload) -> Choice | None:
    """None leaves the kernel to the general schedules."""
    ops = list(work.kernel.block.ops)
    scatters = [op for op in ops if isinstance(op, prim.ScatterOp)]
    if any(isinstance(op, prim.SortOp) for op in ops):
        return Choice("block", (1, work.length), warps_for(work.length, 32), "a block sorts a row")
    if not scatters:
        return None
    if work.kernel.length is not None:
        return _serial(work, [op for op in ops if isinstance(op, prim.SweepOp)])
    binned = next((op for op in scatters if op.strategy == "bins"), None)
    return binned and _bins(work, binned)


def _serial(work: Workload, sweeps: list[prim.SweepOp]) -> Choice | None:
    length, scans = work.kernel.length, [op for op in sweeps if isinstance(op, prim.ScanOp)]
    is_short = isinstance(length, int) and length <= _LONGEST_SERIAL and length % _FEWEST_STEPS == 0
    if not is_short or not scans or scans != sweeps or any(op.reverse or not op.identity for op in scans):
        return None
    width = product(shape_of(scans[0].inputs[0])[scans[0].dim + 1 :])
    if work.ranges.hint(width) < NARROWEST_SERIAL or exact_quotient(work.kernel.rows, width) is None:
        return None
    warps = 2 if work.ranges.hint(width) % (2 * SERIAL_COLUMNS) == 0 else 1
    return Choice(
        "serial",
        (warps * SERIAL_COLUMNS, math.gcd(length, _steps_in_flight(work))),
        warps,
        "a thread combines the runs of its own columns",
        {"width": width},
    )


def _steps_in_flight(work: Workload) -> int:
    """A load whose place comes from another waits a second trip to memory, which twice the steps make up for."""
    trips: dict[Operation | Block, int] = {}
    for op in work.kernel.block.ops:
        trips[op] = max((trips.get(value.owner, 0) for value in op.operands), default=0) + isinstance(op, prim.GatherOp)
    loads = [access for access in work.accesses if not access.is_store]
    rows = [access.type for access in loads if work.is_contiguous(access, ROW)]
    # Keys, places and weights. Neighbouring steps share their loads of the keys.
    numbers = {(each.type, ALONG in free_symbols(each.offset)) for each in loads if not work.is_contiguous(each, ROW)}
    held = [*rows * _THREAD_COLUMNS, *(type_ for type_, _ in numbers)]
    room = _BYTES_IN_FLIGHT // next_power_of_two(sum(type_.dtype.itemsize for type_ in held) or 1)
    return clamp(min(_FEWEST_STEPS << max(trips.values()), room), _FEWEST_STEPS, _MOST_STEPS)


def _bins(work: Workload, scatter: prim.ScatterOp) -> Choice:
    target, width = type_of(scatter.result), _row_width(work, scatter)
    room = bytes_for_bins(capability := work.target.capability)
    one_copy = padded(bins_held(work.ranges, target, 1, capability)) * target.dtype.itemsize
    # Copies keep threads from waiting for each other, but two blocks on a processor hide more of memory's latency.
    copies = clamp(next_power_of_two(room // (2 * one_copy) + 1) // 2, 1, BANKS)
    resident = clamp(room // (copies * one_copy), 1, 2)
    warps = min(32 // resident, warps_for(next_power_of_two(work.rows // work.processors), 4) * 2)
    elements = 32 * warps * 8
    columns = 1 if width is None else min(next_power_of_two(work.ranges.hint(width)), elements)
    extras = {
        "width": width,
        "copies": copies,
        "blocks": resident * work.processors,
        "prefetch": int(resident == 1),
        "registers": 64,
    }
    return Choice("bins", (elements // columns, columns), warps, "its writes meet in shared memory first", extras)


def _row_width(work: Workload, scatter: prim.ScatterOp) -> Size | None:
    """The length of the scatter's rows, where those are worth an axis of the tile."""
    shape = shape_of(scatter.source)
    width = product(shape[len(shape) - len(columns_of(scatter)) :])
    return width if scatter.order is None and work.ranges.hint(width) >= NARROWEST_SERIAL else None
