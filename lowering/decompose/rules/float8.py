"""Conversions from 8-bit floats, which kernels read as bytes. Integer ops decode them, so that any GPU can."""

from dataclasses import replace

from ....dialects import prim
from ....ir.dtypes import DType
from ....ir.literals import Ref
from ....ir.types import TensorType, tensor_type
from ..aliases import Alias, Storage, suits_kernels
from ..tensors import Tensor, apply, where


def _from_e5m2(byte: Tensor) -> Tensor:
    return apply("shl", byte.to(DType.i16), 8).bitcast(DType.f16)


def _from_e4m3(byte: Tensor) -> Tensor:
    """The same bits in an f16 stand for a 256th of the value. The format has no infinity, and one NaN of each sign."""
    bits = byte.to(DType.i16)
    magnitude = bits & 0x7F
    scaled = apply("shl", bits & 0x80, 8) | where(magnitude.eq(0x7F), 0x7E00, apply("shl", magnitude, 7))
    return (scaled.bitcast(DType.f16).widen() * 256.0).to(DType.f16, implicit=True)


_DECODERS = {DType.f8E5M2: _from_e5m2, DType.f8E4M3FN: _from_e4m3}


def converted_from_float8(x: Alias, result: TensorType) -> Alias | None:
    """A new tensor of the type `result`, if `x` holds 8-bit floats that kernels can decode."""
    graph, layout = x.graph, x.storage.layout
    if layout.dtype not in _DECODERS or layout.device or not (suits_kernels(result) and result.dtype.is_float):
        return None
    as_bytes = tensor_type(layout.shape, DType.ui8, layout.strides)
    settings = {"callee": "aten.view.dtype", "args": [Ref(0), DType.ui8], "library": True}
    memory = graph.builder.value(prim.PrimCallOp.make([x.storage.stored()], [as_bytes], **settings))
    byte = replace(x, storage=Storage(graph, as_bytes, memory, is_stored=True)).read()
    return Alias.whole(Storage(graph, result, _DECODERS[layout.dtype](byte).to(result.dtype).value, is_stored=False))
