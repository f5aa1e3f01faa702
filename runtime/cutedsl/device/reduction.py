"""Reducing rows: within each thread, by shuffles within a warp, and through shared memory within a block or cluster."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Int32, Int64, cute

from .arithmetic import minimum, where
from .layout import Layout, thread_id
from .memory import Pointer, address_of, instruction, load, shared, store
from .tiles import INTEGERS, Tile, full, pack, tile, unpack

Values = Sequence[Tile]
Combine = Callable[..., Any]  # takes the earlier values and then the later ones

WARP = 32

_WAIT = """{
.reg .pred ready;
again:
mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 ready, [$0], 0;
@!ready bra again;
}"""


class Cluster:
    """The blocks of a cluster. Each sends its parts of a row to all, and waits on a barrier that counts their bytes."""

    def __init__(self, size: int, reductions: int) -> None:
        self.size = size
        barriers = shared(Int64, at=0)
        self._barriers = [address_of(barriers, full(number, Int32)) for number in range(reductions)]
        self._used = 0
        for barrier in self._barriers:
            instruction("mbarrier.init.shared::cta.b64 [$0], 1;", [], [barrier], thread_id() == 0)
        instruction("fence.mbarrier_init.release.cluster;", [], [])
        instruction("barrier.cluster.arrive.relaxed.aligned;", [], [])

    def rank(self) -> Tile:
        return tile(cute.arch.block_idx_in_cluster())

    def meet(self) -> None:
        """Waits until all blocks have set up their barriers.

        Between the loads and the arithmetic this costs nothing, and keeps `ptxas` from putting off some of the loads.
        """
        if not self._used:
            instruction("barrier.cluster.wait.aligned;", [], [])

    def exchange(self, slots: Pointer, size: int, messages: Sequence[tuple[Tile, Tile, Tile, Tile]]) -> None:
        """Sends each (block, offset, word, mask), and waits until all `size` of this block's slots are filled."""
        barrier = self._barriers[self._used]
        self._used += 1
        instruction(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {4 * size};", [], [barrier], thread_id() == 0)
        for block, offset, word, mask in messages:
            slot, counter = (_in_block(address, block) for address in (address_of(slots, offset), barrier))
            text = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $1, [$2];"
            instruction(text, [], [slot, word, counter], mask)
        instruction(_WAIT, [], [barrier])


def _in_block(address: Tile, block: Tile) -> Tile:
    return instruction("mapa.shared::cluster.u32 $0, $1, $2;", [Int32], [address, block])[0]


def reduce(
    layout: Layout,
    length: int,
    combine: Combine,
    *values: Tile,
    slots_at: int | None = None,
    cluster: Cluster | None = None,
) -> Any:
    """Combines rows of `length` lanes. All threads that hold a part of a row get the same result.

    Where several warps share a row, their parts meet in shared memory, from the byte `slots_at` on.
    """
    if cluster:
        cluster.meet()
    reduction = _Reduction(layout, length, combine, values)
    results = reduction.in_warps()
    if slots_at is not None:
        results = reduction.between_warps(results, shared(Int32, slots_at), cluster)
    return results[0] if len(results) == 1 else tuple(results)


class _Reduction:
    def __init__(self, layout: Layout, length: int, combine: Combine, values: Values) -> None:
        self.layout, self.function, self.values = layout, combine, values
        axis = len(layout.threads) - 1
        self.is_along_vectors = axis == layout.vector_axis
        self.stride, self.holders = layout.stride(axis), layout.holders(length, axis)
        self.coordinate = layout.coordinate(axis)
        self.in_warp = min(max(WARP // self.stride, 1), self.holders)  # of the threads that share a row
        along, across = values[0].shape
        self.columns = along if self.is_along_vectors else across
        self.row_shape = (1, across) if self.is_along_vectors else (along, 1)

    def in_warps(self) -> Values:
        return self._in_warp(self._fold(self._column, range(self.columns)), self.in_warp)

    def _combine(self, left: Values, right: Values) -> Values:
        result = self.function(*left, *right)
        return result if isinstance(result, tuple) else [result]

    def _fold(self, part: Callable[[int], Values], numbers: range) -> Values:
        if half := len(numbers) // 2:
            return self._combine(self._fold(part, numbers[:half]), self._fold(part, numbers[half:]))
        return part(numbers[0])

    def _column(self, number: int) -> Values:
        along = self.values[0].shape[0]
        chosen = slice(number, None, along) if self.is_along_vectors else slice(number * along, (number + 1) * along)
        return [Tile(value.lanes[chosen], value.dtype, self.row_shape) for value in self.values]

    def _in_warp(self, values: Values, count: int) -> Values:
        for step in range(count.bit_length() - 1):
            text = f"shfl.sync.bfly.b32 $0, $1, {self.stride << step}, 31, -1;"
            others = self._from_words([instruction(text, [Int32], [word])[0] for word in _to_words(values)])
            if len(values) > 1:  # such a combine may round differently with its operands swapped
                is_first = self.coordinate & 1 << step == 0
                pairs = [
                    (where(is_first, own, other), where(is_first, other, own)) for own, other in zip(values, others)
                ]
                values, others = zip(*pairs)
            values = self._combine(values, others)
        return values

    def between_warps(self, values: Values, slots: Pointer, cluster: Cluster | None) -> Values:
        """Each warp leaves its part of a row in a slot. Every warp then combines all the parts for itself."""
        layout, words = self.layout, _to_words(values)
        warps = self.holders // self.in_warp
        parts, rows = warps * (cluster.size if cluster else 1), math.prod(layout.threads[:-1])
        row = layout.coordinate(0) if len(layout.threads) > 1 else 0
        size = len(words) * parts * rows

        def offset(word: int, part: Tile) -> Tile:
            return (part + word * parts) * rows + row

        member, warp = self.coordinate & self.in_warp - 1, self.coordinate >> self.in_warp.bit_length() - 1
        if cluster:
            messages = []
            for block in (member + first for first in range(0, cluster.size, self.in_warp)):
                sends, part = (block < cluster.size) & (warp < warps), cluster.rank() * warps + warp
                messages += [
                    (minimum(block, cluster.size - 1), offset(at, part), word, sends) for at, word in enumerate(words)
                ]
            cluster.exchange(slots, size, messages)
        else:
            for at, word in enumerate(words):
                store(slots, offset(at, warp), word, (member == 0) & (warp < warps))
            cute.arch.barrier()
        readers = math.gcd(self.in_warp, parts)

        def read(first: int) -> Values:
            part = (member & readers - 1) + first
            return self._from_words([load(slots, offset(at, part)) for at in range(len(words))])

        return self._in_warp(self._fold(read, range(0, parts, readers)), readers)

    def _from_words(self, words: Values) -> Values:
        remaining, values = iter(words), []
        for dtype in (value.dtype for value in self.values):
            lanes = []
            for _ in range(math.prod(self.row_shape)):
                word = next(remaining)
                if dtype.width == 64:
                    word = word.zero_extended(Int64) | next(remaining).to(Int64) << 32
                lanes.append(unpack([word.to(INTEGERS[max(dtype.width, 8)])], dtype)[0])
            values.append(Tile(lanes, dtype, self.row_shape))
        return values


def _to_words(values: Values) -> list[Tile]:
    """Each lane as one or two integers of 32 bits, which is what threads can pass to each other."""
    words = []
    for value in values:
        for position in range(len(value.lanes)):
            (bits,) = pack(value.lane(position), max(value.dtype.width, 32))
            words += [Tile([lane], Int32) for lane in unpack([bits], Int32)]
    return words
