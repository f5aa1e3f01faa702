"""Ops that are written out in simpler ones before AOTAutograd splits a graph into a forward and a backward one."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import torch_api
from .dropout import native_dropout
from .lowering.align_products import ALIGNMENT
from .lowering.decompose import rules  # noqa: F401 (fills the tables)
from .lowering.decompose.registry import RULES
from .lowering.decompose.schemas import schema_of

aten = torch.ops.aten
_LEAST_PADDED = 512  # of each size of a product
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
    table |= {op: known[op] for op in (aten.col2im.default, aten._weight_norm_interface.default)}
    table[aten._weight_norm_interface_backward.default] = _weight_norm_gradients
    table |= {getattr(aten, f"replication_pad{rank}d_backward").default: _replication_gradient for rank in (1, 2, 3)}
    if for_training:
        table |= {op: known[op] for op in _RECOMPUTED}
        table[aten.nll_loss_backward.default] = _nll_loss_gradient
        table[aten.mm.default] = _aligned_product
    if not draws_as_eager:
        table[aten.native_dropout.default] = native_dropout
    return table


def _aligned_product(left: Tensor, right: Tensor) -> Any:
    """Pads as `align-products` would, but so early that the backward pass gets the padded result, and not a copy."""
    columns = right.shape[1]
    is_large = all(size >= _LEAST_PADDED for size in (*left.shape, columns) if isinstance(size, int))
    if not is_large or left.element_size() != 2 or not isinstance(columns, int) or columns % ALIGNMENT == 0:
        return NotImplemented
    extra = -columns % ALIGNMENT
    padded = F.pad(right.t(), (0, 0, 0, extra)).t() if right.stride(0) == 1 else F.pad(right, (0, extra))
    return left.mm(padded)[:, :columns].contiguous()


def _weight_norm_gradients(gradient: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    gradient, direction = gradient.to(norms.dtype), v / norms
    along = (gradient * direction).sum_to_size(norms.shape)
    return (g / norms * (gradient - direction * along)).to(v.dtype).contiguous(), along.to(g.dtype)


def _replication_gradient(gradient: Tensor, x: Tensor, padding: list[int]) -> Tensor:
    total = gradient.to(torch.promote_types(x.dtype, torch.float32))
    for dim, before in zip(range(x.ndim - 1, -1, -1), padding[::2]):
        sources = (torch.arange(total.shape[dim], device=x.device) - before).clamp(0, x.shape[dim] - 1)
        total = total.new_zeros(*total.shape[:dim], *x.shape[dim:]).index_add(dim, sources, total)
    return total.to(x.dtype)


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
