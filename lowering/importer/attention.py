"""Giving FlexAttention's modifications the dtypes that eager runs them in.

They are traced on a score of the queries' dtype and on int32 positions, and then run on an f32 score and int64 ones.
"""

from copy import deepcopy
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from .arguments import callee_name

_POSITIONS = 4


def with_eager_types(modification: Any, has_score: bool = False) -> Any:
    if not isinstance(modification, GraphModule):
        return modification
    copy = GraphModule(modification, deepcopy(modification.graph))
    arguments = copy.graph.find_nodes(op="placeholder")[: has_score + _POSITIONS]
    if not all(isinstance(node.meta.get("val"), torch.Tensor) for node in arguments):
        return modification
    changed: set[Node] = set()
    for node in copy.graph.nodes:
        if (traced := node.meta.get("val")) is None:
            continue
        if node in arguments:
            wide = torch.promote_types(traced.dtype, torch.float32) if traced.is_floating_point() else torch.int64
            node.meta["val"] = traced.to(wide)
        elif not changed.isdisjoint(node.all_input_nodes) and not _keeps_its_dtype(node):
            args, kwargs = map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
            node.meta["val"] = node.target(*args, **kwargs)
        else:
            continue
        changed.add(node)
    return copy


def differentiated_by(joint: GraphModule) -> list[bool]:
    """Whether each captured value gets a gradient. A region yields only those that exist, and so cannot say."""
    gradients: Any = joint.graph.output_node().args[0]
    return [gradient is not None for gradient in gradients[1 + _POSITIONS :]]


def _keeps_its_dtype(node: Node) -> bool:
    """Indexing, an asm and the reading of a number give the same dtype for any operand."""
    callee = callee_name(node.target) or ""
    is_number = not isinstance(node.meta["val"], torch.Tensor | list | tuple)
    return is_number or callee.startswith(("higher_order.", "stepwell.", "aten.index."))
