"""The values worth keeping, in memory or in registers, rather than recomputing for each use."""

from collections import defaultdict
from dataclasses import dataclass, field

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import host, prim, scalar
from ...ir.builder import Builder, erase_unused, replace
from ...ir.layout import Order, dense_strides, memory_order, offset_of
from ...ir.ranges import Ranges
from ...ir.symbolic import Index, Shape, dims, product
from ...ir.types import dtype_of, shape_of, type_of
from ..accesses import Access, cost_of, dims_in, is_fusible, read_operands, trace_reads

_CHEAP = 32  # instructions worth repeating to save a trip through memory
_HEAVIEST = 400  # instructions in one node, so that no kernel grows without bound
_MOST_READS = 24


@dataclass(eq=False)
class Node:
    """An op whose results are kept, with all the ops that are recomputed for it."""

    op: Operation
    shape: Shape  # that it runs over: its result's, or the inputs' of a sweep or scatter
    reads: list[tuple[SSAValue, Index]]  # stored tensors and other nodes' results, indexed by the dims of `shape`
    cost: int
    layout: Order  # the order in which its dimensions lie in memory, or would best

    @property
    def swept(self) -> list[int]:
        return self.op.swept if isinstance(self.op, prim.SweepOp) else []

    @property
    def needs(self) -> list[SSAValue]:
        """The values that must exist before it runs."""
        return [value for value, _ in self.reads] + ([self.op.target] if isinstance(self.op, prim.ScatterOp) else [])

    def without_reduced(self, order: Order) -> Order:
        """An order of `shape`'s dimensions, as an order of the result's."""
        kept = [
            dim for dim in range(len(self.shape)) if not isinstance(self.op, prim.ReduceOp) or dim not in self.swept
        ]
        return tuple(kept.index(dim) for dim in order if dim in kept)

    def strides(self, result: SSAValue) -> Shape:
        if isinstance(self.op, prim.StoreOp):
            return type_of(result).strides
        return dense_strides(shape_of(result), self.without_reduced(self.layout))


def settle_stores(block: Block) -> None:
    """Stores whatever the host needs, and lets other users of a stored value read it instead of computing it again."""
    erase_unused(block)
    for op in block.ops:
        if isinstance(op, prim.MaterializeOp):
            _settle(op)
        elif not is_fusible(op):
            for position, operand in enumerate(op.operands):
                if is_fusible(operand.owner) and not isinstance(operand.owner, prim.MaterializeOp):
                    store = Builder.before(op).add(prim.MaterializeOp.make([operand], [operand.type]))
                    op.operands[position] = store.result
                    _settle(store)
    for op in [op for op in block.ops if isinstance(op, prim.ScatterOp)]:  # listed first, since the next op may go too
        _give_own_target(op)
    erase_unused(block)


def _give_own_target(op: prim.ScatterOp) -> None:
    """A scatter overwrites its target, so it needs a copy that nothing else sees, in the layout that it must have."""
    store = next((use.operation for use in op.result.uses if isinstance(use.operation, prim.MaterializeOp)), None)
    type_, target, builder = (store or op).results[0].type, op.target, Builder.before(op)
    is_private = isinstance(target.owner, host.AllocOp | prim.StoreOp) and target.has_one_use()
    if not is_private or target.type != type_:
        target = builder.value(prim.MaterializeOp.make([target], [type_]))
    replace(op, result := builder.value(prim.ScatterOp.make([target, *op.operands[1:]], [type_], **op.settings())))
    if store is not None:
        replace(store, result)


def _settle(store: prim.MaterializeOp) -> None:
    producer = store.source.owner
    if 0 in shape_of(store.result):
        replace(store, Builder.before(store).value(host.AllocOp.make([], store.result_types)))
    elif isinstance(producer, Operation) and _computes(producer):
        assert producer.parent is not None
        store.detach()
        producer.parent.insert_op_after(store, producer)
        store.source.replace_uses_with_if(
            store.result, lambda use: use.operation is not store and is_fusible(use.operation)
        )


def _computes(op: Operation) -> bool:
    return is_fusible(op) and bool(op.operands) and not _is_free(op) and not isinstance(op, prim.StoreOp)


def _is_free(op: Operation) -> bool:
    """Views and widening casts: it is always better to keep their source than their result."""
    is_widening = isinstance(op, scalar.CastOp) and dtype_of(op.result).bits > dtype_of(op.source).bits
    return is_widening or isinstance(op, prim.ViewOp)


@dataclass
class _Cone:
    """What it takes to compute a value from those that are kept."""

    cost: int = 0
    reads: dict[SSAValue, int] = field(default_factory=dict)  # bytes


