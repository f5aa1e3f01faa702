"""Compiling and calling a program: its options, its guards and its generated host code. None of it needs a GPU."""

import dataclasses
import warnings

import pytest
import stepwell
import torch
from harness import Counter
from stepwell import StepwellError
from stepwell.dialects import host
from stepwell.dialects.program import kernels_of, launches_of
from stepwell.dialects.text import new_module, parse_module, print_module
from stepwell.ir.dtypes import DType
from stepwell.ir.errors import LayoutError
from stepwell.ir.types import dtype_of, tensor_type
from stepwell.runtime.interpreter import interpret
from torch.export import Dim
from torch.testing import assert_close
from xdsl.dialects import func
from xdsl.ir import Block, Region

pytestmark = pytest.mark.usefixtures("private_cache")
CPU = torch.device("cpu")


def scaled_scan(x, y):
    return (x * y).cumsum(-1)


# Guards


@pytest.fixture(scope="module")
def guarded():
    def program(x, extra, factor, *, bias):
        return x * extra["pair"][0] * factor + extra["pair"][1].sum() + bias

    rows = Dim("rows", min=2, max=64)
    args = torch.ones(4, 3), {"pair": [torch.ones(4, 3), torch.ones(8)]}, 2
    module = type("Program", (torch.nn.Module,), {"forward": staticmethod(program)})()
    shapes = {"x": {0: rows}, "extra": {"pair": [{0: rows}, {0: 2 * rows}]}, "factor": None, "bias": None}
    exported = torch.export.export(module, args, {"bias": torch.ones(3)}, dynamic_shapes=shapes)
    return program, stepwell.compile(exported)


def guarded_call(rows=5, **changes):
    parts = {"x": torch.randn(rows, 3), "first": torch.randn(rows, 3), "second": torch.randn(2 * rows)}
    parts |= {"factor": 2, "kwargs": {"bias": torch.randn(3)}} | changes
    extra = parts.get("extra", {"pair": [parts["first"], parts["second"]]})
    return (parts["x"], extra, parts["factor"]), parts["kwargs"]


def test_inputs_that_fit_pass(guarded):
    program, compiled = guarded
    args, kwargs = guarded_call(rows=7)
    assert_close(compiled(*args, **kwargs), program(*args, **kwargs))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": 3}, r"input 0 \(x\): expected a tensor, got int"),
        ({"x": torch.ones(5, 3).half()}, "expected dtype torch.float32, got torch.float16"),
        ({"x": torch.ones(5)}, r"expected a shape of 2 dimensions, got \[5\]"),
        ({"x": torch.ones(5, 4)}, r"expected shape \[s\d+, 3\] = \[5, 3\], got \[5, 4\]"),
        ({"x": torch.ones(5, 3).to_sparse()}, "expected a dense tensor"),
        ({"x": torch.ones(5, 3, device="meta")}, "is on cpu, but input 0 .* is on meta"),
        ({"rows": 65}, r"dimension 0 of input 0 \(x\) must be at most 64, but is 65"),
        ({"first": torch.ones(6, 3)}, r"input 1\['pair'\]\[0\]: expected shape .* got \[6, 3\]"),
        ({"second": torch.ones(11)}, r"\[10\], got \[11\]"),
        ({"extra": {"other": 1}}, r"expected the keys \['pair'\], in that order, got \['other'\]"),
        ({"extra": {"pair": [1]}}, "expected 2 items, got 1"),
        ({"extra": None}, "expected a dict .* got None"),
        ({"factor": 3}, "traced for the constant 2, got 3"),
        ({"factor": 2.0}, "traced for the constant 2, got 2.0"),
        ({"kwargs": {}}, r"expected the named inputs \['bias'\], got \[\]"),
    ],
)
def test_inputs_that_do_not_fit_are_named(guarded, changes, message):
    args, kwargs = guarded_call(**changes)
    with pytest.raises(StepwellError, match=message):
        guarded[1](*args, **kwargs)


def test_a_wrong_count_of_inputs_is_named(guarded):
    with pytest.raises(StepwellError, match="expected 3 positional inputs, and bias by name; got 1"):
        guarded[1](torch.ones(5, 3))


