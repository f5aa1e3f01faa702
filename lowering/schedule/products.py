"""Schedules for kernels that hold a matrix product."""

from dataclasses import replace

import sympy

from ...dialects import prim
from ...ir.symbolic import Condition, compare, is_symbolic, plain
from ..matmul.operands import operands_of
from ..matmul.tiles import Extents, choose_tile
from .choice import Choice, Workload

_FEW_ROWS = (16, 64)  # up to which decoding and small batches get tiles of their own
_MANY_ROWS = 256


def choose_product(work: Workload, op: prim.MatmulOp) -> list[Choice]:
    left, right = operands_of(op, work.ranges)
    size, rows = Extents.of(left, right), left.shape[-2]
    results = size.batch * size.rows * size.columns
    whole = [access.type for access in work.accesses if work.ranges.hint(access.type.numel) == results]
    widest = max((type_.dtype.itemsize for type_ in whole), default=0)

    def choice(likely_rows: int, *conditions: Condition) -> Choice:
        tile, reason = choose_tile(left, right, replace(size, rows=likely_rows), work.target, op.tf32, widest)
        when = plain(sympy.And(*conditions))
        return Choice("product", (tile.rows, tile.columns), tile.warps, reason, tile.extras, when)

    if not is_symbolic(rows):
        return [choice(size.rows)]
    low, high = work.ranges.bounds(rows)
    choices, above = [], True
    for most in (most for most in _FEW_ROWS if low <= most < high):
        choices.append(choice(most, above, compare("le", rows, most)))
        above = compare("gt", rows, most)
    return [*choices, choice(int(min(max(size.rows, _MANY_ROWS), high)), above)]
