"""Every scalar op, and the rules built from them, on zeros, infinities, NaNs, denormals and the ends of each range."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ENGINES, check
from stepwell import compile, import_program, run_passes
from stepwell.dialects.scalar_table import SCALAR_OPS, spell
from stepwell.ir.dtypes import BY_TORCH_NAME


def special_values(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        small = [value for value in (-7, -2, -1, 0, 1, 2, 3, 7, limits.bits - 1, limits.bits) if value >= limits.min]
        return torch.tensor([limits.min, limits.min + 1, *small, limits.max], dtype=dtype)
    magnitudes = [0.0, torch.finfo(dtype).tiny / 4, 1e-3, 0.5, 1.0, 1.5, 2.5, 3.0, 20.5, 100.0, 1e4, math.inf]
    return torch.tensor([math.nan, *magnitudes, *(-value for value in magnitudes)], dtype=dtype)


def every_combination(dtype, arity):
    columns = zip(*itertools.product(special_values(dtype), repeat=arity))
    return [torch.stack(column) for column in columns]


_DTYPES = {
    "float": (torch.float32, torch.float64),
    "int": (torch.int64, torch.int8, torch.uint8),
    "bool": (torch.bool,),
}
# The references of these two go out of their way to avoid a trap, which the test does with its inputs instead.
_DIVISIONS = {"quot": lambda a, b: torch.div(a, b, rounding_mode="trunc"), "rem": torch.fmod}
# No PyTorch op becomes these alone, so they are reached through one that uses them.
_INDIRECT = {
    "exp2_flushed": lambda a: torch.stack([a, torch.zeros_like(a)], -1).logcumsumexp(-1),
    "log2_of_sum": lambda a: torch.stack([a, torch.zeros_like(a)], -1).logsumexp(-1),
}


@pytest.mark.parametrize("name", SCALAR_OPS)
def test_scalar_op(name):
    spec = SCALAR_OPS[name]
    dtypes = [dtype for kind in spec.kinds for dtype in _DTYPES[kind]]
    cases = []
    for dtype in dtypes:
        reference = spell(spec.torch, BY_TORCH_NAME[str(dtype).removeprefix("torch.")])
        function = (_DIVISIONS | _INDIRECT).get(name) or eval(f"lambda {', '.join('ab'[: spec.arity])}: {reference}")
        operands = every_combination(dtype, spec.arity)
        if name in _DIVISIONS and not dtype.is_floating_point:
            a, b = operands
            operands = [each[(b != 0) & ((a != torch.iinfo(dtype).min) | (b != -1))] for each in operands]
        cases.append((function, operands))

    def program(*operands):
        groups = [operands[start : start + spec.arity] for start in range(0, len(operands), spec.arity)]
        return [function(*group) for (function, _), group in zip(cases, groups)]

    inputs = [operand for _, operands in cases for operand in operands]
    assert f"scalar.{name}" in {op.name for op in run_passes(import_program(program, inputs), "decompose").walk()}
    # Errors are allowed in proportion to eager's largest, so small results need a run with no huge ones beside them.
    moderate = [torch.rand_like(x) * 4 - 2 if x.is_floating_point() else x for x in inputs]
    check(program, *inputs, also=[moderate])


UNARY = {
    "activations": [
        *(torch.sigmoid, F.logsigmoid, F.silu, F.mish, F.softplus, F.elu, F.selu, F.leaky_relu, F.rrelu, F.relu),
        *(F.relu6, F.hardtanh, F.hardsigmoid, F.hardswish, F.softshrink, F.hardshrink),
        lambda x: F.celu(x, 2.0),
        lambda x: F.softplus(x, 3.0, 0.2),
        lambda x: F.threshold(x, 1.5, -9),
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: F.gelu(
            x.clamp(max=1e4)
        ),  # eager's CPU kernel turns an infinity into NaN, and its GPU kernel does not
    ],
    "tests": [torch.isinf, torch.isfinite, torch.isposinf, torch.isneginf, torch.isnan, torch.signbit],
    "arithmetic": [
        *(torch.sign, torch.frac, torch.deg2rad, torch.nan_to_num, torch.reciprocal),
        lambda x: torch.angle(x.float() if x.is_cuda else x),  # eager has no 16-bit kernel on a GPU
        lambda x: torch.nan_to_num(x, 1.0, 2.0, 3.0),
        *(lambda x, exponent=exponent: x**exponent for exponent in (0, 2, 3, -1, -2, 2.5, math.inf, math.nan)),
    ],
    "special": [
        *(
            torch.logit,
            torch.sinc,
            torch.i0,
            torch.special.i1,
            torch.special.i0e,
            torch.special.i1e,
            torch.digamma,
            torch.special.entr,
        ),
        lambda x: torch.logit(x, 0.25),
    ],
}
BINARY = [
    *(torch.fmax, torch.fmin, torch.heaviside, torch.logaddexp, torch.logaddexp2, torch.xlogy, torch.special.xlog1py),
    *(torch.isclose, torch.nextafter, torch.remainder),
    lambda x, y: torch.isclose(x, y, rtol=0.5, atol=1.0, equal_nan=True),
    lambda x, y: torch.lerp(x, y, 0.25),
    lambda x, y: torch.addcmul(x, x, y, value=2),
    lambda x, y: F.huber_loss(x, y, reduction="none"),
    lambda x, y: F.smooth_l1_loss(x, y, reduction="none", beta=0.5),
    lambda x, y: F.kl_div(x, y, reduction="none"),
    lambda x, y: F.hinge_embedding_loss(x, y, reduction="none"),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", UNARY)
def test_unary_rules(family, dtype):
    x = special_values(dtype)
    check(lambda x: [function(x) for function in UNARY[family]], x, also=[(torch.randn_like(x) * 2,)])


def test_normal_distribution():
    functions = [torch.special.ndtr, torch.special.log_ndtr, torch.special.spherical_bessel_j0]
    check(lambda x: [function(x) for function in functions], special_values(torch.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_binary_rules(dtype):
    check(lambda x, y: [function(x, y) for function in BINARY], *every_combination(dtype, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_nextafter_is_exact(dtype):
    x, y = (operand.to(DEVICE) for operand in every_combination(dtype, 2))
    assert torch.equal(check(torch.nextafter, x, y)(x, y).nan_to_num(7.0), torch.nextafter(x, y).nan_to_num(7.0))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8], ids=str)
def test_integer_rules(dtype):
    check(lambda x, y: [x**y, x**5, x**100, x << y, x >> y, x.sign(), x.signbit()], *every_combination(dtype, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64], ids=str)
def test_ldexp_by_a_power_that_is_out_of_range(dtype):
    exponents = torch.tensor([-5000, -1100, -200, -20, 0, 7, 20, 200, 1100, 5000], dtype=torch.int32)
    check(torch.ldexp, special_values(dtype)[:, None].repeat(1, len(exponents)), exponents)


@pytest.mark.parametrize("length", [3, 20000])
def test_reductions(length):
    """Each row starts and ends with a special value. Long rows are combined online, short ones in two passes."""
    ends = torch.tensor(list(itertools.product([math.nan, math.inf, -math.inf, 0.0], repeat=2)))
    x = torch.randn(len(ends), length)
    x[:, 0], x[:, -1] = ends.T

    def program(x):
        norms = [torch.linalg.vector_norm(x, order, -1) for order in (0, 2, math.inf, -math.inf)]
        spreads = [x.var(-1), F.layer_norm(x, [length]), x.logsumexp(-1), x.log_softmax(-1)]
        return *norms, *spreads, x.nanmean(-1), *x.aminmax(dim=-1), x.count_nonzero(-1)

    check(program, x)
    # On a GPU, eager takes the mean square of some lengths from a variance, which an infinity turns into NaN.
    x = x.to(DEVICE)
    normalized = compile(lambda x: F.rms_norm(x, [length]), (x,), engine=ENGINES[-1])(x)
    torch.testing.assert_close(normalized.cpu(), F.rms_norm(x.cpu(), [length]), equal_nan=True)


def test_integers_meet_python_floats_in_the_default_dtype():
    def program(x):
        return x == 2.0**24, x * 0.1, x / 3, torch.where(x > 0, 0.1, x), x.sqrt()

    torch.set_default_dtype(torch.float64)
    try:
        x = torch.tensor([2**24 + 1, 3], device=DEVICE)
        torch.testing.assert_close(check(program, x)(x), program(x), rtol=1e-15, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32])
def test_bounds_that_an_integer_dtype_cannot_hold(dtype):
    """By its version, PyTorch refuses or ignores them, or wraps a negative one for uint8."""
    x = torch.tensor([0, 3, 100], dtype=dtype)
    for bounded in (
        lambda x: x.clamp(-5, 50),
        lambda x: x.clamp_min(-300),
        lambda x: x.clamp_max(2**33 + 1),
        lambda x: F.hardtanh(x, 1, 300),
    ):
        if _runs(bounded, x):
            check(bounded, x)
    longer = x.repeat(100)
    also = [(longer,)] if _runs(lambda x: x.clamp(max=300), x) else []
    check(lambda x: x.clamp(max=x.shape[0]), x, dynamic_shapes=({0: torch.export.Dim.AUTO},), also=also)


def _runs(function, x):
    try:
        function(x.to(DEVICE))
    except RuntimeError:
        return False
    return True
