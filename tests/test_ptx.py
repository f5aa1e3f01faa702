"""The PTX evaluator: against the assembler, against PyTorch's arithmetic, and on a GPU against the hardware."""

import pytest
import stepwell
import torch
from ptx_forms import ALL_FORMS, as_one_kernel, disagreements, evaluated, operands_of, ptx_of
from stepwell.ir.dtypes import DType
from stepwell.runtime.assembler import complaints_about
from stepwell.runtime.interpreter.ptx.table import FORMS, key_of

FORMS_IN_A_KERNEL = 200


def test_every_form_is_ptx():
    body = ".reg .b64 result, operand<5>;" + "\n".join(map(ptx_of, ALL_FORMS)).replace("$", "operand")
    assert complaints_about(body, 90) == ()


@pytest.mark.gpu
@pytest.mark.parametrize("start", range(0, len(ALL_FORMS), FORMS_IN_A_KERNEL))
def test_matches_the_hardware(start):
    forms = ALL_FORMS[start : start + FORMS_IN_A_KERNEL]
    compiled, inputs = as_one_kernel(forms, "cuda")
    rows = zip(forms, compiled(*inputs).cpu())
    assert [form.opcode for form, row in rows if disagreements(form, evaluated(form), row).any()] == []


def saturated(dtype):
    return lambda x: x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
DTYPES |= {"s16": torch.int16, "s32": torch.int32, "s64": torch.int64, "b32": torch.int32, "u32": torch.int32}
DTYPES |= {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
IN_PYTORCH = {
    "add.rn.f32": torch.add,
    "sub.f16x2": torch.sub,
    "mul.rn.bf16": torch.mul,
    "mul.rn.f64": torch.mul,
    "div.rn.f32": torch.div,
    "max.NaN.f32": torch.maximum,
    "min.f64": lambda a, b: torch.where(b.isnan() | (a < b), a, b),
    "copysign.f32": lambda sign, magnitude: magnitude.copysign(sign),
    "cvt.rn.f16.f32": torch.Tensor.half,
    "cvt.rn.bf16.f32": torch.Tensor.bfloat16,
    "cvt.rn.f32.f64": torch.Tensor.float,
    "cvt.rn.f32.s64": torch.Tensor.float,
    "cvt.rmi.f32.f32": torch.floor,
    "cvt.rzi.s16.f32": lambda x: x.nan_to_num().clamp(-32768, 32767).short(),
    "cvt.rn.f16x2.e4m3x2": torch.Tensor.half,
    "cvt.rn.satfinite.e4m3x2.f16x2": saturated(torch.float8_e4m3fn),
    "cvt.rn.satfinite.e5m2x2.f16x2": saturated(torch.float8_e5m2),
    "mad.lo.s64": lambda a, b, c: a * b + c,
    "mul.hi.s32": lambda a, b: (a.long() * b >> 32).int(),
    "add.sat.s32": lambda a, b: (a.long() + b).clamp(-(2**31), 2**31 - 1).int(),
    "lop3.b32": lambda a, b, c, _: a ^ (~b & c),
}


@pytest.mark.parametrize("opcode", IN_PYTORCH)
def test_matches_pytorch(opcode):
    form = FORMS[key_of(opcode)]

    def typed(bits, type_):
        elements = torch.stack(type_.split(bits)).to(getattr(torch, f"int{type_.element.bits}"))
        return elements.view(DTYPES.get(type_.element.name, elements.dtype))

    actual, expected = (
        typed(evaluated(form), form.result),
        IN_PYTORCH[opcode](*map(typed, operands_of(form), form.sources)),
    )
    assert actual.dtype == expected.dtype
    if actual.is_floating_point():
        actual, expected = actual.double(), expected.double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("bfe.u64", (0x7FFFFFFFFFFFFC00, 0x1F, 0x8000), 0xFFFFFFFF),
        ("mul.ftz.f16", (0x8400, 0x3BFF), 0x8000),
        ("sub.f64", (0x9D83647F0A805E0D, 0x7FF6F940B49D7F41), 0x7FFEF940B49D7F41),
        ("neg.f64", (0x7FF0300000000000,), 0x7FF8300000000000),
        ("cvt.f64.f16", (0xFF43,), 0xFFFD0C0000000000),
        ("cvt.rn.bf16.f64", (0x7FFAA94A116B2CA7,), 0x7FD5),
        ("cvt.rm.ftz.f16.f32", (0x80000001,), 0x8001),
        ("cvt.rna.tf32.f32", (0x7F800001,), 0x7F800000),
    ],
)
def test_oddities_recorded_on_an_h200(opcode, operands, expected):
    given = [torch.tensor([DType.i64.convert(value)]) for value in operands]
    assert evaluated(FORMS[key_of(opcode)], given).item() % 2**64 == expected


