"""The schedule for rows that one block would have to read twice."""

import math

from ...dialects import prim
from ...ir.hardware import FIRST_WITH_CLUSTERS, LARGEST_CLUSTER, WARP
from ...ir.ranges import linear_terms
from ..accesses import ALONG
from ..heuristics import LONGEST_BLOCK_ROW, VECTOR_BYTES, next_power_of_two
from .choice import Choice, Workload

# Some blocks of a processor load while others compute, so each takes only a part of its registers.
_HELD_BYTES = 128  # by each thread
_WARPS = (8, 4, 16, 2)  # in a block, the best first
_REGISTERS = 64
_LEAST_RAGGED_BYTES = 4  # for each position; a mask for each narrower lane costs more than a second read


def choose_cluster(work: Workload) -> tuple[Choice, int] | None:
    """The schedule and the longest row that it holds, or None where a cluster cannot be had, or would not pay."""
    ops, target = list(work.kernel.block.ops), work.target
    if target.backend == "triton" or target.capability < FIRST_WITH_CLUSTERS or work.length <= LONGEST_BLOCK_ROW:
        return None
    if any(isinstance(op, prim.ScanOp | prim.SortOp | prim.ScatterOp) for op in ops):
        return None
    along = [access for access in work.main if access.step(work.ranges, ALONG)]
    if not any(access.is_store for access in along) or (shift := _room_to_shift(work)) is None:
        return None
    held = next_power_of_two(max(sum(access.type.dtype.itemsize for access in along if not access.is_store), 2))
    if held < _LEAST_RAGGED_BYTES and (shift or not work.ranges.is_multiple(work.kernel.length, VECTOR_BYTES // held)):
        return None
    per_warp, length = WARP * _HELD_BYTES // held, work.length + shift
    fitting = [(warps, math.ceil(length / (warps * per_warp))) for warps in _WARPS if per_warp]
    fitting = [(warps, blocks) for warps, blocks in fitting if 1 < blocks <= LARGEST_CLUSTER]
    if not fitting:
        return None
    warps, blocks = min(fitting, key=math.prod)  # a lane past the end of the row costs as much as any other
    reason = f"{blocks} blocks hold each row together, so that it is read once"
    extras = {"cluster": blocks, "registers": _REGISTERS}
    return Choice("cluster", (1, warps * per_warp), warps, reason, extras), blocks * warps * per_warp - shift


def _room_to_shift(work: Workload) -> int | None:
    """Tiles start a little before rows that are not aligned. None if no one shift gives vectors to all accesses."""
    rows = [access for access in work.accesses if linear_terms(access.offset).get(ALONG) == 1]
    if not rows or any(access.step(work.ranges, ALONG) and access not in rows for access in work.main):
        return None
    vector = VECTOR_BYTES // min(access.type.dtype.itemsize for access in rows)
    if not all(work.ranges.is_multiple(access.offset - rows[0].offset, vector) for access in rows):
        return None
    return 0 if work.ranges.is_multiple(rows[0].offset - ALONG, vector) else VECTOR_BYTES
