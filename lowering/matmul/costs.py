"""What each way of running a product should take, in microseconds. The rates are for one processor of an H200."""

from dataclasses import dataclass

from ...dialects import host
from ...ir.dtypes import DType
from .operands import Operand
from .tiles import Extents, ProductTile

_LAUNCH = 2.5
_BYTES = 32e3  # to or from the GPU's memory
_CACHED_BYTES = 45e3  # from its L2 cache
_INSTRUCTIONS = 110e3  # in a loop that also feeds the tensor cores; twice as many after it
_TURN = 0.15  # the least that one turn of a kernel's loop takes
_UNALIGNED = 5  # how much slower a kernel is that loads single elements
_OVERLAP = 0.6  # the part of the shorter of converting and multiplying that the longer does not hide


@dataclass(frozen=True)
class _Precision:
    library_rate: float  # operations
    own_rate: float
    own_start: float


_NARROW, _TF32, _EXACT = _Precision(6.1e6, 5.7e6, 0), _Precision(2.9e6, 1.1e6, 2), _Precision(0.38e6, 0.12e6, 6)


class Costs:
    def __init__(self, left: Operand, right: Operand, target: host.TargetOp, tf32: bool) -> None:
        self.left, self.right, self.processors = left, right, target.processors
        self.size = size = Extents.of(left, right)
        self.precision = _NARROW if left.dtype is not DType.f32 else _TF32 if tf32 else _EXACT
        self.results = size.batch * size.rows * size.columns

    def of_pass(self, traffic: float) -> float:
        """A pointwise kernel that moves so many bytes."""
        return _LAUNCH + traffic / (_BYTES * self.processors)

    def of_storing(self, operand: Operand) -> float:
        if not operand.prologue or operand.follows_sweep:
            return 0
        return self.of_pass(operand.bytes_read + operand.elements * operand.dtype.itemsize)

    def of_library(self) -> float:
        """cuBLAS, once its operands are stored. However few its tiles, it takes a while to walk along the sum."""
        moving = (self.left.bytes_read + self.right.bytes_read + self.results * self.left.dtype.itemsize) / _BYTES
        multiplying = 2 * self.results * self.size.depth / self.precision.library_rate
        return _LAUNCH + 1 + min(self.size.depth / 700, 5) + max(moving, multiplying) / self.processors

    def of_kernel(self, tile: ProductTile, parts: int, epilogue_bytes: int, epilogue_instructions: int) -> float:
        """A kernel of our own, with the sum cut into `parts`."""
        left, right, depth = self.left, self.right, -(-self.size.depth // parts)
        turns, rounds = -(-depth // tile.depth), -(-tile.blocks(self.size) * parts // self.processors)
        converting = (left.instructions * tile.rows + right.instructions * tile.columns) / _INSTRUCTIONS
        multiplying = 2 * tile.rows * tile.columns / (self.precision.own_rate * _efficiency(tile))
        computing = tile.depth * (max(converting, multiplying) + _OVERLAP * min(converting, multiplying))
        loading = (left.tile_bytes(tile.rows, tile.depth) + right.tile_bytes(tile.columns, tile.depth)) / _CACHED_BYTES
        turn = max(computing * (1.6 if rounds * tile.warps < 4 else 1), loading)  # too few warps to hide any latency
        finish = tile.rows * tile.columns * (epilogue_instructions + 4) / (2 * _INSTRUCTIONS)
        working = max(rounds * (turns * turn + finish), turns * _TURN)
        moving = (left.bytes_read + right.bytes_read + epilogue_bytes) / (_BYTES * self.processors)
        time = max(working, moving) * (1 if left.is_vectorised and right.is_vectorised else _UNALIGNED)
        adding = self.of_pass(2 * 4 * parts * self.results) if parts > 1 else 0
        return _LAUNCH + self.precision.own_start + time + adding


def _efficiency(tile: ProductTile) -> float:
    """Of the tensor cores, which small tiles do not keep busy."""
    area = tile.rows * tile.columns
    return 1 if area >= 128 * 256 else 0.85 if area >= 128 * 128 else 0.7