def test_a_size_is_solved_for_and_checked_for_divisibility():
    compiled = stepwell.compile(
        parse_module("""
        host.symbol(s0, multiple_of=4, hint=8)
        host.signature(inputs=((#0,), {}), outputs=(#0, s0 * s0, "text", none))
        func.func @main(%x: !prim.tensor<[2 * s0 + 1], f32>) -> !prim.tensor<[2 * s0 + 1], f32> {
          func.return %x : !prim.tensor<[2 * s0 + 1], f32>
        }""")
    )
    assert compiled(torch.ones(17))[1:] == (64, "text", None)
    with pytest.raises(StepwellError, match="must be a multiple of 4, but is 6"):
        compiled(torch.ones(13))
    with pytest.raises(StepwellError, match=r"= \[17\], got \[18\]"):
        compiled(torch.ones(18))


def test_a_dataclass_is_unpacked_and_rebuilt():
    @dataclasses.dataclass
    class Pair:
        left: torch.Tensor
        right: torch.Tensor

    torch.export.register_dataclass(Pair, serialized_type_name="test_runtime.Pair")
    pair = Pair(torch.randn(3), torch.randn(3))
    result = stepwell.compile(lambda pair: Pair(pair.right + 1, pair.left * 2), (pair,))(pair)
    assert_close((result.left, result.right), (pair.right + 1, pair.left * 2))


def test_names_and_strings_of_a_program_stay_data():
    text = "\"'\n{x}\\ #"
    escaped = "".join(f"\\{ord(letter):02X}" for letter in text)
    names = ("torch", "device", "lambda", "s0", "arranged", "min")
    tensor = "!prim.tensor<[s0], f32>"
    module = parse_module(f"""
        host.symbol(s0, hint=8)
        host.signature(inputs=((#0, #1, #2, #3, #4), {{"{escaped}": #5}}), outputs={{"{escaped}": #0}})
        func.func @main({", ".join(f"%{name}: {tensor}" for name in names)}) -> {tensor} {{
          host.guard(lt(min(s0, 9), 4), message="{escaped}") loc("{escaped}":1:1)
          func.return %s0 : {tensor}
        }}""")
    compiled = stepwell.compile(module)
    inputs = list(torch.randn(6, 3))
    assert_close(compiled(*inputs[:5], **{text: inputs[5]})[text], inputs[3])
    with pytest.raises(StepwellError) as error:
        compiled.host.main(CPU, {}, [], *torch.randn(6, 4), 4)
    assert str(error.value) == f"{text}:1: {text}"


# Layouts and weights


@pytest.mark.parametrize("engine", ["prim", "kernel"])
def test_other_strides_are_copied_and_results_have_no_history(engine):
    compiled = stepwell.compile(scaled_scan, (torch.ones(3, 5), torch.ones(3, 5)), engine=engine)
    x, y = torch.randn(5, 3, requires_grad=True).t(), torch.randn(5).expand(3, 5)
    result = compiled(x, y)
    assert_close(result, scaled_scan(x, y))
    assert not result.requires_grad


def test_a_call_is_checked_unless_it_is_like_the_last():
    x = torch.randn(4, 4)
    compiled = stepwell.compile(lambda x: (x @ x, x + 1), (x,))
    for other in (x.t(), x._neg_view(), x.clone().requires_grad_(), torch.nn.Parameter(x), x + 1):
        for given in (x, x, other, other):
            results = compiled(given)
            assert_close(results, (given @ given, given + 1))
            assert not any(result.requires_grad for result in results)
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled(x)[0].dtype == torch.float32
    for wrong in ([x.half()], [x[:2]], [x.to_sparse()], [x.to("meta")], [3], [], [x, x]):
        compiled(x)
        with pytest.raises(StepwellError):
            compiled(*wrong)


def add_twice(x, y):
    x.add_(1)
    return x + y


def test_overlapping_or_strided_mutated_inputs_run_eagerly_with_one_warning():
    compiled = stepwell.compile(add_twice, (torch.ones(4), torch.ones(4)))
    memory, expected, apart = torch.arange(8.0), torch.arange(8.0), torch.ones(2, 4)
    for _ in range(3):
        compiled(*apart)
    with pytest.warns(UserWarning, match="shares memory with input 1"):
        assert_close(compiled(memory[:4], memory[2:6]), add_twice(expected[:4], expected[2:6]))
    with warnings.catch_warnings(action="error"):
        assert_close(compiled(memory[::2], torch.ones(4)), add_twice(expected[::2], torch.ones(4)))
    assert_close(memory, expected)


