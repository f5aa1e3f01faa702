"""The `fold-masks` pass: what follows from positions alone is worked out once, while compiling."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from ..dialects import prim, scalar
from ..dialects.program import compiled_blocks, ranges_of
from ..ir.builder import Builder, erase, replace
from ..ir.layout import dense_strides, memory_order
from ..ir.literals import Ref
from ..ir.op import name_value, source_of
from ..ir.ranges import Ranges
from ..ir.remarks import remark
from ..ir.symbolic import dims
from ..ir.types import TensorType, dtype_of, shape_of, tensor_type, type_of
from .channels_last import replace_stored
from .positions import AtLeastZero, Positions
from .simplify import simplify_block

_ATTENTION = "aten.scaled_dot_product_attention.default"
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


@dataclass(frozen=True)
class FoldMasks(ModulePass):
    """Folds the masks and indices that positions decide, and drops a mask of attention that is causal or all true."""

    name = "fold-masks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        ranges = ranges_of(op)
        for block in compiled_blocks(op):
            if _fold_block(block, ranges):
                simplify_block(block, ranges)


def _fold_block(block: Block, ranges: Ranges) -> bool:
    positions, has_changed = Positions(ranges), False
    for op in block.ops:
        formula = positions.visit(op)
        if isinstance(op, prim.PrimCallOp) and op.callee == _ATTENTION:
            has_changed |= _drop_mask(op, positions, ranges)
        elif isinstance(formula, int) and op.operands and isinstance(op, scalar.ElementwiseOp | prim.PureOp):
            result = op.results[0]
            constant = Builder.before(op).add(scalar.constant(formula, dtype_of(result), result.type))
            positions.visit(constant)
            replace(op, constant.result)
            has_changed = True
        elif (deciding := _deciding_operand(op, positions)) is not None:
            replace(op, deciding)
            has_changed = True
    return has_changed


def _deciding_operand(op: Operation, positions: Positions) -> SSAValue | None:
    """`x` in `true & x` and in `false | x`."""
    if isinstance(op, scalar.TableOp) and op.SPEC.name in ("and", "or"):
        for constant, other in (op.operands, op.operands[::-1]):
            if positions[constant] is (op.SPEC.name == "and"):
                return other
    return None


def _drop_mask(call: prim.PrimCallOp, positions: Positions, ranges: Ranges) -> bool:
    """Without a mask in memory, PyTorch can choose kernels that skip what a causal mask hides."""
    given = dict(zip(_PARAMETERS, call.args)) | call.kwargs
    if not isinstance(place := given.pop("attn_mask", None), Ref) or given.get("is_causal") or given.get("dropout_p"):
        return False
    mask, queries, keys = (call.operands[leaf.position] for leaf in (place, given["query"], given["key"]))
    spans_both = shape_of(mask)[-2:] == (shape_of(queries)[-2], shape_of(keys)[-2])
    if positions[mask] is not True:
        rows_and_columns = dims(len(shape_of(mask)))[-2:]
        if not spans_both or positions[mask] != AtLeastZero(rows_and_columns[0] - rows_and_columns[1]):
            return False
        given["is_causal"] = True
    tensors = [call.operands[given.pop(name).position] for name in _PARAMETERS[:3]]
    if any(isinstance(value, Ref) for value in given.values()):
        return False
    settings = call.settings() | {"args": [Ref(0), Ref(1), Ref(2)], "kwargs": given}
    builder, old = Builder.before(call), call.results[0]
    new = builder.value(prim.PrimCallOp.make(tensors, [_likely_layout(queries, old, ranges)], **settings))
    kind = "is causal, so it becomes a flag" if given.get("is_causal") else "hides nothing, so it is dropped"
    remark(FoldMasks.name, f"the mask of this attention {kind}", source_of(call))
    replace_stored(old, name_value(new, old.name_hint), builder)
    erase(call)
    return True


def _likely_layout(queries: SSAValue, result: SSAValue, ranges: Ranges) -> TensorType:
    """The kernels for 16 bits follow the queries, whichever the mask led tracing to. A wrong guess costs a copy."""
    shape, dtype = shape_of(result), dtype_of(result)
    order = memory_order(type_of(queries).strides, ranges)
    if len(shape) != 4 or dtype.bits != 16 or order not in ((0, 1, 2, 3), (0, 2, 1, 3)):
        return type_of(result)
    return tensor_type(shape, dtype, dense_strides(shape, order))
