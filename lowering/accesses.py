"""Which elements of which tensors an element depends on: the question behind both fusion and scheduling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.ir import BlockArgument, Operation, SSAValue

from ..dialects import host, prim, scalar
from ..dialects.attention import AttentionOp
from ..dialects.inline_asm import InlineAsmOp
from ..ir.layout import compose, offset_of, unflatten
from ..ir.ranges import Ranges, linear_terms
from ..ir.symbolic import Index, Shape, Size, dims, free_symbols, multiply, product, substitute, symbol
from ..ir.types import TensorType, shape_of, type_of

# A kernel runs over rows, and along each row if it reduces or scans.
ROW, ALONG = symbol("row"), symbol("along")
DEPTH = symbol("depth")  # the step of a product's sum
_DEEPEST = 64  # ops behind a value that `varying_dims` looks through


def is_fusible(op: object) -> bool:
    """Whether an op computes its results, rather than finding them in memory."""
    is_pure = isinstance(op, scalar.ElementwiseOp | prim.PureOp | prim.MaterializeOp)
    return is_pure and isinstance(op.results[0].type, TensorType)


def is_pure_library_call(op: Operation) -> bool:
    """A bit cast is a library call too, but its result is its operand's memory."""
    if not isinstance(op, prim.PrimCallOp) or op.regions or op.updates or op.through:
        return False
    return op.library and op.callee.startswith("aten.") and op.callee != "aten.view.dtype"


def has_only_elements_read(value: SSAValue) -> bool:
    """Whether a copy with the same strides could stand in for a stored tensor. A launch is taken only to read."""
    return all(
        has_only_elements_read(user.result)
        if isinstance(user, host.ViewOp)
        else isinstance(user, host.LaunchOp | AttentionOp) or is_fusible(user) or is_pure_library_call(user)
        for user in (use.operation for use in value.uses)
    )


def read_operands(op: Operation) -> Sequence[SSAValue]:
    """All operands but a scatter's target, which a kernel overwrites without reading."""
    return op.operands[isinstance(op, prim.ScatterOp) :]


def cost_of(op: Operation) -> int:
    """Roughly, in instructions for each element."""
    if isinstance(op, InlineAsmOp):
        return op.cost
    return op.SPEC.cost if isinstance(op, scalar.TableOp) else int(bool(op.operands))


def ops_behind(value: SSAValue, is_leaf: Callable[[SSAValue], bool]) -> list[Operation]:
    """The ops that compute a value from leaves, each after its operands."""
    ordered: dict[Operation, None] = {}
    pending = [] if is_leaf(value) else [value.owner]
    while pending:
        op = pending[-1]
        assert isinstance(op, Operation)
        missing = [operand.owner for operand in op.operands if not is_leaf(operand) and operand.owner not in ordered]
        if missing:
            pending += missing
        else:
            ordered[op] = None
            pending.pop()
    return list(ordered)


def kernel_ranges(ranges: Ranges, rows: Size, length: Size | None) -> Ranges:
    return Ranges(ranges.sizes, ((ROW, rows), (ALONG, 1 if length is None else length)))


def element_at(shape: Shape, order: Sequence[int], row: Size, along: Size, length: Size | None) -> Index:
    """The element at a kernel's position. `length` is None for a tensor that has one element for each row."""
    if length is None:
        return unflatten(row, shape, order)
    for cut in range(len(order) + 1):
        outer, inner = (tuple(shape[dim] for dim in part) for part in (order[:cut], order[cut:]))
        if product(inner) == length:
            # Sweeps need the two kept apart, and `simplify` cannot always take their sum apart again.
            index = dict(zip(order, (*unflatten(row, outer), *unflatten(along, inner))))
            return tuple(index[dim] for dim in range(len(shape)))
    return unflatten(multiply(row, length) + along, shape, order)


def swept_index(op: prim.SweepOp, index: Index, along: Size) -> Index:
    """The index in a sweep's inputs, at step `along` of the row that gives its results at `index`."""
    shape = shape_of(op.inputs[0])
    steps = dict(zip(op.swept, unflatten(along, tuple(shape[dim] for dim in op.swept))))
    others = iter(index if isinstance(op, prim.ReduceOp) else [at for dim, at in enumerate(index) if dim not in steps])
    return tuple(steps[dim] if dim in steps else next(others) for dim in range(len(shape)))


def trace_reads(
    roots: Sequence[tuple[SSAValue, Index]], ranges: Ranges, is_leaf: Callable[[SSAValue], bool]
) -> list[tuple[SSAValue, Index]]:
    """The leaves that `roots` are computed from, each with every index at which it is read."""
    reads, seen, pending = [], set(), list(reversed(roots))
    while pending:
        value, index = item = pending.pop()
        if item in seen:
            continue
        seen.add(item)
        op = value.owner
        if is_leaf(value):
            reads.append(item)
        elif isinstance(op, prim.SweepOp):
            pending += [(operand, ranges.simplify_all(swept_index(op, index, ALONG))) for operand in op.operands]
        elif isinstance(op, prim.MatmulOp):
            pending += [(op.right, (*index[:-2], DEPTH, index[-1])), (op.left, (*index[:-1], DEPTH))]
        elif isinstance(op, prim.IndexedOp):
            pending += [(operand, index) for operand in op.operands[1:]]
            pending.append((op.source, ranges.simplify_all(compose(tuple(op.index), index))))
        elif isinstance(op, Operation):
            pending += [(operand, index) for operand in reversed(read_operands(op))]
    return reads


