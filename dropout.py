"""Dropout as a formula of a seed and each element's position, which fuses like any pointwise op.

The bits are Philox-2x32-10's (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", 2011).
"""

from typing import Any

import torch
from torch import Tensor

from . import torch_api
from .lowering.decompose.schemas import SEED_RANGE

_MULTIPLIER, _KEY_STEP, _ROUNDS = 0xD256D193, 0x9E3779B9, 10
_ROUND = (
    f"mul.hi.u32 high, x, {_MULTIPLIER:#x}; lop3.b32 high, high, key, y, 0x96; mul.lo.u32 y, x, {_MULTIPLIER:#x}; "
    f"mov.b32 x, high; add.u32 key, key, {_KEY_STEP:#x};\n"
)
_PHILOX = f"{{ .reg .b32 x, y, high, key; mov.b32 key, $1; mov.b64 {{x, y}}, $2;\n{_ROUND * _ROUNDS}mov.b32 $0, x; }}"


def random_bits(key: Tensor, counter: Tensor) -> Tensor:
    """An int32 for each int64 counter."""
    asm = torch_api.operators_in("stepwell").inline_asm_elementwise.default
    return asm([key, counter], _PHILOX, "=r,r,l", ["int32"], 1)[0]


def native_dropout(x: Tensor, probability: float, train: bool | None) -> Any:
    """Only the seed comes from PyTorch's generator, so `torch.manual_seed` still decides the mask."""
    if train is False or not x.is_floating_point() or not isinstance(probability, float) or not 0 < probability < 1:
        return NotImplemented
    key, start = torch.ops.aten.randint.low(*SEED_RANGE, [2], device=x.device)
    bits = random_bits(key.int(), start + torch.arange(x.numel(), device=x.device).view(x.shape))
    kept = bits >= int(probability * 2**32) - 2**31
    return x * kept * (1 / (1 - probability)), kept
