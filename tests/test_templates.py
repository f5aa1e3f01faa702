"""Templates: a user's CuteDSL kernel, with hooks spliced in. Without a GPU, the reference runs interpreted hooks."""

import re
import runpy
from pathlib import Path

import pytest
import stepwell
import torch
from harness import DEVICE, check, on_device
from stepwell import StepwellError, compiler
from stepwell.dialects import kernel
from stepwell.dialects.text import parse_module, print_module
from stepwell.ir import templates
from stepwell.ir.dtypes import DType
from stepwell.ir.types import dtype_of
from stepwell.runtime.cutedsl import cutedsl_version
from stepwell.tools.cli import main
from torch.export import Dim

pytestmark = pytest.mark.skipif(cutedsl_version() is None, reason="needs the extra cutedsl")

EXAMPLE = Path(__file__).parents[1] / "examples/softmax_template.py"
softmax = runpy.run_path(str(EXAMPLE))["softmax"]

# Takes two vectors, and calls its hook on runs of elements as well as on single ones.
PAIRS = """
import cutlass
from cutlass import cute

@cute.kernel
def pairs(x, y, mixed, scaled, mix, run: cutlass.Constexpr, scale: cutlass.Constexpr):
    first = (cute.arch.block_idx()[0] * 32 + cute.arch.thread_idx()[0]) * run
    if first + run <= x.shape[0]:
        xs, ys = cute.make_rmem_tensor(run, x.element_type), cute.make_rmem_tensor(run, y.element_type)
        for at in cutlass.range_constexpr(run):
            xs[at], ys[at] = x[first + at], y[first + at]
        results = mix(xs.load(), ys.load(), 3)
        for at in cutlass.range_constexpr(run):
            mixed[first + at] = results[at]
            scaled[first + at] = results[at] * scale
    else:
        for at in range(first, x.shape[0]):
            mixed[at] = mix(x[at], y[at], 3)
            scaled[at] = mixed[at] * scale

@cute.jit
def launch(x, y, mixed, scaled, mix, stream, run: cutlass.Constexpr = 4, scale: cutlass.Constexpr = 1.0):
    blocks = (x.shape[0] + 32 * run - 1) // (32 * run)
    pairs(x, y, mixed, scaled, mix, run, scale).launch(grid=(blocks, 1, 1), block=(32, 1, 1), stream=stream)
"""


def define_pairs(folder, source=PAIRS, **changes):
    def reference(x, y, *, mix, run=4, scale=1.0):
        return mix(x, y, 3), mix(x, y, 3) * scale

    (folder / "pairs.py").write_text(source)
    arguments = {
        "hooks": {"mix": ([torch.float32, torch.int64, torch.int32], torch.float32)},
        "shape": lambda x, y, **_: [torch.empty_like(x, dtype=torch.float32)] * 2,
        "reference": reference,
    }
    return stepwell.Template(f"{folder / 'pairs.py'}:launch", **arguments | changes)


@pytest.fixture
def pairs(tmp_path):
    return define_pairs(tmp_path)


def plain(share, column):
    return share


def compiled_for(function, *inputs, **options):
    return stepwell.compile(function, tuple(on_device(inputs)), **options)


def line_of(text):
    """A pattern for the place of the line of this file that ends in a comment with this text."""
    lines = Path(__file__).read_text().splitlines()
    return rf"test_templates\.py:{next(at for at, line in enumerate(lines, 1) if line.endswith(f'# {text}'))}: "