def varying_dims(value: SSAValue) -> frozenset[int]:
    """The dimensions along which a tensor's elements may differ: all but those that it is broadcast along."""
    known: dict[SSAValue, frozenset[int]] = {}

    def visit(value: SSAValue, depth: int) -> frozenset[int]:
        if value in known:
            return known[value]
        op, type_ = value.owner, type_of(value)
        found = {dim for dim, size in enumerate(type_.shape) if size != 1}
        if isinstance(op, prim.IotaOp):
            found &= dims_in([op.expression], type_.rank)
        elif isinstance(op, scalar.ElementwiseOp | prim.IndexedOp) and depth < _DEEPEST:
            is_indexed = isinstance(op, prim.IndexedOp)
            seen = {dim for operand in op.operands[is_indexed:] for dim in visit(operand, depth + 1)}
            if isinstance(op, prim.IndexedOp):
                read = visit(op.source, depth + 1) if isinstance(op, prim.ViewOp) else range(len(op.index))
                seen |= dims_in([op.index[dim] for dim in read], type_.rank)
            found &= seen
        elif not is_fusible(op):
            found = {dim for dim in found if type_.strides[dim] != 0}
        known[value] = frozenset(found)
        return known[value]

    return visit(value, 0)


def is_linear_in(offset: Size, variable: Size) -> bool:
    """Whether an offset moves by the same step, which is not zero, each time that `variable` does."""
    return [atom for atom in linear_terms(offset) if variable in free_symbols(atom)] == [variable]


def dims_in(expressions: Sequence[Size], rank: int) -> set[int]:
    used = free_symbols(*expressions)
    return {dim for dim, variable in enumerate(dims(rank)) if variable in used}


@dataclass(frozen=True)
class Access:
    """A load or store of a kernel, at an offset over `ROW` and `ALONG`."""

    type: TensorType
    offset: Size
    is_store: bool

    def step(self, ranges: Ranges, variable: Size, by: int = 1) -> int:
        """How far the offset moves when `variable` goes from 0 to `by`."""
        return ranges.hint(substitute(self.offset, {variable: by})) - ranges.hint(self.offset)

    def bytes(self, ranges: Ranges) -> int:
        return ranges.hint(self.type.numel) * self.type.dtype.itemsize


def store_index(kernel: prim.FusedOp, store: prim.StoreOp, row: Size = ROW, along: Size = ALONG) -> Index:
    """The element of its source that a store takes at a kernel's position."""
    type_ = type_of(store.source)
    length = None if type_.numel == kernel.rows else kernel.length
    return element_at(type_.shape, store.order or range(type_.rank), row, along, length)


def accesses_of(kernel: prim.FusedOp, sizes: Ranges) -> list[Access]:
    ranges = kernel_ranges(sizes, kernel.rows, kernel.length)
    stores = [(store.result, ranges.simplify_all(store_index(kernel, store))) for store in kernel.stores]
    loads = trace_reads(stores, ranges, lambda value: isinstance(value, BlockArgument))
    dense = [(value, index) for value, index in stores if isinstance(value.owner, prim.MaterializeOp)]
    return [
        Access(type_of(value), ranges.simplify(offset_of(index, type_of(value).strides)), is_store)
        for is_store, items in ((False, loads), (True, dense))
        for value, index in items
    ]


def sweeps_memory_in_order(op: prim.SweepOp, sizes: Ranges) -> bool:
    """Whether a sweep's rows lie along memory, rather than across it, in the largest tensor that feeds it."""
    shape = shape_of(op.inputs[0])
    ranges, index = sizes.over(shape), dims(len(shape))
    reads = trace_reads([(value, index) for value in op.inputs], ranges, is_sweep_or_stored)
    if not reads:
        return True
    value, at = max(reads, key=lambda read: ranges.hint(type_of(read[0]).numel))
    access = Access(type_of(value), offset_of(at, type_of(value).strides), False)
    steps = {dim: abs(access.step(ranges, index[dim])) for dim in range(len(shape)) if shape[dim] != 1}
    moving = [dim for dim, step in steps.items() if step]
    return not moving or min(moving, key=steps.__getitem__) in op.swept


def is_sweep_or_stored(value: SSAValue) -> bool:
    return not is_fusible(value.owner) or isinstance(value.owner, prim.SweepOp | prim.MatmulOp | prim.StoreOp)
