"""Combining writes before they reach memory: neighbours that have one key form a run, and sorting makes runs long."""

from dataclasses import dataclass

from ...dialects import host, prim
from ...ir.dtypes import DType
from ...ir.literals import Ref
from ...ir.op import name_value
from ...ir.symbolic import Size, ceildiv, dims, floordiv, maximum, minimum, mod, multiply
from ...ir.types import tensor_type
from ..decompose.tensors import Tensor, apply, scan, where
from .writes import Writes


@dataclass(frozen=True)
class Ordered:
    """The keys and values of all writes in some order. Any keys beyond the last value are skipped ones."""

    keys: Tensor
    values: Tensor

    @staticmethod
    def as_given(writes: Writes) -> "Ordered":
        return Ordered(writes.keys, writes.values)


def sorted_in_chunks(writes: Writes, chunk: int) -> Ordered:
    """Each `chunk` writes in the order of their keys. A key and its write's place are sorted as one number."""
    graph, (which, place) = writes.graph, dims(2)
    span = (writes.ranges.bounds(writes.skipped)[1] + 1) * chunk
    dtype = DType.i32 if span <= 2**32 else DType.i64
    shift = 2**31 // chunk if 2**31 < span <= 2**32 else 0  # so that the sign bit counts too
    keys = _in_chunks(writes, writes.keys, chunk).to(dtype)
    packed = (keys - shift) * chunk + graph.iota(keys.shape, place).to(dtype)
    packed = graph.add(prim.SortOp.make([packed.value], [packed.type]))
    name_value(packed.value, "packed")
    packed = packed.reshape((packed.numel,))

    def origin(loaded: Size) -> list[Size]:
        position = floordiv(which, chunk) * chunk + mod(loaded, chunk)
        return [position if packed.numel == writes.count else minimum(position, writes.count - 1), place]

    shape = (packed.numel, writes.width)
    values = writes.values.gather(shape, origin, packed.view(shape, [which]))
    return Ordered((apply("shr", packed, chunk.bit_length() - 1) + shift).to(writes.keys.dtype), values)


def sorted_whole(writes: Writes, once: bool = False) -> Ordered:
    """All writes in the order of their keys, and else in their own. With `once`, in the order of the first call's."""
    graph, keys, (write, column) = writes.graph, writes.keys, dims(2)
    # A radix sort makes one pass for each byte of its keys.
    highest = writes.ranges.bounds(writes.skipped)[1]
    dtype = next((each for each in (DType.i8, DType.i16) if highest < 2**each.bits), keys.dtype)
    shift = 0 if dtype is keys.dtype else int(dtype.lowest)
    narrow = (keys + shift).to(dtype)
    settings = {"callee": "aten.sort.stable", "args": [Ref(0)], "kwargs": {"stable": True}, "library": True}
    types = [narrow.type, tensor_type(keys.shape, DType.i64)]
    call = graph.builder.add(prim.PrimCallOp.make([narrow.value], types, once=once, **settings))
    rising, order = (Tensor(graph, name_value(*named)) for named in zip(call.results, ("rising", "order")))

    def origin(loaded: Size) -> Size:
        return maximum(minimum(loaded, writes.count - 1), 0)  # shows the kernel that it needs no check

    shape = writes.values.shape
    values = writes.values.gather(shape, lambda loaded: [origin(loaded), column], order.view(shape, [write]))
    if once:
        return Ordered(keys.gather(keys.shape, lambda loaded: [origin(loaded)], order), values)
    return Ordered(rising.to(keys.dtype) - shift, values)


def write_runs(writes: Writes, ordered: Ordered, longest: int) -> Tensor:
    """One atomic write for each run. Runs are cut every `longest` writes, so that no block needs another's total."""
    return writes.write(writes.target, *_totals_of_runs(writes, *_cut(writes, ordered, longest)), strategy="atomics")


def write_in_order(writes: Writes, ordered: Ordered, longest: int) -> Tensor:
    """For sorted writes: each run is combined in a fixed order, and plain writes take it to its row."""
    target = writes.target
    if writes.op.combine != "set" and not writes.ranges.proves_le(writes.count, longest):
        target, ordered = _write_inner_runs(writes, ordered, longest)
    keys, values = (tensor.reshape((1, *tensor.shape)) for tensor in (ordered.keys, ordered.values))
    return writes.write(target, *_totals_of_runs(writes, keys, values), unique=True)


def _write_inner_runs(writes: Writes, ordered: Ordered, longest: int) -> tuple[Tensor, Ordered]:
    """Only a chunk's last run can go on in the next. The others are written, and those are left as far fewer writes."""
    graph, (which, step, column) = writes.graph, dims(3)
    keys, values = _cut(writes, ordered, longest)
    key, totals, ends = _totals_of_runs(writes, keys, values)
    is_last = graph.iota(key.shape, step).eq(longest - 1)
    target = writes.write(writes.target, key, totals, ends & ~is_last, unique=True)
    room = graph.add(host.AllocOp.make([], [tensor_type((keys.shape[0], writes.width), writes.dtype)]))
    rest = room.scatter(totals, [which, column], mask=is_last, unique=True)
    name_value(rest.value, "unfinished")
    return target, Ordered(keys.view(keys.shape[:1], [which, longest - 1]), rest)


def _cut(writes: Writes, ordered: Ordered, length: int) -> tuple[Tensor, Tensor]:
    which, step, column = dims(3)
    keys = _in_chunks(writes, ordered.keys, length)
    position = minimum(multiply(which, length) + step, ordered.values.shape[0] - 1)
    return keys, ordered.values.view((*keys.shape, writes.width), [position, column])


def _in_chunks(writes: Writes, keys: Tensor, length: int) -> Tensor:
    (count,), (which, step) = keys.shape, dims(2)
    shape, position = (writes.ranges.simplify(ceildiv(count, length)), length), multiply(which, length) + step
    if writes.ranges.is_multiple(count, length):
        return keys.view(shape, [position])
    return keys.pad([position], writes.graph.full(shape, writes.skipped, keys.dtype))


def _totals_of_runs(writes: Writes, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For chunks of writes: the keys, each run's total so far, and where a run ends."""
    combine, length, (which, step, _) = writes.op.combine, keys.shape[1], dims(3)
    shape = (*keys.shape, 1)
    key, before, after = (
        keys.view(shape, [which, at]) for at in (step, maximum(step - 1, 0), minimum(step + 1, length - 1))
    )
    ends = key.ne(after) | writes.graph.iota(shape, step).eq(length - 1)
    if combine == "set":
        return key, values, ends

    def restarting(left: list[Tensor], right: list[Tensor]) -> list[Tensor]:
        return [where(right[1], right[0], apply(combine, left[0], right[0])), left[1] | right[1]]

    starts = key.ne(before).expand(values.shape)
    totals, _ = scan([values, starts], 1, restarting, [writes.op.identity, False])  # type: ignore[arg-type]
    name_value(totals.value, "run")
    return key, totals, ends