def run(text, *values):
    operands = [torch.tensor(value).int() for value in values]
    constraints = "=r" + ",r" * len(values)
    result = stepwell.inline_asm_elementwise(*operands, asm_str=text, constraints=constraints, dtype=torch.int32)
    return result.item() % 2**32


@pytest.mark.parametrize(
    ("text", "values", "expected"),
    [
        ("prmt.b32 $0, $1, $2, 0x5b04;", (0x80332211, 0x88776655), 0x66FF1155),
        ("bfe.s32 $0, $1, 4, 4;", (0x9A,), 0xFFFFFFF9),
        ("mov.s32 $0, -7/2;", (0,), 0xFFFFFFFD),
        ("mov.s32 $0, -7 % 4;", (0,), 1),
        ("mov.s32 $0, (1 << 63) >> 62;", (0,), 0xFFFFFFFE),
        ("shr.u32 $0, $1, 40;", (-1,), 0),
        ("bfi.b32 $0, $1, $0, 0, 16; bfi.b32 $0, $1, $0, 16, 16;", (0x1234,), 0x12341234),
        (".reg .pred p; setp.lt.s32 p, $1, 0; @p mov.b32 $0, 1; @!p mov.b32 $0, 2;", (5,), 2),
        ("add.rp.f32 $0, $1, 0f33000000;", (0x3F800000,), 0x3F800001),
        ("fma.rn.f32 $0, $1, $1, -1.0;", (0x3F800001,), 0x34800000),
        ("mul.ftz.f32 $0, $1, 0.5;", (0x00800000,), 0),
        ("cvt.rn.bf16x2.f32 $0, $1, $2;", (0x3F800000, 0xC0000000), 0x3F80C000),
        (".reg .b16 low, high; mov.b32 {low, high}, $1; mov.b32 $0, {high, low};", (0x12345678,), 0x56781234),
        (".reg .pred p, q; setp.lt.s32 p|q, $1, 0; mov.b32 $0, 1; @q mov.b32 $0, 2; @!p add.s32 $0, $0, 8;", (5,), 10),
        (".reg .b32 t; mov.b32 t, 010; { .reg .b32 t; mov.b32 t, 0b11; } add.s32 $0, t, (1 << 4) | 2U;", (0,), 26),
    ],
)
def test_worked_examples(text, values, expected):
    assert run(text, *values) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ld.global.b32 $0, [$1];", "does not know 'ld.global.b32'"),
        ("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "does not know 'shfl.sync.bfly.b32'"),
        ("add.s32 $0, $1;", "takes 3 operands, not 2"),
        ("add.s16 $0, $1, 1;", r"'\$0' has 32 bits"),
        ("add.s32 $0, $1, t;", "neither a declared register nor a number"),
        ("mov.b32 $0, ~0 >> 60;", "only signed constants"),
        ("mov.b32 $0, 1 / 0;", "divides by zero"),
        ("add.f32 $0, $1, 1;", "no .f32 operand"),
        ("mov.b32 $0, $1", "does not end with ';'"),
        ("{ mov.b32 $0, $1;", "never closed"),
        (".reg .v2 .b16 v; mov.b32 $0, $1;", "this kind of declaration"),
        (".reg .b32 t, t; mov.b32 $0, $1;", "declared twice"),
        (f"mov.b32 $0, {'-' * 5000}1;", "neither a declared register nor a number"),
    ],
    ids=range(13),
)
def test_what_it_cannot_run_is_named(text, message):
    with pytest.raises(stepwell.StepwellError, match=message):
        run(text, 1)


@pytest.mark.parametrize(
    "text",
    [
        "add.s32 $0, $0, $1;",
        ".reg .b32 t; add.s32 $0, t, $1;",
        ".reg .pred p; setp.lt.s32 p, $1, 0; @p mov.b32 $0, 1;",
        ".reg .pred p; selp.b32 $0, 1, 2, p;",
        "bfi.b32 $0, $1, $0, 0, 16;",
    ],
)
def test_a_result_that_depends_on_an_unwritten_register_is_an_error(text):
    with pytest.raises(stepwell.StepwellError, match="not written"):
        run(text, 1)
