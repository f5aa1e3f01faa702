"""The online softmax of the attention template.

Weights need only be relative to a peak that keeps them in range, and after a few keys the old peak nearly always does.
So a tile is first weighed against that, with no search for a maximum and no rescaling, which leaves one stream of
instructions in which a modification hides behind the exponentials. Only if the weights come out too large is the tile
weighed again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32

from .arithmetic import maximum, ptx, where
from .control import branch
from .fragments import across_quad, along_rows, as_registers, by_rows, in_any_lane, in_pairs
from .tiles import Dtype, Tile, full

# Calls a function on the scores of a tile, in each branch that computes them, and gives its results.
Scorer = Callable[[Callable[[Tile], Sequence[Tile]]], Sequence[Tile]]

_LARGEST_EXPONENT = 256.0  # of a peak, up to which rounding it moves no weight by more than 2^-16


class Rows(NamedTuple):
    """What a thread carries from tile to tile."""

    weights: Tile  # of the last tile, which are not yet in the sums
    peak: Tile
    total: Tile  # of the thread's own columns
    sums: Tile
    is_settled: Tile  # whether the next tile is worth trying with this peak

    @staticmethod
    def before_any_key(keys: int, width: int) -> "Rows":
        weights, sums = full(0, Int32, (keys // 4, 1)), full(0.0, Float32, (width // 2, 1))
        return Rows(weights, full(-math.inf, Float32, (1, 2)), full(0.0, Float32, (1, 2)), sums, full(False, Boolean))


@dataclass(frozen=True)
class Weighing:
    """A weight is `2^(factor * (score - peak))`, and at most `2^slack`."""

    dtype: Dtype
    factor: float
    slack: float

    def next(self, rows: Rows, score: Scorer) -> Rows:
        if not self.slack:
            return self.with_new_peak(rows, score)

        def weigh(scores: Tile) -> list[Tile]:
            weights = ptx("ex2.approx.ftz", ptx("fma.rn", scores, self.factor, rows.peak * -self.factor))
            return [in_pairs(weights, self.dtype), along_rows(Tile.__add__, weights)]

        def attempt() -> list[Tile]:
            weights, total = score(weigh)
            return [weights, total, ~in_any_lane(~(total <= 2.0**self.slack))]

        weights, total, fits = branch(rows.is_settled, attempt, lambda: [rows.weights, rows.total, rows.is_settled])
        kept = rows._replace(weights=weights, total=rows.total + total)
        return Rows(*branch(fits, lambda: kept, lambda: self.with_new_peak(rows, score)))

    def with_new_peak(self, rows: Rows, score: Scorer, is_first: bool = False) -> Rows:
        scores, tops = score(lambda scores: [scores, along_rows(maximum, scores)])
        peak = maximum(rows.peak, across_quad(maximum, tops))
        origin = where(peak == -math.inf, 0.0, peak)
        weights = ptx("ex2.approx.ftz", (scores - origin) * self.factor)
        pairs, total = in_pairs(weights, self.dtype), along_rows(Tile.__add__, weights)
        is_unsettled = ~(ptx("abs", peak) <= _LARGEST_EXPONENT / self.factor)
        if is_first:
            return Rows(pairs, peak, total, rows.sums, ~in_any_lane(is_unsettled))
        fading = ptx("ex2.approx.ftz", (rows.peak - origin) * self.factor)
        # Scores that have just risen steeply are likely to go on rising.
        is_unsettled |= (fading < 2.0**-self.slack) & (rows.peak != -math.inf)
        sums = as_registers(by_rows(rows.sums) * fading)
        return Rows(pairs, peak, rows.total * fading + total, sums, ~in_any_lane(is_unsettled))
