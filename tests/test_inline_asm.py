"""`inline_asm_elementwise`, eagerly and compiled. Each asm is held to plain PyTorch ops that mean the same."""

import inspect
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import stepwell
import torch
from harness import DEVICE, check, forcing, on_device
from stepwell import StepwellError
from stepwell.asm_operator import _kernel
from stepwell.dialects.asm_signature import read_signature
from stepwell.dialects.inline_asm import InlineAsmOp
from stepwell.dialects.program import kernels_of
from stepwell.dialects.text import parse_module, verify
from stepwell.ir.dtypes import DType
from stepwell.lowering.pipeline import DEFAULT_PIPELINE
from stepwell.lowering.triton.inline_asm import without_short_packs
from stepwell.runtime.interpreter import interpret
from stepwell.tools.cli import main
from torch.autograd import forward_ad

FP8 = torch.float8_e4m3fn
HAS_CUTEDSL = find_spec("cutlass") is not None
ON_GPU = DEVICE.type == "cuda"


def asm(text, constraints, dtype=torch.float32, pack=1):
    return partial(stepwell.inline_asm_elementwise, asm_str=text, constraints=constraints, dtype=dtype, pack=pack)


add = asm("add.rn.f32 $0, $1, $2;", "=f,f,f")
xor_bytes = asm("xor.b32 $0, $1, $2;", "=r,r,r", torch.uint8, pack=4)
add_halves = asm("add.rn.f16x2 $0, $1, $2;", "=r,r,r", torch.float16, pack=2)
to_fp8 = asm("cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;", "=h,f,f", FP8, pack=2)
from_fp8 = asm("cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", torch.float16, pack=2)
sum_and_greater = asm("add.s32 $0, $2, $3; setp.gt.s32 $1, $2, $3;", "=r,=b,r,r", (torch.int32, torch.bool))
add_triples = asm(
    "add.s32 $0, $3, $6; add.s32 $1, $4, $7; add.s32 $2, $5, $8;", "=r," * 3 + "r,r,r,r,r,r", torch.int32, 3
)


def integers(*shape, dtype=torch.uint8):
    return torch.randint(0, 256, shape).to(dtype)


def assert_same(actual, expected):
    if isinstance(expected, tuple):
        assert isinstance(actual, tuple)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual.dtype == expected.dtype
        widen = torch.Tensor.double if actual.is_floating_point() else torch.Tensor.long
        torch.testing.assert_close(widen(actual.cpu()), widen(expected.cpu()), rtol=0, atol=0, equal_nan=True)


def means(function, plain, *inputs, kernels=1, also=(), **options):
    """Holds `function`, eagerly and compiled for each back end, to `plain`."""
    compiled = check(function, *inputs, kernels=kernels, also=also, backend="triton", **options)
    runners = [function, compiled]
    if HAS_CUTEDSL:
        runners.append(stepwell.compile(function, on_device(inputs), backend="cutedsl", **options))
        runners[-1].build(90)
        assert all(kernel.backend == "cutedsl" or "scan" in kernel.name for kernel in runners[-1].report.kernels)
    for run in runners:
        for case in (inputs, *also):
            assert_same(run(*on_device(case)), plain(*case))
    return compiled


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def asms_after(passes, function, *inputs):
    module = stepwell.run_passes(stepwell.import_program(function, inputs), passes)
    return [op for op in module.walk() if isinstance(op, InlineAsmOp)]


