"""The `prim` dialect: pure ops on whole tensors.

A tensor here is a value, without a place in memory. Only arguments and the results of `call`, `materialize` and
`fusion` are stored, with the strides in their types.

An `index` setting says where in the source each element of the result comes from. It has one expression for each
dimension of the source, over the result's position `d0`, `d1`, ...
"""

from typing import Any, ClassVar, Literal

from xdsl.ir import Block, Dialect
from xdsl.irdl import operand_def, region_def, result_def, traits_def, var_operand_def, var_result_def
from xdsl.traits import IsolatedFromAbove, IsTerminator, Pure

from ..ir.dtypes import DType, Number
from ..ir.literals import LiteralAttr
from ..ir.op import Op, define, require, setting
from ..ir.symbolic import Index, Size, dims, free_symbols, gathered, is_size_symbol, is_symbolic
from ..ir.types import NumberType, TensorType, dtype_of, shape_of, type_of
from .calls import CallOp
from .scalar import ElementwiseOp, check_combine


def _check_expressions(expressions: list[Size], variables: Index) -> None:
    require(all(type(item) is int or is_symbolic(item) for item in expressions), "an index holds integer expressions")
    for found in free_symbols(*expressions):
        require(is_size_symbol(found) or found in variables, f"the index uses {found}, which does not exist here")


def _check_order(order: list[int] | None, rank: int) -> None:
    require(order is None or sorted(order) == list(range(rank)), "the order must list each dimension once")


class PureOp(Op):
    REMOVABLE: ClassVar[bool] = True

    traits = traits_def(Pure())


class IndexedOp(PureOp):
    """An op whose first operand is read at `index`, and whose other operands are read at the result's position."""

    source = operand_def(TensorType)
    result = result_def(TensorType)
    index: list[Size] = setting()

    def check(self) -> None:
        shape = shape_of(self.result)
        require(len(self.index) == len(shape_of(self.source)), "needs one index for each dimension of the source")
        require(dtype_of(self.source) is dtype_of(self.result), "the result must have the source's dtype")
        require(all(shape_of(other) == shape for other in self.operands[1:]), "operands must have the result's shape")
        _check_expressions(self.index, dims(len(shape)) + gathered(len(self.operands) - 1))


@define
class ViewOp(IndexedOp):
    """`result[d0, d1, ...] = source[index]`: any reshape, transpose, slice, flip or broadcast. It stays in range."""

    name = "prim.view"


@define
class PadOp(IndexedOp):
    """`source[index]` where that is in range, and `fill[d0, d1, ...]` elsewhere.

    It pads, and with a tensor as `fill` it also concatenates and overwrites a slice.
    """

    name = "prim.pad"

    source = operand_def(TensorType)  # again, since IRDL puts inherited operands last
    fill = operand_def(TensorType)

    def check(self) -> None:
        super().check()
        require(dtype_of(self.fill) is dtype_of(self.result), "the fill must have the result's dtype")
        _check_expressions(self.index, dims(len(shape_of(self.result))))


@define
class GatherOp(IndexedOp):
    """`source[index]`, where `g0`, `g1`, ... in the index are the elements of the other operands.

    A position out of range is not read, and is reported as an error.
    """

    name = "prim.gather"

    source = operand_def(TensorType)
    indices = var_operand_def(TensorType)

    def check(self) -> None:
        super().check()
        require(all(dtype_of(index) in (DType.i32, DType.i64) for index in self.indices), "indices are i32 or i64")


_SORTED_LENGTHS = tuple(2**power for power in range(1, 15))

ScatterCombine = Literal["set", "add", "mul", "max", "min"]
ScatterStrategy = Literal["atomics", "partition", "bins", "runs", "local_sort", "sort", "deterministic"]


