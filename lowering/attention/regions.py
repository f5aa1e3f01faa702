"""Questions about attention and its region that several passes ask."""

from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from ...dialects import prim, scalar
from ...dialects.attention import KEY, LONGEST, QUERY, AttentionOp
from ...dialects.program import compiled_blocks
from ...ir.layout import offset_of
from ...ir.ranges import Ranges, linear_terms
from ...ir.symbolic import Size, free_symbols
from ...ir.types import shape_of, type_of


def attentions_in(module: ModuleOp) -> list[AttentionOp]:
    return [op for block in compiled_blocks(module) for op in block.ops if isinstance(op, AttentionOp)]


def bounded(ranges: Ranges, op: AttentionOp) -> Ranges:
    """With the limit that attention puts on its sizes, and that its launch checks."""
    limited = {found for size in op.shape for found in free_symbols(size) if ranges.proves_le(found, size)}
    sizes = [
        (size, replace(known, high=min(known.high or LONGEST, LONGEST - 1)) if size in limited else known)
        for size, known in ranges.sizes
    ]
    return Ranges(tuple(sizes))


def name_of(value: SSAValue) -> str | None:
    """`"add"`, `"select"` and so on, for the result of a scalar op."""
    op = value.owner
    return op.name.removeprefix("scalar.") if isinstance(op, scalar.ElementwiseOp) else None


def operands_of(value: SSAValue) -> list[SSAValue]:
    return list(value.owner.operands) if isinstance(value.owner, Operation) else []


def expression_of(value: SSAValue) -> Size | None:
    """What an integer of the region is in terms of positions and sizes, if that is known."""
    if isinstance(value.owner, prim.IotaOp):
        return value.owner.expression
    return known if type(known := scalar.constant_of(value)) is int else None


def reads_by_score(op: AttentionOp) -> list[SSAValue]:
    """The values that the region reads from memory anew for each query and key."""
    block, found = op.body.block, []
    varies: dict[SSAValue, set[Size]] = {block.args[0]: {QUERY, KEY}}
    for inner in list(block.ops)[:-1]:
        own = free_symbols(*getattr(inner, "index", ()), getattr(inner, "expression", 0))
        varies[inner.results[0]] = own = own.union(*(varies.get(operand, ()) for operand in inner.operands))
        if isinstance(inner, prim.IndexedOp) and inner.source in block.args and own >= {QUERY, KEY}:
            found.append(inner.result)
    return found


def streamed_by(op: AttentionOp, needs_mask: bool) -> list[prim.ViewOp]:
    """The matrices with an element for each score that every tile reads, along their rows."""
    needed = {op.scores, *[op.mask] * needs_mask}
    for inner in reversed(op.body.block.ops):
        needed.update(inner.operands if needed.intersection(inner.results) else ())
    views = [value.owner for value in reads_by_score(op) if value in needed and shape_of(value) == op.shape]
    steps = {
        view: linear_terms(offset_of(tuple(view.index), type_of(view.source).strides))
        for view in views
        if isinstance(view, prim.ViewOp)
    }
    return [view for view, own in steps.items() if own.get(KEY) == 1 and own.get(QUERY) not in (None, -1, 1)]
