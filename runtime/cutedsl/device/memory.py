"""Accesses to global and shared memory. Each is one predicated instruction, so that a mask costs no branch."""

from collections.abc import Iterator, Sequence
from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from .lanes import Lane, lazy
from .tiles import INTEGERS, Dtype, Tile, alike, broadcast, full, inline_asm, pack, tile, unpack

Pointer = Any  # a cute.Pointer

_LETTERS = {8: "h", 16: "h", 32: "r", 64: "l"}  # of the register that holds so many bits
_SHARED_SPACE = 3


def shared(dtype: Dtype, at: int) -> Pointer:
    """The block's shared memory, from the byte `at` on, which is a multiple of 16."""
    start = cute.arch.get_dyn_smem(Int32, alignment=16)
    return cute.make_ptr(dtype, start.toint() + at, start.memspace, assumed_align=16)


def address_of(pointer: Pointer, offset: Tile) -> Tile:
    base = tile(pointer.toint())
    return base + offset.to(base.dtype) * (pointer.dtype.width // 8)


def instruction(text: str, results: Sequence[Dtype], operands: Sequence[Tile], mask: Tile | None = None) -> list[Tile]:
    """Runs PTX in which `$0`, `$1`, ... are integer results, then operands. A masked run gives zeros."""
    letters = [f"={_LETTERS[dtype.width]}" for dtype in results] + [_LETTERS[each.dtype.width] for each in operands]
    lanes = [each.lanes[0] for each in operands]
    if mask is not None:
        # Tied to a zero, a result is never live before this point, and cannot share a register with an operand.
        text = f"@${len(letters)} {text}"
        letters += ["b", *map(str, range(len(results)))]
        lanes += [mask.lanes[0], *(full(0, dtype).lanes[0] for dtype in results)]
    values = inline_asm(text, ",".join(letters), results, lanes, is_pure=False)
    return [Tile([value], dtype) for value, dtype in zip(values, results)]


class _Access:
    """The vectors in which a thread touches `pointer[offset]`. They are narrower where the pointer is not aligned."""

    def __init__(self, pointer: Pointer, offset: Tile, mask: Tile | None, width: int) -> None:
        self.pointer = pointer
        self.offset, self.mask = (offset, None) if mask is None else alike(offset, mask)
        self.space = "shared" if int(pointer.memspace) == _SHARED_SPACE else "global"
        lane_bits = pointer.dtype.width
        self.width = max(min(width, pointer.alignment * 8 // lane_bits), 1)
        self.word_bits = max(min(self.width * lane_bits, 32), lane_bits)
        self.words = self.width * lane_bits // self.word_bits
        self.register = INTEGERS[max(self.word_bits, 16)]
        self.vector = f".v{self.words}" * (self.words > 1)

    def registers(self, first: int) -> str:
        names = ", ".join(f"${first + word}" for word in range(self.words))
        return f"{{{names}}}" if self.words > 1 else names

    def vectors(self) -> Iterator[tuple[int, Tile, Tile | None]]:
        """The first lane, the address and the mask of each."""
        for first in range(0, len(self.offset.lanes), self.width):
            mask = self.mask if self.mask is None else self.mask.lane(first)
            yield first, address_of(self.pointer, self.offset.lane(first)), mask

    def writes(self, value: Tile) -> Iterator[tuple[list[Tile], Tile | None]]:
        """The address and words, and the mask, of each vector."""
        value = broadcast(value, self.offset.shape)
        for first, address, mask in self.vectors():
            words = pack(value.part(first, self.width), self.word_bits)
            yield [address, *(word.zero_extended(self.register) for word in words)], mask


def load(pointer: Pointer, offset: Tile, mask: Tile | None = None, width: int = 1) -> Tile:
    access = _Access(pointer, offset, mask, width)
    text = f"ld.{access.space}{access.vector}.b{access.word_bits} {access.registers(0)}, [${access.words}];"
    results = [access.register] * access.words
    vectors = {first: instruction(text, results, [address], active) for first, address, active in access.vectors()}
    lanes = lazy(len(access.offset.lanes), access.width, lambda first: unpack(vectors[first], pointer.dtype))
    return Tile(lanes, pointer.dtype, access.offset.shape)


def store(pointer: Pointer, offset: Tile, value: Tile, mask: Tile | None = None, width: int = 1) -> None:
    access = _Access(pointer, offset, mask, width)
    text = f"st.{access.space}{access.vector}.b{access.word_bits} [$0], {access.registers(1)};"
    for operands, active in access.writes(value):
        instruction(text, [], operands, active)


def _atomic_suffix(access: _Access, combine: str, dtype: Dtype) -> str:
    kind = "f" if dtype.is_float else "u" if combine == "add" else "s"
    scope = "cta" if access.space == "shared" else "gpu"
    return f"relaxed.{scope}.{access.space}.{combine}{access.vector}.{kind}{dtype.width}"


def update(combine: str, pointer: Pointer, offset: Tile, value: Tile, mask: Tile | None = None, width: int = 1) -> None:
    """An atomic whose result is not needed, which the thread does not wait for."""
    access = _Access(pointer, offset, mask, width)
    text = f"red.{_atomic_suffix(access, combine, value.dtype)} [$0], {access.registers(1)};"
    for operands, active in access.writes(value):
        instruction(text, [], operands, active)


def atomic(combine: str, pointer: Pointer, offset: Tile, value: Tile, mask: Tile | None = None) -> Tile:
    access = _Access(pointer, offset, mask, 1)
    text = f"atom.{_atomic_suffix(access, combine, value.dtype)} $0, [$1], $2;"
    words = [instruction(text, [access.register], operands, active)[0] for operands, active in access.writes(value)]
    return Tile(unpack(words, value.dtype), value.dtype, offset.shape)


def prefetch(pointer: Pointer, offset: Tile, mask: Tile | None = None) -> None:
    for _, address, active in _Access(pointer, offset, mask, 1).vectors():
        instruction("prefetch.global.L2 [$0];", [], [address], active)


def opaque(value: Tile, version: int) -> Tile:
    """The same bits, unlike any other `version`: `ptxas` cannot know that the grid has one axis."""
    (zero,) = instruction(f"mov.u32 $0, %ctaid.y; mul.lo.u32 $0, $0, {version};", [Int32], [])
    group = max(32 // value.dtype.width, 1)

    def hide(first: int) -> list[Lane]:
        words = pack(value.part(first, group), max(value.dtype.width, 32))
        return unpack([word ^ zero.to(word.dtype) for word in words], value.dtype)

    return Tile(lazy(len(value.lanes), group, hide, value.lanes), value.dtype, value.shape)


def raise_flag(pointer: Pointer, condition: Tile) -> None:
    """Sets a flag if the condition holds in any lane."""
    anywhere = full(False, Boolean)
    for position in range(len(condition.lanes)):
        anywhere |= condition.lane(position)
    store(pointer, full(0, Int64), full(1, Int32), anywhere)