@define
class ScatterOp(PureOp):
    """`target`, with `source[d0, d1, ...]` combined into it at `index` wherever `mask` holds, in any order.

    The index is as a gather's. With `"set"`, any of several writes to one place may win. `unique` promises that no two
    writes meet. Neither the `strategy`, nor the `chunk` of a local sort, nor the `profile` of likely indices changes
    the result by more than the order does.

    Inside a fusion, `order` is as a `materialize`'s, and the target is an argument that the kernel overwrites.
    """

    name = "prim.scatter"

    target = operand_def(TensorType)
    source = operand_def(TensorType)
    mask = operand_def(TensorType)
    indices = var_operand_def(TensorType)
    result = result_def(TensorType)
    index: list[Size] = setting()
    combine: ScatterCombine = setting("set")
    unique: bool = setting(False)
    strategy: ScatterStrategy | None = setting(None)
    chunk: int | None = setting(None)
    profile: dict[str, Any] | None = setting(None)
    order: list[int] | None = setting(None)

    @property
    def identity(self) -> Number:
        """The source element that leaves the target as it is. Adding +0.0 would change a -0.0."""
        dtype = dtype_of(self.result)
        return dtype.convert({"mul": 1, "max": dtype.lowest, "min": dtype.highest}.get(self.combine, -0.0))

    def check(self) -> None:
        shape = shape_of(self.source)
        require(self.combine == "set" or dtype_of(self.source).bits >= 32, "combines in 32 or 64 bits; cast first")
        require(self.chunk in (None, *_SORTED_LENGTHS), "a chunk has 2, 4, ... or 16,384 writes")
        require(self.result.type == self.target.type, "the result must have the target's type")
        require(dtype_of(self.source) is dtype_of(self.target), "the source must have the target's dtype")
        require(dtype_of(self.mask) is DType.i1, "the mask must be i1")
        require(all(dtype_of(index) in (DType.i32, DType.i64) for index in self.indices), "indices are i32 or i64")
        require(all(shape_of(other) == shape for other in self.operands[2:]), "operands must have the source's shape")
        require(len(self.index) == len(shape_of(self.target)), "needs one index for each dimension of the target")
        _check_expressions(self.index, dims(len(shape)) + gathered(len(self.indices)))
        _check_order(self.order, len(shape))


@define
class IotaOp(PureOp):
    """Each element is the value of an expression over its position and the sizes."""

    name = "prim.iota"
    UNNAMED: ClassVar[str | None] = "expression"

    result = result_def(TensorType)
    expression: Size = setting()

    def check(self) -> None:
        require(dtype_of(self.result) in (DType.i32, DType.i64), "the result must be i32 or i64")
        _check_expressions([self.expression], dims(len(shape_of(self.result))))


class SweepOp(PureOp):
    """An op whose results depend on whole rows of its inputs. The rows run along the `swept` dimensions."""

    inputs = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)

    @property
    def swept(self) -> list[int]:
        raise NotImplementedError


@define
class SortOp(SweepOp):
    """Each row of integers in rising order. A block sorts it, so its length is a power of two that is known."""

    name = "prim.sort"

    @property
    def swept(self) -> list[int]:
        return [len(shape_of(self.inputs[0])) - 1]

    def check(self) -> None:
        kinds = [(shape_of(value), dtype_of(value)) for value in (*self.inputs, *self.outputs)]
        require(len(self.inputs) == 1 and kinds == kinds[:1] * 2, "gives one tensor like the one that it takes")
        (shape, dtype), _ = kinds
        is_short = bool(shape) and type(shape[-1]) is int and shape[-1] in _SORTED_LENGTHS
        require(dtype in (DType.i32, DType.i64) and is_short, "sorts rows of 2, 4, ... or 16,384 i32 or i64")


