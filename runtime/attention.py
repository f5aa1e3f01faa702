"""PyTorch's own FlexAttention and its gradient, on a few queries at a time, since they hold all the scores at once."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import torch_api

MOST_SCORES = 2**27


def attend_in_pieces(
    queries: Tensor, keys: Tensor, values: Tensor, score_mod: Callable[..., Any], block_mask: Sequence[Any], *rest: Any
) -> Sequence[Tensor]:
    attend: Any = torch_api.higher_order_op("flex_attention")
    block_mask = _with_lists_in_mask(block_mask, keys)
    pieces = [
        attend(queries[:, :, rows], keys, values, *_from_row(rows.start, [score_mod], block_mask), *rest)
        for rows in _pieces(queries, keys)
    ]
    if len(pieces) == 1:
        return pieces[0]
    output, *statistics = zip(*pieces)
    return _joined(output, queries), *(torch.cat(parts, 2) for parts in statistics)


def differentiate_in_pieces(
    queries: Tensor, keys: Tensor, values: Tensor, *rest: Any, differentiated: Sequence[bool | None]
) -> Sequence[Any]:
    """The gradients of the queries, the keys, the values, and of each captured tensor."""
    differentiate: Any = torch_api.higher_order_op("flex_attention_backward")
    *by_query, score_mod, joint, block_mask, scale, options, captured, mask_captured = rest
    block_mask = _with_lists_in_mask(block_mask, keys)
    captured = tuple(
        each.detach().requires_grad_(bool(wanted)) if isinstance(each, Tensor) else each
        for each, wanted in zip(captured, differentiated, strict=True)
    )

    def gradients(*arguments: Any) -> list[Any]:
        found = iter(joint(*arguments))
        return [next(found) if wanted else None for wanted in (True, *[False] * 4, *differentiated)]

    modifications, rest = [score_mod, gradients], (scale, options, captured, mask_captured)
    own, totals, others = [], [], []
    for rows in _pieces(queries, keys):
        piece, *parts = (each if each is None else each[:, :, rows] for each in (queries, *by_query))
        shifted = _from_row(rows.start, modifications, block_mask)
        gradient, of_keys, of_values, of_captured = differentiate(piece, keys, values, *parts, *shifted, *rest)
        own.append(gradient)
        others = [each for each in (of_keys, of_values, *of_captured) if each is not None]
        wide = [each.to(torch.promote_types(each.dtype, torch.float32)) for each in others]
        totals = list(map(Tensor.add_, wide, totals)) if totals else wide
    found = (total.to(each.dtype) for total, each in zip(totals, others))
    results = [_joined(own, queries), next(found), next(found)]
    for each, wanted in zip(captured, differentiated):
        if isinstance(each, Tensor) and wanted is not None:  # tracing may give a gradient to one that needs none
            results.append(next(found) if wanted else each.new_zeros(each.shape))
    return results


def _with_lists_in_mask(block_mask: Sequence[Any], keys: Tensor) -> Sequence[Any]:
    """Kernels see only the blocks that are listed, and apply `mask_mod` only in partial ones. PyTorch reads no list."""
    _, _, counts, numbers, full_counts, full_numbers, *_, height, width, mask_mod = block_mask
    columns = -(-keys.shape[2] // width)
    is_cut = _table_of(counts, numbers, columns)
    is_full = torch.zeros_like(is_cut) if full_counts is None else _table_of(full_counts, full_numbers, columns)

    def is_seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor, *captured: Any) -> Tensor:
        def holds(table: Tensor) -> Tensor:
            return table[batch % table.shape[0], head % table.shape[1], query // height, key // width]

        return holds(is_full) | (holds(is_cut) & mask_mod(batch, head, query, key, *captured))

    return *block_mask[:-1], is_seen


def _table_of(counts: Tensor, numbers: Tensor, columns: int) -> Tensor:
    """For each batch, head, row and column of blocks, whether it is listed."""
    is_listed = torch.arange(numbers.shape[-1], device=numbers.device) < counts[..., None]
    table = torch.zeros((*counts.shape, columns + 1), dtype=torch.bool, device=counts.device)
    return table.scatter_(-1, torch.where(is_listed, numbers, columns).clamp(0, columns).long(), True)


def _pieces(queries: Tensor, keys: Tensor) -> Iterator[slice]:
    step = max(MOST_SCORES // max(math.prod(queries.shape[:2]) * keys.shape[2], 1), 1)
    return (slice(start, start + step) for start in range(0, max(queries.shape[2], 1), step))


def _from_row(start: int, score_mods: Sequence[Callable[..., Any]], block_mask: Sequence[Any]) -> list[Any]:
    """The modifications and the mask, for queries that are numbered from `start`."""

    def shifted(modification: Callable[..., Any], query: int, *arguments: Any) -> Any:
        return modification(*arguments[:query], arguments[query] + start, *arguments[query + 1 :])

    return [
        *(partial(shifted, each, 3) for each in score_mods),
        (*block_mask[:-1], partial(shifted, block_mask[-1], 2)),
    ]


def _joined(parts: Sequence[Tensor], queries: Tensor) -> Tensor:
    """Laid out as the queries are, which is what PyTorch does."""
    if len(parts) == 1:
        return parts[0]
    whole, order = torch.cat(list(parts), 2), [*sorted(range(3), key=lambda dim: -queries.stride(dim)), 3]
    return torch.empty_permuted(whole.shape, order, dtype=whole.dtype, device=whole.device).copy_(whole)
