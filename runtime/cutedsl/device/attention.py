"""Attention for Hopper: the template behind `kernel.attend`.

One block stays on each processor, and takes the kernel's own blocks, its jobs, from a counter. One warp looks up the
tiles of each job and has them copied into shared memory. Two warpgroups take 64 queries each. They use the tensor cores
in turns, so that one's softmax runs under the other's products: of its next keys, and of its previous values.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, Numeric, cute

from . import hopper
from .arithmetic import minimum, ptx, where
from .control import branch, loop
from .fragments import STAGING_BYTES, WARP_ROWS, across_quad, by_rows, in_any_lane, in_pairs, store_rows
from .hopper import GROUP_ROWS, PANEL_COLUMNS, ROW_BYTES, Ring, finished, from_first_lane, lane_id, panels_in
from .layout import program_id, thread_id
from .memory import instruction
from .softmax import Rows, Scorer, Weighing
from .templates import rebuilt
from .tiles import Tile, broadcast, full, tile

_GROUPS = 2
_ROWS = _GROUPS * GROUP_ROWS
_SHARED_BYTES = 227 * 1024


class Attend(NamedTuple):
    """What a job's code yields. It is sent back the peak and the total weight of each row."""

    batch: Tile
    head: Tile
    key_batch: Tile
    key_head: Tile
    first_row: Tile
    turns: Tile
    # The regions of `kernel.attend`.
    key_tile: Callable[..., list[Tile]]
    read: Callable[..., list[Tile]]
    whole: Callable[..., list[Tile]]
    cut: Callable[..., list[Tile]] | None = None


class Matrix(NamedTuple):
    """A tensor of [batch, head, row, column]."""

    pointer: Any
    shape: Sequence[Any]
    strides: Sequence[Any]


@dataclass(frozen=True)
class Job:
    """The generated code of a job with the values that it needs, and the constants of the kernel."""

    code: Callable[..., Generator[Attend, Any, None]]
    captured: Sequence[Any]
    dtype: Any
    keys: int  # in a tile
    key_width: int
    value_width: int
    shared_by: Sequence[
        Sequence[bool]
    ]  # for queries, keys and values: whether all batches, and all heads, have the same
    factor: float  # from a score to a power of 2
    slack: float
    empty: float

    def __extract_mlir_values__(self) -> list[Any]:
        return [value for each in self.captured for value in cutlass.extract_mlir_values(each)]

    def __new_from_mlir_values__(self, values: list[Any]) -> "Job":
        return replace(self, captured=[rebuilt(old, new) for old, new in zip(self.captured, values, strict=True)])

    def start(self, number: Tile, rows: Tile) -> Generator[Attend, Any, None]:
        return self.code(number, rows, *(tile(each) if isinstance(each, Numeric) else each for each in self.captured))

    def slots(self) -> list[tuple[int, int]]:
        """The bytes and the number of the slots for queries, keys and values."""
        shapes = (_ROWS, self.key_width), (self.keys, self.key_width), (self.keys, self.value_width)
        sizes = [rows * panels_in(width) * ROW_BYTES for rows, width in shapes]
        choices = (list(zip(sizes, counts)) for counts in ((2, 4, 4), (2, 2, 2), (1, 2, 2)))
        return next(slots for slots in choices if _bytes_for(slots) <= _SHARED_BYTES)


def _bytes_for(slots: list[tuple[int, int]]) -> int:
    return sum((size + Ring.CONTROL_BYTES) * count for size, count in slots) + 4 * _GROUPS * STAGING_BYTES


