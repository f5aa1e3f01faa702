"""The value of a tensor at an index, as kernel IR. Asking for one asks for its operands at theirs."""

from collections.abc import Hashable, Mapping

from xdsl.ir import BlockArgument, Operation, SSAValue

from ...dialects import kernel, prim, scalar
from ...ir.layout import compose, flatten
from ...ir.symbolic import Index, Shape, gathered, substitute
from ...ir.types import dtype_of, shape_of
from .indices import Bound, Indices, variables_in
from .writer import Values, named

Guard = tuple[Bound, ...]  # from the pads and gathers on the way: the lanes in which a value is needed


class Evaluator:
    """Knows pointwise ops, views, pads and gathers. How a tensor in memory is loaded is left to subclasses."""

    def __init__(self, indices: Indices, inputs: Mapping[BlockArgument, SSAValue], fault_flag: SSAValue) -> None:
        self.writer, self.indices = indices.writer, indices
        self.inputs, self.fault_flag = inputs, fault_flag
        self.fault: Operation | None = None
        self._bad_indices: dict[Hashable, SSAValue] = {}  # one condition for each stage and shape
        self._known: dict[Hashable, Values] = {}

    def at(self, value: SSAValue, index: Index, guard: Guard) -> SSAValue:
        """The elements of `value` at `index`, wherever `guard` holds."""
        op = value.owner
        if isinstance(op, scalar.ConstantOp):
            return self.writer.rebuild(op, [])
        if isinstance(op, prim.SweepOp):
            guard = ()
        element = self.indices.ranges.simplify(flatten(index, shape_of(value)))
        key = (op if isinstance(op, Operation) else value), element, guard
        if key not in self._known:
            outer = self.writer.location
            self.writer.location = op.location if isinstance(op, Operation) else outer
            self._known[key] = self._compute(value, index, guard)
            self.writer.location = outer
        result = self._known[key][list(op.results).index(value) if isinstance(op, Operation) else 0]  # type: ignore[arg-type]
        return named(result, value.name_hint)

    def _compute(self, value: SSAValue, index: Index, guard: Guard) -> Values:
        op, ranges = value.owner, self.indices.ranges
        if isinstance(value, BlockArgument):
            return self._load(value, index, guard)
        if isinstance(op, scalar.ElementwiseOp):
            return [self.writer.rebuild(op, [self.at(operand, index, guard) for operand in op.operands])]
        if isinstance(op, prim.MaterializeOp):
            return [self.at(op.source, index, guard)]
        if isinstance(op, prim.IotaOp):
            expression = ranges.simplify(compose((op.expression,), index)[0])
            self.indices.leave_to_host(expression)
            return [self.writer.cast(self.indices.value(expression), dtype_of(value))]
        assert isinstance(op, prim.IndexedOp)
        if isinstance(op, prim.GatherOp):
            return [self._gather(op, index, guard)]
        source_index = ranges.simplify_all(compose(tuple(op.index), index))
        if isinstance(op, prim.PadOp):
            return [self._pad(op, index, source_index, guard)]
        return [self.at(op.source, source_index, guard)]

    def _load(self, tensor: BlockArgument, index: Index, guard: Guard) -> Values:
        raise NotImplementedError

    def _pad(self, op: prim.PadOp, index: Index, source_index: Index, guard: Guard) -> SSAValue:
        ranges, sizes = self.indices.ranges, shape_of(op.source)
        if any(ranges.proves_le(at, -1) or ranges.proves_le(size, at) for at, size in zip(source_index, sizes)):
            return self.at(op.fill, index, guard)
        bounds = [bound for at, size in zip(source_index, sizes) for bound in self.indices.within(at, size)]
        inside = self.at(op.source, source_index, (*guard, *bounds))
        mask = self.indices.mask(bounds)
        if mask is None:
            return inside
        # Where one bound decides, the fill is needed only beyond it, which saves its loads in a concatenation.
        return self.writer.apply("select", mask, inside, self.at(op.fill, index, (*guard, *_beyond(bounds))))

    def _gather(self, op: prim.GatherOp, index: Index, guard: Guard) -> SSAValue:
        needed = self.indices.relevant(variables_in(*index), guard)
        source_index, checked = self._indirect(op, shape_of(op.source), index, guard, needed)
        return self.at(op.source, source_index, (*guard, *checked))

    def _indirect(
        self, op: prim.GatherOp | prim.ScatterOp, shape: Shape, index: Index, guard: Guard, needed: list[Bound]
    ) -> tuple[Index, list[Bound]]:
        """The index that comes from `op`'s index tensors, and the bounds that keep its `needed` lanes in `shape`."""
        writer, indices = self.writer, self.indices
        values = [indices.bind("position", self.at(tensor, index, guard)) for tensor in op.indices]
        loaded, is_needed = dict(zip(gathered(len(values)), values)), indices.mask(needed)

        def if_needed(condition: SSAValue) -> SSAValue:
            return writer.apply("and", is_needed, condition) if is_needed else condition

        result, checked = [], []
        for at, size in zip(compose(tuple(op.index), index), shape):
            if variables_in(at).isdisjoint(loaded):
                result.append(indices.ranges.simplify(at))
                continue
            at = substitute(at, loaded)
            position = indices.value(at)
            if indices.ranges.proves_within(at, size):
                # Whatever a masked lane loaded leads to a place in range, but its own position need not.
                is_safe = variables_in(at) <= set(values) and indices.ranges.proves_le(1, size)
                result.append(indices.bind("position", writer.cast(position, indices.dtype_for(size)), size))
                if is_needed and (isinstance(op, prim.ScatterOp) or not is_safe):
                    checked.append(indices.given(is_needed, variables_in(result[-1])))
                continue
            is_valid = writer.apply(
                "and", writer.apply("ge", position, 0), writer.apply("lt", position, indices.value(size))
            )
            self._report(self._where_guarded(if_needed(writer.apply("not", is_valid)), guard, needed))
            self.fault = self.fault or op
            result.append(indices.bind("position", writer.cast(position, indices.dtype_for(size)), size))
            checked.append(indices.given(named(if_needed(is_valid), "valid"), variables_in(result[-1])))
        return tuple(result), checked

    def _where_guarded(self, condition: SSAValue, guard: Guard, applied: list[Bound]) -> SSAValue:
        """Any bound of the guard may have masked the load of an index, which is then no index at all."""
        variables = frozenset().union(*(bound.variables for bound in guard))
        mask = self.indices.mask([bound for bound in self.indices.relevant(variables, guard) if bound not in applied])
        return self.writer.apply("and", mask, condition) if mask else condition

    def _report(self, is_bad: SSAValue) -> None:
        """Flags are raised after all loads, which could not be moved ahead of them."""
        key = self.writer.stage_of(is_bad), shape_of(is_bad)
        earlier = self._bad_indices.get(key)
        self._bad_indices[key] = is_bad if earlier is None else self.writer.apply("or", earlier, is_bad)

    def raise_flags(self) -> None:
        for condition in self._bad_indices.values():
            self.writer.add(kernel.FlagOp.make([self.fault_flag, condition]))
        self._bad_indices.clear()


def _beyond(bounds: list[Bound]) -> list[Bound]:
    if len(bounds) != 1:
        return []
    position, limit, variables = bounds[0].position, bounds[0].limit, bounds[0].variables
    return [Bound(position, 0, variables) if limit is None else Bound(position - limit, None, variables)]
