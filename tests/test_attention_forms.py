"""The other forms of attention, what the passes make of a modification, and attention under training."""

import math

import pytest
import stepwell
import torch
import torch.nn.functional as F
from attention_harness import BACKENDS, agree, inputs, mask_for
from harness import DEVICE, check
from stepwell import StepwellError
from stepwell.dialects.text import parse_module, print_module
from stepwell.ir.symbolic import evaluate
from stepwell.lowering.attention.regions import attentions_in
from stepwell.lowering.pipeline import default_pipeline
from torch.export import Dim
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

ALWAYS = default_pipeline().replace("find-attention", "find-attention{always=true}")
SIMPLIFIED = "decompose,simplify,pin-roundings,find-attention,simplify-attention"


def has_attention(compiled):
    return any(kernel.name.startswith("attention") for kernel in compiled.report.kernels)


def positions(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None], torch.arange(k.shape[-2], device=q.device)


def written_out(modify):
    return lambda q, k, v: modify(q @ k.mT, *positions(q, k)).softmax(-1) @ v


def simplified(function, *given):
    (op,) = attentions_in(stepwell.run_passes(stepwell.import_program(function, given), SIMPLIFIED))
    return op, [inner.name.partition(".")[2] for inner in op.body.block.ops if inner.operands][:-1]


def test_sdpa_with_groups_and_a_causal_mask():
    def attend(q, k, v):
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2, enable_gqa=True)

    lengths = [{2: Dim("m")}, *[{2: Dim("n")}] * 2]
    cases = [(inputs(m)[0], *inputs(n, heads=1)[1:]) for m, n in ((300, 260), (130, 400))]
    assert all(map(has_attention, agree(attend, *cases[0], also=cases[1:], dynamic_shapes=lengths, pipeline=ALWAYS)))


def repeated(x, times):
    return x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


@pytest.mark.parametrize(
    ("for_keys", "for_values", "group"),
    [
        (lambda k: repeated(k.sin(), 4), lambda v: v.repeat_interleave(4, 1), 4),
        (lambda k: repeated(k, 4), lambda v: repeated(torch.cat([v, -v], 1), 2), 2),
        (lambda k: repeated(k, 4), lambda v: v.repeat(1, 4, 1, 1), 1),
    ],
)
def test_repeated_keys_and_values_become_groups(for_keys, for_values, group):
    def attend(q, k, v):
        return written_out(lambda scores, m, n: scores / 8)(q, for_keys(k), for_values(v))

    given = inputs(130, heads=8)[0], *inputs(70, heads=2)[1:]
    assert simplified(attend, *given)[0].group == group
    assert all(map(has_attention, agree(attend, *given)))


def test_heads_are_read_where_their_product_left_them():
    def attend(sources, weight):
        q, k, v = ((x @ weight).view(2, 130, 2, 64).transpose(1, 2).contiguous() for x in sources.unbind())
        return scaled_dot_product_attention(q, k, v)

    given = torch.randn(3, 2, 130, 16).bfloat16(), torch.randn(16, 128).bfloat16() / 4
    for compiled in agree(attend, *given, pipeline=ALWAYS):
        assert [kernel.name for kernel in compiled.report.kernels] == ["attention"]


def test_attention_sees_a_copy_as_it_was_taken():
    def attend(q, k, v):
        copy = k.transpose(1, 2).contiguous()
        k.zero_()
        return scaled_dot_product_attention(q, copy, v)

    check(attend, inputs(130)[0], torch.randn(1, 130, 2, 64).bfloat16(), inputs(130)[0], pipeline=ALWAYS)


def test_a_modification_captures_an_input_that_is_a_view():
    def attend(q, k, v, table):
        return flex_attention(q, k, v, lambda score, b, h, m, n: score + table[n])

    given = *(each.to(DEVICE) for each in inputs(20)), torch.randn(3, 20, device=DEVICE)[1]
    torch.testing.assert_close(stepwell.compile(attend, given)(*given), attend(*given), atol=0.02, rtol=0.02)


def test_a_cache_is_not_repeated_for_a_few_queries():
    def decode(q, k, v, keys, values, position):
        keys, values = (repeated(cache.index_copy_(2, position, new), 4) for cache, new in ((keys, k), (values, v)))
        return scaled_dot_product_attention(q, keys, values, torch.arange(90, device=q.device)[None] <= position)

    given = inputs(1, heads=8)[0], *inputs(1, heads=2)[1:], *inputs(90, heads=2)[1:], torch.tensor([70])
    compiled = check(decode, *given)
    assert "grouped" in [kernel.strategy for kernel in compiled.report.kernels]
    assert "(1, 8, 90, 64)" not in compiled.compiled.host_source and "(1, 2, 90, 64)" in compiled.compiled.host_source


