"""Opening a .pt2 or .mlir runs none of its content, and one that is too large or damaged is refused quickly.

Each planted payload would make a marker file in the test's own folder.
"""

import collections
import io
import json
import math
import os
import re
import zipfile
from pathlib import Path

import pytest
import stepwell
import torch
from fuzz.parsers import READERS, capped, members_of, outcome_of, written
from stepwell import StepwellError
from stepwell.dialects.text import parse_module
from stepwell.ir import limits
from stepwell.ir.symbolic import floordiv, length_of, mod, multiply, symbol
from stepwell.lowering.pipeline import DEFAULT_PIPELINE
from stepwell.runtime import calls
from stepwell.tools.cli import main

MODEL, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"
PAYLOAD = "__import__('os').mkdir('marker')"


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleDict({"a name: [odd]": torch.nn.Linear(4, 4)})
        self.table = torch.arange(4.0)

    def forward(self, x, *, extra, note):
        y = self.layers["a name: [odd]"](x) + self.table + extra["z z"]
        y = torch.cond(y.sum() > 0, lambda t: t + 1, lambda t: t * 2, (y,))
        return y[::2].flatten() * x.shape[0] ** 0.5, y.nonzero(), x.new_zeros(x.shape[0] ** 2)


class Batched(torch.nn.Module):
    """Its vmap has the importer trace it again, which runs more of PyTorch on the file's content."""

    def forward(self, x, *, y):
        return torch.vmap(torch.sin)(x) + y


class Retraced(torch.nn.Module):
    """So has its bincount, on any version of PyTorch, once the file records another dtype for it."""

    def forward(self, x, note, table):
        return x.bincount(), table["key"] + 1


class Marker:
    def __reduce__(self):
        return os.mkdir, ("marker",)


@pytest.fixture(scope="module")
def model():
    module, args, kwargs = Model(), (torch.randn(9, 4),), {"extra": {"z z": torch.ones(4)}, "note": "a (b)"}
    sizes = {"x": {0: torch.export.Dim.AUTO}, "extra": {"z z": None}, "note": None}
    return members_of(module, args, kwargs, sizes), args, kwargs, module(*args, **kwargs)


@pytest.fixture(scope="module")
def batched():
    if torch.__version__ < "2.13":
        pytest.skip("this PyTorch cannot save a vmap")
    return members_of(Batched(), (torch.ones(3, 2),), {"y": torch.ones(2)}, None)


@pytest.fixture(autouse=True)
def _nothing_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not Path("marker").exists()


def with_first(members, key, value, member=MODEL):
    """The archive with the first value under `key` replaced."""
    pattern = rf'"{key}": (?:"(?:[^"\\]|\\.)*"|\[(?:"[^"]*"|[^\]])*\]|false)'
    text, count = re.subn(pattern, lambda _: f'"{key}": {json.dumps(value)}', members[member].decode(), count=1)
    assert count == 1
    return members | {member: text.encode()}


def pickled(value):
    torch.save(value, saved := io.BytesIO())
    return saved.getvalue()


def container(kind, context):
    return json.dumps([1, {"type": kind, "context": context, "children_spec": []}])


def test_an_ordinary_export_loads(model):
    members, args, kwargs, expected = model
    torch.testing.assert_close(stepwell.compile(written(members))(*args, **kwargs), expected)


def test_an_export_with_powers_of_sizes_loads():
    class Scaled(torch.nn.Module):
        def forward(self, x):
            height, width = x.shape
            return x * (height * height) ** -0.5 + (height**2 + width**2) ** 0.5 * 0.99**width

    sizes = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},)
    compiled, x = stepwell.compile(written(members_of(Scaled(), (torch.ones(3, 4),), {}, sizes))), torch.randn(5, 7)
    torch.testing.assert_close(compiled(x), Scaled()(x))


@pytest.mark.parametrize("number", [-math.inf, math.inf, math.nan, -1e-30])
def test_an_export_with_any_float_loads(number):
    class Masked(torch.nn.Module):
        def forward(self, x, given):
            padded = torch.nn.functional.pad(x.masked_fill(x > 0, number), (1, 1), value=number)
            return padded, torch.full((2,), complex(1, number)), given

    x = torch.randn(5)
    compiled = stepwell.compile(written(members_of(Masked(), (x, -math.inf), {}, None)))
    torch.testing.assert_close(compiled(x, -math.inf), Masked()(x, -math.inf), equal_nan=True)


