"""FlexAttention against eager and the f64 reference, in the template and in Triton's form."""

import pytest
import stepwell
import torch
from attention_harness import BACKENDS, agree, inputs, mask_for
from harness import DEVICE, ENGINES
from stepwell import StepwellError
from torch.export import Dim
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")

LENGTH = 300
DOCUMENT = torch.arange(LENGTH, device=DEVICE) // 270
SLOPES = torch.tensor([0.5, 0.02], device=DEVICE)
TABLE = torch.linspace(-2, 2, 2 * LENGTH + 50, device=DEVICE).sin()


def causal(b, h, m, n):
    return m >= n


def halved_by_asm(score, b, h, m, n):
    asm = {"asm_str": "mul.f32 $0, $1, 0f3F000000;", "constraints": "=f,f", "dtype": torch.float32}
    return stepwell.inline_asm_elementwise(score.float(), **asm)


MODIFICATIONS = {
    "causal": (None, causal),
    "sliding window": (None, lambda b, h, m, n: (m >= n) & (m - n < 70)),
    "prefix": (None, lambda b, h, m, n: (m >= n) | (n < 150)),
    "documents": (None, lambda b, h, m, n: (m >= n) & (DOCUMENT[m] == DOCUMENT[n])),
    "alibi": (lambda s, b, h, m, n: s + SLOPES[h] * (n - m), causal),
    "soft cap": (lambda s, b, h, m, n: 30 * torch.tanh(s / 3), None),
    "table": (lambda s, b, h, m, n: s + TABLE[m - n + 5], None),
    "asm": (halved_by_asm, None),
}


@pytest.mark.parametrize("name", MODIFICATIONS)
def test_modifications(name):
    score_mod, mask_mod = MODIFICATIONS[name]
    mask = mask_mod and mask_for(mask_mod, LENGTH)
    compiled = agree(lambda q, k, v: flex_attention(q, k, v, score_mod, mask), *inputs(LENGTH), build=name == "table")
    assert [[kernel.backend for kernel in each.report.kernels] for each in compiled] == [[name] for name in BACKENDS]


@pytest.mark.parametrize(
    ("dtype", "width", "value_width"),
    [(torch.float16, 128, 128), (torch.bfloat16, 256, 256), (torch.float16, 80, 40), (torch.float32, 20, 33)],
)
def test_dtypes_and_head_sizes(dtype, width, value_width):
    q, k, _ = inputs(200, dtype=dtype, width=width)
    v, mask = inputs(200, dtype=dtype, width=value_width)[2], mask_for(causal, 200)
    agree(lambda q, k, v: flex_attention(q, k, v, block_mask=mask), q, k, v, build=width == 256)


def test_groups_a_scale_and_statistics():
    def attend(q, k, v):
        wanted = AuxRequest(lse=True, max_scores=DEVICE.type == "cuda")  # which PyTorch has only there
        output, aux = flex_attention(q, k, v, MODIFICATIONS["alibi"][0], scale=-0.3, enable_gqa=True, return_aux=wanted)
        return output, aux.lse, aux.max_scores if wanted.max_scores else -aux.lse

    agree(attend, inputs(130, batch=2)[0], *inputs(260, batch=2, heads=1)[1:])


def test_a_table_at_a_second_length():
    def attend(q, k, v):
        offset = k.shape[2] // 2
        return flex_attention(q, k, v, lambda s, b, h, m, n: s + TABLE[m - n + offset])

    agree(attend, *inputs(140), also=[inputs(257), inputs(3)], dynamic_shapes=[{2: Dim("n", max=LENGTH)}] * 3)


def test_a_mask_that_torch_compile_passes_in():
    def attend(q, k, v, mask):
        return flex_attention(q, k, v, lambda s, b, h, m, n: s + SLOPES[1], mask)

    compiled = torch.compile(attend, backend="stepwell", options={"strict": True}, dynamic=True)
    for length, block in ((130, 128), (140, 64)):
        given = *(each.to(DEVICE) for each in inputs(length)), mask_for(causal, length, BLOCK_SIZE=block)
        torch.testing.assert_close(compiled(*given), attend(*given), atol=2e-2, rtol=2e-2)


def test_slices_of_one_tensor_and_a_capture_that_the_graph_uses():
    def attend(packed, bias):
        q, k, v = packed.transpose(1, 2).chunk(3, -1)
        bias = bias * 2
        return flex_attention(q, k, v, lambda s, b, h, m, n: s + bias[h][n] * bias[0, m]), bias + 1

    agree(attend, torch.randn(2, 150, 2, 192).bfloat16(), torch.randn(2, 150).bfloat16())


def test_inputs_that_are_not_aligned():
    def attend(memory, v):
        q = memory[1:].view(1, 2, 130, 64)
        return flex_attention(q, q[:, :1].expand_as(q), v.mT)

    agree(attend, torch.randn(1 + 2 * 130 * 64).half(), torch.randn(1, 2, 64, 130).half())


def test_rows_that_the_mask_empties_are_zero():
    mask = mask_for(lambda b, h, m, n: (m >= n + 200) & (m != 700), 1025)
    q, k, v = inputs(1025, heads=1, width=16)
    for compiled in agree(lambda q, k, v: flex_attention(q, k, v, block_mask=mask, return_lse=True), q, k, v):
        output, log_sums = compiled(*(each.to(DEVICE) for each in (q, k, v)))
        assert not output[0, 0, [*range(200), 700]].any() and log_sums[0, 0, 700] == -torch.inf


