"""What `aten.call` and `prim.call` share: a callee by name, with arguments nested as Python wrote them."""

from collections.abc import Callable
from typing import Any, ClassVar

from xdsl.irdl import traits_def, var_operand_def, var_region_def, var_result_def
from xdsl.traits import IsolatedFromAbove

from ..ir.literals import Named, Ref, format_literal, leaves, map_leaves
from ..ir.op import Op, require, setting


class CallOp(Op):
    """`@aten.add.Tensor(%x, 1, alpha=2)`. `region(0)` among the arguments is the op's first region, as a function.

    The results are the leaves of what the callee returns, without those that are `None`.
    """

    LABEL: ClassVar[str | None] = "callee"

    inputs = var_operand_def()
    outputs = var_result_def()
    bodies = var_region_def("single_block")
    callee: str = setting()
    args: list[Any] = setting()
    kwargs: dict[str, Any] = setting({})
    traits = traits_def(IsolatedFromAbove())

    @property
    def is_autocast(self) -> bool:
        """Autocast chooses dtypes by device, so the results of such a call are converted to those in their types."""
        return self.callee == "higher_order.wrap_with_autocast"

    def arguments(self, operand: Callable[[int], Any], other: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """(args, kwargs), with each operand replaced by `operand(position)` and every other leaf by `other(leaf)`."""
        return map_leaves(
            lambda leaf: operand(leaf.position) if isinstance(leaf, Ref) else other(leaf), (self.args, self.kwargs)
        )

    def check(self) -> None:
        require(self.callee.count(".") in (1, 2), "the callee is named like @aten.add.Tensor")
        for leaf in leaves((self.args, self.kwargs)):
            require(not isinstance(leaf, Ref) or leaf.position < len(self.operands), "refers to a missing operand")
            if isinstance(leaf, Named) and leaf.kind == "region":
                require(leaf.value in range(len(self.regions)), "refers to a missing region")

    def argument_texts(self, operands: list[str]) -> list[str]:
        def text(value: Any) -> str:
            return format_literal(value, lambda ref: operands[ref.position])

        # The op's own settings start with an underscore, to keep them apart from the callee's keywords.
        own = {f"_{key}": value for key, value in self.settings().items() if key not in CallOp.SETTINGS}
        return [*map(text, self.args), *(f"{key}={text(value)}" for key, value in (self.kwargs | own).items())]

    @classmethod
    def settings_from(cls, positional: list[Any], named: dict[str, Any]) -> dict[str, Any]:
        own = {key: named.pop(f"_{key}") for key in cls.SETTINGS if f"_{key}" in named}
        return {"args": positional, "kwargs": named} | own