@pytest.mark.parametrize("flags", [[], ["--trust"]])
def test_a_weight_without_data_is_refused(model, capsys, flags):
    """PyTorch would load it as zeros."""
    assert main(["run", written(model[0] | {"data/weights/weight_0": b""}), *flags]) == 1
    assert "[odd].weight' was saved without data" in capsys.readouterr().err


def test_an_export_with_a_vmap_loads(batched):
    x = torch.randn(3, 2)
    torch.testing.assert_close(stepwell.compile(written(batched))(x, y=x[0]), x.sin() + x[0])


DEFAULT_DICT = {"default_factory_module": "this", "default_factory_name": "s", "dict_context": []}
BREAKPOINT = {"default_factory_module": "builtins", "default_factory_name": "breakpoint"}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("expr_str", PAYLOAD, "not plain arithmetic"),
        ("expr_str", f"Max({PAYLOAD!r}, 1)", "not plain arithmetic"),
        ("expr_str", f"Symbol('s0', integer={PAYLOAD})", "not plain arithmetic"),
        ("expr_str", "Symbol('s0').func", "not plain arithmetic"),
        ("expr_str", f"2**{PAYLOAD}", "not plain arithmetic"),
        ("expr_str", f"FloatPow(2.0, {PAYLOAD!r})", "not plain arithmetic"),
        ("expr_str", [PAYLOAD], "is no string"),
        ("target", "torch.os.mkdir", "it calls 'torch.os.mkdir'"),
        ("target", "torch.load", "it calls 'torch.load'"),
        ("target", "torch.ops.aten.from_file.default", "it calls"),
        ("target", "torch.ops.load_library.__call__", "it calls"),
        ("name", f"x={PAYLOAD}", "holds the name"),
        ("name", "torch.load", "holds the name"),
        ("parameter_name", "forward.__globals__.x", "holds the name"),
        ("out_spec", container("collections.defaultdict", DEFAULT_DICT | BREAKPOINT), "calls 'breakpoint'"),
        ("parameter_name", f'a", {PAYLOAD}) #', "holds the name"),
        ("forward_arg_names", [f"x={PAYLOAD}"], "holds the name"),
        ("out_spec", container("collections.defaultdict", DEFAULT_DICT), "imports 'this'"),
        ("out_spec", container("builtins.dict", '[{"__enum__": true, "fqn": "os:environ", "name": "A"}]'), "imports"),
    ],
    ids=range(19),
)
def test_code_in_the_graph_is_refused(model, key, value, message):
    with pytest.raises(StepwellError, match=rf"^program\.pt2: .*{message}"):
        stepwell.compile(written(with_first(model[0], key, value)))


def test_code_in_the_name_of_a_keyword_is_refused(batched):
    text = batched[MODEL].replace(rb"[\\\"y\\\"]", rb"[\\\"y=print()\\\"]")
    assert text != batched[MODEL]
    with pytest.raises(StepwellError, match="holds the name"):
        stepwell.compile(written(batched | {MODEL: text}))


def test_guard_code_is_never_run(batched):
    with pytest.raises(StepwellError, match="cannot be checked"):
        stepwell.compile(written(with_first(batched, "guards_code", [PAYLOAD])))


@pytest.mark.parametrize("where", ["argument", "key of a sample"])
def test_strings_do_not_run_when_a_program_is_traced_again(where):
    """PyTorch would write both into guard code of its own."""
    x = torch.tensor([0, 2], dtype=torch.int32)
    members = members_of(Retraced(), (x, "NOTE", {"key": x + 1}), {}, None)
    program, note = json.loads(members[MODEL]), f"' or {PAYLOAD} or '" if where == "argument" else "NOTE"
    types = program["graph_module"]["graph"]["tensor_values"]
    types["bincount"]["dtype"] = types["x"]["dtype"]
    members[MODEL] = json.dumps(program).replace("NOTE", note).encode()
    if where != "argument":
        members["data/sample_inputs/model.pt"] = pickled(((x, note, {f'" + {PAYLOAD} + "'.replace("'", '"'): x}), {}))
    counts, _ = stepwell.compile(written(members))(x, note, {"key": x})
    torch.testing.assert_close(counts, x.bincount())


