"""Recognising a softmax along the keys among the ops that `decompose` makes of it."""

import math
from typing import Literal

from ...dialects import prim, scalar
from ...dialects.attention import KEY
from ...ir.ranges import Ranges
from ...ir.symbolic import Size, free_symbols
from ...ir.types import dtype_of, shape_of
from .absorb import Element
from .jobs import LOG2_E
from .regions import name_of, operands_of

# The combine that keeps a peak and a sum of exponentials, as the names of its ops apart from constants.
_ONLINE = "gt eq sub abs neg mul exp2_flushed select max select mul select add yield"


class _MismatchError(Exception):
    pass


class SoftmaxMatcher:
    """Follows one element of the weights back through the ops. Each step raises `_MismatchError` at any other op."""

    def __init__(self, ranges: Ranges, keys: Size) -> None:
        self.ranges, self.keys = ranges, keys

    def match(self, weights: Element) -> tuple[Element, Literal["zero", "nan"]] | None:
        """The scores, and what a row gives in which all of them are -inf."""
        try:
            return self._weights(weights.behind_views(self.ranges))
        except _MismatchError:
            return None

    def _operands(self, element: Element, name: str) -> list[Element]:
        """What the element is computed from, by an op that must have this name."""
        _expect(name_of(element.value) == name)
        return [Element(each, element.index_).behind_views(self.ranges) for each in operands_of(element.value)]

    def _weights(self, weights: Element) -> tuple[Element, Literal["zero", "nan"]]:
        """A softmax, or `select(peak == -inf, 0, softmax)`; either may have been rounded."""
        rounded = dtype_of(weights.value)
        while name_of(weights.value) == "cast" and dtype_of(weights.value) in (rounded, rounded.math_type):
            (weights,) = self._operands(weights, "cast")
        if name_of(weights.value) != "select":
            scores, _ = self._softmax(weights)
            return scores, "nan"
        is_empty, zero, softmax = self._operands(weights, "select")
        scores, peak = self._softmax(softmax)
        compared, lowest = self._operands(is_empty, "eq")
        _expect(compared == peak and _is(lowest, -math.inf) and _is(zero, 0.0))
        return scores, "zero"

    def _softmax(self, weights: Element) -> tuple[Element, Element]:
        """The scores and the peak in `exp2((scores - peak) * LOG2_E) * (1 / total)`."""
        powers, share = self._operands(weights, "mul")
        one, total = self._operands(share, "div")
        (exponent,) = self._operands(powers, "exp2")
        difference, base = self._operands(exponent, "mul")
        scores, peak = self._operands(difference, "sub")
        _expect(_is(one, 1.0) and _is(base, LOG2_E))
        if name_of(total.value) == "add":
            self._expect_one_sweep(scores, peak, total)
        else:
            _expect(self._reduced(peak, "max yield", [-math.inf]) == [scores])
            _expect(self._reduced(total, "add yield", [0.0]) == [powers])
        return scores, peak

    def _expect_one_sweep(self, scores: Element, peak: Element, total: Element) -> None:
        """Long rows have `peak, online = reduce(scores, 1)` and `total = online + (peak - peak)`."""
        reduced, ones = self._reduced(peak, _ONLINE, [-math.inf, 0.0])
        _expect(reduced == scores and _is(ones, 1.0))
        online, nan_if_infinite = self._operands(total, "add")
        _expect(self._operands(nan_if_infinite, "sub") == [peak, peak])
        reduction = peak.value.owner
        _expect(isinstance(reduction, prim.ReduceOp) and tuple(reduction.results) == (peak.value, online.value))
        _expect(peak.index_ == online.index_)

    def _reduced(self, result: Element, combine: str, identity: list[float]) -> list[Element]:
        """The elements that a reduction along the keys combines."""
        op = result.value.owner
        if not isinstance(op, prim.ReduceOp):
            raise _MismatchError
        names = [inner.name.removeprefix("scalar.") for inner in op.combine.block.ops]
        _expect([name for name in names if name != "constant"] == combine.split() and op.identity == identity)
        _expect(len(op.dims) == 1 and shape_of(op.inputs[0])[op.dims[0]] == self.keys)
        _expect(KEY not in free_symbols(*result.index_))
        index = (*result.index_[: op.dims[0]], KEY, *result.index_[op.dims[0] :])
        return [Element(each, index).behind_views(self.ranges) for each in op.inputs]


def _is(element: Element, value: float) -> bool:
    return scalar.constant_of(element.value) == value


def _expect(holds: bool) -> None:
    if not holds:
        raise _MismatchError
