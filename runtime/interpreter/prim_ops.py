"""The pure ops on whole tensors. Constants and broadcasts stay strided views, which cost neither memory nor work."""

import torch
from torch import Tensor

from ...dialects import prim, scalar
from ...ir.errors import StepwellError
from ...ir.types import TensorType, dtype_of
from . import indexing
from .arithmetic import Combine, function_of
from .frame import Frame, runs
from .memory import flat_memory, torch_dtype, without_repeats

_SCATTER_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


@runs(scalar.ElementwiseOp)
def _elementwise(frame: Frame, op: scalar.ElementwiseOp, *operands: Tensor) -> list[Tensor]:
    if not isinstance(op.result.type, TensorType):
        raise StepwellError(f"outside a kernel or a combine region, {op.name} works on tensors")
    result = function_of(op, frame.device_of(op.result))(*map(without_repeats, operands))
    return [result.expand(frame.shape_of(op.result))]


@runs(prim.ViewOp)
def _view(frame: Frame, op: prim.ViewOp, source: Tensor) -> list[Tensor]:
    return [indexing.view(frame, source, op.index, frame.shape_of(op.result))]


@runs(prim.PadOp)
def _pad(frame: Frame, op: prim.PadOp, source: Tensor, filler: Tensor) -> list[Tensor]:
    return [indexing.pad(frame, source, op.index, filler)]


@runs(prim.GatherOp)
def _gather(frame: Frame, op: prim.GatherOp, source: Tensor, *indices: Tensor) -> list[Tensor]:
    shape = frame.shape_of(op.result)
    return [indexing.read_at(source, indexing.positions_of(frame, op.index, shape, source.device, indices), shape)]


@runs(prim.ScatterOp)
def _scatter(
    frame: Frame, op: prim.ScatterOp, target: Tensor, source: Tensor, mask: Tensor, *indices: Tensor
) -> list[Tensor]:
    positions = indexing.positions_of(frame, op.index, tuple(source.shape), source.device, indices)
    chosen = [position.expand(source.shape)[mask] for position in positions]
    result = frame.store(op.result, target)
    if mask.any():
        indexing.check_positions(chosen, tuple(target.shape))
        values, memory = source[mask], flat_memory(result)
        places = sum(map(torch.mul, chosen, result.stride()), torch.zeros_like(values, dtype=torch.int64))
        if op.unique and len(places.unique()) < len(places):
            raise StepwellError("two writes of a unique scatter meet")
        if op.combine == "set":
            memory[places] = values
        else:
            memory.scatter_reduce_(0, places, values, _SCATTER_REDUCTIONS[op.combine])
    return [result]


@runs(prim.IotaOp)
def _iota(frame: Frame, op: prim.IotaOp) -> list[Tensor]:
    shape = frame.shape_of(op.result)
    (values,) = indexing.positions_of(frame, [op.expression], shape, frame.device_of(op.result))
    return [values.to(torch_dtype(dtype_of(op.result))).expand(shape)]


@runs(prim.ReduceOp)
def _reduce(frame: Frame, op: prim.ReduceOp, *inputs: Tensor) -> list[Tensor]:
    if inputs[0].numel() == 0:
        shape = frame.shape_of(op.results[0])
        return [x.new_full((), identity).expand(shape) for x, identity in zip(inputs, op.identity)]
    kept = [dim for dim in range(inputs[0].dim()) if dim not in op.dims]
    rows = [x.permute(*kept, *op.dims).flatten(len(kept)) for x in inputs]
    return Combine(op.combine.block, inputs[0].device).reduce(rows)


@runs(prim.ScanOp)
def _scan(frame: Frame, op: prim.ScanOp, *inputs: Tensor) -> list[Tensor]:
    return Combine(op.combine.block, inputs[0].device).scan(inputs, op.dim, op.reverse)


@runs(prim.SortOp)
def _sort(frame: Frame, op: prim.SortOp, rows: Tensor) -> list[Tensor]:
    return [rows.sort(-1).values]


@runs(prim.MatmulOp)
def _matmul(frame: Frame, op: prim.MatmulOp, left: Tensor, right: Tensor) -> list[Tensor]:
    dtype = torch_dtype(dtype_of(op.result))
    return [left.to(dtype) @ right.to(dtype)]


@runs(prim.MaterializeOp)
def _materialize(frame: Frame, op: prim.MaterializeOp, source: Tensor) -> list[Tensor]:
    return [frame.store(op.result, source)]


@runs(prim.FusionOp)
def _fusion(frame: Frame, op: prim.FusionOp, *inputs: Tensor) -> list[Tensor]:
    return frame.run_isolated(op.block, inputs)
