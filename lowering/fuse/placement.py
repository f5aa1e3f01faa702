"""Placing nodes in a kernel, so that each element is produced at the position where it is used.

A kernel runs over `rows` × `length` positions. A node's placement is just an order of its dimensions: walked in that
order, it has one element for each position, or one for each row.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.ir import SSAValue

from ...dialects import prim
from ...ir.layout import Order, compose, flatten
from ...ir.ranges import Ranges
from ...ir.symbolic import Index, Size, dims, free_symbols, multiply, product, substitute
from ...ir.types import shape_of
from ..accesses import ALONG, ROW, element_at, kernel_ranges
from .nodes import Node


@dataclass(frozen=True)
class Space:
    rows: Size
    length: Size | None

    @staticmethod
    def of(node: Node) -> "Space":
        rows = product(size for dim, size in enumerate(node.shape) if dim not in node.swept)
        return Space(rows, product(node.shape[dim] for dim in node.swept) if node.swept else None)

    def admits(self, node: Node) -> bool:
        if node.swept:
            return Space.of(node) == self
        return product(node.shape) in (self.rows, multiply(self.rows, self.length or 1))


@dataclass(frozen=True)
class End:
    """A node's side of a link: which element of a tensor it touches, over the node's own dimensions."""

    node: Node
    element: Size

    @staticmethod
    def reading(node: Node, value: SSAValue, index: Index) -> "End":
        return End(node, flatten(index, shape_of(value)))

    @staticmethod
    def writing(node: Node) -> "End":
        reduced = node.swept if isinstance(node.op, prim.ReduceOp) else []
        index = tuple(at for dim, at in enumerate(dims(len(node.shape))) if dim not in reduced)
        return End.reading(node, node.op.results[0], index)


Link = tuple[End, End]  # two nodes that must touch the same element at every position


def own_order(node: Node, order: Iterable[int] | None = None) -> Order:
    """`order`, or else the node's layout, with the swept dimensions moved last."""
    return (*(dim for dim in (node.layout if order is None else order) if dim not in node.swept), *node.swept)


def place(
    space: Space, placed: dict[Node, Order], others: list[Node], links: list[Link], sizes: Ranges
) -> dict[Node, Order] | None:
    """Orders for `others` that satisfy all `links` beside the nodes already `placed`, or None."""
    if not all(map(space.admits, others)):
        return None
    ranges = kernel_ranges(sizes, space.rows, space.length)
    orders = dict(placed)

    def touched(end: End, order: Order) -> Size:
        length = None if product(end.node.shape) == space.rows else space.length
        index = ranges.simplify_all(element_at(end.node.shape, order, ROW, ALONG, length))
        return ranges.simplify(compose((end.element,), index)[0])

    both_ways = [*links, *((second, first) for first, second in links)]
    pending = list(others)
    while pending:
        node = next(
            (own.node for own, known in both_ways if own.node not in orders and known.node in orders), pending[0]
        )
        pending.remove(node)
        ties = [(own, known) for own, known in both_ways if own.node is node and known.node in orders]
        if any(variable.name[0] == "g" for own, known in ties for variable in free_symbols(own.element, known.element)):
            return None
        guesses = [node.layout, *(_follow(own, known, orders[known.node], sizes) for own, known in ties[:2])]
        for order in dict.fromkeys(own_order(node, guess) for guess in (*guesses, range(len(node.shape)))):
            if all(ranges.proves_equal(touched(own, order), touched(known, orders[known.node])) for own, known in ties):
                orders[node] = order
                break
        else:
            return None
    return orders


def _follow(own: End, known: End, known_order: Order, ranges: Ranges) -> list[int]:
    """A guess at the order in which `own` walks a tensor as `known` does, from the steps that their dimensions take."""

    def steps(end: End) -> list[int]:
        start = ranges.hint(end.element)
        positions = zip(dims(len(end.node.shape)), end.node.shape)
        return [size != 1 and abs(ranges.hint(substitute(end.element, {at: 1})) - start) for at, size in positions]

    own_steps, known_steps = steps(own), steps(known)

    def rank(dim: int) -> tuple[int, int]:
        within = [other for other in known_order if 0 < known_steps[other] <= own_steps[dim]]
        return known_order.index(max(within, key=known_steps.__getitem__)) if within else len(known_order), -own_steps[
            dim
        ]

    return sorted(own.node.layout, key=rank)
