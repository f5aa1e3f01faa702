"""Programs in every form become `aten` IR that verifies, and that parses back from its own text."""

import collections
import dataclasses
import functools
import inspect
import re
import subprocess
import sys
import zipfile

import pytest
import torch
from stepwell import StepwellError
from stepwell.dialects import host
from stepwell.dialects.aten import AtenCallOp
from stepwell.dialects.program import main_of, signature_of, top_level
from stepwell.dialects.text import parse_module, print_module, verify
from stepwell.ir.literals import Ref
from stepwell.ir.op import source_of
from stepwell.ir.symbolic import symbol, to_text
from stepwell.lowering.importer import read_module, read_program
from stepwell.runtime.interpreter import interpret
from stepwell.tensor_files import save_tensors
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils import _pytree as pytree


def read(*args, **kwargs):
    program = read_program(*args, **kwargs)
    verify(program.module)
    text = print_module(program.module)
    assert print_module(parse_module(text)) == text
    return program


def text_of(program):
    return re.sub(r" loc\(.*\)", "", print_module(program.module))


def callees(program):
    return [op.callee for op in program.module.walk() if isinstance(op, AtenCallOp)]


def guards(program):
    return [to_text(op.condition) for op in program.module.walk() if isinstance(op, host.GuardOp)]


def run(program, *inputs):
    return interpret(program.module, [*program.weights.values(), *inputs], torch.device("cpu"))


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(function, *inputs, dynamic=None):
    return torch.export.export(Wrapper(function), inputs, dynamic_shapes=dynamic and (dynamic,))


def saved(exported, folder):
    torch.export.save(exported, folder / "program.pt2")
    return folder / "program.pt2"


def python(script, *arguments, cwd):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 3, bias=False)
        self.tied = torch.nn.Linear(3, 3, bias=False)
        self.tied.weight = self.linear.weight
        self.unused = torch.nn.Parameter(torch.ones(1))
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.offset = torch.arange(3.0)

    def forward(self, x):
        self.calls.add_(1)
        x.mul_(2)
        return self.tied(self.linear(x)) + self.offset


@torch.library.custom_op("importer_test::bump", mutates_args=("x",))
def bump(x: torch.Tensor, step: float) -> None:
    x.add_(step)


Pair = collections.namedtuple("Pair", "low high")


def test_a_function_keeps_its_names_lines_and_eager_strides():
    def transposed_sum(rows, scale=2):
        return torch.add(rows.t(), 1, alpha=scale)

    program = read(transposed_sum, torch.randn(2, 3))
    assert "@main(%rows: !prim.tensor<[2, 3], f32>)" in text_of(program)
    assert "@aten.add.Tensor(%t, 1, alpha=2) : !prim.tensor<[3, 2], f32, strides=[1, 3]>" in text_of(program)
    line = inspect.getsourcelines(transposed_sum)[1] + 1
    assert source_of(main_of(program.module).body.block.first_op) == f"{__file__}:{line}"


def test_weights_come_first_and_are_the_modules_own():
    model = Stateful()
    program = read(model, [torch.randn(2, 3)])
    assert {id(weight) for weight in program.weights.values()} == set(
        map(id, (model.tied.weight, model.calls, model.offset))
    )
    assert signature_of(program.module).weights == list(program.weights)
    assert signature_of(program.module).inputs == ((Ref(3),), {})
    assert callees(program)[:2] == ["aten.add_.Tensor", "aten.mul_.Tensor"]
    assert model.calls == 0


def test_a_functional_export_writes_its_mutations_back():
    model, x = Stateful(), torch.randn(2, 3)
    program = read(torch.export.export(model, (x.clone(),)).run_decompositions())
    assert callees(program)[-2:] == ["aten.copy_.default"] * 2
    given = x.clone()
    (result,) = run(program, given)
    assert program.weights["calls"] == 1
    torch.testing.assert_close((result, given), (model(x), x))


def test_nested_inputs_and_outputs():
    def nested(items, *, mode):
        return {"pair": Pair(items["a"].min(), items["b"][0] + 1), "rest": [None, 3, mode]}

    program = read(nested, {"items": {"a": torch.ones(2), "b": [torch.ones(3), 1.5]}, "mode": "fast"})
    signature = signature_of(program.module)
    assert signature.inputs == ((), {"items": {"a": Ref(0), "b": [Ref(1), 1.5]}, "mode": "fast"})
    assert signature.outputs == {"pair": (Ref(0), Ref(1)), "rest": [None, 3, "fast"]}
    assert program.rebuild_outputs({"pair": (1, 2), "rest": [None, 3, "fast"]})["pair"].high == 2


