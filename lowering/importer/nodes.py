"""Reading the nodes of an FX graph, whether export or Dynamo traced it."""

from typing import Any

from torch.fx import GraphModule, Node


def all_nodes(graph_module: GraphModule) -> list[Node]:
    """Its own, and those of the bodies inside it."""
    return [node for module in graph_module.modules() if isinstance(module, GraphModule) for node in module.graph.nodes]


def example_of(node: Node) -> Any:
    """The fake value that tracing recorded, or None."""
    return node.meta.get("val", node.meta.get("example_value"))