def find_nodes(block: Block, ranges: Ranges) -> dict[Operation, Node]:
    ops = list(filter(is_fusible, block.ops))

    def elements(value: SSAValue) -> int:
        return ranges.hint(type_of(value).numel)

    users: dict[SSAValue, int] = defaultdict(int)  # counted through free ops
    demand: dict[SSAValue, int] = defaultdict(int)  # the most elements that any user computes from the value
    keys: set[SSAValue] = set()  # a scatter uses its indices several times, but all in one kernel
    for op in reversed(ops):
        result, is_free = op.results[0], _is_free(op)
        if isinstance(op, prim.ScatterOp):
            keys.update(op.indices)
        elif result in keys and not isinstance(op, prim.SweepOp | prim.StoreOp | prim.GatherOp):
            keys.update(op.operands)
        for operand in set(op.operands):
            users[operand] += users[result] if is_free else 1
            demand[operand] = max(demand[operand], demand[result] if is_free else elements(result))

    nodes: dict[Operation, Node] = {}
    cones: dict[SSAValue, _Cone] = {}
    for op in ops:
        result, cone = op.results[0], _Cone(cost_of(op))
        for operand in dict.fromkeys(op.operands):
            inner = cones.get(operand) or _Cone(0, {operand: elements(operand) * dtype_of(operand).itemsize})
            cone.cost += inner.cost
            cone.reads |= inner.reads
        own_bytes = elements(result) * dtype_of(result).itemsize
        reads_more = sum(cone.reads.values()) > 1.5 * own_bytes and result not in keys
        is_repeated = users[result] > 1 and (cone.cost > _CHEAP or reads_more)
        is_table = users[result] > 3 and cone.cost > _CHEAP // 2  # such as the rotary angles that every layer reads
        is_spread = demand[result] > 2 * elements(result) and (cone.cost > _CHEAP or is_table)
        is_large = cone.cost > _HEAVIEST or len(cone.reads) > _MOST_READS
        # What turns the results of a reduction into the input of the next is best done where those results are.
        is_between_sweeps = (
            len(cone.reads) > 1
            and any(isinstance(use.operation, prim.ReduceOp) for use in result.uses)
            and any(isinstance(read.owner, prim.ReduceOp) and elements(read) == elements(result) for read in cone.reads)
        )
        is_worth_keeping = (
            (is_repeated or is_spread or is_large or is_between_sweeps) and not _is_free(op) and elements(result) > 0
        )
        if is_worth_keeping or isinstance(op, prim.SweepOp | prim.MatmulOp | prim.StoreOp):
            nodes[op] = _make_node(op, cone.cost, nodes, ranges)
        else:
            cones[result] = cone
    _lay_out_tables(nodes, ranges)
    return nodes


def _lay_out_tables(nodes: dict[Operation, Node], ranges: Ranges) -> None:
    """A value that is read many times over lies as its first such reader walks it, and not as its own operands lie."""
    laid_out: set[Node] = set()
    for reader in nodes.values():
        for value, index in reader.reads:
            table = nodes.get(value.owner)  # type: ignore[arg-type]
            if table is None or table in laid_out or not isinstance(table.op, scalar.ElementwiseOp | prim.IndexedOp):
                continue
            is_plain = not isinstance(reader.op, prim.MatmulOp)  # whose reads run along its sum
            if is_plain and ranges.hint(product(reader.shape)) > 2 * ranges.hint(product(table.shape)):
                moved_by = [dims_in([position], len(reader.shape)) for position in index]
                speeds = [max(map(reader.layout.index, found), default=-1) for found in moved_by]
                table.layout = tuple(sorted(table.layout, key=speeds.__getitem__))
                laid_out.add(table)


def _make_node(op: Operation, cost: int, nodes: dict[Operation, Node], sizes: Ranges) -> Node:
    starts = read_operands(op) if isinstance(op, prim.SweepOp | prim.ScatterOp) else op.results
    shape = shape_of(starts[0])
    ranges, index = sizes.over(shape), dims(len(shape))
    roots = [(value, index) for value in starts]
    reads = trace_reads(roots, ranges, lambda value: value.owner in nodes or not is_fusible(value.owner))

    # As in eager, a result is laid out like the first operand that has all its dimensions.
    layouts = [type_of(op.result).strides] if isinstance(op, prim.MaterializeOp | prim.MatmulOp) else []
    for value, at in reads if not layouts and len(shape) > 1 else ():
        strides = nodes[value.owner].strides(value) if value.owner in nodes else type_of(value).strides  # type: ignore[index]
        access = Access(type_of(value), offset_of(at, strides), is_store=False)
        steps = tuple(abs(access.step(ranges, position)) for position in index)
        if all(step or size == 1 for step, size in zip(steps, shape)):
            layouts.append(steps)
            break
    return Node(op, shape, reads, cost, memory_order(layouts[0], ranges) if layouts else tuple(range(len(shape))))