def test_one_example_given_twice_still_makes_two_inputs():
    x = torch.ones(2)
    assert run(read(lambda a, b: a - b, (x, x)), x * 3, x)[0].tolist() == [2, 2]


@pytest.mark.parametrize(
    "function",
    [torch.relu, functools.partial(torch.cumsum, dim=0), torch.nn.Linear(3, 2).forward, torch.no_grad()(lambda x: -x)],
    ids=["builtin", "partial", "method", "decorated"],
)
def test_any_callable(function):
    x = torch.randn(5, 3)
    torch.testing.assert_close(run(read(function, torch.randn(4, 3), ({0: Dim.DYNAMIC},)), x)[0], function(x))


def test_constants_of_every_kind():
    def constants(x):
        filled = torch.full((2,), 1j, device="cpu", layout=torch.strided, dtype=torch.complex64)
        return filled, x.contiguous(memory_format=torch.channels_last).half().clamp(max=float("inf"))

    text = text_of(read(constants, torch.ones(1, 2, 3, 4)))
    for piece in ("complex((0.0, 1.0))", "dtype=c64", 'layout("strided")', "device=device", '("channels_last")', "inf"):
        assert piece in text
    assert "_assert_tensor_metadata" not in text


@pytest.mark.parametrize("on_disk", [False, True])
def test_sizes_are_expressions_and_emit_no_ops(on_disk, tmp_path):
    def flat(x, y):
        return torch.cat([x, y]).reshape(x.shape[0] * 3 * x.shape[1] + x.shape[1]), x.shape[0] // 2

    rows, columns = Dim("rows", min=4, max=64), Dim("columns", min=2)
    dynamic = ({0: 2 * rows + 1, 1: columns}, {0: rows, 1: columns})
    exported = export(lambda y, x: flat(x, y), torch.ones(17, 5), torch.ones(8, 5), dynamic=dynamic)
    program = read(saved(exported, tmp_path) if on_disk else exported)
    assert callees(program) == ["aten.cat.default", "aten.reshape.default"]
    declared = {op.hint: op for op in top_level(program.module, host.SymbolOp)}
    assert sorted(declared) == [5, 8] and (declared[8].low, declared[8].high) == (4, 64)
    assert main_of(program.module).body.block.args[0].type.shape == (2 * declared[8].symbol + 1, declared[5].symbol)
    assert "strides" not in text_of(program)
    assert to_text(signature_of(program.module).outputs[1]) == f"floordiv({declared[8].symbol}, 2)"


@pytest.mark.parametrize("on_disk", [False, True])
def test_sizes_that_depend_on_data(on_disk, tmp_path):
    def dependent(x, n):
        count = n.item()
        torch._check(count >= 3)
        return x[x > 0].unsqueeze(0) * x.sum().item(), torch.zeros(count + 1)

    exported = export(dependent, torch.randn(6), torch.tensor(4))
    program = read(saved(exported, tmp_path) if on_disk else exported)
    assert "number<u0>" in text_of(program)
    assert "ge(u0, 3)" in guards(program)
    x = torch.randn(6)
    torch.testing.assert_close(tuple(run(program, x, torch.tensor(7))), dependent(x, torch.tensor(7)))
    with pytest.raises(StepwellError):
        run(program, x, torch.tensor(2))


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("count", [lambda x: x.nonzero().shape[0], lambda x: x.sum().item()], ids=["shape", "item"])
def test_a_checked_size_is_still_checked(count, on_disk, tmp_path):
    def exactly_two(x):
        found = count(x)
        torch._check(found == 2)
        return torch.ones(found)

    exported = export(exactly_two, torch.tensor([1, 0, 1]))
    program = read(saved(exported, tmp_path) if on_disk else exported)
    assert run(program, torch.tensor([0, 1, 1]))[0].shape == (2,)
    with pytest.raises(StepwellError):
        run(program, torch.tensor([1, 1, 1]))


