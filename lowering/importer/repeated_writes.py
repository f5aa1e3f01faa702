"""Finding in-place ops on a tensor whose elements share memory, as those of an expanded one do.

PyTorch makes a graph functional as if each element had a place of its own, and so gets these ops wrong.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, map_arg

from ...tensor_memory import may_repeat_places
from .nodes import all_nodes, example_of
from .outside_tensors import RESHAPES_IN_PLACE, written_by
from .sizes import hint_of

_KEEP_VALUES = (*RESHAPES_IN_PLACE, "detach_", "requires_grad_")


def write_to_repeats(graph_module: GraphModule) -> str | None:
    """Describes the first such op in a graph from export or Dynamo, if it has one."""
    for node in (node for node in all_nodes(graph_module) if node.op in ("call_function", "call_method")):
        name = _name_of(node.target)
        args, kwargs = map_arg((node.args, node.kwargs), example_of)
        if name not in _KEEP_VALUES and any(map(_repeats, written_by(name, args, kwargs))):
            return f"{name} changes a tensor whose elements share memory"
    return None


def _name_of(target: Any) -> str:
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    is_operator = getattr(target, "__module__", None) == "_operator"
    return f"__{name.rstrip('_')}__" if is_operator else name.partition(".")[0]


def _repeats(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    shape, strides = [hint_of(size) for size in tensor.shape], [hint_of(step) for step in tensor.stride()]
    # A size that depends on data may be more than 1. A stride that does is taken to keep its elements apart.
    known = [(2 if size is None else size, step) for size, step in zip(shape, strides) if step is not None]
    return 0 not in shape and may_repeat_places([size for size, _ in known], [step for _, step in known])