def test_inputs_may_be_named_like_the_fields_of_the_file():
    class Loss(torch.nn.Module):
        def forward(self, target, metadata, expr_str):
            return target - metadata * expr_str

    inputs = tuple(torch.randn(2) for _ in range(3))
    torch.testing.assert_close(
        stepwell.compile(written(members_of(Loss(), inputs, {}, None)))(*inputs), Loss()(*inputs)
    )


def test_pickled_weights_are_refused(model):
    members = with_first(model[0], "use_pickle", True, WEIGHTS) | {"data/weights/weight_0": pickled(Marker())}
    with pytest.raises(StepwellError, match=r"pickled object.*--trust"):
        stepwell.compile(written(members))
    with pytest.raises(StepwellError, match="holds a pickled object"):
        stepwell.compile(written(model[0] | {"data/weights/model.pt": pickled({"w": Marker()})}))
    members = with_first(model[0], "path_name", "opaque_obj_0", "data/constants/model_constants_config.json")
    with pytest.raises(StepwellError, match="pickled object"):
        stepwell.compile(written(members))


def test_pickled_samples_and_native_code_are_left_out(model):
    members, args, kwargs, expected = model
    members = members | {"data/sample_inputs/model.pt": pickled(((Marker(),), {})), "data/aotinductor/m/m.so": b"x"}
    torch.testing.assert_close(stepwell.compile(written(members))(*args, **kwargs), expected)


def test_trust_is_the_way_through(model, capsys):
    weight = pickled(torch.nn.Parameter(torch.ones(4, 4)))
    path = written(with_first(model[0], "use_pickle", True, WEIGHTS) | {"data/weights/weight_0": weight})
    assert main(["opt", path]) == 1
    assert "--trust" in capsys.readouterr().err
    assert main(["opt", path, "--trust"]) == main(["run", path, "--trust", "--verify"]) == 0


def test_the_payloads_do_run_with_trust(model):
    """So the tests above would notice."""
    assert main(["opt", written(with_first(model[0], "expr_str", PAYLOAD)), "--trust"]) == 1
    Path("marker").rmdir()
    main(["opt", written(model[0] | {"data/sample_inputs/model.pt": pickled(((Marker(),), {}))}), "--trust"])
    Path("marker").rmdir()


def test_containers_that_import_nothing_pass():
    class Keyed(torch.nn.Module):
        def forward(self, x):
            return collections.OrderedDict(a=x + 1), {"it's": x * 2}

    compiled = stepwell.compile(written(members_of(Keyed(), (torch.ones(1),), {}, None)))
    assert compiled(torch.ones(1))[1] == {"it's": 2}


@pytest.mark.parametrize(
    "novelty",
    [
        ("target", "torch.ops.aten.novel.default"),
        ("expr_str", "Novel(1)"),
        ("guards_code", ["novel(1)"]),
        ("path_name", "novel", WEIGHTS),
    ],
    ids=lambda novelty: novelty[0],
)
def test_a_file_from_another_torch_names_both_versions(model, novelty):
    members = with_first(with_first(model[0], "torch_version", "9.9.0"), *novelty)
    with pytest.raises(StepwellError, match=rf"saved by torch 9\.9\.0, and this is torch {torch.__version__[:4]}"):
        stepwell.compile(written(members))


@pytest.mark.parametrize(
    "callee",
    [
        *("aten.from_file.default", "aten.save", "aten.manual_seed", "aten.set_grad_enabled", "prim.Print"),
        *("aten._cufft_clear_plan_cache.default", "streams.fork.default", "debugprims.load_tensor.default"),
        "_test.leaky_relu.default",
    ],
)
def test_ops_with_outside_effects_are_refused(callee):
    with pytest.raises(StepwellError, match="refusing"):
        calls.resolve(callee)


@pytest.mark.parametrize("backend", ["triton", "cutedsl"])
def test_strings_in_ir_stay_strings_in_generated_python(backend):
    if backend == "cutedsl":
        pytest.importorskip("cutlass")
    odd = rf"\22'\22\22\22'''\0A{PAYLOAD}\0D{PAYLOAD}#\5C"
    text = f"""
    host.symbol(s0, hint=4)
    host.signature(inputs=((), {{"{odd}": #0}}), outputs={{"{odd}": #0, "note": "{odd}"}})
    func.func @main(%__import__: !prim.tensor<[s0], f32>) -> !prim.tensor<[s0], f32> {{
      host.guard(le(s0, 4), message="{odd}") loc("{odd}":1:0)
      %torch = aten.call @aten.neg.default(%__import__) : !prim.tensor<[s0], f32> loc("{odd}":2:0)
      func.return %torch : !prim.tensor<[s0], f32>
    }}"""
    lowered = str(stepwell.run_passes(parse_module(text), DEFAULT_PIPELINE))
    compiled = stepwell.compile(parse_module(re.sub(r"@map\w*", lambda _: f'@"{odd}"', lowered)), backend=backend)
    assert compiled.report.kernels[0].backend == backend
    compiled.build(90)
    key = f"\"'\"\"\"'''\n{PAYLOAD}\r{PAYLOAD}#\\"
    assert compiled(**{key: torch.ones(1)}) == {key: -1, "note": key}
    with pytest.raises(StepwellError, match="mkdir"):
        compiled(**{key: torch.ones(5)})


