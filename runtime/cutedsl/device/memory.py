"""Accesses to global and shared memory. Each is one predicated instruction, so that a mask costs no branch."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

from cutlass import Int32, Int64, cute
from cutlass._mlir.dialects import scf

from .lanes import Lane, ir, lazy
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

    def __init__(self, pointer: Pointer, offset: Tile, mask: Tile | None, width: int, is_ragged: bool = False) -> None:
        self.pointer = pointer
        self.offset, self.mask = (offset, None) if mask is None else alike(offset, mask)
        self.space = "shared" if int(pointer.memspace) == _SHARED_SPACE else "global"
        lane_bits = pointer.dtype.width
        self.width = max(min(width, pointer.alignment * 8 // lane_bits), 1)
        self.is_ragged = is_ragged and self.width > 1
        self.word_bits = max(min(self.width * lane_bits, 32), lane_bits)
        self.words = self.width * lane_bits // self.word_bits
        self.register = INTEGERS[max(self.word_bits, 16)]
        self.vector = f".v{self.words}" * (self.words > 1)

    def registers(self, first: int) -> str:
        names = ", ".join(f"${first + word}" for word in range(self.words))
        return f"{{{names}}}" if self.words > 1 else names

    def vectors(self) -> Iterator[tuple[int, Tile, Tile | None]]:
        """The first lane and the address of each, and whether all its lanes take part."""
        for first in range(0, len(self.offset.lanes), self.width):
            mask = self.mask and _join(operator.and_, self.mask.part(first, self.width if self.is_ragged else 1))
            yield first, address_of(self.pointer, self.offset.lane(first)), mask

    def words_of(self, lanes: Tile) -> list[Tile]:
        return [word.zero_extended(self.register) for word in pack(lanes, self.word_bits)]

    def writes(self, value: Tile) -> Iterator[tuple[int, list[Tile], Tile | None]]:
        """As `vectors`, with the words to write after each address."""
        value = broadcast(value, self.offset.shape)
        for first, address, mask in self.vectors():
            yield first, [address, *self.words_of(value.part(first, self.width))], mask

    def cut(self, first: int) -> tuple[Tile, Tile, Tile]:
        """Whether the mask cuts through a vector, and the offsets and masks of its lanes."""
        assert self.mask is not None
        offset, mask = (each.part(first, self.width) for each in (self.offset, self.mask))
        return _join(operator.or_, mask) & ~_join(operator.and_, mask), offset, mask


def _join(function: Callable[[Tile, Tile], Tile], condition: Tile) -> Tile:
    return reduce(function, map(condition.lane, range(len(condition.lanes))))


def _branch(condition: Tile, then: Callable[[], Sequence[Tile] | None], otherwise: Sequence[Tile] = ()) -> list[Tile]:
    lanes = [each.lanes[0] for each in otherwise]
    op: Any = scf.IfOp(condition.lanes[0], [lane.type for lane in lanes])
    with ir.InsertionPoint(op.then_block):
        scf.YieldOp([each.lanes[0] for each in then() or ()])
    with ir.InsertionPoint(op.regions[1].blocks.append()):
        scf.YieldOp(lanes)
    return [Tile([result], each.dtype) for result, each in zip(op.results, otherwise)]


def load(pointer: Pointer, offset: Tile, mask: Tile | None = None, width: int = 1, ragged: bool = False) -> Tile:
    """Where a `ragged` mask cuts through a vector, its lanes go one by one."""
    access, vectors = _Access(pointer, offset, mask, width, ragged), {}
    text = f"ld.{access.space}{access.vector}.b{access.word_bits} {access.registers(0)}, [${access.words}];"
    for first, address, active in access.vectors():
        vectors[first] = instruction(text, [access.register] * access.words, [address], active)
    for first, words in vectors.items() if access.is_ragged else ():
        is_cut, *part = access.cut(first)
        vectors[first] = _branch(is_cut, lambda part=part: access.words_of(load(pointer, part[0], part[1])), words)
    lanes = lazy(len(access.offset.lanes), access.width, lambda first: unpack(vectors[first], pointer.dtype))
    return Tile(lanes, pointer.dtype, access.offset.shape)


def store(
    pointer: Pointer, offset: Tile, value: Tile, mask: Tile | None = None, width: int = 1, ragged: bool = False
) -> None:
    access = _Access(pointer, offset, mask, width, ragged)
    text = f"st.{access.space}{access.vector}.b{access.word_bits} [$0], {access.registers(1)};"
    for first, operands, active in access.writes(value):
        instruction(text, [], operands, active)
        if access.is_ragged:
            is_cut, offsets, masks = access.cut(first)
            lanes = Tile(unpack(operands[1:], value.dtype), value.dtype, offsets.shape)
            _branch(is_cut, partial(store, pointer, offsets, lanes, masks))


def _atomic_suffix(access: _Access, combine: str, dtype: Dtype) -> str:
    kind = "f" if dtype.is_float else "u" if combine == "add" else "s"
    scope = "cta" if access.space == "shared" else "gpu"
    return f"relaxed.{scope}.{access.space}.{combine}{access.vector}.{kind}{dtype.width}"


def update(combine: str, pointer: Pointer, offset: Tile, value: Tile, mask: Tile | None = None, width: int = 1) -> None:
    """An atomic whose result is not needed, which the thread does not wait for."""
    access = _Access(pointer, offset, mask, width)
    text = f"red.{_atomic_suffix(access, combine, value.dtype)} [$0], {access.registers(1)};"
    for _, operands, active in access.writes(value):
        instruction(text, [], operands, active)


def atomic(combine: str, pointer: Pointer, offset: Tile, value: Tile, mask: Tile | None = None) -> Tile:
    access = _Access(pointer, offset, mask, 1)
    text = f"atom.{_atomic_suffix(access, combine, value.dtype)} $0, [$1], $2;"
    words = [instruction(text, [access.register], operands, active)[0] for _, operands, active in access.writes(value)]
    return Tile(unpack(words, value.dtype), value.dtype, offset.shape)


def prefetch(pointer: Pointer, offset: Tile, mask: Tile | None = None, width: int = 1) -> None:
    for _, address, active in _Access(pointer, offset, mask, width).vectors():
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
    store(pointer, full(0, Int64), full(1, Int32), _join(operator.or_, condition))
