"""Runs a module at any level, with one registered function for each op. This is what the IR means."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from ...dialects import host
from ...dialects.aten import AtenCallOp
from ...dialects.program import is_eager, main_of
from ...ir.errors import StepwellError
from ...ir.types import TensorType
from ..calls import fill
from . import attention_ops, call_ops, host_ops, prim_ops  # noqa: F401 (they register their ops)
from .frame import Frame, Machine
from .memory import torch_dtype
from .widen import Widener, wide_dtype


def interpret(
    module: ModuleOp,
    arguments: Sequence[Any],
    device: torch.device | str,
    *,
    block_order_seed: int | None = None,
    widen: bool = False,
    kernels: Mapping[str, Any] | None = None,
) -> list[Any]:
    """The results of `@main`.

    With `block_order_seed`, the blocks of each `kernel.func` start and interleave in a random order. With `widen`, an
    `aten` program gives its f64 reference. Arguments may then be widened already, to see mutations in full precision.
    `kernels` run in place of the module's own: each is another kernel's op, or a launcher for a GPU.
    """
    block = main_of(module).body.block
    frame = Frame(Machine(module, torch.device(device), block_order_seed), {})
    frame.machine.kernels.update(kernels or {})
    _check_arguments(frame, block, arguments, widen)
    with torch.no_grad():
        if widen:
            return _run_widened(frame, block, arguments)
        return frame.run(block, arguments) if is_eager(block) else _run_compiled(frame, block, arguments)


def _check_arguments(frame: Frame, block: Block, arguments: Sequence[Any], widen: bool) -> None:
    if len(arguments) != len(block.args):
        raise StepwellError(f"@main takes {len(block.args)} arguments, not {len(arguments)}")
    frame.bind_sizes(block.args, arguments)
    for position, (type_, argument) in enumerate(zip(block.arg_types, arguments)):
        if not isinstance(type_, TensorType):
            continue
        if not isinstance(argument, Tensor):
            raise StepwellError(f"argument {position} of @main must be a tensor, not {type(argument).__name__}")
        dtype = torch_dtype(type_.dtype)
        right_dtype = argument.dtype in (dtype, wide_dtype(dtype) if widen else dtype)
        if not right_dtype or argument.dim() != type_.rank or argument.shape != frame.sizes_of(type_.shape):
            found = f"{argument.dtype} of shape {list(argument.shape)}"
            raise StepwellError(
                f"argument {position} of @main must be {dtype} of shape {list(type_.shape)}, not {found}"
            )


def _run_compiled(frame: Frame, block: Block, arguments: Sequence[Any]) -> list[Any]:
    """Compiled code relies on the strides in its types, so it works on a copy of an argument that has others."""
    laid_out = [frame.conform(parameter, argument) for parameter, argument in zip(block.args, arguments)]
    results = frame.run(block, laid_out)
    written = {op.target for op in block.walk() if isinstance(op, host.WriteOp)}
    for parameter, argument, copy in zip(block.args, arguments, laid_out):
        if parameter in written and copy is not argument:
            fill(argument, copy)
    return results


def _run_widened(frame: Frame, block: Block, arguments: Sequence[Any]) -> list[Any]:
    if not all(isinstance(op, AtenCallOp | host.GuardOp | func.ReturnOp) for op in block.ops):
        raise StepwellError("only a program at the aten level can be widened to f64")
    widener = frame.machine.widener = Widener(frame.machine.device)
    narrow = [
        widener.narrowed(argument, torch_dtype(type_.dtype)) if isinstance(type_, TensorType) else argument
        for type_, argument in zip(block.arg_types, arguments)
    ]
    results = frame.run(block, narrow)
    for argument, copy in zip(arguments, narrow):
        if copy is not argument and not torch.equal(argument, widener.wide(copy)):
            fill(argument, widener.wide(copy))
    return [widener.wide(result) for result in results]