def attention(
    code: Any,
    captured: Sequence[Any],
    jobs: Int32,
    matrices: Sequence[Matrix],
    counter: Any,
    stream: Any,
    **settings: Any,
) -> None:
    """Launches the kernel. `matrices` are the queries, keys, values and output, and `counter` points to a zero."""
    queries, keys, values, output = matrices
    processors = settings.pop("processors")
    shared_by = [[isinstance(step, int) and step == 0 for step in each.strides[:2]] for each in matrices[:3]]
    widths = {"key_width": keys.shape[3], "value_width": values.shape[3]}
    job = Job(code, captured, queries.pointer.dtype, shared_by=shared_by, **widths, **settings)
    sources = [hopper.describe_for_copies(*each, rows) for each, rows in zip(matrices, (_ROWS, job.keys, job.keys))]
    result = cute.make_tensor(output.pointer, cute.make_layout(tuple(output.shape), stride=tuple(output.strides)))
    _attention(job, jobs, *(part for source in sources for part in source), result, counter).launch(
        grid=(minimum(tile(jobs), processors).item(), 1, 1),
        block=(128 * (1 + _GROUPS), 1, 1),
        smem=_bytes_for(job.slots()),
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def _attention(
    job: Job,
    jobs: Int32,
    query_copy: cute.CopyAtom,
    queries: cute.Tensor,
    key_copy: cute.CopyAtom,
    keys: cute.Tensor,
    value_copy: cute.CopyAtom,
    values: cute.Tensor,
    output: cute.Tensor,
    counter: cute.Pointer,
) -> None:
    _run(job, tile(jobs), [(query_copy, queries), (key_copy, keys), (value_copy, values)], output, counter)


def _run(job: Job, jobs: Tile, sources: list[Any], output: Any, counter: Any) -> None:
    start, slots, rings = hopper.shared_start(), job.slots(), []
    staging = start + sum(size * count for size, count in slots)
    control = staging + 4 * _GROUPS * STAGING_BYTES
    for size, count in slots:
        rings.append(Ring(start, size, count, control))
        start, control = start + size * count, control + Ring.CONTROL_BYTES * count

    def set_up() -> None:
        for ring in rings:
            ring.set_up(reading_warps=4 * _GROUPS)
        instruction("fence.mbarrier_init.release.cluster;", [], [])

    def fetch() -> None:
        instruction("setmaxnreg.dec.sync.aligned.u32 40;", [], [])
        branch(warp == 0, lambda: _fetch(job, jobs, sources, rings, counter))

    def compute() -> None:
        instruction("setmaxnreg.inc.sync.aligned.u32 232;", [], [])
        _Warpgroup(job, warp - 4, rings, staging, output).run(jobs)

    warp = from_first_lane(thread_id() >> 5)
    branch(thread_id() == 0, set_up)
    cute.arch.barrier()
    branch(warp < 4, fetch, compute)


def _fetch(job: Job, jobs: Tile, sources: list[Any], rings: list[Ring], counter: Any) -> None:
    zero = full(0, Int32)
    rows = Tile([(lane_id() + first).lanes[0] for first in range(0, _ROWS, 32)], Int32, (1, _ROWS // 32))

    def fetch_job(number: Tile, done: Tile, first_turn: Tile) -> list[Tile]:
        work = next(job.start(number, rows))

        def copy(which: int, turn: Tile, first: Tile, *note: Tile) -> None:
            place = (work.key_batch, work.key_head) if which else (work.batch, work.head)
            place = [zero if is_shared else at for at, is_shared in zip(place, job.shared_by[which])]
            rings[which].claim(turn, *note)
            height = job.keys if which else _ROWS
            hopper.copy_matrix(sources[which], job.dtype, [*place, first], height, rings[which], turn)

        def copy_keys(turn: Tile, earlier: Tile) -> list[Tile]:
            first, is_cut = work.key_tile(turn)
            copy(1, first_turn + turn, first, first | is_cut.to(Int32))
            # Values lag a turn behind, as their product does.
            branch(turn > 0, lambda: copy(2, first_turn + turn - 1, earlier))
            return [turn + 1, first]

        copy(0, done, work.first_row, number, work.turns)
        text, address = "atom.relaxed.gpu.global.add.u32 $0, [$1], 1;", tile(counter.toint())
        (taken,) = instruction(text, [Int32], [address], lane_id() == 0)
        _, last = loop(lambda turn, _: turn < work.turns, copy_keys, zero, zero)
        branch(work.turns > 0, lambda: copy(2, first_turn + work.turns - 1, last))
        return [from_first_lane(taken) + tile(cute.arch.grid_dim()[0]), done + 1, first_turn + work.turns]

    number, done, _ = loop(lambda number, *_: number < jobs, fetch_job, program_id(), zero, zero)
    rings[0].claim(done, number, zero)
    rings[0].send_note_alone(done)


class _Warpgroup:
    def __init__(self, job: Job, warp: Tile, rings: list[Ring], staging: Tile, output: Any) -> None:
        self.job, self.warp, self.output = job, warp, output
        self.queries, self.keys, self.values = rings
        self.group, self.staging = warp >> 2, staging + warp * STAGING_BYTES

    def run(self, jobs: Tile) -> None:
        def next_job(done: Tile) -> list[Tile]:
            return [from_first_lane(word) for word in self.queries.wait(done, words=2)]

        def run_job(number: Tile, turns: Tile, done: Tile, first_turn: Tile) -> list[Tile]:
            self._run_job(number, turns, done, first_turn)
            return [*next_job(done + 1), done + 1, first_turn + turns]

        zero = full(0, Int32)
        branch(self.group == 1, self._hand_over)
        loop(lambda number, *_: number < jobs, run_job, *next_job(zero), zero, zero)

    def _take_turn(self) -> None:
        instruction("bar.sync $0, 256;", [], [1 + self.group])

    def _hand_over(self) -> None:
        instruction("bar.arrive $0, 256;", [], [2 - self.group])

    def _run_job(self, number: Tile, turns: Tile, done: Tile, first_turn: Tile) -> None:
        job, upper = self.job, self.warp * WARP_ROWS + (lane_id() >> 2)
        code = job.start(number, Tile([*upper.lanes, *(upper + 8).lanes], Int32, (1, 2)))
        work = next(code)
        start = Rows.before_any_key(job.keys, panels_in(job.value_width) * PANEL_COLUMNS)

        def no_keys() -> Rows:
            self.queries.release(done)
            return start

        rows = Rows(*branch(turns > 0, lambda: self._walk(work, done, first_turn, first_turn + turns, start), no_keys))
        total = across_quad(Tile.__add__, rows.total)
        share = where(total == 0.0, job.empty, ptx("rcp.approx.ftz", total))
        self._store(work, in_pairs(by_rows(rows.sums) * share, job.dtype))
        with suppress(StopIteration):
            code.send((rows.peak, total))

    def _walk(self, work: Attend, done: Tile, first: Tile, stop: Tile, start: Rows) -> Rows:
        job = self.job
        queries = self.queries.address(done) + self.group * (GROUP_ROWS * ROW_BYTES)
        weighing = Weighing(job.dtype, job.factor, job.slack)

        def multiply(turn: Tile) -> Tile:
            keys = self.keys.address(turn)
            return hopper.multiply_transposed(job.dtype, queries, _ROWS, keys, job.keys, job.key_width)

        def add_values(turn: Tile, rows: Rows) -> Tile:
            self.values.wait(turn)
            return hopper.multiply_and_add(job.dtype, rows.weights, self.values.address(turn), rows.sums)

        def step(turn: Tile, *carried: Tile) -> list[Tile]:
            (note,), rows = self.keys.wait(turn, words=1), Rows(*carried)
            self._take_turn()
            products = multiply(turn)
            scorer = _scorer(work, job.keys, from_first_lane(note))
            sums = add_values(turn - 1, rows)
            self._hand_over()
            products = finished(products, later=1)
            self.keys.release(turn)
            rows = rows._replace(sums=finished(sums))
            self.values.release(turn - 1)
            return [turn + 1, *weighing.next(rows, scorer(products))]

        (note,) = self.keys.wait(first, words=1)
        products, scorer = multiply(first), _scorer(work, job.keys, from_first_lane(note))
        products = finished(products)
        self.keys.release(first)
        rows = weighing.with_new_peak(start, scorer(products), is_first=True)
        rows = Rows(*loop(lambda turn, *_: turn < stop, step, first + 1, *rows)[1:])
        self.queries.release(done)
        rows = rows._replace(sums=finished(add_values(stop - 1, rows)))
        self.values.release(stop - 1)
        return rows

    def _store(self, work: Attend, words: Tile) -> None:
        output, first = self.output, work.first_row + self.warp * WARP_ROWS
        strides = [tile(Int64(step)) for step in output.stride[:3]]
        offset = work.batch.to(Int64) * strides[0] + work.head.to(Int64) * strides[1] + first.to(Int64) * strides[2]
        rows = tile(Int32(output.shape[2])) - first
        store_rows(words, self.staging, output.iterator, offset, strides[2], rows, self.job.value_width)


def _scorer(work: Attend, keys: int, note: Tile) -> Callable[[Tile], Scorer]:
    """Starts the reads that a tile needs. What it gives takes the products, once they have finished."""
    key, count = (note & -2) + (lane_id() & 3) * 2, keys // 4
    steps = Tile([full(at // 2 * 8 + at % 2, Int32).lanes[0] for at in range(count)], Int32, (count, 1))
    read = work.read(key, steps)

    def score(products: Tile, then: Callable[[Tile], Sequence[Tile]]) -> Sequence[Tile]:
        def by(hook: Any) -> Sequence[Tile]:
            return then(broadcast(hook(products, key, steps, *read)[0], products.shape))

        if work.cut is None:
            return by(work.whole)
        return branch(in_any_lane((note & 1) != 0), lambda: by(work.cut), lambda: by(work.whole))

    return lambda products: partial(score, by_rows(products))
