"""The tables of lowering rules, and what a rule is given.

A rule is registered under an op's name (`"add"`), for all its overloads and its in-place form, or under one overload
(`"max.dim"`). It takes a `Call`, then the op's arguments in the order of its schema. An argument that it does not take
must have its default, or else the op runs eagerly; so does an op whose rule raises `Unsupported`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ...ir.dtypes import DType, Number
from ...ir.symbolic import Shape, Size
from ...ir.types import TensorType
from .tensors import Graph, Tensor

Rule = Callable[..., Any]
RuleT = TypeVar("RuleT", bound=Rule)

RULES: dict[str, Rule] = {}  # give a tensor for each result, which is then rounded to the result's dtype
VIEW_RULES: dict[str, Rule] = {}  # take and give `Alias`es, or give None if the op copies with these arguments
SIZING_RULES: dict[str, Rule] = {}  # for ops that reveal a size, which their rule must compute on the device
POINTWISE: set[str] = set()  # the rules that may be used in the combine function of a scan


@dataclass(frozen=True)
class Call:
    """The op being lowered. Export has already worked out its result types, so rules need not."""

    graph: Graph
    results: tuple[TensorType, ...]

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    def full(self, value: Number | Size, dtype: DType | None = None) -> Tensor:
        return self.graph.full(self.shape, value, dtype or self.dtype)


def _register(table: dict[str, Rule], names: tuple[str, ...]) -> Callable[[RuleT], RuleT]:
    def register(function: RuleT) -> RuleT:
        for name in names:
            assert name not in table, f"two rules for {name}"
            table[name] = function
        return function

    return register


def rule(*names: str, pointwise: bool = False) -> Callable[[RuleT], RuleT]:
    POINTWISE.update(names if pointwise else ())
    return _register(RULES, names)


def sizing_rule(*names: str) -> Callable[[RuleT], RuleT]:
    return _register(SIZING_RULES, names)


def view_rule(*names: str) -> Callable[[RuleT], RuleT]:
    return _register(VIEW_RULES, names)
