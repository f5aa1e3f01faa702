"""The inputs that a graph from Dynamo changes, and whether others share their memory.

AOTAutograd takes the inputs of every call to lie in memory as those of the first did, and Dynamo does not guard that.
"""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from . import torch_api
from .lowering.importer.lost_writes import LostWrite, may_repeat, written_arguments
from .lowering.importer.nodes import all_nodes, example_of
from .lowering.importer.outside_tensors import RESHAPES_IN_PLACE, tensors_in, written_by
from .tensor_memory import find_overlap

SHARES_MEMORY = "it changes an input that shares memory with another"
_KEEP_VALUES = (*RESHAPES_IN_PLACE, "detach_", "requires_grad_")


class ChangedInputs:
    def __init__(self, graph: GraphModule, examples: Sequence[Any]) -> None:
        targets = (target for node in all_nodes(graph) for target in _targets(node))
        changed = {tensor.untyped_storage() for target in targets for tensor in _data_of(target)}
        self.nodes = {
            position: node
            for position, node in enumerate(graph.graph.find_nodes(op="placeholder"))
            if any(tensor.untyped_storage() in changed for tensor in _data_of(node))
        }
        self._are_plain = not any(isinstance(value, list) or torch_api.is_wrapper(value) for value in examples)
        self._apart_at: list[Any] | None = None

    def check_examples(self, examples: Sequence[Any]) -> None:
        """Raises `LostWrite` if AOTAutograd should not be given them."""
        for node in self.nodes.values():
            if any(may_repeat(tensor, guards=True) for tensor in _data_of(node)):
                raise LostWrite("it changes an input whose elements may share memory")
        if self.nodes and self._may_be_merged(examples):
            raise LostWrite(SHARES_MEMORY)

    def _may_be_merged(self, examples: Sequence[Any]) -> bool:
        """AOTAutograd makes one input of those in a changed storage, unless they are contiguous and apart."""
        tensors, written = self._tensors_in(examples)
        by_storage: dict[Any, list[Tensor]] = {}
        for tensor in tensors:
            by_storage.setdefault(tensor.untyped_storage(), []).append(tensor)
        groups = (by_storage[storage] for storage in {tensors[at].untyped_storage() for at in written})
        return any(
            not all(tensor.is_contiguous() for tensor in group) or find_overlap(group, range(len(group)))
            for group in groups
            if len(group) > 1
        )

    def overlap_others(self, arguments: Sequence[Any]) -> bool:
        """Sizes and strides are guarded or are arguments too, so a call at the last one's places needs no search."""
        if not self._are_plain:
            return find_overlap(*self._tensors_in(arguments)) is not None
        places = [value.data_ptr() if isinstance(value, Tensor) else value for value in arguments]
        if places != self._apart_at:
            if find_overlap(arguments, [*self.nodes]):
                return True
            self._apart_at = places
        return False

    def _tensors_in(self, arguments: Sequence[Any]) -> tuple[list[Tensor], list[int]]:
        """Those that hold the arguments' data, and the positions among them of the changed ones."""
        found = [(at, tensor) for at, value in enumerate(arguments) for tensor in torch_api.plain_tensors(value)]
        return [tensor for _, tensor in found], [place for place, (at, _) in enumerate(found) if at in self.nodes]


def _data_of(node: Node) -> list[Tensor]:
    return torch_api.plain_tensors(tensors_in(example_of(node)))


def _name_of(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    is_operator = getattr(node.target, "__module__", None) == "_operator"
    return f"__{name.rstrip('_')}__" if is_operator else name.partition(".")[0]


def _targets(node: Node) -> list[Node]:
    """The nodes whose tensors a call changes."""
    if node.op not in ("call_function", "call_method") or _name_of(node) in _KEEP_VALUES:
        return []
    args, kwargs = node.args, dict(node.kwargs)
    if inspect.isfunction(node.target):  # which may take `inplace` by position
        with suppress(TypeError):
            kwargs |= inspect.signature(node.target).bind(*args, **kwargs).arguments
    written: list[Any] = [written_by(_name_of(node), args, kwargs, kind=Node)]
    if len(overloads := torch_api.overloads_of(node.target)) == 1:  # a custom op's name tells nothing
        written += written_arguments(overloads[0], args, kwargs)
    targets: list[Node] = []
    map_arg(written, targets.append)
    return targets
