"""A dependence graph whose nodes can be merged without ever forming a cycle."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

import networkx

Node = TypeVar("Node", bound=Hashable)

# A longer search gives up and refuses the merge, which keeps the cost of all merges linear in the graph.
_SEARCH_BUDGET = 256


class DependenceGraph(Generic[Node]):
    """An edge runs from each node to those that must come after it."""

    def __init__(self) -> None:
        self._graph = networkx.DiGraph()

    def add(self, node: Node, after: Iterable[Node]) -> None:
        self._graph.add_node(node)
        self._graph.add_edges_from((earlier, node) for earlier in after)

    def can_merge(self, first: Node, second: Node) -> bool:
        """Whether no third node lies on a path between the two."""
        return not self._may_detour(first, second) and not self._may_detour(second, first)

    def _may_detour(self, start: Node, goal: Node) -> bool:
        seen = {node for node in self._graph.successors(start) if node is not goal}
        pending = list(seen)
        while pending:
            if len(seen) > _SEARCH_BUDGET:
                return True
            for node in self._graph.successors(pending.pop()):
                if node is goal:
                    return True
                if node not in seen:
                    seen.add(node)
                    pending.append(node)
        return False

    def merge(self, kept: Node, absorbed: Node) -> None:
        graph = self._graph
        graph.add_edges_from([(node, kept) for node in graph.predecessors(absorbed) if node is not kept])
        graph.add_edges_from([(kept, node) for node in graph.successors(absorbed) if node is not kept])
        graph.remove_node(absorbed)

    def in_order(self, priority: Callable[[Node], int]) -> list[Node]:
        """All nodes, each after those it depends on, and otherwise by rising priority."""
        return list(networkx.lexicographical_topological_sort(self._graph, key=priority))
