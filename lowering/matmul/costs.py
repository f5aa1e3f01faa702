"""What each way of running a product should take, in microseconds. The rates are for one processor of an H200."""

from ...dialects import host
from ...ir.dtypes import DType
from .operands import Operand
from .tiles import Extents, ProductTile

LAUNCH = 2.5
_BYTES = 32e3  # to or from the GPU's memory
_CACHED_BYTES = 45e3  # from its L2 cache
_INSTRUCTIONS = 110e3
_STEP = 0.15  # the least that one turn of a kernel's loop takes
_UNALIGNED = 4  # how much slower a kernel is that loads single elements

# Operations, by whether the operands have 16 bits, are tf32 or are f32.
_LIBRARY_RATES = (5.8e6, 2.9e6, 0.38e6)
_OWN_RATES = (5.0e6, 1.1e6, 0.25e6)


class Costs:
    def __init__(self, left: Operand, right: Operand, target: host.TargetOp, tf32: bool) -> None:
        self.left, self.right, self.processors = left, right, target.processors
        self.size = size = Extents.of(left, right)
        self.precision = 0 if left.dtype is not DType.f32 else 1 if tf32 else 2
        self.results = size.batch * size.rows * size.columns

    def of_pass(self, traffic: float) -> float:
        """A pointwise kernel that moves so many bytes."""
        return LAUNCH + traffic / (_BYTES * self.processors)

    def of_storing(self, operand: Operand) -> float:
        return self.of_pass(operand.bytes_read + operand.elements * operand.dtype.itemsize) if operand.prologue else 0

    def of_library(self) -> float:
        """cuBLAS, once its operands are stored."""
        moving = (self.left.bytes_read + self.right.bytes_read + self.results * self.left.dtype.itemsize) / _BYTES
        multiplying = 2 * self.results * self.size.depth / _LIBRARY_RATES[self.precision]
        return LAUNCH + max(moving, multiplying) / self.processors

    def of_kernel(self, tile: ProductTile, parts: int, epilogue_bytes: int, epilogue_instructions: int) -> float:
        """A kernel of our own, with the sum cut into `parts`."""
        left, right, depth = self.left, self.right, -(-self.size.depth // parts)
        steps, blocks = -(-depth // tile.depth), tile.blocks(self.size) * parts
        computed = left.instructions * tile.rows + right.instructions * tile.columns
        multiplied = 2 * tile.rows * tile.columns / (_OWN_RATES[self.precision] * _efficiency(tile))
        loaded = (left.tile_bytes(tile.rows, tile.depth) + right.tile_bytes(tile.columns, tile.depth)) / _CACHED_BYTES
        step = max(tile.depth * (computed / _INSTRUCTIONS + multiplied), loaded)
        finish = tile.rows * tile.columns * (epilogue_instructions + 4) / _INSTRUCTIONS
        working = max(-(-blocks // self.processors) * (steps * step + finish), steps * _STEP)
        moving = (left.bytes_read + right.bytes_read + epilogue_bytes) / (_BYTES * self.processors)
        time = LAUNCH + max(working, moving) * (1 if left.is_vectorised and right.is_vectorised else _UNALIGNED)
        return time + (self.of_pass(2 * 4 * parts * self.results) if parts > 1 else 0)


def _efficiency(tile: ProductTile) -> float:
    """Of the tensor cores, which small tiles do not keep busy."""
    area = tile.rows * tile.columns
    return 1 if area >= 128 * 256 else 0.85 if area >= 128 * 128 else 0.7