def test_a_size_that_we_cannot_write_gets_a_symbol():
    def stretched(x):
        return torch.ones(torch.sym_int(x.shape[0] * 1.5), 2).t() * x.shape[0] ** -0.5

    program = read(stretched, torch.ones(8), ({0: Dim.AUTO},))
    assert "!prim.tensor<[2, u0], f32, strides=[1, 2]>" in text_of(program)
    torch.testing.assert_close(run(program, torch.ones(11))[0], stretched(torch.ones(11)))


def test_an_example_with_gaps_and_dynamic_sizes_is_taken_as_dense():
    program = read(lambda x: x[:, 1:].t(), torch.ones(6, 10)[:, :5], ({0: Dim.AUTO, 1: Dim.AUTO},))
    assert "(%x: !prim.tensor<[s0, s1], f32>) -> !prim.tensor<[s1 - 1, s0], f32, strides=[1, s1]>" in text_of(program)


def test_an_integer_input():
    program = read(lambda x, n: x.repeat(n), (torch.ones(2), 3), (None, Dim.DYNAMIC))
    assert "%n: !prim.number<s0>" in text_of(program)
    assert run(program, torch.ones(2), 5)[0].shape == (10,)


def branching(x, rest):
    return x + 1 if x.shape[0] % 4 == 0 and x.shape[0] > rest["y"].shape[0] else x


@pytest.mark.parametrize("form", ["function", "starred", "strict", "file", "keywords"])
def test_what_tracing_assumed_is_guarded(form, tmp_path):
    inputs, dynamic = (torch.ones(8), {"y": torch.ones(5)}), ({0: Dim.AUTO}, {"y": {0: Dim.AUTO}})
    if form == "function":
        program = read(branching, inputs, dynamic)
    elif form == "keywords":
        program = read(branching, dict(zip(("x", "rest"), inputs)), dict(zip(("x", "rest"), dynamic)))
    else:
        exported = torch.export.export(Wrapper(branching), inputs, dynamic_shapes=(dynamic,), strict=form == "strict")
        program = read(saved(exported, tmp_path) if form == "file" else exported)
    assert guards(program) == ["eq(mod(s0, 4), 0)", "gt(s0, s1)"]
    assert top_level(program.module, host.SymbolOp)[0].multiple_of == 4


def test_a_guard_on_floats_is_computed():
    program = read(lambda x: x + 1 if x.shape[0] / 3 > 2.5 else x, torch.ones(9), ({0: Dim.AUTO},))
    assert run(program, torch.ones(8))[0].sum() == 16
    with pytest.raises((StepwellError, RuntimeError), match="traced assuming"):
        run(program, torch.ones(7))


def test_guard_text_is_never_run():
    exported = export(torch.neg, torch.ones(2))
    exported._guards_code = ["print('hello') is None"]
    with pytest.raises(StepwellError, match="cannot be checked"):
        read(exported)


@pytest.mark.parametrize(
    ("function", "expected"),
    [(lambda x: x[:2], ["ge(s0, 2)"]), (lambda x: x[-1], ["ge(s0, 1)"]), (lambda x: x.squeeze(), ["ne(s0, 1)"])],
)
def test_tracing_takes_a_size_to_be_at_least_two(function, expected):
    assert set(expected) <= set(guards(read(function, torch.ones(5), ({0: Dim("n")},))))


def no_grad(x):
    with torch.no_grad():
        return x.sin()


def autocast(x):
    with torch.autocast("cpu"):
        return x @ x.t()


def cond(x):
    return torch.cond(x.sum() > 0, lambda y: y * torch.tensor([1.0, 2, 3]), lambda y: y - x.shape[0], (x,))


def cond_on_size(x):
    return torch.cond(x.shape[0] > 4, lambda y: y[y > 0], lambda y: y[y < 0], (x,))


def while_loop(x):
    return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), (0, x))[1]


def associative_scan(x):
    return associative_scan_op(lambda a, b: [a + b], [x], ())[0]


def running_sum(x):
    return scan(lambda carry, row: (carry + row, carry * row), torch.zeros(3), x)[1]


def mapped(x):
    return map_rows(lambda row: row.cos(), x)