@pytest.mark.parametrize("is_additive", [False, True])
def test_sdpa_gives_zeros_for_an_empty_row(is_additive):
    def attend(q, k, v, bias):
        return scaled_dot_product_attention(q, k, v, bias if is_additive else bias > 0)

    bias = torch.randn(140, 140).index_fill(0, torch.tensor(5), -math.inf).bfloat16()
    given = [each.to(DEVICE) for each in (*inputs(140), bias)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # cuDNN has its own idea of such a row
        for compiled in agree(attend, *given, pipeline=ALWAYS):
            assert has_attention(compiled) and not compiled(*given)[:, :, 5].any()


@pytest.mark.parametrize(("length", "dropout", "is_ours"), [(8192, 0.0, True), (8192, 0.1, False), (256, 0.0, False)])
def test_sdpa_stays_a_library_call_unless_the_template_is_faster(length, dropout, is_ours):
    given = tuple(each.to(DEVICE) for each in inputs(length))
    compiled = stepwell.compile(lambda *qkv: scaled_dot_product_attention(*qkv, dropout_p=dropout), given)
    assert has_attention(compiled) == (is_ours and "cutedsl" in BACKENDS)
    assert has_attention(compiled) != ("stays a library call" in str(compiled.report.remarks))


def test_written_out_gives_nans_for_an_empty_row():
    attend = written_out(lambda s, m, n: (s / 8).masked_fill((n > m - 2) | (m - n > 150), -math.inf))
    given = [each.to(DEVICE) for each in inputs(400)]
    for compiled in agree(attend, *given):
        assert len(compiled.report.kernels) == 1 and compiled(*given)[:, :, :2].isnan().all()


def test_written_out_as_models_do():
    def attend(packed, padding):
        q, k, v = packed.unflatten(-1, (8, 32)).transpose(1, 2).split([4, 2, 2], 1)
        k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
        scores = torch.einsum("bhmd,bhnd->bhmn", q, k) * 0.25
        scores = scores + (1 - padding[:, None, None].to(q.dtype)) * torch.finfo(q.dtype).min
        return torch.bmm(scores.softmax(-1, dtype=torch.float32).to(q.dtype).flatten(0, 1), v.flatten(0, 1))

    given = torch.randn(2, 130, 256).bfloat16(), torch.rand(2, 130) > 0.3
    assert all(map(has_attention, agree(attend, *given)))
    assert simplified(attend, *given)[0].group == 2


def test_written_out_with_few_queries_and_long_keys():
    given = inputs(1)[0][0], *(each[0] for each in inputs(16400, width=64)[1:])
    assert has_attention(agree(written_out(lambda s, m, n: s / 8), *given, backends=["auto"])[0])


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights),
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
        lambda q, k, v: ((q @ k.mT).softmax(-1) * 2) @ v,
        written_out(lambda s, m, n: s + s.mT),
        written_out(lambda s, m, n: s / s.amax(-1, keepdim=True)),
    ],
)
def test_what_only_looks_like_attention_is_left(attend):
    assert not attentions_in(stepwell.run_passes(stepwell.import_program(attend, inputs(32)), SIMPLIFIED))


@pytest.mark.parametrize(
    ("hides", "has_rest"),
    [
        (lambda m, n: torch.ones(300, 300).tril(3) == 0, False),
        (lambda m, n: (m - n).abs() > 40, False),
        (lambda m, n: ~((n <= m) | (n < 100)), False),
        (lambda m, n: (2 * n > m + 7) | (3 * n < m - 50), False),
        (lambda m, n: ~((n <= m) & (n % 2 == 0)), True),
    ],
)
def test_affine_masks_become_windows(hides, has_rest):
    op, left = simplified(written_out(lambda s, m, n: s.masked_fill(hides(m, n), -math.inf)), *inputs(300))
    m, n = positions(*inputs(300)[:2])
    first, end = (torch.tensor([[evaluate(at, {"d2": row})] for row in range(300)]) for at in op.window)
    assert torch.equal((first <= n) & (n < end), (n <= m) if has_rest else ~hides(m, n))
    assert bool(left) == bool(has_rest)


def test_constants_leave_the_scores():
    op, left = simplified(written_out(lambda s, m, n: 30 * torch.tanh(s * 0.125 / 30)), *inputs(32))
    assert (op.factor, left) == (30, ["mul", "inline_asm"])


def test_tanh_is_approximate_only_where_that_cannot_show():
    def left_of(dtype, modify):
        return simplified(written_out(lambda s, m, n: modify(s.tanh())), *inputs(32, dtype=dtype))[1]

    assert "exp2_flushed" in left_of(torch.float16, lambda t: 100 * t)
    assert "tanh" in left_of(torch.float16, lambda t: 1e4 * t)
    assert "tanh" in left_of(torch.bfloat16, lambda t: 1 / t)