def test_lowered_text_has_no_eager_program_to_fall_back_on():
    module = stepwell.run_passes(stepwell.import_program(add_twice, (torch.ones(4), torch.ones(4))), "decompose")
    compiled, memory = stepwell.compile(module), torch.zeros(8)
    with pytest.raises(LayoutError, match=r"strides \[1\], got \[2\]"):
        compiled(memory[::2], torch.ones(4))
    assert_close(compiled(memory[:4], memory[4:]), torch.ones(4))


def test_weights_are_live():
    model, x = Counter(), torch.ones(4)
    compiled = stepwell.compile(model, (x,))
    compiled(x)
    assert_close(model.total, x)
    model.scale.data = torch.ones(8)[::2]
    assert_close(compiled(x), {"sums": torch.tensor([2.0, 4, 6, 8]), "count": 4})
    model.scale.data = model.scale.data.half()
    with pytest.raises(StepwellError, match=r"weight 'scale': expected dtype torch\.float32"):
        compiled(x)


def test_a_weight_may_get_other_strides_at_the_same_address():
    model, x = torch.nn.Linear(4, 4).requires_grad_(False), torch.randn(2, 4)
    compiled = stepwell.compile(model, (x,))
    compiled(x)
    model.weight.data = model.weight.data.t()
    assert_close(compiled(x), model(x))


def test_the_callers_autocast_does_not_reach_the_program():
    x = torch.randn(8, 8)
    compiled = stepwell.compile(lambda x: x @ x, (x,))
    with torch.autocast("cpu", torch.bfloat16):
        result = compiled(x)
    assert_close(result, x @ x)