@pytest.mark.parametrize(
    ("function", "callee"),
    [
        (no_grad, "aten.sin.default"),
        (autocast, "higher_order.wrap_with_autocast"),
        (cond, "higher_order.cond"),
        (cond_on_size, "higher_order.cond"),
        (while_loop, "higher_order.while_loop"),
        (associative_scan, "higher_order.associative_scan"),
        (running_sum, "higher_order.scan"),
        (mapped, "higher_order.map_impl"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_higher_order_ops(function, callee, tmp_path):
    exported = export(function, torch.randn(4, 3), dynamic=({0: Dim.AUTO},))
    x = torch.randn(6, 3).abs()
    expected = x.cumsum(0) if function is associative_scan else exported.module()(x)
    can_be_saved = function not in (cond, while_loop)  # torch cannot write their constants
    for program in map(read, [exported, saved(exported, tmp_path)] if can_be_saved else [exported]):
        assert callee in callees(program) and "grad_enabled" not in text_of(program)
        torch.testing.assert_close(run(program, x)[0], expected)


def test_flex_attention():
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 128, 128, device="cpu")
    bias = torch.randn(128)

    def attend(q):
        return flex_attention(q, q, q, lambda score, b, h, i, j: score + bias[j], block_mask=mask)

    (call,) = [
        op for op in read(attend, torch.randn(1, 2, 128, 16)).module.walk() if "flex" in getattr(op, "callee", "")
    ]
    assert ["bare" in region.block.last_op.attributes for region in call.regions] == [True, True]
    assert [op.callee for op in call.regions[0].block.ops if op.results] == ["aten.index.Tensor", "aten.add.Tensor"]


def test_custom_ops_and_effects():
    def noisy(x):
        y = x.clone()
        bump(y, 2.0)
        torch.ops.aten._print("bumped")
        return y

    exported = export(noisy, torch.ones(2))
    assert "importer_test.bump.default" in callees(read(exported))
    functional = read(exported.run_decompositions())
    assert 'operator("importer_test.bump.default")' in text_of(functional)
    assert "aten._print.default" in callees(functional) and "with_effects" not in text_of(functional)
    assert run(functional, torch.ones(2))[0].tolist() == [3, 3]


def test_fx_graphs():
    table = torch.arange(3.0)
    graph = make_fx(lambda x: {"y": (x + table).max(0)[0]})(torch.ones(2, 3))
    assert run(read(graph), torch.ones(2, 3))[0].tolist() == [1, 2, 3]
    assert signature_of(read(graph).module).outputs == {"y": Ref(0)}
    assert "[5, 3]" in text_of(read(graph, torch.ones(5, 3)))

    symbolic = make_fx(lambda x: x + 1 if x.shape[0] % 2 else x, tracing_mode="symbolic")(torch.ones(3))
    assert guards(read(symbolic)) == ["ne(mod(s0, 2), 0)"]
    assert list(read(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)).module()).weights) == [
        "weight",
        "bias",
    ]

    untyped = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.ReLU()))
    assert callees(read(untyped, torch.ones(2))) == ["aten.relu.default"]
    with pytest.raises(StepwellError, match="example inputs are needed"):
        read(untyped)


def test_a_program_traced_on_a_gpu_names_only_other_devices():
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(2, device="cuda")
    graph = torch.fx.Graph()
    source = graph.placeholder("x")
    moved = graph.call_function(torch.ops.aten._to_copy.default, (source,), {"device": torch.device("cpu")})
    source.meta["val"], moved.meta["val"] = x, torch.empty(2)
    graph.output(moved)
    program = read(torch.fx.GraphModule({}, graph))
    assert signature_of(program.module).device == "cuda"
    assert '(%x, device=device("cpu")) : !prim.tensor<[2], f32, device="cpu">' in text_of(program)


@dataclasses.dataclass
class Batch:
    tokens: torch.Tensor
    extra: torch.Tensor | None = None


def test_unknown_containers_load_as_plain_ones(tmp_path):
    torch.export.register_dataclass(Batch, serialized_type_name="importer_test.Batch")
    pytree._register_namedtuple(Pair, serialized_type_name="importer_test.Pair")
    exported = export(lambda batch: (Batch(batch.tokens + 1), Pair(-batch.tokens, 2)), Batch(torch.ones(2)))
    script = """if True:
        import sys
        from torch.utils._pytree import SUPPORTED_SERIALIZED_TYPES as known
        from stepwell.dialects.program import signature_of
        from stepwell.ir.literals import format_literal
        from stepwell.lowering.importer import read_program
        signature = signature_of(read_program(sys.argv[1]).module)
        print(format_literal([signature.inputs, signature.outputs]), "importer_test" in str(known))
    """
    printed = python(script, str(saved(exported, tmp_path)), cwd=tmp_path)
    assert printed == '[(({"tokens": #0},), {}), ({"tokens": #0}, (#1, 2))] False'


