"""What the choice of a strategy needs to know about a scatter's keys."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from ...dialects import prim
from ...ir.errors import StepwellError
from ...ir.op import source_of

CHUNKS = (256, 1024, 4096)  # the numbers of writes that a block may sort
REGION_BYTES = 512  # atomics that fall within so many bytes wait for each other


def rows_per_region(row_bytes: int) -> int:
    return max(REGION_BYTES // max(row_bytes, 1), 1)


@dataclass(frozen=True)
class Profile:
    """Each figure is a share of the writes."""

    hottest: float  # that go to the busiest row, among those that run at the same time
    crowded: float  # likewise, to the busiest region
    changes: float  # whose key is not that of the write before
    distinct: list[float]  # that remain if equal keys are combined within each of the `CHUNKS`, and last in all

    @staticmethod
    def uniform(count: int, rows: int, row_bytes: int) -> "Profile":
        sizes = [min(size, count) for size in (*CHUNKS, count)]
        distinct = [-math.expm1(-size / rows) * rows / size for size in sizes]
        return Profile(1 / rows, min(rows_per_region(row_bytes) / rows, 1), 1 - 1 / rows, distinct)

    @staticmethod
    def of(op: prim.ScatterOp) -> "Profile | None":
        if (setting := op.profile) is None:
            return None
        distinct = setting.get("distinct")
        if len(setting) == 4 and isinstance(distinct, list) and len(distinct) == len(CHUNKS) + 1:
            shares = [*map(setting.get, ("hottest", "crowded", "changes")), *distinct]
            if all(isinstance(share, int | float) and 0 <= share <= 1 for share in shares):
                return Profile(**setting)
        message = f"a profile has hottest, crowded, changes and a list distinct of {len(CHUNKS) + 1}, all from 0 to 1"
        raise StepwellError(message, source_of(op))

    def as_setting(self) -> dict[str, Any]:
        return asdict(self)
