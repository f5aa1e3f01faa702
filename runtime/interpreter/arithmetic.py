"""Scalar ops and combine regions as functions on tensors. Whole tensors and a kernel's tiles both go through them."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from xdsl.ir import Block, SSAValue

from ...dialects import scalar
from ...dialects.inline_asm import InlineAsmOp
from ...dialects.scalar_table import SCALAR_OPS, spell
from ...ir.builder import terminator
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.types import dtype_of
from ..calls import tree_scan
from .memory import torch_dtype

_REDUCTIONS: dict[str | None, Callable[[Tensor, int], Tensor]] = {
    "add": lambda x, dim: _keeping_negative_zero(x.sum(dim, dtype=x.dtype), x, dim),
    "mul": lambda x, dim: x.prod(dim, dtype=x.dtype),
    "max": torch.amax,
    "min": torch.amin,
}
_BOOL_REDUCTIONS: dict[str | None, Callable[[Tensor, int], Tensor]] = {"or": torch.any, "and": torch.all}
_SCANS: dict[str | None, Callable[..., Tensor]] = {"add": torch.cumsum, "mul": torch.cumprod}


def _keeping_negative_zero(total: Tensor, terms: Tensor, dim: int) -> Tensor:
    """PyTorch starts a sum at +0.0. A kernel starts at the first term."""
    if not total.is_floating_point() or total.all():
        return total
    return torch.where((total == 0) & terms.signbit().all(dim), -0.0, total)


@cache
def _reference(name: str, dtype: DType) -> Callable[..., Tensor]:
    spec = SCALAR_OPS[name]
    return eval(f"lambda {', '.join('abc'[: spec.arity])}: {spell(spec.torch, dtype)}", {"torch": torch})


def function_of(op: scalar.ElementwiseOp, device: torch.device) -> Callable[..., Tensor]:
    """What a scalar op computes. Operands broadcast, and a constant is a single element."""
    dtype = torch_dtype(dtype_of(op.result))
    match op:
        case scalar.TableOp():
            return _reference(op.SPEC.name, dtype_of(op.operands[0]))
        case scalar.ConstantOp():
            constant = torch.full((), dtype_of(op.result).convert(op.value), dtype=dtype, device=device)
            return lambda: constant
        case scalar.CastOp():
            return lambda source: source.to(dtype)
        case scalar.BitcastOp():
            return lambda source: source.view(dtype)
        case scalar.SelectOp():
            return torch.where
        case InlineAsmOp():
            from .ptx import evaluate  # its table takes a tenth of a second to fill

            return lambda *operands: evaluate(op.signature, operands)[op.output]
    raise StepwellError(f"the interpreter cannot run {op.name}")


class Combine:
    """A combine region, and the reductions and scans that it defines. It always gets the earlier operands first."""

    def __init__(self, block: Block, device: torch.device) -> None:
        self.block = block
        self.single_op = scalar.single_op_of(block)
        self.steps = [(op, function_of(op, device)) for op in block.ops if isinstance(op, scalar.ElementwiseOp)]

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        values: dict[SSAValue, Tensor] = dict(zip(self.block.args, operands))
        for op, function in self.steps:
            values[op.result] = function(*(values[operand] for operand in op.operands))
        return [values[result].expand_as(operands[0]) for result in terminator(self.block).operands]

    def reduce(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Combines along the last dimension, which is not empty."""
        known = _BOOL_REDUCTIONS if inputs[0].dtype is torch.bool else _REDUCTIONS
        if self.single_op in known:
            return [known[self.single_op](inputs[0], -1)]
        while (length := inputs[0].shape[-1]) > 1:
            pairs = self(*(x[..., :-1:2] for x in inputs), *(x[..., 1::2] for x in inputs))
            inputs = [torch.cat([pair, x[..., -1:]], -1) for pair, x in zip(pairs, inputs)] if length % 2 else pairs
        return [x[..., 0] for x in inputs]

    def scan(self, inputs: Sequence[Tensor], dim: int, reverse: bool) -> list[Tensor]:
        if reverse:
            return [result.flip(dim) for result in self.scan([x.flip(dim) for x in inputs], dim, False)]
        if self.single_op in _SCANS:
            return [_SCANS[self.single_op](inputs[0], dim, dtype=inputs[0].dtype)]
        return [result.movedim(0, dim) for result in tree_scan(self, [x.movedim(dim, 0) for x in inputs])]
