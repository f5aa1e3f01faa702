"""The interpreter's core: the values and sizes of a running region, and the loop over its ops."""

import random
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import host, prim, scalar
from ...dialects.program import kernels_of, signature_of
from ...ir.errors import StepwellError
from ...ir.op import source_of
from ...ir.symbolic import Size, evaluate, is_symbolic, solve, substitute
from ...ir.types import TensorType, sizes_in, type_of
from ..calls import conform, fill
from .memory import device_named, torch_dtype
from .widen import Widener

# Takes the frame, the op and the values of its operands. Returns the values of its results, if it has any.
Handler = Callable[..., Sequence[Any] | None]
HandlerT = TypeVar("HandlerT", bound=Handler)
_HANDLERS: dict[type[Operation], Handler] = {}


def runs(kind: type[Operation]) -> Callable[[HandlerT], HandlerT]:
    """Registers the function that runs ops of a class, or of its subclasses."""

    def register(handler: HandlerT) -> HandlerT:
        _HANDLERS[kind] = handler
        return handler

    return register


@cache
def _handler_for(kind: type[Operation]) -> Handler:
    for base in kind.__mro__:
        if base in _HANDLERS:
            return _HANDLERS[base]
    raise StepwellError(f"{kind.name} cannot run outside a kernel")


def is_stored(value: SSAValue) -> bool:
    """Whether a value has memory of its own type's layout. The interpreter keeps the others in any layout it likes."""
    return not isinstance(value.owner, prim.PureOp | scalar.ElementwiseOp)


class Machine:
    """What all regions of one run share."""

    def __init__(self, module: ModuleOp, device: torch.device, block_order_seed: int | None) -> None:
        self.device = device
        self.is_retargeted = device.type != signature_of(module).device
        self.kernels: dict[str, Any] = dict(kernels_of(module))
        self.block_order = None if block_order_seed is None else random.Random(block_order_seed)
        self.widener: Widener | None = None
        self.last_uses = cache(_last_uses)


def _last_uses(block: Block) -> dict[Operation, list[SSAValue]]:
    """For each op, the block's own values that nothing after it needs."""
    last: dict[SSAValue, Operation] = {}
    for op in block.ops:
        users = op.walk() if isinstance(op, host.WhenOp) else [op]  # no other region sees outer values
        for value in (*(operand for user in users for operand in user.operands), *op.results):
            if value in last or value.owner is op or value.owner is block:
                last[value] = op
    dying: dict[Operation, list[SSAValue]] = {}
    for value, op in last.items():
        dying.setdefault(op, []).append(value)
    return dying


class Frame:
    def __init__(self, machine: Machine, sizes: dict[str, int]) -> None:
        self.machine = machine
        self.sizes = sizes
        self.values: dict[SSAValue, Any] = {}

    def run(self, block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
        """Runs a block in this frame, and returns what it yields."""
        self.values.update(zip(block.args, arguments))
        last_uses = self.machine.last_uses(block)
        for op in block.ops:
            try:
                if isinstance(op, func.ReturnOp | prim.YieldOp):
                    return [self.in_memory(value, self._read(value)) for value in op.operands]
                results = _handler_for(type(op))(self, op, *map(self._read, op.operands))
            except StepwellError as error:
                if error.source is None and source_of(op) is not None:
                    raise type(error)(str(error), source_of(op)) from error
                raise
            self.values.update(zip(op.results, results or ()))
            for value in last_uses.get(op, ()):
                self.values.pop(value, None)
        return []

    def run_isolated(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        """Runs a block in a frame of its own, so that sizes found inside a loop are found anew on each turn."""
        if len(arguments) != len(block.args):
            raise StepwellError(f"a region that takes {len(block.args)} arguments was given {len(arguments)}")
        inner = Frame(self.machine, dict(self.sizes))
        inner.bind_sizes(block.args, arguments)
        return inner.run(block, arguments)

    def _read(self, value: SSAValue) -> Any:
        if value not in self.values:
            raise StepwellError(f"%{value.name_hint or 'value'} is used after host.free, or before it is defined")
        return self.values[value]

    def bind_sizes(self, values: Sequence[SSAValue], actuals: Sequence[Any]) -> None:
        """Learns the size symbols that these values are the first to reveal: from shapes, and else from strides."""
        shapes, strides = [], []
        for value, actual in zip(values, actuals):
            if isinstance(actual, int):
                shapes += zip(sizes_in(value.type), [actual])
            elif isinstance(actual, Tensor) and isinstance(value.type, TensorType) and actual.dim() == value.type.rank:
                shapes += zip(value.type.shape, actual.shape)
                if value.type.data.strides and actual.layout is torch.strided:
                    strides += zip(value.type.strides, actual.stride())
        equations = [equation for equation in shapes + strides if is_symbolic(equation[0])]
        while any(self._solve(expression, actual) for expression, actual in equations):
            pass

    def _solve(self, expression: Size, actual: int) -> bool:
        unknowns = [size for size in expression.free_symbols if size.name not in self.sizes]
        if len(unknowns) != 1:
            return False
        known = {size: self.sizes[size.name] for size in expression.free_symbols if size.name in self.sizes}
        found = actual if expression.is_Symbol else solve(substitute(expression, known), unknowns[0], actual)
        if isinstance(found, int):
            self.sizes[unknowns[0].name] = found
        return isinstance(found, int)

    def evaluate(self, size: Size, variables: dict[str, Any] | None = None) -> Any:
        try:
            return evaluate(size, self.sizes | variables if variables else self.sizes)
        except NameError as error:
            raise StepwellError(f"no argument or earlier result reveals the size {error.name}") from None
        except ZeroDivisionError:
            raise StepwellError(f"the size {size} divides by zero") from None

    def sizes_of(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        return tuple(map(self.evaluate, sizes))

    def shape_of(self, value: SSAValue) -> tuple[int, ...]:
        return self.sizes_of(type_of(value).shape)

    def layout_of(self, value: SSAValue) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
        type_ = type_of(value)
        return self.sizes_of(type_.shape), self.sizes_of(type_.strides), torch_dtype(type_.dtype)

    def device_of(self, value: SSAValue) -> torch.device:
        device = type_of(value).device
        return self.machine.device if device is None else device_named(device)

    def conform(self, value: SSAValue, actual: Any) -> Any:
        """`actual` in the layout of the value's type, copied only if need be."""
        is_tensor = isinstance(value.type, TensorType) and isinstance(actual, Tensor)
        return conform(actual, *self.layout_of(value)) if is_tensor else actual

    def conform_if_same_shape(self, value: SSAValue, actual: Any) -> Any:
        """For places where a type may not hold, such as a region that PyTorch maps over extra dimensions."""
        is_tensor = isinstance(value.type, TensorType) and isinstance(actual, Tensor)
        return self.conform(value, actual) if is_tensor and actual.shape == self.shape_of(value) else actual

    def store(self, value: SSAValue, actual: Tensor) -> Tensor:
        """`actual` in fresh memory, in the layout of the value's type."""
        shape, strides, dtype = self.layout_of(value)
        return fill(torch.empty_strided(shape, strides, dtype=dtype, device=self.device_of(value)), actual)

    def in_memory(self, value: SSAValue, actual: Any) -> Any:
        """A value as code outside the interpreter must see it."""
        return actual if is_stored(value) else self.store(value, actual)
