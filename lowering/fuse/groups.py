"""Merging nodes into kernels, greedily and in program order, on a graph of what must precede what."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import host, prim
from ...ir.dependence import DependenceGraph
from ...ir.layout import Order
from ...ir.op import source_of
from ...ir.ranges import Ranges
from ...ir.remarks import remark
from ...ir.symbolic import Index, free_symbols, product
from ...ir.types import sizes_in, type_of
from ..accesses import is_fusible
from ..heuristics import splits_scan
from .nodes import Node
from .placement import End, Link, Space, own_order, place

_MOST_NODES = 48
_HEAVIEST = 1600
_MOST_TENSORS = 48
_SIBLINGS = 4  # how many earlier readers of a tensor are tried


@dataclass(eq=False)
class Group:
    space: Space
    orders: dict[Node, Order]

    @property
    def is_map(self) -> bool:
        return self.space.length is None and not any(isinstance(node.op, prim.MatmulOp) for node in self.orders)


Step = Group | Operation


def plan(block: Block, nodes: dict[Operation, Node], ranges: Ranges, processors: int) -> list[Step]:
    """The kernels and the host's own ops, in an order in which they can run."""
    planner = _Planner(nodes, ranges, processors, block)
    for op in list(block.ops)[:-1]:
        if op in nodes:
            planner.add_node(nodes[op])
        elif not is_fusible(op):
            planner.add_host_op(op)
    return planner.graph.in_order(planner.position.__getitem__)


