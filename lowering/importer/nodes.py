"""Working with the nodes of an FX graph, whether export or Dynamo traced it."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node


def all_nodes(graph_module: GraphModule) -> list[Node]:
    """Its own, and those of the bodies inside it."""
    return [node for module in graph_module.modules() if isinstance(module, GraphModule) for node in module.graph.nodes]


def example_of(node: Node) -> Any:
    """The fake value that tracing recorded, or None."""
    return node.meta.get("val", node.meta.get("example_value"))


def distinct_example_of(node: Node) -> Any:
    """To trace with. Two nodes may hold one tensor, which tracing would take for one value."""
    return example.detach() if isinstance(example := example_of(node), Tensor) else example


def redirect_calls(graph_module: GraphModule, functions: Mapping[Any, Callable[..., Any]]) -> Callable[[], None]:
    """Calls these functions in place of the targets under which they stand, in its bodies too. Gives a way back."""
    calls = (node for node in all_nodes(graph_module) if node.op in ("call_function", "call_method"))
    before = {node: (node.op, node.target) for node in calls if node.target in functions}

    def assign(targets: dict[Node, Any]) -> None:
        for node, (op, target) in targets.items():
            node.op, node.target = op, target
        for module in graph_module.modules() if targets else ():
            if isinstance(module, GraphModule):
                module.recompile()

    assign({node: ("call_function", functions[node.target]) for node in before})
    return lambda: assign(before)
