"""Hopper's asynchronous units: the copy engine (TMA), the barriers that it signals, and products by warpgroups.

A matrix in shared memory is a row of panels. Each panel has 64 columns of 16 bits, so 128 bytes a row, and within each
eight rows the 16-byte pieces are swizzled, so that a column touches every bank. Both units know this layout.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import BFloat16, Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from .arithmetic import maximum
from .layout import thread_id
from .memory import instruction
from .tiles import Dtype, Tile, inline_asm, tile

PANEL_COLUMNS, ROW_BYTES = 64, 128
GROUP_ROWS = 64  # of a warpgroup's product
_STEP = 16  # of the inner dimension, in one instruction
_DESCRIPTOR_HIGH = 1 << 30 | 8 * ROW_BYTES >> 4  # the 128-byte swizzle, and the distance between sets of eight rows


def panels_in(columns: int) -> int:
    return -(-columns // PANEL_COLUMNS)


def lane_id() -> Tile:
    return thread_id() & 31


def from_first_lane(value: Tile) -> Tile:
    """Also tells the assembler that the value may live in a register that the whole warp shares."""
    return instruction("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", [Int32], [value])[0]


@dataclass(frozen=True)
class Ring:
    """Slots of shared memory that one warp fills and others read, in turn. Both count the turns from 0.

    A slot has two barriers, which say that it is full and that it is free, and a note of two words.
    """

    start: Tile  # the address of the first slot
    slot_bytes: int
    slots: int  # a power of two
    control: Tile  # the address of `CONTROL_BYTES` for each slot

    CONTROL_BYTES = 32

    def address(self, turn: Tile) -> Tile:
        return self.start + (turn & self.slots - 1) * self.slot_bytes

    def _control(self, turn: Tile) -> Tile:
        return self.control + (turn & self.slots - 1) * self.CONTROL_BYTES

    def _round(self, turn: Tile) -> Tile:
        return turn >> self.slots.bit_length() - 1 & 1

    def set_up(self, reading_warps: int) -> None:
        for slot in range(self.slots):
            text = f"mbarrier.init.shared.b64 [$0], 1; mbarrier.init.shared.b64 [$0+8], {reading_warps};"
            instruction(text, [], [self.control + slot * self.CONTROL_BYTES])

    def claim(self, turn: Tile, *note: Tile) -> None:
        """Waits until the slot is free, and leaves a note for its readers."""
        _wait(self._control(turn) + 8, self._round(turn) ^ 1)
        for position, word in enumerate(note):
            instruction(f"st.shared.b32 [$0+{16 + 4 * position}], $1;", [], [self._control(turn), word], lane_id() == 0)

    def expect_copies(self, turn: Tile) -> Tile:
        """Gives the barrier for the copies to signal. The slot is full once they have brought all its bytes."""
        text = f"mbarrier.arrive.expect_tx.shared.b64 _, [$0], {self.slot_bytes};"
        instruction(text, [], [self._control(turn)], lane_id() == 0)
        return self._control(turn)

    def send_note_alone(self, turn: Tile) -> None:
        instruction("mbarrier.arrive.shared.b64 _, [$0];", [], [self._control(turn)], lane_id() == 0)

    def wait(self, turn: Tile, words: int = 0) -> list[Tile]:
        """Waits until the slot is full, and gives so many words of its note.

        Only the first lane has them. It releases the slot, and nothing would order the others' reads before that.
        """
        _wait(self._control(turn), self._round(turn))
        texts = [f"ld.shared.b32 $0, [$1+{16 + 4 * position}];" for position in range(words)]
        return [instruction(text, [Int32], [self._control(turn)], lane_id() == 0)[0] for text in texts]

    def release(self, turn: Tile) -> None:
        instruction("mbarrier.arrive.shared.b64 _, [$0+8];", [], [self._control(turn)], lane_id() == 0)


def _wait(barrier: Tile, parity: Tile) -> None:
    test = "mbarrier.try_wait.parity.shared.b64 done, [$0], $1, 10000000;"
    instruction(f"{{ .reg .pred done; again: {test} @!done bra again; }}", [], [barrier, parity])


def _panel_layout(rows: int) -> tuple[Any, Any]:
    return cute.make_swizzle(3, 4, 3), cute.make_layout((rows, PANEL_COLUMNS), stride=(PANEL_COLUMNS, 1))


def describe_for_copies(pointer: Any, shape: Sequence[Any], strides: Sequence[Any], rows: int) -> Any:
    """On the host: how to copy panels of so many `rows` from a tensor of [batch, head, row, column]."""
    order = (2, 3, 1, 0)
    # The engine takes no stride of 0 and no empty tensor.
    extents = [1 if _is_zero(strides[dim]) else maximum(tile(Int32(shape[dim])), 1).item() for dim in order]
    steps = [1 if dim == 3 else maximum(tile(Int64(strides[dim])), 8).item() for dim in order]
    layout = cute.make_layout(tuple(Int32(Int32(each).ir_value()) for each in extents), stride=tuple(steps))
    swizzle, panel = _panel_layout(rows)
    operation, swizzled = cpasync.CopyBulkTensorTileG2SOp(), cute.make_composed_layout(swizzle, 0, panel)
    return tuple(cpasync.make_tiled_tma_atom(operation, cute.make_tensor(pointer, layout), swizzled, panel.shape))


def _is_zero(stride: Any) -> bool:
    return isinstance(stride, int) and stride == 0


def copy_matrix(source: Any, dtype: Dtype, place: Sequence[Tile], rows: int, ring: Ring, turn: Tile) -> None:
    """Starts to fill a claimed slot from the `place` (batch, head, first row). What lies outside the tensor is 0."""
    (atom, coordinates), (batch, head, first) = source, (each.item() for each in place)
    barrier = cute.make_ptr(Int64, ring.expect_copies(turn).item(), cute.AddressSpace.smem, assumed_align=8)
    swizzle, layout = _panel_layout(rows)
    matrix = cute.domain_offset((first, 0), coordinates[None, None, head, batch])
    for panel in range(ring.slot_bytes // (rows * ROW_BYTES)):
        address = (ring.address(turn) + panel * rows * ROW_BYTES).item()
        pointer = cute.make_ptr(dtype, address, cute.AddressSpace.smem, assumed_align=1024)
        target = cute.make_tensor(cute.recast_ptr(pointer, swizzle, dtype), layout)
        parts = [cute.group_modes(each, 0, 2) for each in (target, cute.local_tile(matrix, layout.shape, (0, panel)))]
        target, origin = cpasync.tma_partition(atom, 0, cute.make_layout(1), *parts)
        cute.copy(atom, origin, target, tma_bar_ptr=barrier)


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + number}" for number in range(count)) + "}"


def _descriptor(name: str, operand: int, offset: int) -> str:
    return f"add.u32 low, ${operand}, {offset >> 4}; mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH}}};"


def _product(dtype: Dtype, columns: int) -> str:
    name = "bf16" if dtype is BFloat16 else "f16"
    return f"wgmma.mma_async.sync.aligned.m64n{columns}k{_STEP}.f32.{name}.{name} {_registers(0, columns // 2)}"


def _as_one_group(steps: Sequence[str]) -> str:
    lines = ["{ .reg .b32 low; .reg .b64 left, right;", "wgmma.fence.sync.aligned;", *steps]
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])


def multiply_transposed(dtype: Dtype, left: Tile, left_rows: int, right: Tile, right_rows: int, inner: int) -> Tile:
    """Starts the product of 64 rows at the address `left` and the transposed matrix at `right`.

    The result must go through `finished` before any use. Lanes 4k + 2r + c of a thread are its row r, column 8k + c.
    """
    count, steps = right_rows // 2, []
    for start in range(0, inner, _STEP):
        panel, within = start // PANEL_COLUMNS * ROW_BYTES, start % PANEL_COLUMNS * 2
        steps.append(_descriptor("left", count, panel * left_rows + within))
        steps.append(_descriptor("right", count + 1, panel * right_rows + within))
        steps.append(f"{_product(dtype, right_rows)}, left, right, {int(start > 0)}, 1, 1, 0, 0;")
    addresses = [(address >> 4 | 1 << 16).lanes[0] for address in (left, right)]
    lanes = inline_asm(_as_one_group(steps), "=f," * count + "r,r", [Float32] * count, addresses, is_pure=False)
    return Tile(lanes, Float32, (count, 1))


def multiply_and_add(dtype: Dtype, left: Tile, right: Tile, total: Tile) -> Tile:
    """Starts to add to `total` the product of `left`, which holds pairs of elements, and the matrix at `right`."""
    count, words = len(total.lanes), len(left.lanes)
    steps = []
    for step in range(words // 4):
        steps.append(_descriptor("right", count + words, step * _STEP * ROW_BYTES))
        steps.append(f"{_product(dtype, 2 * count)}, {_registers(count + 4 * step, 4)}, right, 1, 1, 1, 1;")
    panel_bytes = words // 4 * _STEP * ROW_BYTES
    operands = [*left.lanes, (right >> 4 | panel_bytes >> 4 << 16).lanes[0], *total.lanes]
    constraints = ",".join(["=f"] * count + ["r"] * (words + 1) + list(map(str, range(count))))
    lanes = inline_asm(_as_one_group(steps), constraints, [Float32] * count, operands, is_pure=False)
    return Tile(lanes, Float32, total.shape)


def finished(product: Tile, later: int = 0) -> Tile:
    """Waits for a product, but not for so many `later` ones."""
    count = len(product.lanes)
    constraints = ",".join(["=f"] * count + list(map(str, range(count))))
    text = f"wgmma.wait_group.sync.aligned {later};"
    return Tile(inline_asm(text, constraints, [Float32] * count, product.lanes, is_pure=False), Float32, product.shape)


def shared_start() -> Tile:
    """The address of the block's shared memory, where a swizzle's pattern starts."""
    return tile(cute.arch.get_dyn_smem(Int32, alignment=1024).toint()).to(Int32)