def test_the_example_runs_and_verifies(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert main(["run", f"{EXAMPLE}:program", "--verify", "--strict"]) == 0
    printed = capsys.readouterr().out
    assert "matches eager" in printed and "verified" in printed


def test_hooks_share_a_captured_tensor_and_compute_16_bit_loads_in_f32():
    def program(x, table):
        def finish(share, column):
            return share * (table[column] * table[-1 - column] + 1)

        return softmax(x * 2, score=lambda value, row, column: value + table[row - column], finish=finish) + 1

    compiled = check(program, torch.randn(9, 70).half(), torch.randn(70).bfloat16(), kernels=3)
    (spliced,) = (each for each in compiled.report.kernels if each.strategy == "template")
    assert spliced.backend == "cutedsl"
    assert [name for name in spliced.signature if "captured" in name] == ["captured_ptr"]
    assert ".to(BFloat16)" not in spliced.source


def test_vectors_parameters_and_several_outputs(pairs):
    def program(x, y, table):
        return pairs(x, y, mix=lambda a, b, three: a * three + table[b, three], run=8, scale=0.5)

    check(program, torch.randn(301).bfloat16(), torch.randint(-5, 5, (301,)), torch.randn(5, 4), kernels=1)


def test_inputs_may_be_views_of_one_buffer(pairs):
    def program(x):
        return pairs(x[1:101], x[::2], mix=lambda a, b, _: a - b + x[b % 7])

    compiled = check(program, torch.randint(99, (200,), dtype=torch.int32), kernels=1)
    assert compiled.compiled.final.text.count("host.view") == 2


def test_sizes_may_vary_and_hooks_may_use_them():
    def program(x, table):
        length = x.shape[1]
        return softmax(
            x,
            score=lambda value, row, column: (value + table[length - 1 - column]) * length**-0.5,
            finish=lambda share, _: share * (1 / length),
        )

    columns = Dim("columns")
    also = [(torch.randn(rows, length), torch.randn(length)) for rows, length in ((2, 100), (0, 4))]
    sizes = {0: Dim("rows"), 1: columns}, {0: columns}
    check(program, torch.randn(5, 9), torch.randn(9), also=also, dynamic_shapes=sizes, kernels=1)


def test_hooks_may_be_constant_or_change_their_arguments():
    def finish(share, column):
        share *= torch.tensor(2.0, device=DEVICE)
        return share

    check(lambda x: softmax(x, score=lambda *_: 1.0, finish=finish), torch.randn(3, 5))


def test_a_bad_index_is_reported_at_its_line():
    def program(x, table):
        def score(value, row, column):
            return value + table[column]  # too short

        return softmax(x, score=score, finish=plain)

    inputs = on_device([torch.randn(4, 9), torch.randn(8)])
    for engine in ["gpu"] if DEVICE.type == "cuda" else ["prim", "kernel"]:
        compiled = stepwell.compile(program, tuple(inputs), engine=engine)
        with pytest.raises(StepwellError, match=line_of("too short") + ".*out of range"):
            compiled(*inputs)
            compiled.check()


@pytest.mark.parametrize(("side", "dtype"), [(2**15, DType.i32), (2**16, DType.i64)])
def test_gathers_take_64_bits_only_where_they_must(side, dtype):
    def program(x, table):
        return softmax(x, score=lambda value, row, column: table[row, column], finish=plain)

    sizes = None, {0: Dim("height", max=side), 1: Dim("width", max=side)}
    compiled = compiled_for(program, torch.randn(4, 9), torch.randn(5, 10), dynamic_shapes=sizes)
    module = parse_module(compiled.compiled.final.text)
    assert [dtype_of(op.offset) for op in module.walk() if isinstance(op, kernel.LoadOp)] == [dtype]


def test_the_source_changes_exactly_when_the_code_does(tmp_path):
    def source(template, factor=2.0, seed=0, **parameters):
        table = torch.full((4,), float(seed), device=DEVICE)

        def program(x):
            return template(x, x, mix=lambda a, b, three: a * factor + table[three], **parameters)

        return compiled_for(program, torch.randn(8)).report.kernels

    (tmp_path / "elsewhere").mkdir()
    template = define_pairs(tmp_path)
    first = source(template)
    assert source(template, seed=1) == first
    assert source(define_pairs(tmp_path / "elsewhere")) == first
    assert source(template, factor=3.0) != first
    assert source(template, run=2) != first
    assert source(define_pairs(tmp_path, PAIRS.replace("32", "64"))) != first
    assert source(template) == first


def test_templates_on_one_kernel_keep_their_own_references(tmp_path):
    def define(factor):
        return define_pairs(tmp_path, reference=lambda x, y, mix: (x * factor, x))

    first, second, x = define(2), define(3), torch.randn(8)
    compiled = stepwell.compile(lambda x: [each(x, x, mix=lambda a, *_: a)[0] for each in (first, second)], (x,))
    define(4)
    torch.testing.assert_close(compiled(x), [x * 2, x * 3])


def test_an_empty_input():
    check(lambda x: softmax(x, score=lambda value, *_: value, finish=plain), torch.randn(0, 5))


def test_a_compiled_call_has_no_gradient(pairs):
    def program(x, gate):
        return pairs(x, x, mix=lambda a, b, three: a * gate[three])[0]

    x, gate = torch.randn(8, device=DEVICE), torch.randn(4, device=DEVICE, requires_grad=True)
    with pytest.raises(StepwellError, match="has no gradient"):
        torch.compile(program, backend="stepwell")(x, gate)


def test_bisect_names_a_template_whose_hook_was_edited(tmp_path, capsys):
    assert main(["run", f"{EXAMPLE}:program", "--dump-ir", str(tmp_path)]) == 0
    (dump,) = tmp_path.glob("*-splice-hooks.mlir")
    dump.write_text(dump.read_text().replace("scalar.exp(", "scalar.sin("))
    assert main(["bisect", str(dump), "-o", str(tmp_path / "found")]) == 1
    assert re.search(r"kernel: +template_softmax", capsys.readouterr().out)


def test_equal_uses_share_a_kernel():
    def once(x):
        return softmax(x, score=lambda value, row, column: value * 2, finish=plain)

    assert len(compiled_for(lambda x: once(once(x)), torch.randn(4, 9)).report.kernels) == 1


def test_every_level_parses_back_and_continues():
    function, inputs = runpy.run_path(str(EXAMPLE))["program"]()
    texts = []
    program = compiler.read_program(function, inputs)
    texts.append(print_module(program.module))
    first = compiler.compile_program(
        program, compiler.Options(), after_pass=lambda _, ir: texts.append(print_module(ir))
    )
    for text in dict.fromkeys(texts):
        assert stepwell.compile(parse_module(text)).report.kernels == first.report.kernels


def test_the_source_has_no_name_of_the_program(pairs):
    def first(x, table):
        return pairs(x, x, mix=lambda a, b, three: a * table[b.long() % 4], scale=2.0)

    def second(y, weights):
        return pairs(*[y.sin() * 3] * 2, mix=lambda a, b, three: a * weights[b.long() % 4], scale=2.0)

    kernels = [stepwell.compile(each, (torch.randn(8), torch.randn(4))).report.kernels[-1] for each in (first, second)]
    assert kernels[0].source == kernels[1].source


def test_a_reference_that_reads_another_global_is_another_template(tmp_path):
    (tmp_path / "kernel.py").write_text("def launch(x, out, stream): pass")
    definition = f"Template('{tmp_path}/kernel.py:launch', shape=lambda x: x, reference=lambda x: x * SCALE)"
    double, _ = (eval(definition, {"Template": stepwell.Template, "SCALE": scale}) for scale in (2, 3))
    assert stepwell.compile(lambda x: double(x), (torch.ones(2),))(torch.ones(2)).tolist() == [2, 2]


def test_an_export_needs_its_template_to_be_defined(tmp_path, pairs, monkeypatch):
    class Model(torch.nn.Module):
        def forward(self, x):
            return pairs(x, x, mix=lambda a, b, three: a + three, scale=2.0)

    x = torch.randn(8, device=DEVICE)
    torch.export.save(torch.export.export(Model(), (x,)), tmp_path / "model.pt2")
    torch.testing.assert_close(stepwell.compile(tmp_path / "model.pt2")(x), Model()(x))
    monkeypatch.setattr(templates, "_DEFINED", {})
    with pytest.raises(StepwellError, match="the template launch is not defined"):
        stepwell.compile(tmp_path / "model.pt2")


def test_under_torch_compile():
    function, inputs = runpy.run_path(str(EXAMPLE))["program"]()
    inputs = on_device(inputs)
    torch.testing.assert_close(torch.compile(function, backend="stepwell", fullgraph=True)(*inputs), function(*inputs))


def bad_hooks(table):
    def stores(value, column):
        table[column] = value  # stores
        return value

    def counts(value, column):
        table[:1].add_(1)  # counts
        return value

    return {
        "stores": stores,
        "counts": counts,
        "sums": lambda value, column: value.cumsum(0) + 1,  # sums
        "lacks": lambda value, column: torch.special.zeta(value, 2) + 1,  # lacks
        "flips": lambda value, column: value.flip(0),  # flips
        "numbers": lambda value, column: value + torch.arange(len(value), device=DEVICE),
        "scales": lambda value, column: value * value.shape[-1] ** -0.5,  # scales
        "holds": lambda value, column: value / torch.tensor(len(value), device=DEVICE),
        "spreads": lambda value, column: table,
    }


BAD_HOOKS = {
    "stores": line_of("stores") + "a hook cannot store, as aten.index_put_",
    "counts": line_of("counts") + "a hook cannot store, as aten.add_",
    "sums": line_of("sums") + "aten.cumsum.default cannot be in a hook",
    "lacks": line_of("lacks") + "aten.special_zeta.* cannot be in a hook",
    "flips": line_of("flips") + "a hook sees one set of arguments at a time",
    "numbers": "a hook sees one set of arguments at a time",
    "scales": line_of("scales") + "a hook .* cannot read their length",
    "holds": "cannot read their length",
    "spreads": "the hook finish must give one number",
}


@pytest.mark.parametrize("name", BAD_HOOKS)
def test_what_a_hook_may_not_do(name):
    def program(x, table):
        return softmax(x, score=lambda value, *_: value, finish=bad_hooks(table)[name])

    with pytest.raises(StepwellError, match=BAD_HOOKS[name]):
        compiled_for(program, torch.randn(4, 9), torch.randn(9))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": "import my_helpers\n" + PAIRS}, r"pairs\.py:1: a template imports only CuteDSL"),
        ({"source": PAIRS.replace("def launch", "def start")}, "defines no function launch"),
        ({"source": "def launch(:"}, r"pairs\.py:1: "),
        ({"hooks": {"mix": torch.float32}}, "the hook mix needs dtypes"),
        ({"hooks": {"mix": ([torch.complex64], torch.float32)}}, "the hook mix needs dtypes"),
        ({"reference": None}, "must be functions"),
    ],
)
def test_bad_definitions(tmp_path, changes, message):
    with pytest.raises(StepwellError, match=message):
        define_pairs(tmp_path, **changes)


def test_bad_calls(tmp_path, pairs):
    x = torch.randn(8)
    with pytest.raises(StepwellError, match="needs a function for its hook mix"):
        pairs(x, x)
    with pytest.raises(StepwellError, match="scale is no hook"):
        pairs(x, x, mix=lambda a, *_: a, scale=x)
    with pytest.raises(StepwellError, match=r"gives the shapes \[\[4\]\], and not \[\[8\], \[8\]\]"):
        define_pairs(tmp_path, reference=lambda x, y, mix: x[:4])(x, x, mix=lambda a, *_: a)


def test_a_kernel_that_does_not_build_says_why(tmp_path):
    broken = define_pairs(tmp_path, PAIRS.replace("mix(x[at], y[at], 3)", "mix(x[at])"))
    compiled = compiled_for(lambda x: broken(x, x, mix=lambda a, *_: a), torch.randn(8))
    with pytest.raises(StepwellError, match=r"pairs\.py:18: CuteDSL cannot build .*takes 3 values, not 1"):
        compiled.build(90)
