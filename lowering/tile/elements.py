"""Building a kernel's body by asking for a value at an index, from the stores back to the loads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from ...dialects import kernel, prim, scalar
from ...ir.builder import erase_unused
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.layout import offset_of
from ...ir.op import name_value, source_of
from ...ir.ranges import Ranges, linear_terms
from ...ir.symbolic import Index, Shape, Size, multiply, product
from ...ir.types import common_shape, dtype_of, shape_of, type_of
from ..accesses import store_index, swept_index
from ..heuristics import VECTOR_BYTES
from .bins import Bins
from .cluster import Cluster
from .evaluator import Evaluator, Guard
from .indices import Bound, Indices, variables_in
from .loop import Loop
from .product import Product
from .serial import Serial
from .split import Split
from .strategy import Flat, Grid, Strategy
from .sweep import InBlock, Sweep
from .writer import Values, Writer, named

STRATEGIES: dict[str, type[Strategy]] = {"flat": Flat, "grid": Grid, "bins": Bins, "product": Product}
STRATEGIES |= {"block": InBlock, "cluster": Cluster, "loop": Loop, "serial": Serial, "split": Split}


@dataclass(frozen=True)
class TiledKernel:
    function: kernel.FuncOp
    grid: Size
    sizes: list[Size]
    workspace: Size | None
    longest: int | None  # of the rows that the kernel can take
    fault: Operation | None  # a gather that can report an index out of range


def build_kernel(op: prim.KernelOp, ranges: Ranges) -> TiledKernel:
    return _Elements(op, ranges).build()


class _Elements(Evaluator):
    def __init__(self, op: prim.KernelOp, ranges: Ranges) -> None:
        self.op = op
        self.buffers = Block()
        inputs = {value: self._buffer(dtype_of(value), value.name_hint or "input") for value in op.block.args}
        self.outputs = [
            self._buffer(dtype_of(store.result), f"{store.result.name_hint or 'result'}_out") for store in op.stores
        ]
        self.workspace, fault_flag = self._buffer(DType.i64, "workspace"), self._buffer(DType.i32, "fault")
        super().__init__(Indices(Writer(), ranges), inputs, fault_flag)
        self.strategy = STRATEGIES[op.strategy or ""](op, self.indices, self.workspace)
        self.phase = cache(self._phase)

    def _buffer(self, dtype: DType, name: str) -> SSAValue:
        return name_value(self.buffers.insert_arg(kernel.BufferType(dtype), len(self.buffers.args)), f"{name}_ptr")

    def build(self) -> TiledKernel:
        op, strategy = self.op, self.strategy
        self._check_schedule()
        strategy.prepare(lambda value, index: self.at(value, index, ()))
        # All loads come before all stores, so that none waits behind one that it might alias.
        writes = [
            self._prepare_store(store, buffer, phase)
            for store, buffer in zip(op.stores, self.outputs)
            for phase in strategy.phases(self.phase(store.result))
        ]
        for write in writes:
            write()
        self.writer.earliest = 0  # a flag is raised in the loop that finds its fault
        self.raise_flags()
        body = strategy.finish()
        optional = {self.workspace: strategy.workspace, self.fault_flag: self.fault}
        for stand_in in (*self.buffers.args, *self.indices.size_arguments.args):
            if optional.get(stand_in, True) is not None:
                stand_in.replace_all_uses_with(body.insert_arg(stand_in.type, len(body.args)))
        erase_unused(body)
        settings = {key: getattr(op, key) for key in kernel.FuncOp.SETTINGS if key in op.SETTINGS}
        function = kernel.FuncOp.make([], [], [body], **settings)
        grid = self.indices.ranges.simplify(strategy.grid)
        return TiledKernel(function, grid, self.indices.sizes, strategy.workspace, strategy.longest, self.fault)

    def _check_schedule(self) -> None:
        """Schedules and fusions can be edited by hand, and a wrong one must not become a wrong kernel."""
        op = self.op
        sizes = (op.rows, multiply(op.rows, op.length or 1))
        if any(type_of(store.source).numel not in sizes for store in op.stores):
            raise StepwellError(f"a result of @{op.sym_name} has neither its rows nor its positions", source_of(op))
        if self.strategy.longest is not None and self.indices.ranges.bounds(op.length)[0] > self.strategy.longest:
            raise StepwellError(f"the rows of @{op.sym_name} do not fit in its tile", source_of(op))
        if op.strategy == "split" and not any(isinstance(inner, prim.ScanOp) for inner in op.block.ops):
            raise StepwellError(f"@{op.sym_name} has no scan, so it cannot be split", source_of(op))

    def _phase(self, value: SSAValue) -> int:
        """How many passes along the row must be over before `value` is known."""
        op = value.owner
        if not isinstance(op, Operation):
            return 0
        return max(map(self.phase, op.operands), default=0) + isinstance(op, prim.ReduceOp)

    def _prepare_store(self, store: prim.StoreOp, buffer: SSAValue, phase: int) -> Callable[[], object]:
        strategy, indices = self.strategy, self.indices
        along = 0 if type_of(store.source).numel == self.op.rows else strategy.along(phase)
        index = indices.ranges.simplify_all(store_index(self.op, store, strategy.row, along))
        value = self.at(store.source, index, ())
        bounds = indices.relevant(variables_in(strategy.row, along))
        if isinstance(store, prim.ScatterOp):
            if scalar.constant_of(store.mask) is not True:
                bounds.append(indices.given(self.at(store.mask, index, ()), variables_in(strategy.row, along)))
            index, checked = self._indirect(store, shape_of(store.target), index, (), bounds)
            bounds = checked or bounds

        def write(offset: SSAValue, *mask: SSAValue) -> Values:
            if isinstance(store, prim.ScatterOp) and store.combine != "set":
                # Each lane counts, even where all have the same place and value.
                strategy.combine(store, buffer, self.writer.broadcast(offset, self._lanes_of(along)), value, *mask)
                return []
            return self.writer.add(kernel.StoreOp.make([buffer, offset, value, *mask]))

        def access() -> Values:
            self.writer.location = store.location
            return self._access(store.result, index, bounds, write, value)

        return access

    def _lanes_of(self, along: Size) -> Shape:
        """The shape of a tile that has one lane for each of a store's elements."""
        variables = variables_in(self.strategy.row, along) & self.indices.lanes.keys()
        return common_shape(shape_of(self.indices.lanes[variable].steps) for variable in variables)

    def _access(
        self, tensor: SSAValue, index: Index, bounds: list[Bound], touch: Callable[..., Values], *carried: SSAValue
    ) -> Values:
        """Calls `touch(offset, mask)`, or `touch(offset)` where no mask is needed."""
        writer, indices = self.writer, self.indices
        expression = indices.ranges.simplify(offset_of(index, type_of(tensor).strides))
        offset = self.strategy.aligned(expression) or indices.value(expression)

        def masked() -> Values:
            mask = list(filter(None, [indices.mask(bounds)]))
            return touch(
                named(writer.broadcast(offset, common_shape(map(shape_of, [offset, *carried, *mask]))), "offset"), *mask
            )

        # A mask that cuts through a vector makes every access of the kernel a narrow one. Most tiles can do without.
        is_full = shape_of(offset) == self.strategy.shape
        whole = (
            indices.everywhere(bounds) if is_full and self._mask_splits_vectors(tensor, expression, bounds) else None
        )
        return masked() if whole is None else writer.branch(whole, lambda: touch(named(offset, "offset")), masked)

    def _mask_splits_vectors(self, tensor: SSAValue, offset: Size, bounds: list[Bound]) -> bool:
        width, indices = VECTOR_BYTES // dtype_of(tensor).itemsize, self.indices
        if self.strategy.aligned(offset) is not None:
            return not isinstance(self.strategy, Cluster)  # whose vectors may be ragged
        for variable, lanes in indices.lanes.items():
            is_vector = linear_terms(offset).get(variable) == 1 and indices.ranges.is_multiple(offset - variable, width)
            if (
                is_vector
                and indices.ranges.bounds(variable)[1] >= 4 * lanes.count
                and not isinstance(self.strategy, InBlock)
            ):
                return not all(indices.is_uniform(bound, variable, width) for bound in bounds)
        return False

    def _compute(self, value: SSAValue, index: Index, guard: Guard) -> Values:
        op = value.owner
        if isinstance(op, prim.SweepOp):
            return self._sweep(op, index)
        if isinstance(op, prim.MatmulOp):
            assert isinstance(self.strategy, Product)
            return [self.strategy.result_at(index)]
        return super()._compute(value, index, guard)

    def _load(self, tensor: BlockArgument, index: Index, guard: Guard) -> Values:
        def load(offset: SSAValue, *mask: SSAValue) -> Values:
            return [self.writer.load(self.inputs[tensor], offset, *mask, zeroed=self.strategy.zeroes_loads)]

        ranges = self.indices.ranges
        offset = ranges.simplify(offset_of(index, type_of(tensor).strides))
        # `prologues.zeros` counts on this: a load whose place moves along a sum is masked at that sum's end.
        bounds = self.indices.relevant(variables_in(offset), self._without_trims(tensor, index, guard))
        if not guard:
            self.strategy.prefetch(self.inputs[tensor], offset)
        if guard and not ranges.proves_le(1, type_of(tensor).numel):  # in an empty tensor, no offset is safe
            bounds = self.indices.relevant(variables_in(*index).union(*(bound.variables for bound in guard)), guard)
        length = self.op.length if self.op.product is None else self.op.product.depth
        moving = variables_in(*index) - variables_in(self.strategy.row)
        if length is not None and not moving & variables_in(offset):
            bounds += self.indices.for_empty_row(length, index, shape_of(tensor), moving)
        own = self.strategy.load(self.inputs[tensor], offset, bounds)
        return [own] if own else self._access(tensor, index, bounds, load)

    def _without_trims(self, tensor: BlockArgument, index: Index, guard: Guard) -> Guard:
        """To mask the few lanes that pad a row would take vectors apart. If they lie in the tensor, they are read."""
        ranges = self.indices.ranges
        needed = tuple(bound for bound in guard if not self.indices.only_trims(bound))
        return needed if needed != guard and all(map(ranges.proves_within, index, shape_of(tensor))) else guard

    def _sweep(self, op: prim.SweepOp, index: Index) -> Values:
        strategy = self.strategy
        assert isinstance(strategy, Sweep)
        # A scan runs in whichever pass asks for it, and a reduction in the first that has its inputs.
        is_reduction = isinstance(op, prim.ReduceOp)
        phase = max(map(self.phase, op.operands)) if is_reduction else strategy.phase_of(index[op.swept[0]])
        others = [at for dim, at in enumerate(index) if is_reduction or dim not in op.swept]
        length = product(shape_of(op.inputs[0])[dim] for dim in op.swept)
        if phase is None or length != self.op.length or not variables_in(*others) <= variables_in(strategy.row):
            raise StepwellError(f"{op.name} does not run along the rows of @{self.op.sym_name}", source_of(op))
        along = strategy.along(phase)
        input_index = self.indices.ranges.simplify_all(swept_index(op, index, along))
        inputs = [self.at(operand, input_index, ()) for operand in op.inputs]
        if isinstance(op, prim.ScanOp):
            return strategy.scan(op, inputs, phase)
        if isinstance(op, prim.SortOp):
            return [strategy.sort(op, inputs[0])]
        assert isinstance(op, prim.ReduceOp)
        return strategy.reduce(op, inputs, phase)
