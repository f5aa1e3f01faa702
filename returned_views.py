"""The results of a graph from Dynamo that are views, with dynamic sizes, of an input that it changes.

AOTAutograd takes each from the input again, but with the strides and offset that it had in the input's new value.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
from torch import SymInt, Tensor
from torch.fx import GraphModule, Node

from . import torch_api
from .lowering.importer.lost_writes import LostWrite
from .lowering.importer.nodes import example_of
from .tensor_memory import shares_memory


class ReturnedViews:
    def __init__(self, graph: GraphModule, changed: Mapping[int, Node]) -> None:
        """Raises `LostWrite` if it cannot tell where one of them lies."""
        inputs = map(example_of, graph.graph.find_nodes(op="placeholder"))
        self._symbols = {_expression_of(value): at for at, value in enumerate(inputs) if isinstance(value, SymInt)}
        self._layouts: dict[int, tuple[int, list[Any]]] = {}  # by result: its input, and its offset and strides there
        results: Any = graph.graph.output_node().args[0]
        bases = {at: example_of(node) for at, node in changed.items()}
        for position, result in enumerate(results if bases else ()):
            view = example_of(result) if isinstance(result, Node) else None
            at = next((at for at, base in bases.items() if _is_dynamic_view(view, base)), None)
            if at is not None and not any(view is base for base in bases.values()):
                self._layouts[position] = at, self._layout_of(view, bases[at])

    def _layout_of(self, view: Any, base: Tensor) -> list[Any]:
        layout = [*map(_expression_of, (view.storage_offset() - base.storage_offset(), *view.stride()))]
        is_plain = view.dtype is base.dtype and not torch_api.is_wrapper(view) and not view.is_conj()
        if not is_plain or any(size.free_symbols - self._symbols.keys() for size in layout):
            raise LostWrite("it returns a view with dynamic sizes of an input that it changes")
        return layout

    def put_right(self, results: Any, arguments: Sequence[Any]) -> Any:
        if not self._layouts:
            return results
        results, sizes = list(results), {symbol: sympy.Integer(arguments[at]) for symbol, at in self._symbols.items()}
        for position, (at, layout) in self._layouts.items():
            offset, *strides = (int(size.xreplace(sizes)) for size in layout)
            base = arguments[at] if results[position].requires_grad else arguments[at].detach()
            results[position] = base.as_strided(results[position].shape, strides, base.storage_offset() + offset)
        return results


def _expression_of(size: int | SymInt) -> Any:
    return torch_api.size_node(size).expr if isinstance(size, SymInt) else sympy.Integer(size)


def _is_dynamic_view(view: Any, base: Any) -> bool:
    if not shares_memory(view, base):
        return False
    return any(isinstance(size, SymInt) for size in (*view.shape, *view.stride(), view.storage_offset()))
