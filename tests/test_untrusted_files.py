"""Opening a .pt2 or .mlir runs none of its content, and one that is too large or damaged is refused quickly.

Each planted payload would make a marker file in the test's own folder.
"""

import collections
import io
import json
import os
import random
import re
import time
import zipfile
from pathlib import Path

import pytest
import stepwell
import torch
from stepwell import StepwellError
from stepwell.dialects.text import parse_module
from stepwell.ir import limits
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


class Marker:
    def __reduce__(self):
        return os.mkdir, ("marker",)


def members_of(module, args, kwargs, dynamic_shapes):
    torch.export.save(torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes), saved := io.BytesIO())
    with zipfile.ZipFile(saved) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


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


def written(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile("program.pt2", "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(f"program/{name}", data)
    return "program.pt2"


def with_first(members, key, value, member=MODEL):
    """The archive with the first value under `key` replaced."""
    pattern = rf'"{key}": (?:"(?:[^"\\]|\\.)*"|\[[^\]]*\]|false)'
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


def test_an_export_with_a_vmap_loads(batched):
    x = torch.randn(3, 2)
    torch.testing.assert_close(stepwell.compile(written(batched))(x, y=x[0]), x.sin() + x[0])


DEFAULT_DICT = {"default_factory_module": "this", "default_factory_name": "s", "dict_context": []}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("expr_str", PAYLOAD, "not plain arithmetic"),
        ("expr_str", f"Max({PAYLOAD!r}, 1)", "not plain arithmetic"),
        ("expr_str", f"Symbol('s0', integer={PAYLOAD})", "not plain arithmetic"),
        ("expr_str", "Symbol('s0').func", "not plain arithmetic"),
        ("expr_str", "9**9**9**9", "not plain arithmetic"),
        ("expr_str", "Pow(Pow(Integer(9), Integer(99)), Integer(99))", "not plain arithmetic"),
        ("expr_str", [PAYLOAD], "is no string"),
        ("target", "torch.os.mkdir", "it calls 'torch.os.mkdir'"),
        ("target", "torch.load", "it calls 'torch.load'"),
        ("target", "torch.ops.aten.from_file.default", "it calls"),
        ("target", "torch.ops.load_library.__call__", "it calls"),
        ("name", f"x={PAYLOAD}", "holds the name"),
        ("parameter_name", f'a", {PAYLOAD}) #', "holds the name"),
        ("forward_arg_names", [f"x={PAYLOAD}"], "holds the name"),
        ("out_spec", container("collections.defaultdict", DEFAULT_DICT), "imports 'this'"),
        ("out_spec", container("builtins.dict", '[{"__enum__": true, "fqn": "os:environ", "name": "A"}]'), "imports"),
    ],
    ids=range(16),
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


def test_a_file_from_another_torch_names_both_versions(model):
    members = with_first(with_first(model[0], "torch_version", "9.9.0"), "target", "torch.ops.aten.novel.default")
    with pytest.raises(StepwellError, match=rf"saved by torch 9\.9\.0, and this is torch {torch.__version__[:4]}"):
        stepwell.compile(written(members))


@pytest.mark.parametrize(
    "callee", ["aten.from_file.default", "aten.save", "aten.manual_seed", "aten.set_grad_enabled", "prim.Print"]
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
TOO_MUCH = {
    "bytes of IR": lambda: " " * limits.TEXT_BYTES + "x",
    "ops of the program": lambda: "host.guard(true) " * (limits.OPS + 1),
    "nesting of brackets": lambda: "host.guard(" + "[" * 100_000,
    "nested too deeply": lambda: "host.guard(" + "-" * 100_000,
    "multiplies out": lambda: f"host.guard({' * '.join([SUM] * 30)})",
}


@pytest.mark.parametrize("message", TOO_MUCH)
def test_ir_over_a_limit_is_refused_at_once(message):
    Path("large.mlir").write_text(TOO_MUCH[message]())
    start = time.process_time()
    with pytest.raises(StepwellError, match=message):
        stepwell.import_program("large.mlir")
    assert time.process_time() - start < 5


def test_an_archive_over_a_limit_is_refused_at_once(model):
    filler = bytes(2 * limits.FREE_EXPANSION_BYTES)
    with pytest.raises(StepwellError, match="bytes that it unpacks to"):
        stepwell.compile(written(model[0] | {"extra/filler": filler}, zipfile.ZIP_DEFLATED))
    with pytest.raises(StepwellError, match="ops of the program"):
        stepwell.compile(written(model[0] | {MODEL: b'"target"' * (limits.OPS + 1)}))
    with pytest.raises(StepwellError, match="cannot load"):
        stepwell.compile(written(model[0] | {MODEL: b"[" * 100_000}))


def damaged(text, chance):
    tokens = re.findall(r'"[^"\n]*"|[\w.%@!#$]+|\s+|.', text)
    for _ in range(chance.randint(1, 3)):
        at, other = chance.randrange(len(tokens)), chance.choice([*tokens, "-1", "0", "none", "[]", "1.5", '""'])
        tokens[at : at + chance.choice([0, 1, 1, 1, 3])] = chance.choice([[], [other], [other]])
    return "".join(tokens)


TRIES = int(os.environ.get("FUZZ_TRIES", 90))


def test_damaged_ir_is_read_or_refused():
    def program(x, at):
        return x.softmax(1)[at].cumsum(0).t()[1:] + 1

    size = torch.export.Dim("size", min=2, max=99)
    module = stepwell.import_program(
        program, (torch.ones(5, 7), torch.tensor([0, 1])), dynamic_shapes=({0: size}, None)
    )
    texts = [str(module), *(str(stepwell.run_passes(module, step)) for step in ("decompose,fuse", DEFAULT_PIPELINE))]
    refused = 0
    for seed in range(TRIES):
        try:
            parse_module(damaged(texts[seed % 3], random.Random(seed)))
        except StepwellError:
            refused += 1
    assert refused > TRIES // 3


def test_damaged_ptx_is_run_or_refused():
    text = ".reg .b16 t<2>; .reg .pred p; mov.b32 {t0, t1}, $1; setp.lt.f16 p, t0, t1; mov.b32 $0, (1 << 3) | 0x10;"
    text += " { @!p add.rn.f32 $0, ${1}, 0f3F800000; } // done"
    refused = 0
    for seed in range(TRIES):
        chance = random.Random(seed)
        asm, constraints = (damaged(text, chance), "=r,r") if seed % 4 else (text, damaged("=r,r,~{memory}", chance))
        try:
            stepwell.inline_asm_elementwise(torch.ones(3), asm_str=asm, constraints=constraints, dtype=torch.int32)
        except StepwellError:
            refused += 1
    assert refused > TRIES // 3
