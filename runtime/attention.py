"""PyTorch's own FlexAttention, on a few queries at a time, since it holds all their scores at once."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import torch_api

_MOST_SCORES = 2**27


def attend_in_pieces(
    queries: Tensor, keys: Tensor, values: Tensor, score_mod: Callable[..., Any], block_mask: Sequence[Any], *rest: Any
) -> Sequence[Tensor]:
    attend: Any = torch_api.higher_order_op("flex_attention")
    step = max(_MOST_SCORES // max(math.prod(queries.shape[:2]) * keys.shape[2], 1), 1)
    if queries.shape[2] <= step:
        return attend(queries, keys, values, score_mod, block_mask, *rest)
    pieces = []
    for start in range(0, queries.shape[2], step):
        shifted = (
            partial(_shifted, score_mod, 3, start),
            (*block_mask[:-1], partial(_shifted, block_mask[-1], 2, start)),
        )
        pieces.append(attend(queries[:, :, start : start + step], keys, values, *shifted, *rest))
    results = [torch.cat(parts, 2) for parts in zip(*pieces)]
    order = [*sorted(range(3), key=lambda dim: -queries.stride(dim)), 3]  # the output lies in memory as the queries do
    output = torch.empty_permuted(results[0].shape, order, dtype=results[0].dtype, device=queries.device)
    return output.copy_(results[0]), *results[1:]


def _shifted(modification: Callable[..., Any], query: int, start: int, *arguments: Any) -> Any:
    return modification(*arguments[:query], arguments[query] + start, *arguments[query + 1 :])
