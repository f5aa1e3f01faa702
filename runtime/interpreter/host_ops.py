"""What the CPU does around kernels."""

import torch
from torch import Tensor

from ...dialects import host, prim
from ...ir.errors import StepwellError
from ...ir.layout import span
from ...ir.op import source_of
from ...tensor_memory import fill, shares_memory
from .frame import Frame, is_stored, runs
from .grid import launch
from .memory import poison


@runs(host.GuardOp)
def _guard(frame: Frame, op: host.GuardOp) -> None:
    if not frame.evaluate(op.condition):
        raise StepwellError(op.message)


@runs(host.AllocOp)
def _alloc(frame: Frame, op: host.AllocOp) -> list[Tensor]:
    shape, strides, dtype = frame.layout_of(op.result)
    memory = poison([span(shape, strides)], dtype, frame.device_of(op.result))
    return [(memory.zero_() if op.zeroed else memory).as_strided(shape, strides)]


@runs(host.FreeOp)
def _free(frame: Frame, op: host.FreeOp, *tensors: Tensor) -> None:
    for value in op.tensors:
        frame.values.pop(value, None)


@runs(host.ViewOp)
def _view(frame: Frame, op: host.ViewOp, source: Tensor) -> list[Tensor]:
    shape, strides, _ = frame.layout_of(op.result)
    source = frame.in_memory(op.source, source)
    try:
        return [source.as_strided(shape, strides, source.storage_offset() + frame.evaluate(op.offset))]
    except RuntimeError as error:
        raise StepwellError("host.view reaches outside its source's memory") from error


@runs(host.WriteOp)
def _write(frame: Frame, op: host.WriteOp, target: Tensor, value: Tensor) -> None:
    # A `prim.view` of the target is a value, which must not change, though it is kept as a view of this memory.
    for other, actual in frame.values.items():
        if not is_stored(other) and shares_memory(actual, target):
            frame.values[other] = actual.clone()
    fill(target, value.clone() if shares_memory(value, target) else value)


@runs(host.FaultFlagOp)
def _fault_flag(frame: Frame, op: host.FaultFlagOp) -> list[Tensor]:
    return [torch.zeros(1, dtype=torch.int32)]


@runs(host.WhenOp)
def _when(frame: Frame, op: host.WhenOp) -> None:
    if frame.evaluate(op.condition):
        frame.run(op.body.block)


@runs(host.LaunchOp)
def _launch(frame: Frame, op: host.LaunchOp, *buffers: Tensor) -> None:
    kernel = frame.machine.kernels[op.kernel]
    if isinstance(kernel, prim.KernelOp):
        inputs = len(kernel.block.args)
        for output, result in zip(buffers[inputs:], frame.run_isolated(kernel.block, buffers[:inputs])):
            fill(output, result)
        return
    tensors = list(map(frame.in_memory, op.buffers, buffers))
    sizes, blocks = frame.sizes_of(op.sizes), frame.evaluate(op.grid)
    if callable(kernel):
        is_flag = [isinstance(value.owner, host.FaultFlagOp) for value in op.buffers]
        tensors = [tensor.to(frame.machine.device) if flag else tensor for tensor, flag in zip(tensors, is_flag)]
        kernel(blocks, tensors, sizes)
    else:
        launch(kernel, tensors, sizes, blocks, frame.machine.block_order)
    for value, tensor in zip(op.buffers, tensors):
        if isinstance(value.owner, host.FaultFlagOp) and tensor.item():
            raise StepwellError(value.owner.message, source_of(value.owner))
