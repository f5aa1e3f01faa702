"""The region of attention on tiles. Each value is written in the outermost stage that has its operands, so what does
not vary along the keys is computed once for a block's queries."""

from collections.abc import Callable, Mapping

from xdsl.ir import BlockArgument, SSAValue

from ...dialects import kernel, prim, scalar
from ...dialects.attention import AttentionOp
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.layout import compose, offset_of
from ...ir.op import source_of
from ...ir.ranges import Ranges, linear_terms
from ...ir.symbolic import Index, Size, plain, substitute
from ...ir.types import common_shape, dtype_of, shape_of, tile_type, type_of
from ..tile.evaluator import Evaluator, Guard
from ..tile.indices import Bound, Indices, variables_in
from ..tile.writer import Values, Writer, named
from .positions import margin_of
from .regions import name_of, operands_of


class KeyIndices(Indices):
    """A key is an origin and steps. The steps are constants in the template, so they come last in every sum."""

    def __init__(self, writer: Writer, ranges: Ranges) -> None:
        super().__init__(writer, ranges)
        self.keys: list[Size] = []

    def apart(self, expression: Size) -> tuple[SSAValue, SSAValue, int] | None:
        """(start, steps, slope), if an expression is `start + slope * steps` along the keys."""
        for key in variables_in(expression).intersection(self.keys):
            slope, lanes = linear_terms(expression).get(key), self.lanes[key]
            if isinstance(slope, int) and key not in variables_in(plain(expression - slope * key)):
                start = self.value(substitute(expression, {key: lanes.origin}))
                return start, lanes.steps, slope
        return None

    def along_keys(self, expression: Size, dtype: DType) -> SSAValue:
        """An expression as a value of any `dtype`, with the one sum that each key needs done in that."""
        writer = self.writer
        self.leave_to_host(expression)
        if (parts := self.apart(expression)) is None:
            return writer.cast(self.value(expression), dtype)
        start, steps, slope = parts
        return writer.apply("add", writer.cast(start, dtype), writer.apply("mul", writer.cast(steps, dtype), slope))

    def at_least_zero(self, expression: Size) -> SSAValue:
        writer = self.writer
        self.leave_to_host(expression)
        if (parts := self.apart(expression)) is None or abs(parts[2]) != 1:
            return writer.apply("ge", self.value(expression), 0)
        start, steps, slope = parts
        return writer.apply("le", steps, start) if slope < 0 else writer.apply("ge", steps, writer.apply("neg", start))


class Scores(Evaluator):
    def __init__(
        self, op: AttentionOp, indices: KeyIndices, buffers: Mapping[BlockArgument, SSAValue], fault_flag: SSAValue
    ) -> None:
        super().__init__(indices, buffers, fault_flag)
        self.attention, self.keyed = op, indices
        self.given: dict[tuple[SSAValue, Index], SSAValue] = {}  # the products, and what was read ahead

    def _compute(self, value: SSAValue, index: Index, guard: Guard) -> Values:
        def at_index(expression: Size) -> Size:
            return self.indices.ranges.simplify(compose((expression,), index)[0])

        if (given := self.given.get((value, self.indices.ranges.simplify_all(index)))) is not None:
            return [given]
        if value is self.attention.body.block.args[0]:
            raise StepwellError("a score can only come from the product at its own position", source_of(self.attention))
        if (margin := margin_of(value)) is not None:
            return [self.keyed.at_least_zero(at_index(margin))]
        source = operands_of(value)[0].owner if name_of(value) == "cast" else None
        if isinstance(source, prim.IotaOp) and dtype_of(value) is DType.f32 and _is_only_a_factor(value):
            return [self.keyed.along_keys(at_index(source.expression), DType.f32)]
        if isinstance(value.owner, prim.IotaOp):
            return [self.keyed.along_keys(at_index(value.owner.expression), dtype_of(value))]
        return super()._compute(value, index, guard)

    def _load(self, tensor: BlockArgument, index: Index, guard: Guard) -> Values:
        offset = self.indices.ranges.simplify(offset_of(index, type_of(tensor).strides))
        bounds = self.indices.relevant(variables_in(offset), guard)
        if guard and not self.indices.ranges.proves_le(1, type_of(tensor).numel):  # then no offset is safe
            bounds = [*self.indices.relevant(variables_in(*index)), *guard]
        if not (keys := frozenset(self.keyed.keys)) & variables_in(offset):
            bounds += self.indices.for_empty_row(self.attention.shape[3], index, shape_of(tensor), keys)
        buffer = self.inputs[tensor]
        width = 2 if self._is_in_pairs(offset, bounds) else 1

        def load(place: SSAValue, *mask: SSAValue) -> Values:
            type_ = tile_type(shape_of(place), dtype_of(tensor))
            return self.writer.add(kernel.LoadOp.make([buffer, place, *mask], [type_], width=width))

        return self.access(offset, bounds, load)

    def _is_in_pairs(self, offset: Size, bounds: list[Bound]) -> bool:
        """A thread of the template has two neighbouring keys at a time."""
        return self.attention.strategy == "template" and any(
            linear_terms(offset).get(key) == 1
            and key not in variables_in(offset - key)
            and self.indices.ranges.is_multiple(offset - key, 2)
            and all(self.indices.is_uniform(bound, key, 2) for bound in bounds)
            for key in self.keyed.keys
        )

    def access(self, offset: Size, bounds: list[Bound], touch: Callable[..., Values]) -> Values:
        """Calls `touch(offset, mask)`, or `touch(offset)` where no mask is needed."""
        is_wide = self.attention.strategy == "template"  # so that the steps become part of each instruction
        place = self.keyed.along_keys(offset, DType.i64 if is_wide else self.indices.dtype_for(offset))
        mask = list(filter(None, [self.indices.mask(bounds)]))
        return touch(named(self.writer.broadcast(place, common_shape(map(shape_of, [place, *mask]))), "offset"), *mask)


def _is_only_a_factor(value: SSAValue) -> bool:
    """Whether a second rounding, of a position beyond 2²⁴, would go unnoticed."""
    users = [use.operation for use in value.uses]
    return all(isinstance(user, scalar.TableOp) and user.SPEC.name == "mul" and not user.exact for user in users)
