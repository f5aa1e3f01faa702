"""Attention with modified scores: on whole tensors, and as the step that a template does for a block of a kernel."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from xdsl.ir import Block, Operation, SSAValue
from xdsl.irdl import region_def, traits_def, var_operand_def, var_region_def, var_result_def
from xdsl.traits import IsolatedFromAbove

from ..ir.builder import terminator
from ..ir.dtypes import DType
from ..ir.literals import Ref, leaves
from ..ir.op import Op, define, require, setting
from ..ir.symbolic import Condition, Shape, Size, compare, dims, free_symbols, is_size_symbol, is_symbolic
from ..ir.types import TensorType, dtype_of, scalar_type, shape_of, tensor_type, tile_type
from . import kernel, prim, scalar

LONGEST = 2**28  # each of the four sizes of the scores is less, so that sums of a few positions fit in 32 bits
WIDEST = 512  # elements in a query, key or value
TEMPLATE_ROWS = 128
MISMATCH = "the sizes of attention's operands do not agree"
NO_BLOCKS = 1 << 30  # the size of the one block by which PyTorch stands for no mask
BATCH, HEAD, QUERY, KEY = dims(4)


@define
class AttentionOp(Op):
    """`softmax(factor * scores) @ values` over the keys that each query sees, on tensors of [batch, head, row, width].

    Queries, keys and values are stored. Keys and values may have one batch for all, and one head for each group of
    consecutive heads. The region takes `queries @ keysᵀ` in f32, and the captured operands. It yields the scores and a
    mask, each element from the product at its own position.

    A query sees a key if the mask holds, and if the key is in the `window` [first, end), whose expressions do not fall
    as the query `d2` rises. Instead of a window, there may be one or two `lists` of the blocks that a query sees, each
    of `block` [queries, keys]. A list is two operands: counts [batch, head, row] and numbers [batch, head, row, count].
    Only in the blocks of the first does the mask count. A query that sees nothing gives what `empty` says.

    The results are the output, and for each query the logarithm of its sum and its greatest score, both in base 2. With
    several `splits`, the keys are shared out in any way, and the results are f32, with a first dimension for them. The
    last two are then the sum of the weights relative to the greatest score, and that score before any factor.

    The other settings are its schedule: a `tile` of [queries, keys], and how many `heads` are worked on together.
    """

    name = "prim.attention"
    REMOVABLE: ClassVar[bool] = True

    tensors = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    body = region_def("single_block")
    factor: float = setting(1.0)
    window: list[Size] | None = setting(None)
    lists: Literal[0, 1, 2] = setting(0)
    block: list[int] | None = setting(None)
    empty: Literal["zero", "nan"] = setting("zero")
    splits: int = setting(1)
    strategy: Literal["template", "tiles", "grouped"] | None = setting(None)
    tile: list[int] = setting([16, 16])
    warps: Literal[1, 2, 4, 8, 16] = setting(4)
    stages: int = setting(1)
    heads: int = setting(1)
    traits = traits_def(IsolatedFromAbove())

    @property
    def shape(self) -> Shape:
        """Of the scores."""
        return (*shape_of(self.operands[0])[:3], shape_of(self.operands[1])[2])

    @property
    def dtype(self) -> DType:
        return dtype_of(self.operands[0])

    @property
    def widths(self) -> tuple[int, int]:
        """Of a key, and of a value."""
        return shape_of(self.operands[1])[3], shape_of(self.operands[2])[3]

    @property
    def group(self) -> int:
        """How many heads share their keys."""
        own, shared = self.shape[1], shape_of(self.operands[1])[1]
        return 1 if own == shared else own // shared

    @property
    def block_lists(self) -> list[tuple[SSAValue, SSAValue]]:
        return [(self.operands[at], self.operands[at + 1]) for at in range(3, 3 + 2 * self.lists, 2)]

    @property
    def captured(self) -> list[SSAValue]:
        return list(self.operands[3 + 2 * self.lists :])

    @property
    def scores(self) -> SSAValue:
        return terminator(self.body.block).operands[0]

    @property
    def mask(self) -> SSAValue:
        return terminator(self.body.block).operands[1]

    @property
    def assumptions(self) -> list[Condition]:
        """Tracing may give sizes that must be equal a symbol each, so these are checked when it runs."""
        pairs = _equal_sizes(*map(shape_of, self.operands[:3]))
        pairs += [pair for each in self.block_lists for pair in zip(*map(shape_of, each))]
        return [compare("eq", left, right) for left, right in pairs if left != right]

    def check(self) -> None:
        require(len(self.operands) >= 3 + 2 * self.lists, "needs queries, keys, values and its lists")
        require(not (problem := problem_with(*self.operands[:3])), problem or "")
        self._check_keys_seen()
        block, products = self.body.block, tensor_type(self.shape, DType.f32)
        takes = (products, *(value.type for value in self.captured))
        require(tuple(block.arg_types) == takes, "the region takes the products, and then all that was captured")
        require(isinstance(block.last_op, prim.YieldOp), "the region must end in prim.yield")
        yielded = [(shape_of(value), dtype_of(value)) for value in terminator(block).operands]
        require(yielded == [(self.shape, DType.f32), (self.shape, DType.i1)], "the region yields scores and a mask")
        require(all(map(can_modify_scores, block.ops)), "the region holds only pointwise ops and gathers")
        rows = (self.splits,) * (self.splits != 1) + self.shape[:3]
        output = (*rows, self.widths[1]), self.dtype if self.splits == 1 else DType.f32
        results = [(shape_of(value), dtype_of(value)) for value in self.results]
        require(results == [output, *[(rows, DType.f32)] * 2], "gives the output, and two f32 for each query")
        require(0 < self.factor < math.inf, "the factor must be positive")
        require(min(self.splits, self.stages, self.heads) > 0, "needs at least one split, stage and head")
        is_tile = len(self.tile) == 2 and all(size >= 16 and size.bit_count() == 1 for size in self.tile)
        require(is_tile, "the tile has two sizes, which are powers of two from 16 on")

    def _check_keys_seen(self) -> None:
        has_block = self.block is not None and len(self.block) == 2 and min(self.block) > 0
        require(has_block == (self.lists > 0) and not (self.lists and self.window), "has a window, or lists of blocks")
        for counts, numbers in self.block_lists:
            agree = [len(shape_of(counts)), len(shape_of(numbers))] == [3, 4] and False not in self.assumptions
            require(agree and dtype_of(counts).is_int and dtype_of(numbers).is_int, "a list is counts and numbers")
        if self.window is not None:
            are_sizes = all(type(end) is int or is_symbolic(end) for end in self.window)
            require(len(self.window) == 2 and are_sizes, "the window is two integer expressions")
            is_by_query = all(found == QUERY or is_size_symbol(found) for found in free_symbols(*self.window))
            require(is_by_query, "the window depends only on d2 and sizes")


def problem_with(queries: Any, keys: Any, values: Any) -> str | None:
    """Why attention cannot take values of these types."""
    shapes, dtypes = [shape_of(each) for each in (queries, keys, values)], set(map(dtype_of, (queries, keys, values)))
    if len(dtypes) > 1 or not dtypes <= {DType.f16, DType.bf16, DType.f32}:
        return "queries, keys and values must all be f16, bf16 or f32"
    if any(len(shape) != 4 or 0 in shape for shape in shapes):
        return "queries, keys and values must have four dimensions, and not be empty"
    if any(is_symbolic(shape[3]) or shape[3] > WIDEST for shape in shapes):
        return f"a head must have a fixed size, of at most {WIDEST}"
    heads, key_heads = shapes[0][1], shapes[1][1]
    is_grouped = not is_symbolic(heads) and not is_symbolic(key_heads) and heads % key_heads == 0
    agree = all(compare("eq", *pair) is not False for pair in _equal_sizes(*shapes))
    return None if agree and (heads == key_heads or is_grouped) else "the shapes of queries, keys and values differ"


def _equal_sizes(queries: Shape, keys: Shape, values: Shape) -> list[tuple[Size, Size]]:
    return [*zip(keys[:3], values[:3]), (queries[3], keys[3]), *[(queries[0], keys[0])] * (keys[0] != 1)]


def can_modify_scores(op: Operation) -> bool:
    return isinstance(op, scalar.ElementwiseOp | prim.IndexedOp | prim.IotaOp | prim.YieldOp)


@define
class AttendOp(Op):
    """Attention for 128 queries over `turns` tiles of so many `keys`, done and stored by the Hopper template.

    The operands are six numbers: the batch and head of the queries, those of the keys, the first query and the turns.
    A counter that starts at zero follows, and then what `tensors` refers to, which gives [buffer, shape, strides] for
    the queries, keys, values and output.

    The template calls the regions on each turn. `key_tile(turn)` yields the first key of the tile, and whether a mask
    or the end of the keys cuts it. `read(key, steps)` takes an even key and the steps from there to each column, and
    yields what is best read while the products are under way. `score_whole(products, key, steps, *read)` yields the
    scores of a tile that is not cut. `score_cut`, there only if some tile is, does the same for the others.

    A weight is `2^(factor * (score - peak))`. The results are the peak of each row, which leaves no weight above
    `2^slack`, and the total of its weights. A row without any gives `empty`.
    """

    name = "kernel.attend"

    values = var_operand_def()
    outputs = var_result_def()
    hooks = var_region_def("single_block")
    tensors: list[list[Any]] = setting()
    keys: Literal[64, 128] = setting()
    factor: float = setting()
    slack: float = setting()
    empty: float = setting()
    processors: int = setting()

    HOOKS: ClassVar = ("key_tile", "read", "score_whole", "score_cut")
    NUMBERS: ClassVar = 6

    @property
    def numbers(self) -> Sequence[SSAValue]:
        return self.operands[: self.NUMBERS]

    @property
    def counter(self) -> SSAValue:
        return self.operands[self.NUMBERS]

    def check(self) -> None:
        parent = self.parent_op()
        is_template = isinstance(parent, kernel.FuncOp) and parent.strategy == "template"
        require(is_template and attend_in(parent.body.block) is self, "must stand once in a template's kernel")  # type: ignore[union-attr]
        self._check_operands()
        require(self.result_types == (tile_type([TEMPLATE_ROWS, 1], DType.f32),) * 2, "gives two f32 for each row")
        self._check_hooks()
        require(self.processors > 0 and self.factor > 0 and self.slack >= 0, "has a setting that must be positive")

    def _check_operands(self) -> None:
        leading = (*[scalar_type(DType.i32)] * self.NUMBERS, kernel.BufferType(DType.i64))
        require(self.operand_types[: len(leading)] == leading, "takes six numbers of i32, and then a counter")
        refs = [leaf.position for leaf in leaves(self.tensors) if isinstance(leaf, Ref)]
        are_arguments = all(at < len(self.operands) and self.operands[at].owner is self.parent for at in refs)
        require(are_arguments and len(self.tensors) == 4, "has four tensors, made of the kernel's arguments")
        require(all(len(list(leaves(entry))) == 1 + 4 + 4 for entry in self.tensors), "a tensor has four dimensions")

    def _check_hooks(self) -> None:
        blocks = [region.block for region in self.regions]
        has_regions = len(blocks) in (3, 4) and all(isinstance(block.last_op, scalar.YieldOp) for block in blocks)
        require(has_regions, "needs three or four regions that yield")
        key_tile, read, *scoring = [(tuple(block.arg_types), terminator(block).operand_types) for block in blocks]
        number, products = scalar_type(DType.i32), tile_type([TEMPLATE_ROWS, self.keys], DType.f32)
        columns, (read_from, was_read) = (number, tile_type([1, self.keys], DType.i32)), read
        finds_tiles = key_tile == ((number,), (number, scalar_type(DType.i1)))
        scores = all(hook == ((products, *columns, *was_read), (products,)) for hook in scoring)
        require(finds_tiles and read_from == columns and scores, "its regions must find tiles, read, and give scores")


def attend_in(block: Block) -> AttendOp | None:
    return next((op for op in block.ops if isinstance(op, AttendOp)), None)