@pytest.mark.parametrize("backend", BACKENDS)
def test_dumps_continue_to_the_same_kernel(backend):
    given = tuple(each.to(DEVICE) for each in inputs(200))
    attend = written_out(lambda s, m, n: (s + ((n - m) / 9).to(s.dtype)).masked_fill(n > m, -math.inf))
    expected = stepwell.compile(attend, given, backend=backend).report.kernels[0].source
    module = stepwell.import_program(attend, given)
    text = print_module(module).replace(
        "  func.func", f'  host.target(processors=132, backend="{backend}")\n  func.func'
    )
    for step in default_pipeline().split(","):
        text = print_module(stepwell.run_passes(parse_module(text), step))
        if step == "schedule-attention":
            with pytest.raises(StepwellError, match="7 at a time"):
                stepwell.compile(parse_module(text.replace("heads=2", "heads=7")))
    if DEVICE.type == "cpu":
        assert stepwell.compile(parse_module(text)).report.kernels[0].source == expected


def test_gradients(monkeypatch):
    # PyTorch refuses them on a CPU, for want of a kernel of its own.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setattr("stepwell.runtime.attention.MOST_SCORES", 30_000)  # so that it takes three pieces
    mask, slopes = mask_for(lambda b, h, m, n: m >= n, 200), torch.rand(2, device=DEVICE, requires_grad=True)

    def loss(q, k, v):
        return flex_attention(q * 2, k, v, lambda s, b, h, m, n: s + slopes[h] * (n - m), mask).square().sum()

    given = [each.to(DEVICE).requires_grad_() for each in inputs(200, dtype=torch.float32)]
    compiled = torch.compile(loss, backend="stepwell", options={"strict": True}, fullgraph=True)
    ours, eagers = (torch.autograd.grad(each(*given), [*given, slopes]) for each in (compiled, loss))
    torch.testing.assert_close(ours, eagers, atol=1e-3, rtol=1e-3)


def diagonal_blocks():
    counts, numbers = torch.ones(1, 1, 2).int(), torch.tensor([[[[0, 1], [1, 0]]]]).int()
    return BlockMask.from_kv_blocks(counts.to(DEVICE), numbers.to(DEVICE), BLOCK_SIZE=16)


def by_diagonal_blocks(q, k, v):
    return F.scaled_dot_product_attention(*(each.unflatten(2, (2, 16)) for each in (q, k, v))).flatten(2, 3)


def test_what_is_left_to_pytorch_keeps_to_the_listed_blocks():
    mask, given = diagonal_blocks(), tuple(each.to(DEVICE) for each in inputs(32, width=16, dtype=torch.float64))
    compiled = stepwell.compile(lambda q, k, v: flex_attention(q, k, v, block_mask=mask), given)
    assert compiled.report.fallbacks
    torch.testing.assert_close(compiled(*given), by_diagonal_blocks(*given))


def test_gradients_keep_to_the_listed_blocks(monkeypatch):
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    mask = diagonal_blocks()
    given = [each.to(DEVICE).requires_grad_() for each in inputs(32, width=16, dtype=torch.float32)]
    compiled = torch.compile(lambda q, k, v: flex_attention(q, k, v, block_mask=mask), backend="stepwell")
    outputs = [each(*given) for each in (compiled, by_diagonal_blocks)]
    ours, expected = ([output, *torch.autograd.grad(output.square().sum(), given)] for output in outputs)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_gradients_with_fixed_slopes_and_a_dynamic_size(monkeypatch):
    slopes = torch.tensor([1.0, 3.0], device=DEVICE)
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    compiled = torch.compile(
        lambda q, k, v: flex_attention(q, k, v, lambda s, b, h, m, n: s + slopes[h] * (m - n) / q.shape[2]),
        backend="stepwell",
    )
    for length in (20, 30):
        given = [each.to(DEVICE).requires_grad_() for each in inputs(length, width=16, dtype=torch.float32)]
        at = torch.arange(length, device=DEVICE)
        outputs = (
            compiled(*given),
            F.scaled_dot_product_attention(*given, slopes[:, None, None] * (at[:, None] - at) / length),
        )
        ours, expected = (torch.autograd.grad(output.square().sum(), given) for output in outputs)
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_a_block_mask_as_an_input_is_told_what_works():
    given = (*(each.to(DEVICE) for each in inputs(32)), diagonal_blocks())
    with pytest.raises(StepwellError, match="can capture a BlockMask"):
        stepwell.compile(lambda q, k, v, mask: flex_attention(q, k, v, block_mask=mask), given)