class CombiningOp(SweepOp):
    """A sweep that combines the elements of one or more tensors of equal shape by a region.

    `keeps_identity` promises that the inputs come out as the identity where loads past the end of a row give zero.
    """

    combine = region_def("single_block")
    keeps_identity: bool = setting(False)
    traits = traits_def(Pure(), IsolatedFromAbove())

    def check_sweep(self, identity: list[Number] | None) -> None:
        dtypes = [dtype_of(value) for value in self.inputs]
        require(len({shape_of(value) for value in self.inputs}) == 1, "needs inputs of one shape")
        require([dtype_of(value) for value in self.outputs] == dtypes, "needs a result of each input's dtype")
        rank = len(shape_of(self.inputs[0]))
        require(len(set(self.swept) & set(range(rank))) == len(self.swept) > 0, "names a dimension that is not there")
        require(identity is None or len(identity) == len(dtypes), "needs an identity for each input")
        check_combine(self.combine.block, dtypes)


@define
class ReduceOp(CombiningOp):
    """Combines all elements along `dims`, in any order, and drops those dimensions."""

    name = "prim.reduce"

    dims: list[int] = setting()  # kernels walk them in this order, slowest first
    identity: list[bool | int | float] = setting()

    @property
    def swept(self) -> list[int]:
        return self.dims

    def check(self) -> None:
        self.check_sweep(self.identity)
        kept = tuple(size for dim, size in enumerate(shape_of(self.inputs[0])) if dim not in self.dims)
        require(all(shape_of(value) == kept for value in self.outputs), "results must lack the reduced dimensions")


@define
class ScanOp(CombiningOp):
    """The running combination along `dim`, from the start, or from the end if `reverse`.

    The combine must be associative. It gets the elements in the order of the scan unless it `commutes`, and it needs
    no `identity`, though kernels are simpler with one.
    """

    name = "prim.scan"

    dim: int = setting()
    reverse: bool = setting(False)
    identity: list[bool | int | float] | None = setting(None)
    commutes: bool = setting(False)

    @property
    def swept(self) -> list[int]:
        return [self.dim]

    def check(self) -> None:
        self.check_sweep(self.identity)
        require(all(shape_of(value) == shape_of(self.inputs[0]) for value in self.outputs), "shapes must agree")


@define
class MatmulOp(PureOp):
    """`left[..., m, k] * right[..., k, n]`, summed over `k` in any order. 16-bit operands give f32.

    With `tf32`, f32 operands may be rounded to 11 bits first. A product that is `fused` is left to a kernel of ours.

    Two findings have an entry for each operand. `keeps_zero` promises that it comes out as zero where loads past the
    end of `k` give zero. `needs_upcast` says that it would not have the same bits if it were computed in 16.
    """

    name = "prim.matmul"
    SIDES: ClassVar[tuple[str, str]] = ("left", "right")

    left = operand_def(TensorType)
    right = operand_def(TensorType)
    result = result_def(TensorType)
    tf32: bool = setting(False)
    fused: bool = setting(False)
    keeps_zero: list[bool] | None = setting(None)
    needs_upcast: list[bool] | None = setting(None)

    @property
    def depth(self) -> Size:
        return shape_of(self.left)[-1]

    def check(self) -> None:
        shape, dtype = shape_of(self.result), dtype_of(self.left)
        require(len(shape_of(self.left)) == len(shape) and bool(shape[1:]), "multiplies matrices, or batches of them")
        batch, rows, columns = shape[:-2], shape[-2], shape[-1]
        expected = [(*batch, rows, self.depth), (*batch, self.depth, columns)]
        require(list(map(shape_of, self.operands)) == expected, "the sizes do not agree")
        is_float = dtype.is_float and dtype.is_computable
        require(is_float and dtype_of(self.right) is dtype, "the operands must be floats of one dtype")
        require(dtype_of(self.result) is dtype.math_type, f"the result must be {dtype.math_type}")
        findings = [finding for finding in (self.keeps_zero, self.needs_upcast) if finding is not None]
        require(all(len(finding) == 2 for finding in findings), "a finding has an entry for each operand")