LAYOUTS = {
    "256 bytes": lambda: (integers(256), integers(256)),
    "3 elements": lambda: (integers(3), integers(3)),
    "a tail": lambda: (integers(4099), integers(4099)),
    "0-d": lambda: (integers(), integers()),
    "broadcast": lambda: (integers(37, 1), integers(5)),
    "transposed": lambda: (integers(70, 66).t(), integers(66, 70)),
    "strided": lambda: (integers(9, 40)[1:, 1::3], integers()),
    "channels last": lambda: (integers(2, 3, 4, 5).to(memory_format=torch.channels_last), integers(3, 1, 1)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_pack_of_four_in_any_layout(layout):
    inputs = LAYOUTS[layout]()
    means(lambda a, b: xor_bytes(a, b), torch.bitwise_xor, *inputs)
    assert xor_bytes(*on_device(inputs)).stride() == torch.bitwise_xor(*inputs).stride()


def test_empty_tensors():
    means(lambda a, b: xor_bytes(a, b), torch.bitwise_xor, integers(0, 3), integers(3), kernels=0)
    means(lambda x: to_fp8(x), lambda x: x.to(FP8), torch.ones(2, 0), kernels=0)


def test_dynamic_shapes():
    size, cases = torch.export.Dim("size"), [(integers(n, 3), integers(3)) for n in (100, 0, 1, 1027)]
    options = {"also": cases[1:], "dynamic_shapes": ({0: size}, None)}
    means(lambda a, b: xor_bytes(a, b), torch.bitwise_xor, *cases[0], **options)


def bits_of(x):
    return x.view(torch.int32)


REGISTERS = {
    "f32 as its bits": (asm("mov.b32 $0, $1;", "=r,r", torch.int32), bits_of, torch.float32),
    "f64": (asm("add.f64 $0, $1, $1;", "=d,d", torch.float64), lambda x: x + x, torch.float64),
    "i64": (asm("shl.b64 $0, $1, 40;", "=l,l", torch.int64), lambda x: x << 40, torch.int64),
    "bf16 alone": (asm("neg.bf16 $0, $1;", "=h,h", torch.bfloat16), torch.neg, torch.bfloat16),
    "f16 in f": (asm("mov.f32 $0, $1;", "=f,f"), torch.Tensor.float, torch.float16),
    "i8 by its sign": (asm("mov.b32 $0, $1;", "=r,r", torch.int32), torch.Tensor.int, torch.int8),
    "u8 by zeros": (asm("mov.b16 $0, $1;", "=h,h", torch.int16), torch.Tensor.short, torch.uint8),
    "u16 by zeros": (asm("mov.b32 $0, $1;", "=r,r", torch.int32), torch.Tensor.int, torch.uint16),
    "u32 out": (asm("mov.b32 $0, $1;", "=r,r", torch.uint32), lambda x: x.view(torch.uint32), torch.int32),
    "i8 cut short": (asm("add.s32 $0, $1, 300;", "=r,r", torch.int8), lambda x: x + 44, torch.int8),
    "predicates": (asm("not.pred $0, $1;", "=b,b", torch.bool), torch.logical_not, torch.bool),
    "packed bools": (asm("xor.b32 $0, $1, 0x01010101;", "=r,r", torch.bool, 4), torch.logical_not, torch.bool),
    "bytes to words": (
        asm("".join(f"bfe.s32 ${n}, $4, {8 * n}, 8;" for n in range(4)), "=r,=r,=r,=r,r", torch.int32, 4),
        torch.Tensor.int,
        torch.int8,
    ),
}


@pytest.mark.parametrize("name", REGISTERS)
def test_dtypes_in_registers(name):
    function, plain, dtype = REGISTERS[name]
    means(lambda x: function(x), plain, torch.arange(-700, 700).to(dtype))


def test_inputs_of_mixed_dtypes():
    scale = asm("{ .reg .f32 n; cvt.rn.f32.s16 n, $2; mul.rn.f32 $0, $1, n; }", "=f,f,h")
    means(lambda x, n: scale(x, n), torch.mul, torch.randn(50), integers(50, dtype=torch.int16))


def test_fp8_goes_in_and_out_and_fuses_between_asms():
    x = torch.randn(33, 70) * 50
    means(lambda x: to_fp8(x * 2).t(), lambda x: (x * 2).clamp(-448, 448).to(FP8).t(), x)
    means(lambda q: from_fp8(q[:, 1::2]), lambda q: q[:, 1::2].half(), x.to(FP8))
    means(lambda x: from_fp8(to_fp8(x)[1:]) * 2, lambda x: x.to(FP8)[1:].half() * 2, x)


SYNTAX = {
    "a clobber": ("add.s32 $0, $1, 1;", "=r,r,~{memory}"),
    "an early clobber": ("mov.b32 $0, 1; add.s32 $0, $0, $1;", "=&r, r"),
    "braces": ("add.s32 ${0}, ${1}, 1;", "=r,r"),
    "a dollar": (".reg .b32 $$one; mov.b32 $$one, 1; add.s32 $0, $1, $$one;", "=r,r"),
    "a tie": ("add.s32 $0, $0, 1;", "=r,0"),
    "a tie by both names": ("add.s32 $1, $1, 1;", "=r,0"),
    "comments": ('/* "a" \\ \'b\'; */ .reg .b32 %t; mov.b32 %t, 1; // {\n\tadd.s32 $0, $1, %t; // """', "=r,r"),
}


@pytest.mark.parametrize("name", SYNTAX)
def test_llvms_syntax(name):
    increment = asm(*SYNTAX[name], torch.int32)
    function, x = lambda x: increment(increment(x)), integers(1000, dtype=torch.int32)
    means(function, lambda x: x + 2, x)
    text = str(stepwell.run_passes(stepwell.import_program(function, (x,)), "decompose"))
    assert str(parse_module(text, "dump")) == text


@pytest.mark.parametrize("backend", ["triton", *["cutedsl"] * HAS_CUTEDSL])
def test_each_copy_declares_its_own_variables(backend):
    parked = asm(".local .b32 spot[1]; st.local.b32 [spot], $1; ld.local.b32 $0, [spot];", "=r,r", torch.int32)
    x = torch.arange(4096, dtype=torch.int32, device=DEVICE)
    compiled = stepwell.compile(lambda x: parked(parked(x) + 1), (x,), backend=backend)
    compiled.build(90)
    assert len(compiled.report.kernels) == 1
    if ON_GPU:
        assert_same(compiled(x), x + 1)


def test_what_only_a_gpu_can_run():
    lane = asm("mov.u32 $0, %laneid;", "=r,r", torch.int32)
    count = ".reg .pred more; .reg .b32 n; mov.b32 n, $1; mov.b32 $0, -1;"
    count += "again: add.s32 $0, $0, 1; setp.ne.u32 more, n, 0; shr.u32 n, n, 1; @more bra again;"
    length, x = asm(count, "=r,r", torch.int32), torch.arange(4096, dtype=torch.int32, device=DEVICE)
    compiled = stepwell.compile(lambda x: (lane(x), length(x)), (x,))
    assert "%laneid" in compiled.report.kernels[0].source
    compiled.build(90)
    if ON_GPU:
        lanes, lengths = compiled(x)
        assert lanes.unique().tolist() == list(range(32))
        assert lengths.tolist() == [number.bit_length() for number in range(4096)]
    with pytest.raises(StepwellError, match=r"test_inline_asm.py:\d+: .*'%laneid'.*only on a GPU"):
        lane(x.cpu())
    with pytest.raises(StepwellError, match="does not know 'bra'"):
        length(x.cpu())


def test_several_outputs_are_one_asm():
    a, b = integers(300, dtype=torch.int32), integers(300, dtype=torch.int32)
    compiled = means(lambda a, b: sum_and_greater(a, b), lambda a, b: (a + b, a > b), a, b)
    assert compiled.report.kernels[0].source.count("setp.gt.s32") == 1
    means(lambda a, b: sum_and_greater(a, b)[1], torch.gt, a, b)


def test_equal_asms_are_merged_and_unused_ones_dropped():
    def function(x):
        asm("sub.f32 $0, $1, $1;", "=f,f")(x)
        return add(x, x) * add(x, x) + asm("add.rz.f32 $0, $1, $2;", "=f,f,f")(x, x)

    left = asms_after("decompose,simplify", function, torch.ones(4))
    assert [op.asm[:6] for op in left] == ["add.rn", "add.rz"]


@pytest.mark.parametrize("schedule", [("block", (2, 64)), ("loop", (1, 32))], ids=lambda schedule: schedule[0])
def test_fuses_before_and_after_a_reduction(schedule):
    def function(xor):
        return lambda x, key: xor(xor(x, key).amax(1), x[:, 0])

    inputs = integers(5, 61), integers(61)
    means(function(xor_bytes), function(torch.bitwise_xor), *inputs, pipeline=forcing(*schedule))


def test_fuses_into_a_split_scan():
    def function(xor):
        return lambda a, b: xor(a, b).cumsum(0)

    inputs = integers(700), integers(700)
    means(function(xor_bytes), function(torch.bitwise_xor), *inputs, pipeline=forcing("split", (1, 256)))


@pytest.mark.parametrize("name", ["packed", "two outputs"])
def test_is_the_combine_function_of_a_scan(name):
    combine = add_halves if name == "packed" else lambda a, b: sum_and_greater(a, b)[0]
    x = torch.randint(-3, 4, (3, 70)).to(torch.float16 if name == "packed" else torch.int32)
    means(lambda x: stepwell.associative_scan(combine, x, 1), lambda x: x.cumsum(1, dtype=x.dtype), x)


def test_fuses_into_gathers_and_scatters():
    def gather(xor):
        return lambda table, a, b: table[xor(a, b).long()]

    def scatter(add):
        return lambda target, at, x: target.index_add(0, at, add(x, x))

    means(gather(xor_bytes), gather(torch.bitwise_xor), torch.randn(256), integers(99), integers(99))
    inputs = torch.zeros(256), integers(999, dtype=torch.int64), integers(999, dtype=torch.float32)
    plain = check(scatter(torch.add), *inputs, backend="triton")
    means(scatter(add), scatter(torch.add), *inputs, kernels=len(plain.report.kernels))


def test_a_pack_that_is_no_power_of_two():
    a, b = integers(1000, dtype=torch.int32), integers(1000, dtype=torch.int32)
    means(lambda a, b: add_triples(a, b), torch.add, a, b)


@pytest.mark.parametrize("name", ["bytes", "halves", "fp8", "triples"])
def test_tiles_of_less_than_a_pack_keep_their_meaning_in_triton(name):
    function, dtype = {
        "bytes": (xor_bytes, torch.uint8),
        "halves": (add_halves, torch.float16),
        "fp8": (lambda a, b: from_fp8(to_fp8(a + b)), torch.float32),
        "triples": (add_triples, torch.int32),
    }[name]
    inputs = integers(1, dtype=dtype), integers(40, dtype=dtype)

    def program(a, b):
        return function(a, a) + b

    module = stepwell.run_passes(stepwell.import_program(program, inputs), DEFAULT_PIPELINE)
    (kernel,) = kernels_of(module).values()
    module.body.block.insert_op_after(without_short_packs(kernel), kernel)
    module.body.block.erase_op(kernel)
    verify(module)
    assert {op.pack for op in module.walk() if isinstance(op, InlineAsmOp)} == {1}
    assert_same(interpret(module, inputs, "cpu")[0], program(*inputs))


def test_the_kernel_of_an_eager_call_serves_every_length():
    text = 'cvt.rn.satfinite.e4m3x2.f32 $0, $3, $2; mov.b32 $1, $4; // "\\'
    kernel = _kernel(read_signature(text, "=h,=r,f,f,r", 2, (DType.f32, DType.ui16), (DType.f8E4M3FN, DType.i16)))
    for length in (1, 5000):
        x, n = torch.randn(length), integers(length, dtype=torch.uint16)
        assert_same(tuple(kernel(*on_device([x, n]))), (x.to(FP8), n.short()))


def test_operands_are_rounded_as_in_eager():
    widen = asm("mov.f32 $0, $1;", "=f,f")
    x = torch.full((8,), 0.5, dtype=torch.bfloat16)
    means(lambda x: widen((x + 256) - 256), lambda x: torch.zeros(8), x)


def test_the_reference_keeps_the_asms_dtype():
    x = torch.tensor([1.0, 2.0**-30], dtype=torch.float32)
    module = stepwell.import_program(lambda x: add(x[:1], x[1:]) + x[1:], (x,))
    assert interpret(module, [x], "cpu", widen=True)[0].tolist() == [1 + 2.0**-30]


class Quantise(torch.nn.Module):
    def forward(self, x, n):
        return to_fp8(x * 3), *sum_and_greater(n, n.flip(0))


def test_survives_a_pt2_a_dump_and_an_artifact(tmp_path):
    inputs = torch.randn(40), integers(40, dtype=torch.int32)
    torch.export.save(torch.export.export(Quantise(), inputs), tmp_path / "model.pt2")
    command = [sys.executable, "-c", "import sys; from stepwell.tools.cli import main; sys.exit(main(sys.argv[1:]))"]
    command += ["run", "model.pt2", "--verify", "--strict", "--dump-ir", "dump"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)  # where nothing has registered the op
    assert "verified" in done.stdout, done.stderr
    assert main(["run", str(sorted(tmp_path.glob("dump/*.mlir"))[-1]), "--verify"]) == 0
    stepwell.compile(tmp_path / "model.pt2").save(tmp_path / "artifact")
    assert_same(stepwell.load(tmp_path / "artifact")(*on_device(inputs)), Quantise()(*inputs))


def test_traces_in_every_way():
    inputs = on_device([torch.randn(40), integers(40, dtype=torch.int32)])
    expected = Quantise()(*inputs)
    exported = torch.export.export(Quantise(), tuple(inputs), strict=True).run_decompositions({})
    assert_same(stepwell.compile(exported, strict=True)(*inputs), expected)
    assert_same(torch.compile(Quantise(), backend="aot_eager", fullgraph=True, dynamic=True)(*inputs), expected)
    x, y = on_device([torch.randn(3, 4), torch.randn(2, 3)])
    assert_same(torch.vmap(add, in_dims=(1, None))(x, y), x.t()[:, None] + y)
    settings = "add.rn.f32 $0, $1, $2;", "=f,f,f", ["float32"], 1
    torch.library.opcheck(torch.ops.stepwell.inline_asm_elementwise.default, ([x.t(), y[0]], *settings))


def test_pytorchs_own_op_is_the_same_op():
    theirs = pytest.importorskip("torch._higher_order_ops.inline_asm_elementwise").inline_asm_elementwise

    def function(a, b):
        return theirs(a, b, asm_str="xor.b32 $0, $1, $2;", constraints="=r,r,r", dtype=torch.uint8, pack=4) + 1

    a, b = on_device([integers(7, 9), integers(9)])
    compiled = stepwell.compile(function, (a, b), strict=True)
    assert len(compiled.report.kernels) == 1
    assert_same(compiled(a, b), (a ^ b) + 1)
    with pytest.raises(StepwellError, match=r"test_inline_asm.py:\d+: .*32-bit register"):
        stepwell.compile(lambda x: theirs(x, asm_str="mov.b16 $0, 0;", constraints="=h,r", dtype=torch.float32), (a,))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_asking_for_the_gradient_is_an_error(is_compiled):
    function = torch.compile(lambda a, b: add(a, b), backend="aot_eager") if is_compiled else add
    result = function(torch.ones(3, device=DEVICE, requires_grad=True), torch.ones(3, device=DEVICE))
    assert result.tolist() == [2, 2, 2]
    with pytest.raises(StepwellError, match="has no gradient"):
        result.sum().backward()


def with_a_dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def with_jvp(function, x):
    return torch.func.jvp(function, (x,), (torch.ones_like(x),))[1]


DERIVATIVES = {
    "dual": with_a_dual,
    "jvp": with_jvp,
    "jvp of vmap": lambda function, x: with_jvp(torch.vmap(function), x),
    "jacfwd": lambda function, x: torch.func.jacfwd(function)(x).diagonal(),
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "vmap of grad": lambda function, x: torch.vmap(torch.func.grad(function))(x),
    "compiled jvp": lambda function, x: torch.compile(with_jvp, backend="aot_eager")(function, x),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_no_derivative_is_taken_for_zero(name):
    derivative, x = DERIVATIVES[name], torch.tensor([1.0, 2.0], device=DEVICE)
    with pytest.raises(StepwellError, match="has no gradient"):
        derivative(lambda x: add(x, x) + x, x)
    assert derivative(lambda x: add(x.detach(), x.detach()) * x, x).tolist() == [2, 4]
    whole = asm("cvt.rzi.s32.f32 $0, $1;", "=r,f", torch.int32)
    assert derivative(lambda x: whole(x) * x, x).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pack": 0}, "pack must be from 1"),
        ({"pack": 2}, r"1 output register\(s\), but pack=2 takes 2"),
        ({"constraints": "=f"}, r"0 input register\(s\), but pack=1 takes 1"),
        ({"constraints": "=h,f"}, r"\$0 has the constraint 'h', but an output of float32 .* 32-bit register"),
        ({"constraints": "f,=f"}, "all outputs first"),
        ({"constraints": "=f,n"}, "'n' is no constraint"),
        ({"constraints": "=f,1"}, "must name an output"),
        ({"constraints": "=r,f,f,f", "dtype": torch.uint8, "pack": 3}, "do not fill whole registers"),
        ({"asm_str": "mov.f32 $0, $2;"}, r"uses \$2"),
        ({"asm_str": "mov.f32 $0, $x;"}, "is no operand"),
        ({"asm_str": "mov.f32 %0, %1;"}, "never writes its output"),
        ({"asm_str": "neg.f32 $1, $1; mov.f32 $0, $1;"}, r"writes its input \$1"),
        ({"asm_str": ".reg .f32 %r<4>; mov.f32 $0, $1;"}, "belong to the kernel"),
        ({"asm_str": " "}, "not empty"),
        ({"asm_str": "mov.f32 $0, $1; // x → y"}, "holds '→'"),
        ({"asm_str": ".reg .f32 t; neg.f32 t, $1\n mov.f32 $0, t;"}, "';' or ',' missing"),
        ({"dtype": torch.complex64}, "no register holds a complex64"),
    ],
)
def test_a_faulty_signature_is_an_error_at_its_line(settings, message):
    settings = {"asm_str": "mov.f32 $0, $1;", "constraints": "=f,f", "dtype": torch.float32} | settings
    line = next_line()
    function = lambda x: stepwell.inline_asm_elementwise(x, **settings)  # noqa: E731
    for run in (function, lambda x: stepwell.compile(function, (x,))):
        with pytest.raises(StepwellError, match=message) as caught:
            run(torch.ones(4, device=DEVICE))
        assert caught.value.source == line


@pytest.mark.parametrize(
    ("inputs", "settings", "message"),
    [
        ((), {}, "one or more dense tensors"),
        ((torch.ones(2), 1.0), {}, "one or more dense tensors"),
        ((torch.ones(2), torch.ones(3)), {}, r"\[2\], \[3\] do not broadcast"),
        ((torch.ones(2), torch.ones(2, device="meta")), {}, "on one device"),
        ((torch.ones(2),) * 2, {"is_pure": False}, "is_pure=False"),
        ((torch.ones(2),) * 2, {"dtype": "float32"}, "must be a torch.dtype"),
        ((torch.ones(2),) * 2, {"pack": 2.0}, "pack a small int"),
    ],
)
def test_faulty_arguments(inputs, settings, message):
    with pytest.raises(StepwellError, match=message):
        add(*inputs, **settings)


@pytest.mark.parametrize(
    ("text", "arch", "message"),
    [
        ("cvt.rn.satfinite.e4m3x2.f32 $0, $1, $1;", 80, r"sm_80: .*requires \.target sm_89"),
        (".reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t, $1, $1; cvt.u16.u8 $0, t;", 90, r"sm_90: .*not supported"),
        ("frobnicate.f32 $0, $1;", 90, "frobnicate"),
        ("cvt.rn.f16.f32 $0, $1", 90, "syntax error"),
    ],
)
def test_the_assemblers_error_has_the_line_and_the_asm(text, arch, message, capfd):
    line = next_line()
    compiled = stepwell.compile(lambda x: asm(text, "=h,f", torch.int16)(x.exp()), (torch.ones(4),))
    with pytest.raises(StepwellError, match=message) as caught:
        compiled.build(arch)
    assert caught.value.source == line
    assert str(caught.value).partition("\nThe kernels were chosen for")[0].endswith(text)
    assert capfd.readouterr() == ("", "")


def test_an_unknown_instruction_is_an_error_at_its_line_when_run():
    line = next_line()
    function = lambda x: asm("frobnicate.f32 $0, $1;", "=f,f")(x)  # noqa: E731
    x = torch.ones(4, device=DEVICE)
    for run in (function, stepwell.compile(function, (x,))):
        with pytest.raises(StepwellError, match="frobnicate") as caught:
            run(x)
        assert caught.value.source == line
