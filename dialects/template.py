"""A user's CuteDSL kernel with its hooks, at each level. The kernel itself is known by its key in `ir.templates`."""

from collections.abc import Iterator
from typing import Any, ClassVar

from xdsl.ir import Block, Operation, SSAValue
from xdsl.irdl import traits_def, var_operand_def, var_region_def, var_result_def
from xdsl.traits import IsolatedFromAbove

from ..ir.literals import Ref, leaves
from ..ir.op import Op, define, require, setting
from ..ir.templates import HOOK_LANES
from ..ir.types import TensorType, has_elements, shape_of
from . import prim, scalar
from .attention import AttentionOp
from .kernel import BufferType, FuncOp

TEMPLATE_CALLEE = "higher_order.template"  # (key, inputs, regions, captured, parameters), as an `aten.call`


@define
class TemplateOp(Op):
    """Runs a template on its first `inputs` operands, which are stored, and gives new contiguous tensors.

    Each region is a hook. It takes its own arguments as vectors, and then the other operands, which hooks captured.
    It yields a vector in which each element comes from the arguments at the same position, and from no position itself.
    """

    name = "prim.template"
    UNNAMED: ClassVar[str | None] = "key"
    REMOVABLE: ClassVar[bool] = True

    tensors = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    hooks = var_region_def("single_block")
    key: str = setting()
    inputs: int = setting()
    parameters: dict[str, Any] = setting({})
    traits = traits_def(IsolatedFromAbove())

    @property
    def captured(self) -> list[SSAValue]:
        return list(self.operands[self.inputs :])

    def check(self) -> None:
        require(0 < self.inputs <= len(self.operands) and self.results, "needs an input and a result")
        for block in (region.block for region in self.regions):
            count, last = len(block.args) - len(self.captured), block.last_op
            takes_captured = count > 0 and block.arg_types[count:] == self.operand_types[self.inputs :]
            require(takes_captured, "a hook takes its own arguments, and then all that was captured")
            require(isinstance(last, prim.YieldOp) and len(last.operands) == 1, "a hook yields one value")
            assert last is not None
            require(isinstance(last.operands[0].owner, prim.MaterializeOp), "a hook yields a materialized value")
            require(_are_vectors([*block.args[:count], *last.operands]), f"hooks work on vectors of {HOOK_LANES}")


@define
class SplicedOp(Op):
    """All that a `kernel.func` of the strategy `template` does. The template itself decides on its grid.

    `tensors` has [buffer, shape, strides] for each of its inputs, and then each of its `outputs`, with `#k` for the
    operands. Each region is a hook on tiles, which may use the kernel's buffers and sizes.
    """

    name = "kernel.template"

    values = var_operand_def()
    hooks = var_region_def("single_block")
    key: str = setting()
    tensors: list[list[Any]] = setting()
    outputs: int = setting()
    parameters: dict[str, Any] = setting({})

    def check(self) -> None:
        parent = self.parent_op()
        is_alone = isinstance(parent, FuncOp) and parent.strategy == "template" and len(parent.body.block.ops) == 1
        require(is_alone, "must be the only op in a kernel of the strategy template")
        require(0 < self.outputs < len(self.tensors), "needs an input and an output")
        refs = [leaf.position for leaf in leaves(self.tensors) if isinstance(leaf, Ref)]
        require(max(refs, default=0) < len(self.operands), "refers to a missing operand")
        require(all(map(self._describes_tensor, self.tensors)), "each tensor is a buffer, a shape and strides")
        for block in (region.block for region in self.regions):
            last = block.last_op
            require(isinstance(last, scalar.YieldOp) and len(last.operands) == 1, "a hook yields one value")
            require(block.args and _are_vectors(list(block.args)), f"hooks work on tiles of {HOOK_LANES}")

    def _describes_tensor(self, entry: list[Any]) -> bool:
        match entry:
            case [Ref(position), [*shape], [*strides]] if len(shape) == len(strides):
                are_sizes = all(isinstance(size, int | Ref) for size in shape + strides)
                return are_sizes and isinstance(self.operands[position].type, BufferType)
        return False


def _are_vectors(values: list[SSAValue]) -> bool:
    return all(has_elements(value.type) and shape_of(value) == (HOOK_LANES,) for value in values)


def hook_blocks(block: Block) -> Iterator[Block]:
    """The hooks of the templates in a block, and the regions of its attention."""
    return (region.block for op in block.ops if isinstance(op, TemplateOp | AttentionOp) for region in op.regions)


def can_be_in_hook(op: Operation) -> bool:
    return isinstance(op, scalar.ElementwiseOp | prim.IndexedOp | prim.IotaOp | prim.MaterializeOp | prim.YieldOp)