@define
class MaterializeOp(Op):
    """The source in fresh memory, with the strides of the result's type. Two of them are never merged.

    Inside a fusion, `order` lists the dimensions as the kernel walks them, slowest first.
    """

    name = "prim.materialize"
    REMOVABLE: ClassVar[bool] = True

    source = operand_def(TensorType)
    result = result_def(TensorType)
    order: list[int] | None = setting(None)

    def check(self) -> None:
        shape = shape_of(self.result)
        require((shape_of(self.source), dtype_of(self.source)) == (shape, dtype_of(self.result)), "types must agree")
        _check_order(self.order, len(shape))


StoreOp = MaterializeOp | ScatterOp


@define
class PrimCallOp(CallOp):
    """A call into PyTorch that changes none of its operands: a library routine, or an op that has no lowering.

    The operands listed in `updates` are copied first, and the changed copies follow the callee's own results. With
    `through`, the callee is a view of its first operand, and the result is that operand with the view overwritten.
    An `ordered` call is random, reveals a size or has another effect: it keeps its place among its like, and is never
    dropped. A call that runs `once` may give the results of an earlier run, whatever its operands are now.
    """

    name = "prim.call"

    library: bool = setting(False)
    ordered: bool = setting(False)
    once: bool = setting(False)
    updates: list[int] = setting([])
    through: Any = setting(None)  # (which of the callee's results, the value to write)

    @property
    def is_removable(self) -> bool:
        return not self.ordered


@define
class YieldOp(Op):
    name = "prim.yield"

    values = var_operand_def()
    traits = traits_def(IsTerminator())


class FusedOp(Op):
    """Ops that run as one kernel over `rows` × `length` positions. Without a reduction or scan, `length` is none.

    Each yielded value is a `materialize` or a `scatter`. Walked in its `order`, its source has an element for each
    position or for each row.
    """

    body = region_def("single_block")
    rows: Size = setting()
    length: Size = setting(None)
    traits = traits_def(IsolatedFromAbove())

    @property
    def block(self) -> Block:
        return self.body.block

    @property
    def stores(self) -> list[StoreOp]:
        assert self.block.last_op is not None
        return [value.owner for value in self.block.last_op.operands if isinstance(value.owner, StoreOp)]

    @property
    def product(self) -> MatmulOp | None:
        return next((op for op in self.block.ops if isinstance(op, MatmulOp)), None)

    def check(self) -> None:
        last = self.block.last_op
        require(isinstance(last, YieldOp) and len(self.stores) == len(last.operands), "must yield materialized values")
        require(all(isinstance(type_, TensorType) for type_ in self.block.arg_types), "arguments must be tensors")
        allowed = ElementwiseOp | PureOp | MaterializeOp | YieldOp
        require(all(isinstance(op, allowed) for op in self.block.ops), "holds an op that cannot be in a kernel")
        for op in self.block.ops:
            is_last = isinstance(op, ScatterOp) and op.result.has_one_use() and op in self.stores
            in_place = is_last and op.operands[0] in self.block.args and op.operands[0].has_one_use()
            require(in_place or not isinstance(op, ScatterOp), "a scatter must alone use an argument, and be yielded")
        sweeps = any(isinstance(op, SweepOp) for op in self.block.ops)
        require(self.length is not None or not sweeps, "needs a length for its reductions and scans")
        if self.product is not None:
            others = [op for op in self.block.ops if isinstance(op, MatmulOp | ScatterOp) and op is not self.product]
            is_alone = self.length is None and not others and self.rows == type_of(self.product.result).numel
            require(is_alone, "a product's kernel runs over its result, with no other product, sweep or scatter")
        _check_expressions([self.rows, self.length or 1], ())


@define
class FusionOp(FusedOp):
    name = "prim.fusion"
    REMOVABLE: ClassVar[bool] = True

    inputs = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)

    def check(self) -> None:
        super().check()
        require(self.operand_types == tuple(self.block.arg_types), "the region must take the operands' types")
        require(self.result_types == tuple(op.result.type for op in self.stores), "must yield the results' types")