SUM = "(" + " + ".join(f"s{number}" for number in range(12)) + ")"
ALIASES = "#a0 = [1]" + "".join(f"#a{number + 1} = [#a{number}, #a{number}]" for number in range(40))
TOO_MUCH = [
    ("bytes of IR", lambda: " " * limits.TEXT_BYTES + "x"),
    ("commas, brackets and quotes", lambda: "host.guard([" + "1," * limits.TEXT_ITEMS),
    ("ops of the program", lambda: "host.guard(true) " * (limits.OPS + 1)),
    ("nesting of brackets", lambda: "host.guard(" + "[" * 100_000),
    ("nested too deeply", lambda: "host.guard(" + "-" * 100_000),
    ("multiplies out", lambda: f"host.guard({' * '.join([SUM] * 30)})"),
    ("multiplies out", lambda: f"func.func @main(%x: !prim.tensor<[{', '.join([SUM] * 30)}], f32>) {{ func.return }}"),
    ("multiplies out", lambda: "host.guard(" + "(s0 + s1) * (1 + mod(" * 30 + "s0" + ", 3))" * 30 + ")"),
    ("factors of a size", lambda: f"host.guard({' * '.join(['(s0 + 1)'] * 9999)})"),
    ("bits of an integer", lambda: f"host.guard({'9' * 9999})"),
    ("bits of an integer", lambda: f"host.guard(0x{'f' * 9999})"),
    ("bits of an integer", lambda: f"host.guard(s0 * {2**100} * {2**100})"),
    ("dense attributes", lambda: "builtin.module attributes {a = dense<0> : tensor<99999999999xi32>} {}"),
    ("wide numbers", lambda: "builtin.module attributes {a = 1 : i99999999999} {}"),
    ("alias cannot name another", lambda: f"{ALIASES} builtin.module attributes {{stepwell.format = #a40}} {{}}"),
]


@pytest.mark.parametrize(("message", "text"), TOO_MUCH, ids=[message for message, _ in TOO_MUCH])
def test_ir_over_a_limit_is_refused_at_once(message, text):
    Path("large.mlir").write_text(text())
    with capped(memory=2**29), pytest.raises(StepwellError, match=message):
        stepwell.import_program("large.mlir")


def test_a_long_index_may_be_scaled():
    """A chain of reshapes makes one."""
    index = symbol("d0")
    while length_of(index) <= limits.SIZE_GROWTH:
        index = floordiv(index, 7) + mod(index, 7)
    assert length_of(multiply(index, symbol("s0"))) == length_of(index) + 2


@pytest.mark.parametrize(("name", "message"), [("endless.mlir", "bytes of IR"), ("endless.pt2", "plain file")])
def test_a_file_without_an_end_is_refused_at_once(name, message):
    Path(name).symlink_to("/dev/zero")
    with capped(memory=2**29), pytest.raises(StepwellError, match=message):
        stepwell.import_program(name)


def nested(depth):
    spec = {"type": None, "context": None, "children_spec": []}
    for _ in range(depth):
        spec = {"type": "builtins.list", "context": "null", "children_spec": [spec]}
    return json.dumps([1, spec])


def test_a_json_file_over_the_limit_is_refused(model, monkeypatch):
    monkeypatch.setattr(limits, "GRAPH_BYTES", len(model[0][MODEL]) - 1)
    with pytest.raises(StepwellError, match=r"the bytes of .*model\.json"):
        stepwell.import_program(written(model[0]))


