"""Writing kernel IR: each op goes to the outermost place where its operands exist, and equal ops are written once."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from xdsl.dialects import scf
from xdsl.dialects.builtin import LocationAttr, UnknownLoc
from xdsl.ir import Block, Operation, Region, SSAValue

from ...dialects import kernel, scalar
from ...ir.dtypes import DType, Number
from ...ir.op import name_value
from ...ir.types import dtype_of, shape_of, tile_type

Values = list[SSAValue]


class Writer:
    """A kernel is a sequence of stages: the code before the first loop, its body, the code after it, and so on."""

    def __init__(self) -> None:
        self.stages: dict[int, Block] = {0: Block()}
        self.location: LocationAttr = UnknownLoc()
        self.earliest = 0  # the stage that new ops go to at the least
        self._stage_of: dict[SSAValue, int] = {}
        self._written: ChainMap[Hashable, Operation] = ChainMap()
        self._nested: Block | None = None

    def stage_of(self, *values: SSAValue) -> int:
        return max((self._stage_of.get(value, 0) for value in values), default=0)

    def define(self, value: SSAValue, stage: int) -> SSAValue:
        self._stage_of[value] = stage
        return value

    def add(self, op: Operation, stage: int = 0) -> Values:
        if getattr(op, "is_removable", False) and not op.regions:
            key = op.name, tuple(op.operands), op.result_types, frozenset(op.properties.items())
            if key in self._written:
                op.erase()
                return list(self._written[key].results)
            self._written[key] = op
        stage = max(
            stage, self.earliest, self.stage_of(*(operand for inner in op.walk() for operand in inner.operands))
        )
        op.location = self.location
        (self._nested or self.stages.setdefault(stage, Block())).add_op(op)
        return [self.define(result, stage) for result in op.results]

    def value(self, op: Operation, name: str | None = None) -> SSAValue:
        (result,) = self.add(op)
        return named(result, name)

    def constant(self, value: Number, dtype: DType) -> SSAValue:
        return self.value(scalar.constant(value, dtype))

    def apply(self, name: str, *operands: SSAValue | Number) -> SSAValue:
        """A scalar op. Numbers take the dtype of the other operands, and the narrower of two indices is widened."""
        typed = [item for item in operands[name == "select" :] if isinstance(item, SSAValue)]
        dtype = max(map(dtype_of, typed), key=lambda dtype: dtype.bits)
        values = [
            self.cast(item, dtype) if isinstance(item, SSAValue) else self.constant(item, dtype)
            for item in operands[name == "select" :]
        ]
        if name == "select":
            assert isinstance(operands[0], SSAValue)
            values.insert(0, operands[0])
        elif len(values) == 2:
            if name == "mul" and dtype.is_int and scalar.constant_of(values[0]) == 0 and not shape_of(values[1]):
                return values[0]
            identity = {"add": 0, "sub": 0, "mul": 1, "quot": 1}.get(name, -1) if dtype.is_int else -1
            if identity >= 0 and scalar.constant_of(values[1]) == identity:
                return values[0]
            if name == "add" and dtype.is_int and scalar.constant_of(values[0]) == 0:
                return values[1]
        return self.value(scalar.apply(name, *values))

    def all_of(self, conditions: Sequence[SSAValue]) -> SSAValue | None:
        result = None
        for condition in dict.fromkeys(conditions):
            result = condition if result is None else self.apply("and", result, condition)
        return result

    def cast(self, value: SSAValue, dtype: DType) -> SSAValue:
        if dtype_of(value) is dtype:
            return value
        known = scalar.constant_of(value)
        return self.value(scalar.cast(value, dtype)) if known is None else self.constant(known, dtype)

    def bitcast(self, value: SSAValue, dtype: DType) -> SSAValue:
        return value if dtype_of(value) is dtype else self.value(scalar.bitcast(value, dtype))

    def load(self, buffer: SSAValue, offset: SSAValue, *mask: SSAValue, zeroed: bool = False) -> SSAValue:
        type_ = tile_type(shape_of(offset), kernel.element_type(buffer))
        return self.value(kernel.LoadOp.make([buffer, offset, *mask], [type_], zeroed=zeroed and bool(mask)))

    def transpose(self, tile: SSAValue) -> SSAValue:
        return self.value(kernel.TransposeOp.make([tile], [tile_type(shape_of(tile)[::-1], dtype_of(tile))]))

    def dot(self, left: SSAValue, right: SSAValue, total: SSAValue, tf32: bool = False) -> SSAValue:
        return self.value(kernel.DotOp.make([left, right, total], [total.type], tf32=tf32))

    def broadcast(self, value: SSAValue, shape: Sequence[int]) -> SSAValue:
        if shape_of(value) == tuple(shape):
            return value
        return self.value(kernel.BroadcastOp.make([value], [tile_type(shape, dtype_of(value))]))

    def lanes(self, shape: Sequence[int], name: str) -> SSAValue:
        return self.value(kernel.RangeOp.make([], [tile_type(shape, DType.i32)]), name)

    def rebuild(self, op: scalar.ElementwiseOp, operands: Values) -> SSAValue:
        """A scalar op from another level, on tiles."""
        dtype = dtype_of(op.result)
        if isinstance(op, scalar.ConstantOp):
            return self.constant(op.value, dtype)
        type_ = scalar.elementwise_type(operands, dtype)
        properties = {key: value for key, value in op.properties.items() if key != "implicit"}
        return self.value(
            op.create(operands=operands, result_types=[type_], properties=properties), op.result.name_hint
        )

    def combine(self, region: Region, left: Values, right: Values) -> Values:
        """A combine region, applied to tiles."""
        values: dict[SSAValue, SSAValue] = dict(zip(region.block.args, (*left, *right)))
        *ops, last = region.block.ops
        for op in ops:
            assert isinstance(op, scalar.ElementwiseOp)
            values[op.result] = self.rebuild(op, [values[operand] for operand in op.operands])
        return [values[operand] for operand in last.operands]

    def sweep(
        self, kind: type[kernel.ReduceOp | kernel.ScanOp], values: Values, region: Region, **settings: Any
    ) -> Values:
        types = [kernel.reduced_type(value) if kind is kernel.ReduceOp else value.type for value in values]
        return self.add(kind.make(values, types, [region.clone().detach_block(0)], **settings))

    def extract(self, values: Values, position: SSAValue | int) -> Values:
        at = self.cast(position, DType.i32) if isinstance(position, SSAValue) else self.constant(position, DType.i32)
        return [self.value(kernel.ExtractOp.make([value, at], [kernel.reduced_type(value)])) for value in values]

    @contextmanager
    def _inside(self, block: Block) -> Iterator[None]:
        outer = self._nested, self._written
        self._nested, self._written = block, self._written.new_child()
        yield
        self._nested, self._written = outer

    def branch(
        self, condition: SSAValue, then: Callable[[], Values], otherwise: Callable[[], Values] | None = None
    ) -> Values:
        regions, results = [], []
        for build in filter(None, (then, otherwise)):
            with self._inside(block := Block()):
                results = build()
            block.add_op(scf.YieldOp(*results))
            regions.append(Region(block))
        return self.add(scf.IfOp(condition, [result.type for result in results], *regions))

    def repeat(
        self, stop: SSAValue, step: int, initial: Values, body: Callable[[SSAValue, Values], Values], stage: int = 0
    ) -> Values:
        """A loop from 0 to `stop`, in which `body` turns the carried values into the next."""
        block = Block(arg_types=[stop.type, *(value.type for value in initial)])
        with self._inside(block):
            results = body(named(block.args[0], "start"), list(block.args[1:]))
        block.add_op(scf.YieldOp(*results))
        bounds = self.constant(0, dtype_of(stop)), stop, self.constant(step, dtype_of(stop))
        return self.add(scf.ForOp(*bounds, initial, block), stage)


def named(value: SSAValue, name: str | None) -> SSAValue:
    is_anonymous = value.name_hint is None and scalar.constant_of(value) is None
    return name_value(value, name) if is_anonymous else value