def test_huge_scores_and_nans():
    bias = torch.zeros(140, 140, device=DEVICE)
    bias[3], bias[4, :130], bias[5, 7], bias[6, 135] = torch.finfo(torch.float32).min, -1e9, torch.nan, 1e30
    bias[7, 2], bias[8] = torch.inf, -torch.inf
    agree(lambda q, k, v: flex_attention(q, k, v, lambda s, b, h, m, n: s + bias[m, n]), *inputs(140))


def test_scores_that_outgrow_the_peak_of_earlier_tiles():
    bias = torch.zeros(400, 400, dtype=torch.float16, device=DEVICE)
    bias[5, 135], bias[20, 260], bias[40, 390], bias[60, 133], bias[80, 270] = 12, 16, 500, torch.nan, torch.inf
    bias[100] = torch.arange(400) / 4
    given = inputs(400, heads=1, dtype=torch.float16)
    agree(lambda q, k, v: flex_attention(q, k, v, lambda s, b, h, m, n: s + bias[m, n]), *given)


def test_positions_have_64_bits_as_in_eager():
    agree(lambda q, k, v: flex_attention(q, k, v, lambda s, b, h, m, n: s + m * n * 1000003 % 7), *inputs(140))


@pytest.mark.parametrize("masked", [False, True])
def test_few_queries_split_the_keys(masked):
    position = torch.tensor(900, device=DEVICE)
    mask = mask_for(lambda b, h, m, n: (n <= m + position) & (m != 1), 3, 1100) if masked else None

    def attend(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, m, n: s + h * m, mask, enable_gqa=True, return_lse=True)

    (compiled,) = agree(attend, inputs(3, heads=4)[0], *inputs(1100)[1:], backends=["auto"], build=masked)
    assert any("in 4 splits" in remark.message for remark in compiled.report.remarks)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_split_keys_may_all_have_huge_scores(dtype):
    """As padding does under a mask of `finfo.min`. The splits are unequal, so their weights must not be lost."""
    bias = torch.zeros(8, 1100, device=DEVICE)
    bias[0], bias[1], bias[2, :900], bias[3, 700] = torch.finfo(torch.float32).min, -1e30, -1e9, 3e38
    bias[4, 300], bias[5, 2], bias[6] = torch.nan, torch.inf, -torch.inf
    q, k, v = inputs(8, dtype=dtype)[0], *inputs(1100, dtype=dtype)[1:]
    v += torch.arange(1100)[:, None] // 64 % 4

    def attend(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, m, n: s + bias[m, n])

    (compiled,) = agree(attend, q, k, v, backends=["triton"])
    assert any("in 4 splits" in remark.message for remark in compiled.report.remarks)


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_listed_blocks_are_seen(backend):
    counts, numbers = torch.tensor([[[1, 0]]]).int(), torch.tensor([[[[1, 0], [0, 1]]]]).int()
    mask = BlockMask.from_kv_blocks(counts.to(DEVICE), numbers.to(DEVICE))
    q, k, v = (each.to(DEVICE) for each in inputs(256))
    output = stepwell.compile(lambda q, k, v: flex_attention(q, k, v, block_mask=mask), (q, k, v), backend=backend)(
        q, k, v
    )
    expected = flex_attention(q[:, :, :128], k[:, :, 128:], v[:, :, 128:])
    torch.testing.assert_close(output, torch.cat([expected, torch.zeros_like(expected)], 2), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_index_out_of_range_is_an_error(backend):
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, m, n: s + SLOPES[n])

    given = tuple(each.to(DEVICE) for each in inputs(130))
    compiled = stepwell.compile(attend, given, backend=backend, engine="gpu" if DEVICE.type == "cuda" else "kernel")
    with pytest.raises(StepwellError, match=r"test_attention\.py:\d+.*out of range"):
        compiled(*given)
        compiled.check()


def test_what_kernels_cannot_do_is_left_to_pytorch(monkeypatch):
    monkeypatch.setattr("stepwell.runtime.attention.MOST_SCORES", 300)  # so that it takes three pieces
    (compiled,) = agree(
        lambda q, k, v: flex_attention(q, k, v, MODIFICATIONS["alibi"][0]),
        *inputs(20, dtype=torch.float64),
        backends=["auto"],
        falls_back=True,
    )
    assert any("left to PyTorch" in remark.message for remark in compiled.report.remarks)


@pytest.mark.parametrize("backend", BACKENDS)
def test_with_no_keys_nothing_is_read_from_an_empty_bias(backend):
    """It is the same for all keys, so it is read before the loop over them. Eager has no result here."""

    def attend(queries, keys, bias):
        return flex_attention(queries, keys, keys, lambda score, b, h, m, n: score + bias[m, n])

    def case(count):
        bias = torch.empty_strided((4, count), (1, 0), device=DEVICE).fill_(1)
        return inputs(4)[0].to(DEVICE), inputs(count)[0].to(DEVICE), bias

    keys = Dim("keys", min=0, max=999)
    sizes = None, {2: keys}, {1: keys}
    compiled = stepwell.compile(attend, case(5), dynamic_shapes=sizes, backend=backend, engine=ENGINES[-1], strict=True)
    assert not compiled(*case(0)).any()
    compiled.build(90)