@pytest.mark.parametrize("limit", ["nesting", "characters", "operands", "exponent"])
def test_trust_lifts_the_limits_that_screening_sets(limit):
    class Single(torch.nn.Module):
        def forward(self, x):
            return x + 1

    members = members_of(Single(), (torch.ones(3),), {}, ({0: torch.export.Dim.AUTO},))
    size = json.loads(re.search(r'"expr_str": ("[^"]*")', members[MODEL].decode())[1])
    edit = {
        "nesting": ("out_spec", nested(limits.NESTING + 1)),
        "characters": ("expr_str", f"Add({size},{' ' * 2**16}0)"),
        "operands": ("expr_str", f"Max({', '.join([size] * (limits.OPERANDS + 1))})"),
        "exponent": ("expr_str", f"Mul({size}, Pow(1, {limits.EXPONENT + 1}))"),
    }
    path = written(with_first(members, *edit[limit]))
    assert (main(["opt", path]), main(["opt", path, "--trust"])) == (1, 0)


def test_an_archive_over_a_limit_is_refused_at_once(model):
    def check(message, members, compression=zipfile.ZIP_STORED):
        path = written(members, compression)
        with capped(memory=2**29), pytest.raises(StepwellError, match=message):
            stepwell.import_program(path)

    members, program = model[0], json.loads(model[0][MODEL])
    check("it unpacks to", members | {"extra/filler": bytes(2 * limits.FREE_EXPANSION_BYTES)}, zipfile.ZIP_DEFLATED)
    check("compressed in a way", members, zipfile.ZIP_BZIP2)
    check("ops of the program", members | {MODEL: b'"target"' * (limits.OPS + 1)})
    check("commas and brackets", members | {MODEL: b"[" + b"[]," * (limits.GRAPH_ITEMS // 2)})
    check("cannot load", members | {MODEL: b"[" * 100_000})
    check("without data", with_first(members, "sizes", [{"as_int": 2**40}], WEIGHTS) | {"data/weights/weight_0": b""})
    ranges = {"u99999999999": {"min_val": 0, "max_val": 1}}
    check("number of a symbol", members | {MODEL: json.dumps(program | {"range_constraints": ranges})})
    check("nesting of inputs or outputs", with_first(members, "out_spec", nested(limits.NESTING + 1)))
    check("characters of a size", with_first(members, "expr_str", "1 + " * 2**14 + "1"))
    check("no small number", with_first(members, "expr_str", "9**9**9**9"))
    check("exponent of a size", with_first(members, "expr_str", "Pow(Pow(Integer(9), Integer(99)), Integer(99))"))
    check("cannot load", with_first(members, "expr_str", "FloatPow(9.0, FloatPow(9.0, FloatPow(9.0, 9.0)))"))
    check("operands of a Max", with_first(members, "expr_str", f"Max({', '.join(f's{n}' for n in range(999))})"))
    for message, guard in [
        ("multiplies out", "(" + " + ".join(f"L['x'].size()[0] // {n}" for n in range(2, 30)) + ") ** 7"),
        ("bits of an integer", "(" * 12 + "99" + ") ** 7" * 12),
        ("cannot be checked", "1 + " * 100_000 + "1"),
    ]:
        check(message, members | {MODEL: json.dumps(program | {"guards_code": [guard]})})


@pytest.mark.parametrize(
    ("message", "asm"),
    [
        ("registers of the asm", "{ .reg .b32 a<9999>; }" * 5000),
        ("nesting of braces", "{" * 50_000),
        ("takes 3 operands", "add.s32 $0" + ", 1" * 100_000 + ";"),
    ],
    ids=range(3),
)
def test_asm_over_a_limit_is_refused_at_once(message, asm):
    settings = {"asm_str": asm + "mov.b32 $0, $1;", "constraints": "=r,r", "dtype": torch.int32}
    with capped(memory=2**29), pytest.raises(StepwellError, match=message):
        stepwell.inline_asm_elementwise(torch.ones(3), **settings)


@pytest.mark.parametrize("pipeline", [f"fuse{{x={'9' * 5000}}}", 'fuse{x="\\fuse"}'], ids=range(2))
def test_a_pipeline_with_a_bad_literal_is_refused(pipeline):
    with pytest.raises(StepwellError, match="cannot read the pipeline"):
        stepwell.run_passes(parse_module("builtin.module {}"), pipeline)


@pytest.mark.parametrize("reader", READERS)
def test_damaged_input_is_read_or_refused(reader):
    seeds = range(20 if reader in ("pt2", "guard") else 100)
    assert {outcome_of(reader, seed) for seed in seeds} == {"read", "refused"}
