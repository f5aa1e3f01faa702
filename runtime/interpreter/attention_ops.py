"""Attention as its definition reads, with all the scores at hand."""

import math
from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...dialects.attention import MISMATCH, TEMPLATE_ROWS, AttendOp, AttentionOp
from ...ir.errors import StepwellError
from . import indexing
from .frame import Frame, runs
from .template_ops import tensors_of

_LOG2_E = math.log2(math.e)


@runs(AttentionOp)
def _attention(
    frame: Frame, op: AttentionOp, queries: Tensor, keys: Tensor, values: Tensor, *rest: Tensor
) -> list[Tensor]:
    if not all(map(frame.evaluate, op.assumptions)):
        raise StepwellError(MISMATCH)
    keys, values = (each.repeat_interleave(op.group, 1) for each in (keys, values))
    scores, is_seen = frame.run_isolated(op.body.block, [queries.float() @ keys.float().mT, *rest[2 * op.lists :]])
    key = torch.arange(keys.shape[2], device=keys.device)
    if op.window:
        first, end = indexing.positions_of(frame, op.window, tuple(scores.shape), keys.device)
        is_seen = is_seen & (first <= key) & (key < end)
    if op.block:
        partial, *full = (_listed(rest[at], rest[at + 1], op.block, scores.shape) for at in range(0, 2 * op.lists, 2))
        is_seen = is_seen & partial | full[0] if full else is_seen & partial
    if op.splits > 1:
        is_seen = is_seen & (key % op.splits == torch.arange(op.splits, device=key.device).view(-1, 1, 1, 1, 1))
    factor, empty = op.factor * _LOG2_E, math.nan if op.empty == "nan" else 0.0
    output, peak, total = _weighted_mean(scores.where(is_seen, -math.inf), values, factor, empty)
    statistics = (peak * factor + total.log2(), peak * factor) if op.splits == 1 else (total, peak)
    results = output, *(each.squeeze(-1) for each in statistics)
    return list(map(frame.store, op.results, results))


def _listed(counts: Tensor, numbers: Tensor, block: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Whether each score lies in a block of the list."""
    batch, head, query, key = (torch.arange(size, device=counts.device) for size in shape)
    blocks = -(-shape[3] // block[1])
    is_counted = torch.arange(numbers.shape[3], device=counts.device) < counts[..., None]
    numbers = numbers.long().where(is_counted & (numbers >= 0) & (numbers < blocks), blocks)
    table = counts.new_zeros((*counts.shape, blocks + 1), dtype=torch.bool).scatter_(3, numbers, True)
    return table[batch % len(table)][:, head % table.shape[1]][:, :, query // block[0]][..., key // block[1]]


def _weighted_mean(scores: Tensor, values: Tensor, factor: float, empty: float) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the peak and total weight of each row."""
    peak = scores.amax(-1, keepdim=True) if scores.shape[-1] else scores.new_full((*scores.shape[:-1], 1), -math.inf)
    weights = ((scores - peak.where(peak != -math.inf, 0.0)) * factor).exp2()
    total = weights.sum(-1, keepdim=True)
    return (weights.to(values.dtype).float() @ values.float() / total).where(total != 0, empty), peak, total


def run_attend(
    op: AttendOp, bodies: Sequence[Callable[..., Any]], registers: list[Any], *operands: Any
) -> Generator[Any, Any, list[Tensor]]:
    """`bodies` are the regions, as the kernel interpreter runs blocks."""
    batch, head, key_batch, key_head, first_row, turns = map(int, operands[: op.NUMBERS])
    hooks = dict(zip(op.HOOKS, bodies))
    queries, keys, values, output = tensors_of(op.tensors, operands)
    own, steps = _rows(queries[batch, head], first_row, TEMPLATE_ROWS), torch.arange(op.keys, dtype=torch.int32)[None]
    scores, seen = [torch.empty(TEMPLATE_ROWS, 0)], [values.new_empty(0, values.shape[3])]
    for turn in range(turns):
        first, is_cut = yield from hooks["key_tile"](registers, [torch.tensor(turn, dtype=torch.int32)])
        if first < 0 or first % op.keys or (is_cut and "score_cut" not in hooks):
            raise StepwellError(f"attention cannot take the tile from key {int(first)} on")
        products = own.float() @ _rows(keys[key_batch, key_head], int(first), op.keys).float().T
        read = yield from hooks["read"](registers, [first, steps])
        scores += yield from hooks["score_cut" if is_cut else "score_whole"](registers, [products, first, steps, *read])
        seen.append(_rows(values[key_batch, key_head], int(first), op.keys))
    result, peak, total = _weighted_mean(torch.cat(scores, 1), torch.cat(seen), op.factor, op.empty)
    target = output[batch, head, first_row : first_row + TEMPLATE_ROWS]
    target.copy_(result[: len(target)])
    operands[op.tensors[3][0].position].is_written = True
    return [peak, total]


def _rows(matrix: Tensor, first: int, count: int) -> Tensor:
    """With zeros beyond the end, as the copy engine brings them."""
    part = matrix[first : first + count]
    return torch.cat([part, part.new_zeros(count - len(part), part.shape[1])])
