"""`aten.call` and `prim.call`: from operands and literals to a call into PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects import func
from xdsl.ir import Block, SSAValue

from ...dialects import prim
from ...dialects.aten import AtenCallOp
from ...dialects.calls import CallOp
from ...dialects.host import is_read
from ...dialects.program import is_compiled
from ...ir.builder import terminator
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.literals import Named, Ref, format_literal
from ...ir.types import TensorType, dtype_of
from ...tensor_memory import shares_memory
from .. import calls
from .frame import Frame, runs
from .memory import device_named, torch_dtype
from .widen import ON_BITS, wide_dtype


def _region_function(frame: Frame, op: CallOp, block: Block) -> Callable[..., Any]:
    is_lowered = is_compiled(op, block)
    is_bare = "bare" in terminator(block).attributes

    def run_region(*arguments: Any) -> Any:
        inner = frame
        if is_lowered and len(arguments) == len(block.args):
            inner = Frame(frame.machine, dict(frame.sizes))
            inner.bind_sizes(block.args, arguments)
            arguments = tuple(map(inner.conform_if_same_shape, block.args, arguments))
        results = inner.run_isolated(block, arguments)
        return results[0] if is_bare else tuple(results)

    return run_region


def _literal(frame: Frame, op: CallOp, leaf: Any) -> Any:
    match leaf:
        case DType():
            return torch_dtype(leaf)
        case Named("device", None):
            return frame.machine.device
        case Named("device", str(name)):
            return device_named(name)
        case Named("layout" | "memory_format", str(name)) if type(vars(torch).get(name)) is getattr(torch, leaf.kind):
            return getattr(torch, name)
        case Named("complex", [int() | float() as real, int() | float() as imaginary]):
            return complex(real, imaginary)
        case Named("operator", str(name)):
            return calls.resolve(name)
        case Named("region", int(number)):
            return _region_function(frame, op, op.regions[number].block)
        case Named():
            raise StepwellError(f"PyTorch has no {format_literal(leaf)}")
        case _:
            return frame.evaluate(leaf)


def _arguments(frame: Frame, op: CallOp, operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    return op.arguments(operands.__getitem__, lambda leaf: _literal(frame, op, leaf))


def _accept(frame: Frame, op: CallOp, results: list[Any]) -> None:
    if len(results) != len(op.results):
        raise StepwellError(f"{op.callee} gave {len(results)} results, but the IR expects {len(op.results)}")
    for value, result in zip(op.results, results):
        if isinstance(value.type, TensorType) and not isinstance(result, Tensor):
            raise StepwellError(f"{op.callee} gave {type(result).__name__}, but the IR expects a tensor")
    frame.bind_sizes(op.results, results)


def _at_traced_width(value: SSAValue, result: Any) -> Any:
    is_float = isinstance(value.type, TensorType) and value.type.dtype.is_float and result.is_floating_point()
    return result.to(torch_dtype(dtype_of(value))) if is_float else result


@runs(AtenCallOp)
def _aten_call(frame: Frame, op: AtenCallOp, *operands: Any) -> list[Any]:
    args, kwargs = _arguments(frame, op, operands)

    def run_eagerly() -> list[Any]:
        results = calls.call(op.callee, args, kwargs)
        _accept(frame, op, results)
        if not frame.machine.is_retargeted or not isinstance(op.parent_op(), func.FuncOp):
            return results
        # This device's ops may choose other strides and widths than the traced one's, and those that follow would fail.
        return [
            result
            if any(shares_memory(result, operand) for operand in operands)
            else frame.conform_if_same_shape(value, _at_traced_width(value, result))
            for value, result in zip(op.results, results)
        ]

    widener = frame.machine.widener
    if widener is not None and widener.only == "wide" and op.callee in ON_BITS:  # in a region that runs in f64
        args, kwargs = _arguments(frame, op, list(map(_at_traced_width, op.operands, operands)))
        return [result.to(wide_dtype(result.dtype)) for result in calls.call(op.callee, args, kwargs)]
    return run_eagerly() if widener is None else widener.call(op.callee, args, kwargs, run_eagerly)


def _addmm_gelu(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """What cuBLASLt computes. On a CPU, PyTorch's op would take the GELU that has `erf`."""
    total = torch.addmm(bias.float(), left.float(), right.float())
    return torch.nn.functional.gelu(total, approximate="tanh").to(left.dtype)


@runs(prim.PrimCallOp)
def _prim_call(frame: Frame, op: prim.PrimCallOp, *actuals: Any) -> list[Any]:
    operands = list(map(frame.in_memory, op.operands, actuals))
    for position in op.updates:
        operands[position] = calls.copy_of(operands[position])
    args, kwargs = _arguments(frame, op, operands)
    match op.through:
        case None if op.library and op.callee == "aten._addmm_activation.default" and kwargs.get("use_gelu"):
            results = [_addmm_gelu(*args)]
        case None:
            results = calls.call(op.callee, args, kwargs) + [operands[position] for position in op.updates]
        case (int(which), Ref(position)):
            results = [calls.write_through(op.callee, args, kwargs, which, operands[position])]
        case _:
            raise StepwellError("`through` names one of the callee's results and the value to write")
    _accept(frame, op, results)
    if op.is_autocast:
        results = list(map(_at_traced_width, op.results, results))
    # Some ops have by-products whose very shapes differ between devices. They do no harm while unused.
    return [frame.conform(value, result) if is_read(value) else result for value, result in zip(op.results, results)]