def test_bad_files(tmp_path, capfd):
    good = saved(torch.export.export(torch.nn.Linear(64, 64), (torch.ones(64),)), tmp_path)
    data = good.read_bytes()
    with zipfile.ZipFile(good) as archive, zipfile.ZipFile(tmp_path / "graph.pt2", "w") as edited:
        weight = archive.read(next(name for name in archive.namelist() if name.endswith("weight_0")))
        for name in archive.namelist():
            edited.writestr(name, archive.read(name).replace(b"aten.linear", b"absent.linear"))
    torch.save({}, tmp_path / "checkpoint.pt2")
    contents = {"empty.pt2": b"", "cut.pt2": data[:-200], "flipped.pt2": data.replace(weight, weight[::-1])}
    for name, content in (contents | {"notes.txt": b"", "binary.mlir": b"\n\xff\xfe"}).items():
        (tmp_path / name).write_bytes(content)
    causes = {
        "missing.pt2": "no such file",
        "empty.pt2": "not a .pt2",
        "cut.pt2": "cut short",
        "flipped.pt2": "checksum",
        "checkpoint.pt2": "not written by torch.export.save",
        "graph.pt2": "absent.linear.default, which is not registered",
        "notes.txt": "expected a .pt2 or .mlir",
        "binary.mlir": ":2: this is not UTF-8",
        "": "folder",
    }
    for name, cause in causes.items():
        with pytest.raises(StepwellError, match=cause) as caught:
            read_program(tmp_path / name)
        assert str(caught.value).startswith(str(tmp_path / name)) and "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


def test_bad_programs(capfd):
    with pytest.raises(StepwellError, match=r"test_importer.py:\d+: torch.export failed: .*data-dependent") as caught:
        read_program(lambda x: x if x.sum() > 0 else -x, torch.ones(2))
    assert "\n" not in str(caught.value)
    with pytest.raises(StepwellError, match="example inputs are needed to trace no_grad"):
        read_program(no_grad)
    with pytest.raises(StepwellError, match=r"^torch.export failed: too many positional arguments$"):
        read_program(no_grad, (torch.ones(2), torch.ones(2)))
    with pytest.raises(StepwellError, match="not int"):
        read_program(3)
    with pytest.raises(StepwellError, match="already traced"):
        read_program(export(torch.neg, torch.ones(2)), dynamic_shapes=({0: Dim.AUTO},))
    assert capfd.readouterr() == ("", "")


def test_text_is_read_with_the_tensors_beside_it(tmp_path):
    model, x = torch.nn.Linear(3, 2), torch.randn(3, 4).t()
    original = read(model, x)
    path = tmp_path / "00-import.mlir"
    path.write_bytes(b"\xef\xbb\xbf" + print_module(original.module).replace("\n", "\r\n").encode())
    assert print_module(read_module(path)) == print_module(original.module)
    script = "import sys, stepwell.lowering.importer as i; i.read_program(sys.argv[1]); print('torch' in sys.modules)"
    assert python(script, str(path), cwd=tmp_path) == "False"

    save_tensors(original.weights, tmp_path / "weights.safetensors")
    save_tensors({"2": x}, tmp_path / "inputs.safetensors")
    program = read(path)
    torch.testing.assert_close(program.weights, original.weights)
    torch.testing.assert_close(program.example_inputs, ((x,), {}), check_stride=True)
    save_tensors({"weight": model.weight}, tmp_path / "weights.safetensors")
    with pytest.raises(StepwellError, match="the weight 'bias'"):
        read(path)


def test_a_module_is_copied():
    original = read(lambda x: x[1:], torch.ones(4), ({0: Dim.DYNAMIC},)).module
    copy = read(original).module
    assert copy is not original and print_module(copy) == print_module(original)
    assert main_of(copy).body.block.args[0].type.shape == (symbol("s0"),)