Strategy = Literal["flat", "grid", "bins", "block", "cluster", "loop", "serial", "split", "product"]


@define
class KernelOp(FusedOp):
    """An outlined fusion, which `host.launch` runs, and its schedule once it has one.

    A block of the kernel works on a `tile` of [rows, length] positions, with `warps` warps. The strategies:

    - `flat`: no sweep; one axis.
    - `grid`: no sweep; the positions are cut into rows of `width`, for operands that are transposed or broadcast.
    - `bins`: as `flat` or `grid`, but a few blocks share the positions, and each scatters into `copies` of the target
      in its shared memory first. It needs CuteDSL.
    - `block`: a whole row fits in the tile.
    - `cluster`: a whole row fits in the tiles of `cluster` blocks, which reduce it together. It needs CuteDSL.
    - `loop`: a block walks along its rows, and may `prefetch` that many tiles ahead.
    - `serial`: each thread scans rows of its own, one element after another. The rows are cut into groups of `width`.
    - `split`: a scan with a block for each tile, which looks back at the totals of earlier tiles, `window` at a time.
      With `prefetch`, a block asks for one tile while it waits to learn which is its own.
    - `product`: a block makes a `tile` of a product's result, and takes `depth` steps of its sum at a time. If
      `transposed`, the right operand is the first of each `dot`. An operand that packs elements along the sum is
      computed as one tile for each place in a pack; these are `interleaved`, or else the other operand is dealt out.

    `registers`, `run` and `stages` are passed on to the `kernel.func`.
    """

    name = "prim.kernel"
    LABEL: ClassVar[str | None] = "sym_name"

    sym_name: str = setting()
    strategy: Strategy | None = setting(None)
    tile: list[int] = setting([1, 1])
    warps: Literal[1, 2, 4, 8, 16, 32] = setting(4)
    width: Size = setting(None)
    window: int = setting(128)
    prefetch: int = setting(0)
    cluster: Literal[1, 2, 3, 4, 5, 6, 7, 8] = setting(1)
    blocks: int = setting(1)  # the most that `bins` launches
    copies: Literal[1, 2, 4, 8, 16, 32] = setting(1)
    registers: int | None = setting(None)
    run: Literal[8, 16] | None = setting(None)
    depth: Literal[16, 32, 64, 128, 256, 512] = setting(64)
    stages: int | None = setting(None)
    transposed: bool = setting(False)
    interleaved: bool = setting(False)

    def check(self) -> None:
        super().check()
        powers_of_two = all(size > 0 and size.bit_count() == 1 for size in (*self.tile, self.window))
        require(len(self.tile) == 2 and powers_of_two, "the tile has two sizes; they and the window are powers of two")
        require(self.window > 1, "the window must be at least 2")
        require((self.strategy == "cluster") == (self.cluster > 1), "the cluster strategy, and no other, has a cluster")
        if self.strategy is not None:
            is_product = self.strategy == "product"
            require(is_product == (self.product is not None), "a product, and nothing else, takes that strategy")
            require(not is_product or min(self.tile) >= 16, "a product's tile is at least 16 by 16")
            is_map = self.strategy in ("flat", "grid", "bins", "product")
            require(is_map == (self.length is None), "the strategy does not suit the ops")
        has_width = self.strategy in ("grid", "serial") or (self.strategy == "bins" and self.width is not None)
        require(has_width == (self.width is not None), "grid and serial need a width, and only bins may have one too")
        require(self.blocks > 0, "needs at least one block")


PRIM = Dialect(
    "prim",
    [
        *(ViewOp, PadOp, GatherOp, ScatterOp, IotaOp, ReduceOp, ScanOp, SortOp, MatmulOp),
        *(MaterializeOp, PrimCallOp, FusionOp, KernelOp, YieldOp),
    ],
    [TensorType, NumberType, LiteralAttr],
)
