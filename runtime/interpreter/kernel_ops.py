"""What one block of a kernel does. Each op is turned into a closure once, which all blocks of the grid then call.

Tiles and scalars are CPU tensors of their own dtype, so integers wrap as they do on a GPU.
"""

from collections.abc import Callable, Generator, Sequence
from functools import partial, reduce, singledispatch
from inspect import isgeneratorfunction
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import kernel, scalar
from ...dialects.attention import AttendOp
from ...dialects.template import SplicedOp
from ...ir.errors import StepwellError
from ...ir.types import dtype_of, shape_of
from .arithmetic import Combine, function_of
from .attention_ops import run_attend
from .buffers import Buffer, Turn, check_vectors
from .memory import poison, torch_dtype
from .template_ops import run_spliced

_CPU = torch.device("cpu")
_PROGRAM_ID = 0  # its register

Registers = list[Any]
# A block may also yield a list of values. It then gets back that list from each block of its cluster.
Running = Generator[Turn | list[Tensor], Any, list[Any]]
# From operands to the result, or a list of results. One that lets other blocks run is a generator that returns them.
Closure = Callable[..., Any]


class KernelProgram:
    def __init__(self, function: kernel.FuncOp) -> None:
        self.numbers: dict[SSAValue, int] = {}
        self.vector_axis = function.vector_axis
        self.body = self._compile(function.body.block)

    def start(self, program_id: int, arguments: Sequence[Any]) -> Running:
        registers: Registers = [None] * (len(self.numbers) + 1)
        registers[_PROGRAM_ID] = torch.tensor(program_id, dtype=torch.int32)
        return self.body(registers, arguments)

    def _registers_of(self, values: Sequence[SSAValue]) -> list[int]:
        return [self.numbers.setdefault(value, len(self.numbers) + 1) for value in values]

    def _compile(self, block: Block) -> Callable[[Registers, Sequence[Any]], Running]:
        parameters, yielded = self._registers_of(block.args), []
        steps = []
        for op in block.ops:
            sources = [_PROGRAM_ID] if isinstance(op, kernel.ProgramIdOp) else self._registers_of(op.operands)
            if isinstance(op, scf.YieldOp | scalar.YieldOp):
                yielded = sources
                continue
            has_blocks = isinstance(op, scf.ForOp | scf.IfOp | SplicedOp | AttendOp)
            closure = self._control_flow(op) if has_blocks else _closure(op)
            if isinstance(op, kernel.LoadOp | kernel.StoreOp | kernel.AtomicOp) and op.width > 1:
                check = partial(_check_width, op.width, self.vector_axis, op.ragged)
                steps.append((check, False, False, self._registers_of([op.offset, *filter(None, [op.mask])]), []))
            steps.append((closure, has_blocks, isgeneratorfunction(closure), sources, self._registers_of(op.results)))

        def run(registers: Registers, arguments: Sequence[Any]) -> Running:
            for register, argument in zip(parameters, arguments):
                registers[register] = argument
            for closure, has_blocks, takes_turns, sources, targets in steps:
                operands = [registers[source] for source in sources]
                results = closure(registers, *operands) if has_blocks else closure(*operands)
                if takes_turns:
                    results = yield from results
                for target, result in zip(targets, results if isinstance(results, list) else [results]):
                    registers[target] = result
            return [registers[source] for source in yielded]

        return run

    def _control_flow(self, op: Operation) -> Closure:
        bodies = [self._compile(region.block if region.blocks else Block()) for region in op.regions]

        if isinstance(op, SplicedOp):
            return partial(run_spliced, op, bodies)
        if isinstance(op, AttendOp):
            return partial(run_attend, op, bodies)

        def branch(registers: Registers, condition: Tensor) -> Running:
            return (yield from bodies[0 if condition else 1](registers, ()))

        def loop(registers: Registers, start: Tensor, stop: Tensor, step: Tensor, *initial: Tensor) -> Running:
            if step <= 0:
                raise StepwellError(f"the step of a loop must be positive, not {int(step)}")
            carried = list(initial)
            for position in range(int(start), int(stop), int(step)):
                carried = yield from bodies[0](registers, [torch.tensor(position, dtype=start.dtype), *carried])
            return carried

        return loop if isinstance(op, scf.ForOp) else branch


def _check_width(width: int, axis: int, is_ragged: bool, offset: Tensor, mask: Tensor | None = None) -> None:
    check_vectors(offset, None if is_ragged else mask, width, axis)


@singledispatch
def _closure(op: Operation) -> Closure:
    raise StepwellError(f"{op.name} cannot run inside a kernel")


