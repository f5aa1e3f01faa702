"""The scalar ops that Python has no operator for."""

from collections.abc import Callable

from cutlass import Float32, Float64, cute
from cutlass._mlir.dialects import arith

from .lanes import Lane
from .tiles import Dtype, Operand, Tile, alike, apply, inline_asm, is_signed


def where(condition: Tile, if_true: Operand, if_false: Operand) -> Tile:
    return apply(arith.select, condition, *alike(if_true, if_false))


def where_all(conditions: Tile, if_true: Operand, if_false: Operand) -> Tile:
    """`where` on f32 for an `and` of conditions, of which LLVM would make one selection for each."""

    def select(*lanes: Lane) -> Lane:
        return inline_asm("selp.f32 $0, $2, $3, $1;", "=f,b,f,f", [Float32], lanes)[0]

    return apply(select, conditions, *alike(if_true, if_false))


def ptx(instruction: str, *operands: Operand) -> Tile:
    """One instruction, such as `ex2.approx`, on floats."""
    tiles = alike(*operands)
    dtype, count = tiles[0].dtype, len(tiles)
    letter = "f" if dtype is Float32 else "d"
    asm = f"{instruction}.f{dtype.width} {', '.join(f'${number}' for number in range(count + 1))};"
    return apply(lambda *lanes: inline_asm(asm, f"={letter}" + f",{letter}" * count, [dtype], lanes)[0], *tiles)


class _Libdevice:
    """CUDA's math library, which is also where eager PyTorch gets its functions."""

    def __getattr__(self, name: str) -> Callable[..., Tile]:
        if name.startswith("_"):
            raise AttributeError(name)

        def call(*operands: Operand) -> Tile:
            tiles = alike(*operands)
            dtype: Dtype = tiles[0].dtype
            # CuteDSL 4.5 cannot link the functions that use LLVM's `copysign`.
            if name == "copysign":
                return ptx(name, *reversed(tiles))
            if name in ("j1", "y1") and dtype is Float32:
                return call(tiles[0].to(Float64)).to(Float32)
            symbol = f"__nv_{name}{'f' * (dtype is Float32)}"
            function = cute.ffi(name=symbol, params_types=[dtype] * len(tiles), return_type=dtype)
            return apply(lambda *lanes: _lane_of(function(*map(dtype, lanes))), *tiles)

        return call


def _lane_of(value: object) -> Lane:
    return value.ir_value()  # type: ignore[attr-defined]


libdevice = _Libdevice()


def _on_integers(signed: Callable[..., Lane], unsigned: Callable[..., Lane], left: Operand, right: Operand) -> Tile:
    tiles = alike(left, right)
    return apply(signed if is_signed(tiles[0].dtype) else unsigned, *tiles)


def quot(dividend: Operand, divisor: Operand) -> Tile:
    return _on_integers(arith.divsi, arith.divui, dividend, divisor)


def rem(dividend: Operand, divisor: Operand) -> Tile:
    return _on_integers(arith.remsi, arith.remui, dividend, divisor)


def abs(value: Tile) -> Tile:
    if value.dtype.is_float:
        return libdevice.fabs(value)
    return where(value < 0, -value, value)


def maximum(left: Operand, right: Operand) -> Tile:
    """A NaN in either operand is the result."""
    return _extremum("max", *alike(left, right))


def minimum(left: Operand, right: Operand) -> Tile:
    return _extremum("min", *alike(left, right))


def _extremum(name: str, left: Tile, right: Tile) -> Tile:
    if left.dtype is Float32:
        return ptx(f"{name}.NaN", left, right)
    if left.dtype.is_float:
        return where((left != left) | (right != right), left + right, ptx(name, left, right))
    return _on_integers(getattr(arith, f"{name}si"), getattr(arith, f"{name}ui"), left, right)
