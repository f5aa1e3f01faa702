"""Masks and indices that positions alone decide."""

import pytest
import stepwell
import torch
import torch.nn.functional as F
from harness import DEVICE, check, on_device
from stepwell import StepwellError
from torch.export import Dim


def positions(x):
    return torch.arange(x.shape[-2], device=x.device)


def same_sequence(at):
    """As transformers finds where packed sequences begin."""
    sequence = (torch.diff(at, prepend=at[:1] - 1) != 1).cumsum(0)
    return sequence[at[:, None]] == sequence[at]


def remarks_on_masks(compiled):
    return [remark.message for remark in compiled.report.remarks if remark.origin == "fold-masks"]


@pytest.mark.parametrize(
    ("mask", "outcome"),
    [
        (lambda at: (at <= at[:, None]) & same_sequence(at), "causal"),
        (lambda at: ~(at + 5 > at[:, None] + 5).expand(2, 1, -1, -1), "causal"),
        (lambda at: (at[:, None] >= 0).expand(-1, len(at)), "dropped"),
        (lambda at: at <= at[:, None] + 1, None),
        (lambda at: at >= at[:, None], None),
        (lambda at: (at <= at[:, None]) & same_sequence(at % 4), None),
        (lambda at: (at <= at[:, None]) & (at[:, None] - at < 3), None),
    ],
)
def test_only_a_causal_or_full_mask_leaves_attention(mask, outcome):
    def program(x):
        return F.scaled_dot_product_attention(x, x + 1, x * 2, mask(positions(x)), scale=0.3)

    found = remarks_on_masks(check(program, torch.randn(2, 2, 9, 16)))
    assert [outcome in message for message in found] == ([True] if outcome else [])


def test_attention_without_its_mask_still_gives_eagers_strides():
    def program(x):
        mask = (positions(x.transpose(1, 2))[:, None] >= 0).expand(1, 1, -1, x.shape[1])
        return F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, mask)

    assert remarks_on_masks(check(program, torch.randn(2, 16, 2, 64).half()))


def test_a_mask_is_causal_at_every_length():
    def program(x):
        at = positions(x)
        return F.scaled_dot_product_attention(x, x, x, (at <= at[:, None]) & same_sequence(at))

    others = [(torch.randn(1, 2, length, 16),) for length in (2, 33)]
    compiled = check(program, torch.randn(1, 2, 9, 16), also=others, dynamic_shapes=({2: Dim.DYNAMIC},))
    assert len(remarks_on_masks(compiled)) == 1


def test_formulas_agree_with_eager():
    def program(x):
        at, ones = positions(x), torch.ones(len(x), dtype=torch.long, device=x.device)
        joined = [torch.cat(parts) for parts in ([at[:1] - 1, at], [at[:1] - 2, at], [at[:2], at], [at, at[-1:] + 1])]
        steps = [values.diff() == 1 for values in joined]
        sums = [ones.cumsum(0) == at + 1, ones.flip(0).cumsum(0).flip(0) + at == len(x), at.cumsum(0) >= at]
        wrapping = [at * 2**62 >= 0, (at + 2**31 - 3).int() > 0, at.to(torch.int8) + 125 > 0, (at - 2)[at - 1] < 2]
        return *steps, *sums, *wrapping, (at < 0) | (x[:, 0] > 0), (at >= 0) | (x[:, 0] > 0)

    check(program, torch.randn(6, 1))


def test_an_index_out_of_range_is_still_an_error():
    (x,) = on_device([torch.randn(4, 1)])
    compiled = stepwell.compile(lambda x: torch.ones(3, dtype=torch.long, device=DEVICE)[positions(x)], (x,))
    with pytest.raises(StepwellError, match="out of range"):
        compiled(x)
        compiled.check()
