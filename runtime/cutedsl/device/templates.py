"""What a template is given: its tensors, and hooks that take and give CuteDSL's own values."""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Numeric, cute

from .lanes import ir
from .memory import Pointer
from .tiles import Dtype, Tile, broadcast, full, tile


def tensor(pointer: Pointer, shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    """A tensor of no dimensions gets one, of one element."""
    return cute.make_tensor(pointer, cute.make_layout(tuple(shape) or (1,), stride=tuple(strides) or (1,)))


class Hook:
    """A generated function, with the pointers and sizes that it needs. It can be passed to kernels and into loops."""

    def __init__(self, function: Callable[..., Tile], dtypes: Sequence[Dtype], captured: Sequence[Any]) -> None:
        self.function, self.dtypes, self.captured = function, dtypes, captured

    def __extract_mlir_values__(self) -> list[Any]:
        return [value for each in self.captured for value in cutlass.extract_mlir_values(each)]

    def __new_from_mlir_values__(self, values: list[Any]) -> "Hook":
        captured = [rebuilt(old, new) for old, new in zip(self.captured, values, strict=True)]
        return Hook(self.function, self.dtypes, captured)

    def __call__(self, *values: Any) -> Any:
        """Takes single values, or `TensorSSA`s of one shape among which single values are broadcast."""
        if len(values) != len(self.dtypes):
            raise TypeError(f"{self.function.__name__} takes {len(self.dtypes)} values, not {len(values)}")
        shapes = [value.shape for value in values if isinstance(value, cute.TensorSSA)]
        if any(shape != shapes[0] for shape in shapes):
            raise TypeError(f"{self.function.__name__} takes vectors of one shape, not {shapes}")
        lanes = (cute.size(shapes[0]) if shapes else 1, 1)
        arguments = [broadcast(_as_tile(value, dtype), lanes) for value, dtype in zip(values, self.dtypes)]
        captured = [tile(each) if isinstance(each, Numeric) else each for each in self.captured]
        result = broadcast(self.function(*arguments, *captured), lanes)
        return _as_vector(result, shapes[0]) if shapes else result.item()


def rebuilt(old: Any, value: Any) -> Any:
    return cutlass.new_from_mlir_values(old, [value]) if isinstance(value, ir.Value) else value


def _as_tile(value: Any, dtype: Dtype) -> Tile:
    if isinstance(value, bool | int | float):
        return full(value, dtype)
    if isinstance(value, cute.TensorSSA):
        lanes = [value[position].ir_value() for position in range(cute.size(value.shape))]  # type: ignore[union-attr]
        return Tile(lanes, value.dtype, (len(lanes), 1)).to(dtype)
    return tile(cutlass.as_numeric(value) if not isinstance(value, Numeric) else value).to(dtype)


def _as_vector(value: Tile, shape: Any) -> Any:
    registers: Any = cute.make_rmem_tensor(shape, value.dtype)
    for position in range(len(value.lanes)):
        registers[position] = value.lane(position).item()
    return registers.load()