class _Planner:
    def __init__(self, nodes: dict[Operation, Node], ranges: Ranges, processors: int, block: Block) -> None:
        self.nodes, self.ranges, self.processors = nodes, ranges, processors
        self.graph: DependenceGraph[Step] = DependenceGraph()
        self.step_of: dict[object, Step] = {}
        self.position: dict[Step, int] = {}
        self.readers: dict[SSAValue, deque[tuple[Node, Index]]] = defaultdict(lambda: deque(maxlen=_SIBLINGS))
        self.finisher: dict[Step, Node] = {}  # the first reduction of each group's results
        self.known_sizes = free_symbols(*(size for argument in block.args for size in sizes_in(argument.type)))
        self.fence: list[Operation] = []  # the last op that all later ones must follow
        self.last_effect: list[Operation] = []
        self.since_last_write: list[Operation] = []

    def _add(self, op: Operation, step: Step, after: list[object]) -> None:
        self.graph.add(step, [self.step_of[earlier] for earlier in (*after, *self.fence) if earlier in self.step_of])
        self.position[step] = len(self.step_of)
        self.step_of[op] = step
        self.since_last_write.append(op)

    def add_host_op(self, op: Operation) -> None:
        after: list[object] = [operand.owner for operand in op.operands]
        has_effect = not getattr(op, "is_removable", False)
        touches_memory = has_effect and not isinstance(op, prim.PrimCallOp | host.GuardOp)
        if touches_memory:
            after, self.since_last_write = [*after, *self.since_last_write], []
        self._add(op, op, [*after, *self.last_effect] if has_effect else after)
        revealed = free_symbols(*(size for result in op.results for size in sizes_in(result.type))) - self.known_sizes
        self.known_sizes |= revealed
        if has_effect:
            self.last_effect = [op]
        if revealed or touches_memory or isinstance(op, host.GuardOp):
            self.fence = [op]

    def add_node(self, node: Node) -> None:
        self._add(node.op, Group(Space.of(node), {node: own_order(node)}), [value.owner for value in node.needs])
        saved: Counter[Operation] = Counter()
        for value, _ in node.reads:
            if isinstance(value.owner, Operation) and value.owner in self.nodes:
                saved[value.owner] += self._bytes(value)
        for producer, _ in saved.most_common():
            if refusal := self._merge(self.nodes[producer], node, []):
                made = f" at line {line.rpartition(':')[2]}" if (line := source_of(producer)) else ""
                name = producer.results[0].name_hint or f"the result of {producer.name}{made}"
                source = source_of(node.op) or source_of(producer)
                remark("fuse", f"{name} is stored and read back: {refusal}", source, kind="unfused")
        for value, index in () if isinstance(node.op, prim.MatmulOp) else node.reads:
            # Two readers of a tensor share its loads, which is worth a constraint only if the tensor is a large one.
            if 2 * self.ranges.hint(type_of(value).numel) >= self.ranges.hint(product(node.shape)):
                for sibling, at in self.readers[value]:
                    self._merge(sibling, node, [(End.reading(sibling, value, at), End.reading(node, value, index))])
                self.readers[value].append((node, index))
        # Reductions that finish what one kernel began are small, so their launches are most of their cost.
        for producer in saved if isinstance(node.op, prim.ReduceOp) else ():
            if (sibling := self.finisher.setdefault(self.step_of[producer], node)) is not node:
                self._merge(sibling, node, [])

    def _bytes(self, value: SSAValue) -> int:
        return self.ranges.hint(type_of(value).numel) * type_of(value).dtype.itemsize

    def _merge(self, earlier: Node, later: Node, shared: list[Link]) -> str | None:
        """Merges the groups of two nodes, or returns the reason not to."""
        first, second = self.step_of[earlier.op], self.step_of[later.op]
        assert isinstance(first, Group) and isinstance(second, Group)
        if first is second:
            return None
        # The group that sweeps or multiplies, or else the larger, keeps its placements.
        kept, moved = sorted((first, second), key=lambda group: (group.is_map, -len(group.orders)))
        members = [*kept.orders, *moved.orders]
        if not all(map(kept.space.admits, moved.orders)):
            return "its user runs over another shape"
        if refusal := self._objection(kept.space, members):
            return refusal
        if not self.graph.can_merge(first, second):
            return "another op must run between it and its user"
        links = [
            (End.reading(node, value, index), End.writing(self.nodes[value.owner]))  # type: ignore[index]
            for node in members
            for value, index in node.reads
            if self.step_of.get(value.owner) is moved
            or (node in moved.orders and self.step_of.get(value.owner) is kept)
        ]
        orders = place(kept.space, kept.orders, list(moved.orders), links + shared, self.ranges)
        if orders is None:
            return "its user needs elements from other positions"
        kept.orders = orders
        self.graph.merge(kept, moved)
        self.position[kept] = max(self.position[kept], self.position[moved])
        self.step_of.update({node.op: kept for node in moved.orders})
        return None

    def _objection(self, space: Space, members: list[Node]) -> str | None:
        tensors = {value for node in members for value, _ in node.reads}
        if len(members) > _MOST_NODES or len(tensors) > _MOST_TENSORS or sum(node.cost for node in members) > _HEAVIEST:
            return "the kernel is large enough"
        ops = {node.op for node in members}
        for scatter in (op for op in ops if isinstance(op, prim.ScatterOp)):
            if scatter.target.owner in ops or any(scatter.result in node.needs for node in members):
                return "a scatter writes anywhere in its target, so that must be whole before it and after"
        sweeps = [op for op in ops if isinstance(op, prim.SweepOp)]
        for node in (node for node in members if isinstance(node.op, prim.MatmulOp)):
            if any(value.owner in ops for value in node.needs):
                return "a product reads whole rows and columns of its operands"
            if sweeps or any(isinstance(op, prim.MatmulOp | prim.ScatterOp) for op in ops - {node.op}):
                return "a product shares its kernel only with pointwise ops"
        binned = [op for op in ops if isinstance(op, prim.ScatterOp) and op.strategy == "bins"]
        if (binned or any(isinstance(op, prim.SortOp) for op in sweeps)) and len(sweeps) + len(binned) > 1:
            return "a sort, or a scatter into bins, needs a schedule of its own"
        scans = [node for node in members if isinstance(node.op, prim.ScanOp)]
        if len({node.op.reverse for node in scans if isinstance(node.op, prim.ScanOp)}) > 1:
            return "the two scans run in opposite directions"
        reduces = any(isinstance(node.op, prim.ReduceOp) for node in members)
        if scans and reduces:
            scan = scans[0]
            is_inner = [dim for dim in scan.layout if scan.shape[dim] != 1][-1] in scan.swept
            if splits_scan(self.ranges.hint(space.rows), self.ranges.hint(space.length), self.processors, is_inner):
                return "a scan that is split over many blocks cannot share them with a reduction"
        if scans and not reduces and any(product(node.shape) == space.rows for node in members):
            return "it has one element for each row of a scan"
        return None
