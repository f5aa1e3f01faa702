"""The `simplify` pass: local rewrites and common subexpressions, in single sweeps."""

from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from ..dialects import prim, scalar
from ..dialects.program import compiled_blocks, ranges_of
from ..dialects.template import hook_blocks
from ..ir.builder import Builder, erase_unused, replace
from ..ir.layout import compose
from ..ir.op import source_of, structural_key
from ..ir.ranges import Ranges, linear_terms
from ..ir.remarks import remark
from ..ir.symbolic import dims
from ..ir.types import dtype_of, shape_of, tensor_type
from .decompose.tensors import scatter_target
from .evaluate import constant_behind
from .tangles import store_tangled_values


@dataclass(frozen=True)
class Simplify(ModulePass):
    """Composes views, folds constants, merges equal ops, drops unused ones, and turns flip-scan-flip into one scan."""

    name = "simplify"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        ranges = ranges_of(op)
        for block in compiled_blocks(op):
            store_tangled_values(block, ranges)
            simplify_block(block, ranges)
            for hook in hook_blocks(block):
                simplify_block(hook, ranges)
            flipped = [scan for scan in block.ops if isinstance(scan, prim.ScanOp) and _is_read_backwards(scan)]
            for scan in flipped:
                _reverse(scan)
            if flipped:
                simplify_block(block, ranges)


def simplify_block(block: Block, ranges: Ranges) -> None:
    seen: dict[Hashable, Operation] = {}
    for op in block.ops:
        if not isinstance(op, scalar.ElementwiseOp | prim.PureOp):
            continue
        folded = _fold_view(op, ranges) if isinstance(op, prim.ViewOp) else _fold_scalar(op)
        if isinstance(op, prim.ScatterOp) and op.result.type != op.target.type:  # its target folded to a stored tensor
            target = scatter_target(op.target, Builder.before(op), ranges)
            folded = prim.ScatterOp.make([target, *op.operands[1:]], [target.type], **op.settings())
        if isinstance(folded, SSAValue):
            replace(op, folded)
            continue
        if folded is not None:
            replace(op, Builder.before(op).value(folded))
            op = folded
        if (earlier := seen.setdefault(structural_key(op), op)) is not op:
            replace(op, *earlier.results)
    erase_unused(block)


def _fold_view(op: prim.ViewOp, sizes: Ranges) -> SSAValue | Operation | None:
    shape = shape_of(op.result)
    ranges, source, index = sizes.over(shape), op.source, tuple(op.index)
    if isinstance(source.owner, prim.ViewOp):
        source, index = source.owner.source, ranges.simplify_all(compose(tuple(source.owner.index), index))
    producer = source.owner
    if isinstance(producer, scalar.ConstantOp):
        return scalar.ConstantOp.make([], op.result_types, value=producer.value)
    if isinstance(producer, prim.IotaOp):
        (expression,) = ranges.simplify_all(compose((producer.expression,), index))
        return prim.IotaOp.make([], op.result_types, expression=expression)
    if shape == shape_of(source) and ranges.simplify_all(index) == ranges.simplify_all(dims(len(shape))):
        return source
    return None if source is op.source else prim.ViewOp.make([source], op.result_types, index=list(index))


# `x + 0.0` is not `x` when x is -0.0, so addition is listed for integers only.
_RIGHT_IDENTITIES = {"mul": 1, "div": 1, "quot": 1, "sub": 0}
_INTEGER_IDENTITIES = _RIGHT_IDENTITIES | {"add": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0}


def _fold_scalar(op: Operation) -> SSAValue | Operation | None:
    if isinstance(op, scalar.CastOp):
        return _fold_cast(op)
    if isinstance(op, scalar.SelectOp) and (condition := scalar.constant_of(op.condition)) is not None:
        return op.if_true if condition else op.if_false
    if (
        isinstance(op, scalar.TableOp)
        and not dtype_of(op.operands[0]).is_float
        and (known := constant_behind(op.result)) is not None
    ):
        return scalar.constant(known, dtype_of(op.result), op.result.type)
    if isinstance(op, scalar.TableOp) and len(op.operands) == 2:
        identities = _RIGHT_IDENTITIES if dtype_of(op.result).is_float else _INTEGER_IDENTITIES
        right = scalar.constant_of(op.operands[1])
        if right is not None and right == identities.get(op.SPEC.name) and str(right) != "-0.0":
            return op.operands[0]
    return None


def _fold_cast(op: scalar.CastOp) -> SSAValue | Operation | None:
    source, target = dtype_of(op.source), dtype_of(op.result)
    value, producer = scalar.constant_of(op.source), op.source.owner
    if source is target:
        return op.source
    if value is not None and not (source.is_float and target.is_int and not target.lowest <= value <= target.highest):
        return scalar.constant(source.convert(value), target, op.result.type)
    if isinstance(producer, scalar.CastOp) and dtype_of(producer.source) is target:
        was_widened = source.kind == target.kind and source.bits > target.bits
        # Undoing `.float()` gives the 16-bit value back, which the program has now observed.
        rounding = producer.source.owner
        if was_widened and not op.implicit and isinstance(rounding, scalar.CastOp):
            rounding.implicit = False
        return producer.source if was_widened else None
    return None


def _is_read_backwards(scan: prim.ScanOp) -> bool:
    """Whether all that uses the scan, after any pointwise ops, is views that run against its dimension."""
    pending: list[SSAValue] = list(scan.results)
    seen, found = set(), False
    while pending:
        for use in pending.pop().uses:
            user = use.operation
            if isinstance(user, scalar.ElementwiseOp):
                pending += [] if user in seen else user.results
                seen.add(user)
                continue
            terms = linear_terms(user.index[scan.dim]) if isinstance(user, prim.ViewOp) else {}
            if [step for atom, step in terms.items() if atom != 1] != [-1]:
                return False
            found = True
    return found


def _reverse(scan: prim.ScanOp) -> None:
    """Scans the other way between two flips, which cancel those that the program wrote."""
    shape = shape_of(scan.inputs[0])
    index = [shape[dim] - 1 - at if dim == scan.dim else at for dim, at in enumerate(dims(len(shape)))]
    builder = Builder.before(scan)

    def flip(value: SSAValue) -> SSAValue:
        return builder.value(prim.ViewOp.make([value], [tensor_type(shape, dtype_of(value))], index=index))

    reversed_scan = scan.clone()
    reversed_scan.operands = [flip(value) for value in scan.inputs]
    reversed_scan.reverse = not scan.reverse
    remark("simplify", "flip, scan, flip became one scan in the other direction", source_of(scan))
    replace(scan, *map(flip, builder.add(reversed_scan).results))