@_closure.register
def _elementwise(op: scalar.ElementwiseOp) -> Closure:
    function = function_of(op, _CPU)
    if op.operands:
        return function
    constant = function().expand(shape_of(op.result))
    return lambda: constant


@_closure.register
def _program_id(op: kernel.ProgramIdOp) -> Closure:
    return lambda program_id: program_id


@_closure.register
def _range(op: kernel.RangeOp) -> Closure:
    shape = shape_of(op.result)
    positions = torch.arange(max(shape), dtype=torch.int32).view(shape)
    return lambda: positions


@_closure.register
def _broadcast(op: kernel.BroadcastOp) -> Closure:
    shape = shape_of(op.result)
    return lambda source: source.expand(shape)


@_closure.register
def _transpose(op: kernel.TransposeOp) -> Closure:
    return torch.t


@_closure.register
def _repeat(op: kernel.RepeatOp) -> Closure:
    return partial(torch.repeat_interleave, repeats=op.times, dim=op.axis)


@_closure.register
def _interleave(op: kernel.InterleaveOp) -> Closure:
    axis = op.axis
    return lambda *parts: torch.stack(parts, axis + 1).flatten(axis, axis + 1)


@_closure.register
def _deal(op: kernel.DealOp) -> Closure:
    axis = op.axis
    return lambda tile: list(tile.unflatten(axis, (-1, 2)).unbind(axis + 1))


@_closure.register
def _dot(op: kernel.DotOp) -> Closure:
    return lambda left, right, total: (total + left.double() @ right.double()).float()


@_closure.register
def _load(op: kernel.LoadOp) -> Closure:
    def load_or_zero(buffer: Buffer, offset: Tensor, mask: Tensor) -> Tensor:
        return buffer.load(offset, mask).masked_fill(~mask, 0)

    return load_or_zero if op.zeroed and op.mask else Buffer.load


@_closure.register
def _store(op: kernel.StoreOp) -> Closure:
    return Buffer.store


@_closure.register
def _atomic(op: kernel.AtomicOp) -> Closure:
    return partial(Buffer.atomic, combine={"add": torch.add, "max": torch.maximum, "min": torch.minimum}[op.combine])


@_closure.register
def _shared(op: kernel.SharedOp) -> Closure:
    dtype = torch_dtype(kernel.element_type(op.result))
    return lambda: Buffer(f"%{op.result.name_hint or 'shared'}", poison((op.size,), dtype).clone())


@_closure.register
def _barrier(op: kernel.BarrierOp) -> Closure:
    return lambda: None  # all lanes finish each op before the next begins


@_closure.register
def _prefetch(op: kernel.PrefetchOp) -> Closure:
    return lambda buffer, offset: None


@_closure.register
def _flag(op: kernel.FlagOp) -> Closure:
    first, raised = torch.tensor(0), torch.tensor(1, dtype=torch.int32)
    return lambda buffer, condition: buffer.store(first, raised, condition.any())


@_closure.register
def _reduce(op: kernel.ReduceOp) -> Closure:
    combine, shape = Combine(op.combine.block, _CPU), shape_of(op.results[0])

    def in_block(*tiles: Tensor) -> list[Tensor]:
        return [result.reshape(shape) for result in combine.reduce(tiles)]

    def in_cluster(*tiles: Tensor) -> Running:
        by_block = yield in_block(*tiles)
        return reduce(lambda left, right: combine(*left, *right), by_block)

    return in_cluster if op.cluster else in_block


@_closure.register
def _sort(op: kernel.SortOp) -> Closure:
    return lambda tile: tile.sort(-1).values


@_closure.register
def _scan(op: kernel.ScanOp) -> Closure:
    combine, reverse = Combine(op.combine.block, _CPU), op.reverse
    return lambda *tiles: combine.scan(tiles, -1, reverse)


@_closure.register
def _extract(op: kernel.ExtractOp) -> Closure:
    shape = shape_of(op.result)

    def extract(tile: Tensor, position: Tensor) -> Tensor:
        exists = 0 <= int(position) < tile.shape[-1]
        return tile[..., int(position)].reshape(shape) if exists else poison(shape, tile.dtype)

    return extract


@_closure.register
def _opaque(op: kernel.OpaqueOp) -> Closure:
    return lambda tile: tile


@_closure.register
def _publish(op: kernel.PublishOp) -> Closure:
    return Buffer.publish


@_closure.register
def _lookback(op: kernel.LookbackOp) -> Closure:
    dtypes = [torch_dtype(dtype_of(value)) for value in op.values]

    def look_back(workspace: Buffer, offset: Tensor, mask: Tensor) -> Running:
        return (yield from workspace.look_back(offset, mask, dtypes))

    return look_back
