"""A user's asm on tiles: a thread's lanes go through it a pack at a time."""

from collections.abc import Sequence

from cutlass import Boolean

from .tiles import INTEGERS, Dtype, Lane, Tile, alike, inline_asm, pack, unpack


def map_asm(asm: str, constraints: str, operands: Sequence[Tile], dtypes: Sequence[Dtype], count: int) -> list[Tile]:
    """A tile for each of `dtypes`. A run takes `count` lanes of each operand, and the last lane pads a short one."""
    tiles = alike(*operands)
    length = len(tiles[0].lanes)
    layouts = [_registers(dtype, count) for dtype in dtypes]
    returned = [register for registers in layouts for register in registers]
    results: list[list[Lane]] = [[] for _ in dtypes]
    for start in range(0, length, count):
        taken = [min(position, length - 1) for position in range(start, start + count)]
        given = [
            word for tile in tiles for word in _packed(Tile([tile.lanes[at] for at in taken], tile.dtype, (count, 1)))
        ]
        words = iter(inline_asm(asm, constraints, returned, given))
        for lanes, dtype, registers in zip(results, dtypes, layouts):
            lanes += _unpacked([Tile([next(words)], register) for register in registers], dtype)
    return [Tile(lanes[:length], dtype, tiles[0].shape) for lanes, dtype in zip(results, dtypes)]


def _has_own_register(dtype: Dtype) -> bool:
    return dtype is Boolean or dtype.width >= 32


def _registers(dtype: Dtype, count: int) -> list[Dtype]:
    if _has_own_register(dtype):
        return [dtype] * count
    bits = min(count * dtype.width, 32)
    return [INTEGERS[bits]] * (count * dtype.width // bits)


def _packed(elements: Tile) -> list[Lane]:
    if _has_own_register(elements.dtype):
        return list(elements.lanes)
    bits = _registers(elements.dtype, len(elements.lanes))[0].width
    return [word.lanes[0] for word in pack(elements, bits)]


def _unpacked(words: list[Tile], dtype: Dtype) -> list[Lane]:
    return [word.lanes[0] for word in words] if _has_own_register(dtype) else unpack(words, dtype)