# Options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cuda"}, "unknown backend 'cuda'"),
        ({"engine": "fast"}, "unknown engine"),
        ({"numerics": None}, "unknown numerics"),
        ({"pipeline": "fuze"}, "did you mean 'fuse'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(StepwellError, match=message):
        stepwell.compile(torch.neg, (torch.ones(2),), **options)


def test_fallbacks_are_reported_or_refused():
    def program(x):
        return torch.linalg.matrix_exp(x @ x) + 1

    assert stepwell.compile(program, (torch.eye(3),)).report.fallbacks == ["aten.linalg_matrix_exp.default"]
    with pytest.raises(StepwellError, match=r"test_runtime\.py:\d+: aten\.linalg_matrix_exp\.default has no lowering"):
        stepwell.compile(program, (torch.eye(3),), strict=True)


def test_engine_for_names_the_level_that_runs():
    inputs = torch.randn(2, 9), torch.randn(2, 9)
    compiled = stepwell.compile(scaled_scan, inputs, backend="cutedsl")
    assert (compiled.engine_for("cpu"), compiled.engine_for("cuda")) == ("prim", "gpu")
    assert "CuteDSL" in str(compiled.report.remarks)
    continued = stepwell.compile(parse_module(compiled.compiled.final.text))
    assert continued.engine_for("cpu") == "kernel"
    assert continued.report.kernels == compiled.report.kernels
    assert_close(continued(*inputs), scaled_scan(*inputs))
    with pytest.raises(StepwellError, match="needs CUDA tensors"):
        stepwell.compile(scaled_scan, inputs, engine="gpu")(*inputs)


def test_compiling_leaves_the_callers_module_alone():
    module = stepwell.import_program(scaled_scan, (torch.ones(3), torch.ones(3)))
    before = print_module(module)
    assert len(stepwell.compile(module, pipeline="decompose").report.kernels) == 1
    assert print_module(module) == before


# The generated `main`, with the interpreter in place of each launch


def interpreted_launcher(kernel, launch):
    def run(blocks, buffers, sizes=()):
        flat = [b.as_strided([b.untyped_storage().nbytes() // b.itemsize - b.storage_offset()], [1]) for b in buffers]
        block = Block(arg_types=[tensor_type(b.shape, dtype_of(value)) for b, value in zip(flat, launch.buffers)])
        settings = {"kernel": launch.kernel, "outputs": launch.outputs, "sizes": list(sizes), "grid": blocks}
        block.add_ops([host.LaunchOp.make(block.args, **settings), func.ReturnOp()])
        interpret(new_module([kernel.clone(), func.FuncOp("main", (block.arg_types, []), Region(block))]), flat, CPU)

    return run


def run_main(compiled, *args):
    module, code = compiled.compiled.final.module, compiled.host
    kernels = {
        name: interpreted_launcher(kernels_of(module)[name], ops[0]) for name, ops in launches_of(module).items()
    }
    flags = [torch.zeros(1, dtype=torch.int32) for _ in code.FAULTS]
    device, inputs, sizes = code.check_inputs(args, {}, CPU)
    arguments = compiled.weights.on(device) + code.arrange_inputs(*inputs, *sizes)
    return code.nest_outputs(device, code.main(device, kernels, flags, *arguments, *sizes), *sizes)


def data_dependent(x):
    kept = x[x > 0]
    return (kept * 2).cumsum(0), kept.shape[0] + 1


def branches(x):
    return torch.cond(x.sum() > 0, lambda x: x.cumsum(1) + 1, lambda x: x * 2, (x,))


def updates_without_lowering(x):
    y = x * 2
    y.diagonal().erfinv_()
    x.renorm_(2, 0, 0.5)
    return y


@pytest.mark.parametrize(
    "program",
    [
        lambda x: (x.t()[1:], (x @ x.t()).relu().cumsum(0), x.new_ones(2, device="cpu")),
        lambda x: x[1:, ::2].mul_(2).sum(),
        lambda x: torch.fft.rfft(x).mul(2j).abs() + x.shape[0],
        data_dependent,
        branches,
        updates_without_lowering,
    ],
)
def test_main_matches_eager(program):
    compiled = stepwell.compile(program, (torch.randn(5, 6),), dynamic_shapes=({0: Dim.AUTO},))
    x = torch.rand(7, 6, generator=torch.Generator().manual_seed(0)) * 0.6 - 0.2
    expected_x = x.clone()
    assert_close(run_main(compiled, x), program(expected_x), check_stride=True)
    assert_close(x, expected_x)


def test_main_writes_to_an_expanded_input():
    memory = torch.arange(4.0)
    compiled = stepwell.compile(lambda x: x[0].add_(1).sum(), (torch.zeros(4).expand(3, 4),))
    assert run_main(compiled, memory.expand(3, 4)) == 10
    assert memory.tolist() == [1, 2, 3, 4]


@torch.library.custom_op("runtime_tests::mistraced", mutates_args=[])
def mistraced(x: torch.Tensor) -> torch.Tensor:
    return x / 2


mistraced.register_fake(lambda x: torch.empty_like(x))


def test_a_result_of_another_dtype_than_was_traced_is_refused():
    x = torch.arange(4)
    compiled = stepwell.compile(lambda x: mistraced(x) + 1, (x,))
    for run in (compiled, lambda x: run_main(compiled, x)):
        with pytest.raises(StepwellError, match=r"test_runtime.py:\d+: .*int64, but PyTorch gave one of torch.float32"):
            run(x)


def test_a_result_under_autocast_keeps_its_traced_dtype_on_any_device():
    def program(x):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.linalg.matrix_power(x, 2)  # a fallback, which keeps its region

    x = torch.eye(2)
    module = stepwell.import_program(program, (x,))
    (autocast,) = (op for op in module.walk() if getattr(op, "is_autocast", False))
    autocast.args = [autocast.args[0], DType.f16, *autocast.args[2:]]  # as if this device chose otherwise
    compiled = stepwell.compile(module)
    assert_close([compiled(x), run_main(compiled, x)], [x.bfloat16()] * 2)


def test_an_output_may_be_a_size_that_no_tensor_has():
    compiled, x = (
        stepwell.compile(lambda x: (-x, x.nonzero().shape[0] * 2), (torch.ones(3),)),
        torch.tensor([1.0, 0, 2]),
    )
    assert compiled(x)[1] == run_main(compiled, x)[1] == 4
