"""Attention as a kernel around `kernel.attend`, which the Hopper template runs, and what that template can take."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from xdsl.ir import Attribute, Block, SSAValue

from ...dialects import host, kernel, prim, scalar
from ...dialects.attention import KEY, TEMPLATE_ROWS, AttendOp, AttentionOp
from ...ir.dtypes import DType
from ...ir.layout import compose, offset_of
from ...ir.literals import Ref
from ...ir.op import name_value
from ...ir.ranges import Ranges
from ...ir.symbolic import Size, is_symbolic
from ...ir.types import TensorType, dtype_of, scalar_type, tile_type, type_of
from ..tile.writer import Values, named
from .jobs import LOG2_E, AttentionKernel, Job
from .regions import streamed_by
from .walk import Run

_HOPPER = 90
_WIDEST = 256
_ALIGNED = 8  # elements in the 16 bytes to which the copy engine needs rows aligned
_LINE_BYTES = 128
_SLACK = 15.0  # weights up to 2^15 fit in f16


def template_keys(op: AttentionOp) -> int:
    """In a tile. The sums of wide values leave fewer registers for scores, and wide keys less shared memory."""
    return 128 if max(op.widths) <= 128 and (op.block is None or op.block[1] % 128 == 0) else 64


def can_be_copied(type_: TensorType, ranges: Ranges) -> bool:
    """Whether the copy engine can read a tensor with these strides."""
    steps = [step for size, step in zip(type_.shape[:3], type_.strides) if size != 1]
    has_rows = type_.strides[3] == 1 and (type_.strides[2] != 0 or type_.shape[2] == 1)
    return has_rows and all(ranges.is_multiple(step, _ALIGNED) for step in steps)


def why_no_template(op: AttentionOp, ranges: Ranges, target: host.TargetOp) -> str | None:
    if target.backend == "triton" or target.capability != _HOPPER:
        return f"the template needs CuteDSL and sm_{_HOPPER}"
    if op.dtype is DType.f32 or op.splits > 1:
        return "the template works on 16-bit floats"
    if any(width % _ALIGNED or width > _WIDEST for width in op.widths):
        return f"the template takes heads whose size is a multiple of {_ALIGNED}, up to {_WIDEST}"
    if op.block and (op.block[0] % TEMPLATE_ROWS or op.block[1] % 64):
        return f"the template takes masks whose blocks are multiples of {TEMPLATE_ROWS} by 64"
    return None if can_be_copied(type_of(op.results[0]), ranges) else "the template stores whole, aligned rows"


def build_template(op: AttentionOp, ranges: Ranges, processors: int) -> AttentionKernel:
    return _Template(op, ranges).build(processors)


class _Template(Job):
    def build(self, processors: int) -> AttentionKernel:
        op, writer, number = self.op, self.writer, scalar_type(DType.i32)
        turns = self.runs[0].count
        for run in self.runs[1:]:
            turns = writer.apply("add", turns, run.count)
        # Of a run's tiles, those that do overhang are sent to the hook for cut ones.
        kinds = [replace(self.runs[0], is_cut=False, may_overhang=False)]
        cut = replace(kinds[0], is_cut=any(run.is_cut for run in self.runs))
        cut = replace(cut, may_overhang=any(run.may_overhang for run in self.runs))
        is_always_cut = all(run.is_cut for run in self.runs)
        kinds = [cut] if is_always_cut else kinds + [cut] * (cut.is_cut or cut.may_overhang)

        self.streamed = streamed_by(op, is_always_cut)
        hooks = [self._region({"turn": number}, lambda turn: self._key_tile(turn, len(kinds) > 1))]
        hooks += self._scoring_regions(kinds)

        place = self.batch, self.head, self.key_batch, self.key_head, self.first_row
        operands = [*map(self.number, place), named(turns, "turns"), self.counter]
        pairs = zip((*op.operands[:3], op.results[0]), (*self.buffers[:3], self.outputs[op.results[0]]))
        settings = {
            "tensors": [self._describe(tensor, buffer, operands) for tensor, buffer in pairs],
            "keys": op.tile[1],
            "factor": op.factor * LOG2_E,
            "slack": 0.0 if op.results[2].uses else _SLACK,
            "empty": math.nan if op.empty == "nan" else 0.0,
            "processors": processors,
        }
        last = len(hooks) + 1
        attend = AttendOp.make(operands, [tile_type([TEMPLATE_ROWS, 1], DType.f32)] * 2, hooks, **settings)
        self.store_statistics(*map(name_value, writer.add(attend, last), ("peak", "total")))
        return self.finish([0, last], strategy="template", warps=1, backend="cutedsl", vector_axis=1)

    def _scoring_regions(self, kinds: list[Run]) -> list[Block]:
        """Registers are left for one matrix to be read early, if a pair of its elements fits in one."""
        op, columns = self.op, {"key": scalar_type(DType.i32), "steps": tile_type([1, self.op.tile[1]], DType.i32)}
        early = [view.result for view in self.streamed if dtype_of(view.result).bits <= 16 and self._has_pairs(view)][
            :1
        ]

        def read(origin: SSAValue, steps: SSAValue) -> Values:
            index = self.index_of(self.bind_keys(origin, steps, kinds[-1].may_overhang))
            return [self.writer.broadcast(self.scores.at(value, index, ()), op.tile) for value in early]

        def score(run: Run, products: SSAValue, origin: SSAValue, steps: SSAValue, *tiles: SSAValue) -> Values:
            return [self.score(dict(zip([op.body.block.args[0], *early], [products, *tiles])), origin, steps, run)]

        arguments = {"products": tile_type(op.tile, DType.f32), **columns}
        if early:
            arguments["early"] = tile_type(op.tile, dtype_of(early[0]))
        return [self._region(columns, read), *(self._region(arguments, partial(score, run)) for run in kinds)]

    def _has_pairs(self, view: prim.ViewOp) -> bool:
        ranges, offset = (
            self.indices.ranges.over(self.op.shape),
            offset_of(tuple(view.index), type_of(view.source).strides),
        )
        return ranges.is_multiple(offset - KEY, 2) and ranges.is_multiple(self.op.shape[3], 2)

    def _prefetch(self, first: SSAValue) -> None:
        """Tiles are looked up a turn or two early, which is time enough to bring their matrices into the cache."""
        writer, key = self.writer, self.indices.bind("first_key", first, self.op.shape[3] + 2 * self.op.tile[1])
        for view in self.streamed:
            offset = offset_of(compose(tuple(view.index), self.index_of(key)), type_of(view.source).strides)
            start = writer.cast(self.indices.value(self.indices.ranges.simplify(offset)), DType.i64)
            for step in range(0, self.op.tile[1], _LINE_BYTES // dtype_of(view.result).itemsize):
                writer.add(kernel.PrefetchOp.make([self.scores.inputs[view.source], writer.apply("add", start, step)]))  # type: ignore[index]

    def _region(self, arguments: dict[str, Attribute], build: Callable[..., Values]) -> Block:
        """Each is a stage of its own."""
        writer = self.writer
        block = writer.stages[stage := len(writer.stages)] = Block(arg_types=list(arguments.values()))
        given = [writer.define(name_value(*pair), stage) for pair in zip(block.args, arguments)]
        block.add_op(scalar.YieldOp.make(build(*given)))
        return block

    def _key_tile(self, turn: SSAValue, has_cut_hook: bool) -> Values:
        writer, size = self.writer, self.op.tile[1]

        def find(run: Run, turn: SSAValue) -> Values:
            first = writer.apply("mul", run.tile(turn), size)
            if run.may_overhang and not run.is_cut and has_cut_hook:
                return [first, writer.apply("gt", first, self.number(self.op.shape[3] - size))]
            return [first, writer.constant(run.is_cut and has_cut_hook, DType.i1)]

        found = find(self.runs[0], turn)
        for run in self.runs[1:]:
            is_earlier, later = (
                writer.apply("lt", turn, self.runs[0].count),
                writer.apply("sub", turn, self.runs[0].count),
            )
            found = [writer.apply("select", is_earlier, *pair) for pair in zip(found, find(run, later))]
        self._prefetch(found[0])
        return list(map(named, found, ("first_key", "is_cut")))

    def _describe(self, tensor: SSAValue, buffer: SSAValue, operands: Values) -> list[Any]:
        def refer(value: SSAValue) -> Ref:
            operands.extend([value] * (value not in operands))
            return Ref(operands.index(value))

        def size(item: Size) -> Ref | int:
            return refer(self.indices.argument(item)) if is_symbolic(item) else item

        type_ = type_of(tensor)
        strides = [0 if extent == 1 else step for extent, step in zip(type_.shape[:3], type_.strides)]
        return [refer(buffer), list(map(size, type_.shape)), [*map(size, strides), 1]]
