"""Opening up `torch.autocast` regions, so that the views and mutation inside them are seen."""

from xdsl.ir import Block

from ...dialects import prim
from ...dialects.aten import AtenCallOp
from ...ir.builder import Builder, replace, terminator
from ...ir.literals import Named, Ref
from .schemas import schema_of

_AUTOCAST = "higher_order.wrap_with_autocast"


def narrow_autocast_regions(block: Block) -> None:
    """Replaces each region by its ops, of which those that autocast might touch get a region of their own."""
    for op in block.ops:
        if isinstance(op, AtenCallOp) and op.callee == _AUTOCAST:
            _open(op, {})


def _open(op: AtenCallOp, outer: dict[object, list[object]]) -> None:
    """`outer` holds the settings of the regions around this one, by device."""
    assert op.parent is not None
    modes = outer | {op.args[0]: op.args[:4]}
    body = op.regions[0].block
    for argument, leaf in zip(body.args, op.args[5:]):
        if isinstance(leaf, Ref):
            argument.replace_all_uses_with(op.operands[leaf.position])
    *inner_ops, _ = body.ops
    for inner in inner_ops:
        inner.detach()
        op.parent.insert_op_before(inner, op)
        if isinstance(inner, AtenCallOp) and inner.callee == _AUTOCAST:
            _open(inner, modes)
        elif isinstance(inner, AtenCallOp) and schema_of(inner.callee).may_autocast:
            for mode in modes.values():
                inner = _wrap(inner, mode) if mode[2] else inner
    replace(op, *terminator(body).operands)


def _wrap(op: AtenCallOp, mode: list[object]) -> AtenCallOp:
    body = Block(arg_types=op.operand_types)
    inner = op.clone()
    inner.operands = body.args
    body.add_ops([inner, prim.YieldOp.make(inner.results)])
    args = [*mode, Named("region", 0), *map(Ref, range(len(op.operands)))]
    wrapped = Builder.before(op).add(AtenCallOp.make(op.operands, op.result_types, [body], callee=_AUTOCAST, args=args))
    replace(op, *wrapped.results)
    return wrapped
