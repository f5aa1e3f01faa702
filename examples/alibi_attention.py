"""Causal attention with ALiBi: stepwell run examples/alibi_attention.py:program --verify"""

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def program():
    heads, length = 4, 512
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1) / heads)
    causal = create_block_mask(lambda b, h, query, key: query >= key, None, None, length, length, device="cpu")

    def alibi(score, batch, head, query, key):
        return score + slopes[head] * (key - query)

    def attend(queries, keys, values):
        return flex_attention(queries, keys, values, alibi, causal)

    return attend, tuple(torch.randn(1, heads, length, 64, dtype=torch.bfloat16) for _ in range(3))
