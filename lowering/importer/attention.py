"""What FlexAttention needs on its way in: a trace without its gradient's masks, and the dtypes that eager runs in."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from ...dialects.attention import NO_BLOCKS
from .arguments import callee_name

_POSITIONS = 4


@contextmanager
def without_transposed_blocks() -> Iterator[None]:
    """Even with no mask, PyTorch lists blocks for the gradient, by a `vmap` that would need a second trace."""
    if (module := sys.modules.get("torch.nn.attention.flex_attention")) is None:
        yield
        return
    original = vars(module.BlockMask)["from_kv_blocks"]

    def from_kv_blocks(cls: type, *args: Any, **kwargs: Any) -> Any:
        skip = {"compute_q_blocks": False} if kwargs.get("BLOCK_SIZE") == NO_BLOCKS else {}
        return original.__func__(cls, *args, **kwargs | skip)

    module.BlockMask.from_kv_blocks = classmethod(from_kv_blocks)
    try:
        yield
    finally:
        module.BlockMask.from_kv_blocks = original


def fixed_block_size(node: Node) -> list[int]:
    """A kernel is built for one size. Reading a symbol as a number makes Dynamo compile again for another."""
    block_mask: Any = node.args[4]
    return [int(size.meta["val"]) if isinstance(size, Node) else int(size) for size in block_mask[-3:-1]]


def with_eager_types(modification: Any, has_score: bool = False) -> Any:
    """It was traced on a score of the queries' dtype and on int32 positions, but eager runs it on f32 and int64."""
    if not isinstance(modification, GraphModule):
        return modification
    copy = GraphModule(modification, deepcopy(modification.graph))
    arguments = copy.graph.find_nodes(op="placeholder")[: has_score + _POSITIONS]
    if not all(isinstance(node.meta.get("val"), torch.Tensor) for node in arguments):
        return modification
    changed: dict[Node, Any] = {}  # with what tracing gave
    for node in copy.graph.nodes:
        if (traced := node.meta.get("val")) is None:
            continue
        if node in arguments:
            wide = torch.promote_types(traced.dtype, torch.float32) if traced.is_floating_point() else torch.int64
            node.meta["val"] = traced.to(wide)
        elif _is_idle_cast(node, changed):
            node.target, node.args, node.kwargs = torch.ops.aten.alias.default, node.args[:1], {}
            node.meta["val"] = node.all_input_nodes[0].meta["val"]
        elif changed.keys() & node.all_input_nodes and not _keeps_its_dtype(node):
            args, kwargs = map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
            node.meta["val"] = node.target(*args, **kwargs)
        else:
            continue
        changed[node] = traced
    return copy


def differentiated_by(joint: GraphModule, traced: Sequence[Any]) -> list[bool | None]:
    """Whether each captured value gets a gradient. A region yields only those that exist, and so cannot say.

    It is None where the `traced` call has no result for it. Older releases of PyTorch have one for every tensor.
    """
    gradients: Any = joint.graph.output_node().args[0]
    pairs = zip(gradients[1 + _POSITIONS :], traced[-1], strict=True)
    return [None if result is None else gradient is not None for gradient, result in pairs]


def _is_idle_cast(node: Node, traced: dict[Node, Any]) -> bool:
    """A cast to the dtype that a float was traced in gave the float itself, and now stands in all its later uses."""
    if not (callee_name(node.target) or "").startswith(("aten.to.", "aten.type_as.")):
        return False
    source, dtype = node.all_input_nodes[0], node.meta["val"].dtype
    return dtype.is_floating_point and source in traced and traced[source].dtype is dtype


def _keeps_its_dtype(node: Node) -> bool:
    """Indexing, an asm and the reading of a number give the same dtype for any operand."""
    callee = callee_name(node.target) or ""
    is_number = not isinstance(node.meta["val"], torch.Tensor | list | tuple)
    return is_number or callee.startswith(("higher_order.", "stepwell.", "aten.index."))
