"""What to trace in place of the ops that tracing would take apart wrongly."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


def _fill_diagonal(self: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    """PyTorch writes through `as_strided`, at the place in memory that the example had."""
    if wrap or self.ndim != 2:
        return self.fill_diagonal_(fill_value, wrap)
    self.diagonal().fill_(fill_value)
    return self


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """One that drops nothing gives its very operand, where PyTorch 2.11 traces a copy."""
    return torch.dropout(input, p, train) if train and p != 0 else input


def _functional_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return F.dropout(input, p, training, inplace) if training and p != 0 else input


STAND_INS: dict[Any, Callable[..., Any]] = {  # by a node's target
    **dict.fromkeys(("fill_diagonal_", Tensor.fill_diagonal_, aten.fill_diagonal_.default), _fill_diagonal),
    **dict.fromkeys((torch.dropout, aten.dropout.default), _dropout),
    F.dropout: _functional_dropout,
}
