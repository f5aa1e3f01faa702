"""A dependence graph whose nodes can be merged without ever forming a cycle."""

import heapq
from collections.abc import Callable, Hashable, Iterable
from graphlib import TopologicalSorter
from itertools import count
from typing import Generic, TypeVar

Node = TypeVar("Node", bound=Hashable)

# A longer search gives up and refuses the merge, which keeps the cost of all merges linear in the graph.
_SEARCH_BUDGET = 256


class DependenceGraph(Generic[Node]):
    """An edge runs from each node to those that must come after it."""

    def __init__(self) -> None:
        self._earlier: dict[Node, dict[Node, None]] = {}  # sets that keep their order
        self._later: dict[Node, dict[Node, None]] = {}

    def add(self, node: Node, after: Iterable[Node]) -> None:
        self._earlier.setdefault(node, {})
        self._later.setdefault(node, {})
        for earlier in after:
            self.add(earlier, ())
            self._earlier[node][earlier] = self._later[earlier][node] = None

    def can_merge(self, first: Node, second: Node) -> bool:
        """Whether no third node lies on a path between the two."""
        return not self._may_detour(first, second) and not self._may_detour(second, first)

    def _may_detour(self, start: Node, goal: Node) -> bool:
        seen = {node for node in self._later[start] if node is not goal}
        pending = list(seen)
        while pending:
            if len(seen) > _SEARCH_BUDGET:
                return True
            for node in self._later[pending.pop()]:
                if node is goal:
                    return True
                if node not in seen:
                    seen.add(node)
                    pending.append(node)
        return False

    def merge(self, kept: Node, absorbed: Node) -> None:
        for edges, opposite in ((self._earlier, self._later), (self._later, self._earlier)):
            for node in edges.pop(absorbed):
                del opposite[node][absorbed]
                if node is not kept:
                    edges[kept][node] = opposite[node][kept] = None

    def in_order(self, priority: Callable[[Node], int]) -> list[Node]:
        """All nodes, each after those it depends on, and otherwise by rising priority."""
        sorter, ties, ready, ordered = TopologicalSorter(self._earlier), dict(zip(self._earlier, count())), [], []
        sorter.prepare()
        while sorter.is_active():
            for node in sorter.get_ready():
                heapq.heappush(ready, (priority(node), ties[node], node))
            ordered.append(heapq.heappop(ready)[-1])
            sorter.done(ordered[-1])
        return ordered
