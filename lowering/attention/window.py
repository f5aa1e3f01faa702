"""From a mask that is affine in the positions to the range of keys that each query sees."""

import math
from functools import cache, reduce

from xdsl.ir import SSAValue

from ...dialects import scalar
from ...dialects.attention import KEY, QUERY, AttentionOp
from ...ir.builder import Builder, terminator
from ...ir.dtypes import DType
from ...ir.ranges import Ranges, linear_terms
from ...ir.symbolic import Max, Size, floordiv, maximum, minimum, plain, substitute
from .positions import margin_of
from .regions import name_of, operands_of

Window = tuple[Size, Size]


def move_masks_out(op: AttentionOp) -> None:
    """A score that a condition sets to -inf, or adds that to, is one that the mask hides."""
    end = terminator(op.body.block)
    builder, conditions = Builder.before(end), [op.mask]

    @cache
    def where_seen(score: SSAValue) -> SSAValue:
        name, operands = name_of(score), operands_of(score)
        known = list(map(scalar.constant_of, operands))
        if name == "select" and -math.inf in known[1:]:
            hides = known[1] == -math.inf
            conditions.append(builder.value(scalar.apply("not", operands[0])) if hides else operands[0])
            return where_seen(operands[1 + hides])
        if name == "add":
            parts = list(map(where_seen, operands))
            terms = [part for part in parts if scalar.constant_of(part) != 0] or parts[:1]
            return terms[0] if len(terms) == 1 else _rebuilt(builder, score, parts)
        if name in ("mul", "div") and 0 < (known[1] or 0) < math.inf:
            return _rebuilt(builder, score, [where_seen(operands[0]), operands[1]])
        return score

    end.operands = [where_seen(op.scores), _all_of(builder, conditions)]


def _rebuilt(builder: Builder, value: SSAValue, operands: list[SSAValue]) -> SSAValue:
    old = operands_of(value)
    return value if operands == old else builder.value(value.owner.clone(dict(zip(old, operands))))  # type: ignore[union-attr]


def _all_of(builder: Builder, conditions: list[SSAValue]) -> SSAValue:
    return reduce(lambda left, right: builder.value(scalar.apply("and", left, right)), conditions)


def derive_window(op: AttentionOp, ranges: Ranges) -> bool:
    """Takes out of the mask each condition that only bounds the key. Says whether there was any."""
    end, conditions, keys = terminator(op.body.block), _conjuncts(op.mask), op.shape[3]
    windows = {condition: window for condition in conditions if (window := _window_of(condition, keys))}
    if not windows:
        return False
    op.window = list(ranges.over(op.shape).simplify_all(_common([*windows.values(), op.window or (0, keys)])))  # type: ignore[list-item]
    builder = Builder.before(end)
    rest = [condition for condition in conditions if condition not in windows]
    rest = rest or [builder.value(scalar.constant(True, DType.i1, op.mask.type))]
    end.operands[1] = _all_of(builder, rest)
    return True


def _conjuncts(condition: SSAValue) -> list[SSAValue]:
    if name_of(condition) != "and":
        return [condition]
    return [part for operand in operands_of(condition) for part in _conjuncts(operand)]


def _common(windows: list[Window]) -> Window:
    return reduce(maximum, (first for first, _ in windows)), reduce(minimum, (end for _, end in windows))


def _window_of(condition: SSAValue, keys: Size) -> Window | None:
    if (margin := margin_of(condition)) is not None:
        return _solve(margin, keys)
    if name_of(condition) not in ("and", "or"):
        return None
    left, right = (_window_of(operand, keys) for operand in operands_of(condition))
    if left is None or right is None:
        return None
    if name_of(condition) == "and":
        return _common([left, right])
    return (0, maximum(left[1], right[1])) if left[0] == right[0] == 0 else None  # as a prefix and a causal mask do


def _solve(margin: Size, keys: Size) -> Window | None:
    """The keys for which `margin >= 0`, if they are a range that moves forward with the query."""
    terms = linear_terms(margin)
    for atom, weight in terms.items():
        if isinstance(atom, Max) and isinstance(weight, int) and weight < 0:  # as in `abs(query - key) <= width`
            windows = [_solve(plain(margin + weight * (choice - atom)), keys) for choice in atom.args]
            return _common(list(filter(None, windows))) if all(windows) else None
    by_key, by_query = terms.get(KEY, 0), terms.get(QUERY, 0)
    is_affine = terms.keys() <= {KEY, QUERY, 1} and isinstance(by_key, int) and isinstance(by_query, int)
    if not is_affine or by_key == 0 or by_key * by_query > 0:
        return None
    rest = substitute(margin, {KEY: 0})
    return (floordiv(by_key - 1 - rest, by_key), keys) if by_key > 0 else (0, floordiv(rest, -by_key) + 1)
