"""Any scatter as a list of writes, each of which combines a row of values into the target's row with its key."""

import operator
from collections.abc import Iterator
from functools import cached_property, partial, reduce
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument

from ...dialects import host, prim
from ...dialects.program import compiled_blocks, main_of, ranges_of, signature_of
from ...ir.builder import Builder, replace
from ...ir.dtypes import DType
from ...ir.layout import flatten, unflatten
from ...ir.op import name_value
from ...ir.ranges import Ranges
from ...ir.symbolic import (
    FloorDiv,
    Index,
    Mod,
    Shape,
    Size,
    dims,
    free_symbols,
    gathered,
    is_symbolic,
    mod,
    plain,
    product,
)
from ...ir.types import dtype_of, shape_of
from ..accesses import dims_in, is_fusible, varying_dims
from ..decompose.tensors import Graph, Tensor, apply, where


def scatters_in(module: ModuleOp) -> Iterator["Writes"]:
    """The scatters that are not yet fused, and whose writes may meet."""
    ranges = ranges_of(module)
    for block in compiled_blocks(module):
        for op in list(block.ops):
            if isinstance(op, prim.ScatterOp) and not op.unique:
                yield Writes(op, ranges)


class Writes:
    """`count` writes of `width` values each, into `rows` rows.

    A key is the number of a row, or else `rows` for an index out of range, or `skipped` for a write that is masked.
    """

    def __init__(self, op: prim.ScatterOp, ranges: Ranges) -> None:
        self.op, self.ranges, self.graph = op, ranges, Graph(Builder.before(op), ranges)
        self.shape, self.target_shape, self.dtype = shape_of(op.source), shape_of(op.target), dtype_of(op.target)
        self.columns = columns_of(op)
        self.leading = self.shape[: len(self.shape) - len(self.columns)]
        self.row_dims = [dim for dim in range(len(self.target_shape)) if dim not in self.columns]
        self.row_shape: Shape = tuple(self.target_shape[dim] for dim in self.row_dims)
        self.column_shape: Shape = self.shape[len(self.leading) :]
        self.count, self.width, self.rows = product(self.leading), product(self.column_shape), product(self.row_shape)
        self.skipped = self.rows + 1

    @property
    def target(self) -> Tensor:
        return Tensor(self.graph, self.op.target)

    @property
    def source(self) -> Tensor:
        return Tensor(self.graph, self.op.source)

    @property
    def mask(self) -> Tensor:
        return Tensor(self.graph, self.op.mask)

    @property
    def indices(self) -> list[Tensor]:
        return [Tensor(self.graph, value) for value in self.op.indices]

    @cached_property
    def values(self) -> Tensor:
        write, column = dims(2)
        index = (*unflatten(write, self.leading), *unflatten(column, self.column_shape))
        return self.source.view((self.count, self.width), index)

    @cached_property
    def keys(self) -> Tensor:
        dtype = DType.i32 if self.ranges.bounds(self.skipped)[1] < 2**31 else DType.i64
        positions = [self._position(self.op.index[dim]) for dim in self.row_dims]
        key = self.graph.full((self.count,), 0, dtype)
        is_valid = key.like(True, DType.i1)
        for number, (position, size) in enumerate(zip(positions, self.row_shape)):
            fits = (position >= 0) & (position < size)
            key, is_valid = (key * size + position.to(dtype), is_valid & fits) if number else (position.to(dtype), fits)
        keys = where(self._for_each_write(self.mask), where(is_valid, key, self.rows), self.skipped)
        name_value(keys.value, "key")
        return keys

    def _for_each_write(self, tensor: Tensor) -> Tensor:
        return tensor.view((self.count,), self._first_column)

    @property
    def _first_column(self) -> Index:
        return *unflatten(dims(1)[0], self.leading), *(0,) * len(self.columns)

    def _position(self, expression: Size) -> Tensor:
        """The value of one expression of the index, for each write."""
        loaded = dict(zip(gathered(len(self.op.indices)), self.indices))
        if expression in loaded:
            return self._for_each_write(loaded[expression]).to(DType.i64)
        if not free_symbols(expression) & loaded.keys():
            return self._for_each_write(self.graph.iota(self.shape, plain(expression))).to(DType.i64)
        parts = [self._position(part) for part in expression.args]
        if expression.is_Pow:
            return reduce(operator.mul, parts[:1] * int(expression.exp))
        if not isinstance(expression, FloorDiv | Mod):
            return reduce(partial(apply, type(expression).__name__.lower()), parts)  # add, mul, min or max
        dividend, divisor = parts
        rest = apply("rem", apply("rem", dividend, divisor) + divisor, divisor)  # with the divisor's sign
        return rest if isinstance(expression, Mod) else apply("quot", dividend - rest, divisor)

    def write(self, target: Tensor, keys: Tensor, values: Tensor, mask: Tensor, **settings: Any) -> Tensor:
        """`target` with other writes combined into it. The last dimension of `values` runs over the columns."""
        index = dict(zip(self.row_dims, unflatten(gathered(1)[0], self.row_shape)))
        index |= dict(zip(self.columns, unflatten(dims(values.rank)[-1], self.column_shape)))
        if self.row_dims and all(size == 1 for size in self.row_shape):  # where a key of 1 would come out as row 0
            index[self.row_dims[0]] = gathered(1)[0]
        places, mask = [index[dim] for dim in sorted(index)], mask & keys.ne(self.skipped)
        return target.scatter(values, places, keys, mask=mask, combine=self.op.combine, **settings)

    def partition_of(self, partitions: Size) -> Size:
        """Neighbouring writes run at the same time, so they are the ones to keep apart."""
        return self.ranges.over(self.shape).simplify(mod(flatten(dims(len(self.leading)), self.leading), partitions))

    def replace_by(self, result: Tensor) -> None:
        replace(self.op, name_value(result.value, result.value.name_hint or self.op.result.name_hint))


def has_constant_keys(writes: Writes, module: ModuleOp) -> bool:
    """Whether the keys come from weights alone, and from none that the program changes."""
    block = main_of(module).body.block
    changed = {op.target for op in block.ops if isinstance(op, host.WriteOp)}
    constants = set(block.args[: len(signature_of(module).weights)]) - changed
    seen, pending = set(), [writes.op.mask, *writes.op.indices]
    while pending:
        value = pending.pop()
        if value not in constants and (isinstance(value, BlockArgument) or not is_fusible(value.owner)):
            return False
        if value not in constants and value not in seen:
            pending += value.owner.operands  # type: ignore[union-attr]
        seen.add(value)
    return not is_symbolic(writes.count)


def columns_of(op: prim.ScatterOp) -> list[int]:
    """The dimensions of the target along which the source's last ones run, whole, and with nothing else changing."""
    shape, target_shape = shape_of(op.source), shape_of(op.target)
    keyed = frozenset().union(*map(varying_dims, (op.mask, *op.indices)))
    columns: list[int] = []
    for dim, variable in reversed(list(enumerate(dims(len(shape))))):
        users = [at for at, expression in enumerate(op.index) if dim in dims_in([expression], len(shape))]
        if dim in keyed or len(users) != 1 or (op.index[users[0]], target_shape[users[0]]) != (variable, shape[dim]):
            break
        columns.insert(0, users[0])
    return columns
