"""Ops that are written out in simpler ones before AOTAutograd splits a graph into a forward and a backward one."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from . import torch_api
from .dropout import native_dropout
from .lowering.decompose import rules  # noqa: F401 (fills the tables)
from .lowering.decompose.registry import RULES
from .lowering.decompose.schemas import schema_of

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # reductions of a loss
# What these touch would be stored for the backward pass. In parts, a loss keeps only its input and two numbers a row.
_RECOMPUTED = (aten.detach.default, aten._log_softmax.default, aten.nll_loss_forward.default)


@cache
def formulas(for_training: bool, draws_as_eager: bool) -> dict[Any, Callable[..., Any]]:
    """PyTorch's own for each backward op that has no rule here and is no library call, and a few that save memory."""
    known = torch_api.decompositions()
    schemas = {
        op: schema_of(str(op)) for op in known if "backward" in str(op) or op is aten.log_sigmoid_forward.default
    }
    table = {op: known[op] for op, schema in schemas.items() if not schema.is_library and not schema.rule_in(RULES)}
    if for_training:
        table |= {op: known[op] for op in _RECOMPUTED}
        table[aten.nll_loss_backward.default] = _nll_loss_gradient
    if not draws_as_eager:
        table[aten.native_dropout.default] = native_dropout
    return table


def _nll_loss_gradient(
    gradient: Tensor, scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    """A comparison, which fuses with what reads it. PyTorch's formula scatters into zeros as large as the scores."""
    classes = torch.arange(scores.shape[-1], device=scores.device)
    target = target.reshape(*scores.shape[:-1], 1).long()
    share = gradient / total if reduction == _MEAN else gradient
    share = share.reshape(target.shape) if reduction == _NONE else share
    share = -share if weight is None else -share * weight
    return torch.where((classes == target) & (target != ignored), share, 0)
