"""Where a fused kernel must round as eager does, and where it may keep more digits.

`decompose` computes each 16-bit op in f32 and rounds the result with an `implicit` cast, as eager does. One pass here
pins the roundings that the program can observe; after fusion, the other removes those that are left.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from ..dialects import prim, scalar
from ..dialects.inline_asm import InlineAsmOp
from ..dialects.program import compiled_blocks
from ..dialects.template import hook_blocks
from ..ir.builder import Builder, erase_unused, replace
from ..ir.dtypes import DType
from ..ir.types import dtype_of, shape_of, tensor_type
from .accesses import is_fusible


@dataclass(frozen=True)
class PinRoundings(ModulePass):
    """Keeps eager's rounding ahead of each comparison, floor, index, bit cast or asm, or else `everywhere`."""

    name = "pin-roundings"

    everywhere: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in (inner for outer in compiled_blocks(op) for inner in (outer, *hook_blocks(outer))):
            observed: set[SSAValue] = set()
            for inner in filter(is_fusible, reversed(block.ops)):
                is_pinned = self.everywhere or not observed.isdisjoint(inner.results)
                if is_pinned:
                    _pin(inner)
                if isinstance(inner, prim.MatmulOp):  # the order of its sum moves the last bits anyway
                    continue
                if is_pinned or _observes_rounding(inner):
                    observed.update(value for value in inner.operands if dtype_of(value).is_float)


def _observes_rounding(op: Operation) -> bool:
    if isinstance(op, scalar.TableOp):
        return op.SPEC.stepwise
    return isinstance(op, scalar.BitcastOp | InlineAsmOp) or not all(dtype_of(item).is_float for item in op.results)


def _pin(op: Operation) -> None:
    if isinstance(op, scalar.CastOp):
        op.implicit = False
    elif isinstance(op, scalar.TableOp) and dtype_of(op.result).is_float:
        op.exact = op.SPEC.name == "mul" or op.SPEC.triton_fast is not None


@dataclass(frozen=True)
class ElideRoundings(ModulePass):
    """Keeps f32 between the 16-bit ops of one kernel, unless the rounding is pinned or the value is also stored."""

    name = "elide-roundings"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in compiled_blocks(op):
            fused = [fusion.block for fusion in block.ops if isinstance(fusion, prim.FusionOp)]
            for body in (*fused, *hook_blocks(block)):
                for inner in body.ops:
                    if isinstance(inner, scalar.CastOp) and dtype_of(inner.result) is DType.f32:
                        _elide(inner)
                erase_unused(body)


def _elide(widening: scalar.CastOp) -> None:
    view = widening.source.owner if isinstance(widening.source.owner, prim.ViewOp) else None
    rounding = (view.source if view else widening.source).owner
    if not isinstance(rounding, scalar.CastOp) or not rounding.implicit or _is_stored(rounding.result):
        return
    value = rounding.source
    if view is not None:
        type_ = tensor_type(shape_of(view.result), DType.f32)
        value = Builder.before(widening).value(prim.ViewOp.make([value], [type_], index=view.index))
    replace(widening, value)


def _is_stored(value: SSAValue) -> bool:
    users = [use.operation for use in value.uses]
    return any(
        isinstance(user, prim.MaterializeOp) or (isinstance(user, prim.ViewOp) and _is_stored(user.result))
        for user in users
    )
