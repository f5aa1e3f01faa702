"""The command line and the benchmarks, as a user meets them."""

import io
import json
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file, save_file
from stepwell.lowering.pipeline import PASSES
from stepwell.tools.results import Result

ROOT = Path(__file__).resolve().parents[1]
ENGINE = "gpu (" if torch.cuda.is_available() else "prim interpreter on cpu (there is no GPU"
X = torch.randn(3, 50, generator=torch.Generator().manual_seed(0))


class Scan(torch.nn.Module):
    """Has a weight, a buffer that it changes, a `device=` argument and nested results."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(2.0))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return {"sums": (x * self.scale).cumsum(1), "mask": [x > torch.zeros(50, device=x.device)]}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "scan.pt2"
    torch.export.save(torch.export.export(Scan(), (X,)), path)
    return path


@pytest.fixture
def stepwell(cli):
    return cli


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_help_loads_neither_torch_nor_xdsl():
    done = python("-X", "importtime", "-m", "stepwell.tools.cli", "run", "--help")
    assert "--verify" in done.stdout
    assert not {"torch", "xdsl"} & set(done.stderr.split())


def test_the_quickstart_is_one_kernel(stepwell):
    out = stepwell("run", f"{ROOT}/examples/quickstart.py:program", "--verify", "--strict")
    for expected in (ENGINE, "kernels:   1 ", "built for sm_", "fallbacks: none", "verified"):
        assert expected in out


@pytest.mark.parametrize("engine", ["auto", "prim", "kernel"])
def test_an_export_verifies(stepwell, exported, engine):
    out = stepwell("run", exported, "--verify", "--engine", engine)
    assert "verified" in out
    assert (ENGINE if engine == "auto" else f"{engine} interpreter") in out


def test_inputs_and_outputs_go_through_files(stepwell, exported):
    save_file({"0": torch.ones(3, 50)}, "in.safetensors")
    stepwell("run", exported, "--inputs", "in.safetensors", "--output", "out.safetensors")
    assert load_file("out.safetensors")["0"][2].tolist() == list(range(2, 102, 2))


def test_every_dumped_level_runs_and_verifies(stepwell, exported):
    stepwell("run", exported, "--dump-ir", "dump")
    files = sorted(Path("dump").glob("*.mlir"))
    assert [file.name for file in files[:2]] == ["00-import.mlir", "01-decompose.mlir"]
    for file in files:
        assert "verified" in stepwell("run", file, "--verify")
    assert "would overwrite" in stepwell("run", files[1], "--dump-ir", "dump", fails=True)
    Path("dump/inputs.safetensors").unlink()
    assert "inputs:    random" in stepwell("run", files[-1], "--verify")
    files[0].unlink()
    assert "cannot compare with eager" in stepwell("run", files[-1], "--verify", fails=True)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [("aten.mul.Tensor", "aten.div.Tensor", "output 0"), ("aten.add_.Tensor", "aten.sub_.Tensor", "weight 'calls'")],
)
def test_verify_fails_when_the_levels_disagree(stepwell, exported, old, new, complaint):
    stepwell("run", exported, "--dump-ir", "dump")
    edit("dump/00-import.mlir", old, new)
    out = stepwell("run", "dump/01-decompose.mlir", "--verify", fails=True)
    assert complaint in out
    assert "verified" not in out


def test_a_compiled_artifact_runs(stepwell, exported):
    assert "built for sm_90" in stepwell("compile", exported, "-o", "artifact", "--arch", "sm_90")
    assert next(Path("artifact").rglob("*.sm_90.cubin")).read_bytes().startswith(b"\x7fELF")
    assert "verified" in stepwell("run", "artifact", "--verify")
    assert "compiled already" in stepwell("run", "artifact", "--strict", fails=True)


def test_fallbacks_are_named_and_strict_refuses_them(stepwell):
    Path("p.py").write_text("import torch\ndef program(): return torch.linalg.matrix_exp, (torch.eye(3),)")
    assert "fallbacks: aten.linalg_matrix_exp" in stepwell("run", "p.py:program", "--verify")
    assert "matrix_exp" in stepwell("run", "p.py:program", "--strict", fails=True)


def test_opt_prints_text_that_it_reads_back(stepwell, exported, monkeypatch):
    text = stepwell("opt", exported)
    assert "aten.cumsum" in text
    monkeypatch.setattr(sys, "stdin", io.StringIO(text))
    out = stepwell("opt", "-", "-p", "decompose,fuse", "--print-ir-after-all")
    decomposed, fused = out.split("// IR after fuse")
    assert "prim.scan" in decomposed
    assert "prim.fusion" in fused
    assert "prim.fusion" not in decomposed


def test_opt_lists_every_pass(stepwell):
    lines = stepwell("opt", "--list-passes").splitlines()
    assert set(PASSES) <= {line.partition("{")[0] for line in lines}


def test_xdsl_opt_knows_our_dialects_and_passes(stepwell, exported):
    Path("scan.mlir").write_text(stepwell("opt", exported, "-p", "decompose"))
    assert "prim.fusion" in python("-m", "xdsl.tools.xdsl_opt", "scan.mlir", "-p", "fuse").stdout


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run missing.pt2", "no such file"),
        ("run cut.pt2", "cut.pt2"),
        ("run bad.mlir", "bad.mlir:1"),
        ("opt bad.mlir", "bad.mlir:1"),
        ("opt", "name a PROGRAM"),
        ("run .", "not a Stepwell artifact"),
        ("run missing.py:program", "no such file"),
        ("run bad.py", "name the function"),
        ("run bad.py:other", "no function 'other'"),
        ("run bad.py:program", "bad.py:2: ZeroDivisionError"),
        ("opt scan.pt2 -p fues", "did you mean 'fuse'"),
        ("run scan.pt2 -p fuse{speed=11}", "no option 'speed'"),
        ("run scan.pt2 --fast", "--fast"),
        ("run scan.pt2 --device tpu", "tpu"),
        ("run scan.pt2 --device cpu --engine gpu", "needs CUDA"),
        ("run scan.pt2 --inputs missing.safetensors", "no such file"),
        ("run scan.pt2 --inputs bad.mlir", "not a readable safetensors file"),
        ("run scan.pt2 --inputs name.safetensors", "needs tensors named ['0']"),
        ("run scan.pt2 --inputs shape.safetensors --verify", "[3, 49]"),
        ("run scan.pt2 --inputs dtype.safetensors", "int64"),
        ("run scan.pt2 --dump-ir bad.py", "bad.py"),
        ("compile scan.pt2 -o out --arch hopper", "such as sm_90"),
        ("compile scan.pt2 -o out --arch sm_12", "architecture 12"),
    ],
)
def test_a_mistake_gets_one_line(stepwell, exported, command, cause):
    Path("scan.pt2").write_bytes(exported.read_bytes())
    Path("cut.pt2").write_bytes(exported.read_bytes()[:1000])
    Path("bad.mlir").write_text("not IR")
    Path("bad.py").write_text("def program():\n    return 1 / 0")
    for name, tensors in {"name": {"y": X}, "shape": {"0": torch.ones(3, 49)}, "dtype": {"0": X.long()}}.items():
        save_file(tensors, f"{name}.safetensors")
    (line,) = stepwell(*command.split(), fails=True).splitlines()
    assert line.startswith("stepwell: error: ")
    assert cause in line


def test_bench_times_an_export_beside_its_peers(stepwell, exported, monkeypatch):
    compile_ = torch.compile  # Inductor would need a C++ compiler, and half a minute
    monkeypatch.setattr(torch, "compile", lambda function, options: compile_(function, backend="eager"))
    assert "torch.compile" in stepwell("bench", exported, "--json", "bench.json")
    (row,) = json.loads(Path("bench.json").read_text())["results"]
    assert set(row["peers_ms"]) == {"eager", "torch.compile"}
    assert row["speedup"] == min(row["peers_ms"].values()) / row["stepwell_ms"]


@pytest.mark.parametrize(
    ("settings", "met"),
    [
        ({"target_floor_share": 0.9, "floor_ms": 0.91}, True),
        ({"target_floor_share": 0.9, "floor_ms": 0.89}, False),
        ({"target_speedup": 2, "peers_ms": {"a": 9, "b": 2.1}}, True),
        ({"target_speedup": 2, "peers_ms": {"a": 9, "b": 1.9}}, False),
        ({"target_speedup": 2, "peers_ms": {"a": 9}, "failed_peers": {"b": "missing"}}, None),
        ({"target_speedup": 2}, None),
    ],
)
def test_a_target_is_met_only_against_every_peer(settings, met):
    assert Result("program", stepwell_ms=1, **settings).target_met is met


def test_the_benchmarks_run_shrunk(tmp_path):
    flags = ("--shrink", 4096, "--no-peers", "--json", tmp_path / "results.json")
    python(ROOT / "benchmarks/run.py", "scan_f32", "scan_mask", *flags)
    rows = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [(row["name"], row["kernels"]) for row in rows] == [("scan_f32", 1), ("scan_mask_offsets", 1)]


def test_every_workload_has_a_target(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from workloads import WORKLOADS

    read_targets = runpy.run_path(str(ROOT / "benchmarks/run.py"))["read_targets"]  # the OpInfo tests own `run`
    assert [name for name, target in read_targets().items() if len(target) == 1] == list(WORKLOADS)


def test_compile_time_is_not_that_of_a_cached_program():
    measure = runpy.run_path(str(ROOT / "benchmarks/compile_time.py"))["measure"]
    (first, _), (again, _) = measure(101), measure(101)  # a program under 100 ops is never cached
    assert "fuse" in first and "fuse" in again


def test_a_sweep_is_drawn_with_the_curves_that_it_has(tmp_path):
    points = [{"elements": 2**power, "ms": {"Stepwell": 0.02, "copy": 0.01}} for power in (10, 11, 12)]
    (tmp_path / "sweep.json").write_text(json.dumps({"machine": {"device": "<a GPU>"}, "points": points}))
    python(ROOT / "benchmarks/plot_sweep.py", tmp_path / "sweep.json", tmp_path / "sweep.svg")
    labels = {label.text for label in ElementTree.parse(tmp_path / "sweep.svg").findall(".//{*}text")}
    assert {"f32 cumsum on <a GPU>", "Stepwell", "copy"} <= labels and "eager" not in labels


@pytest.mark.parametrize("command", [["run"], ["run", "--verify"], ["explain"], ["bisect"]], ids=" ".join)
def test_a_program_without_data_is_refused(cli, command):
    with torch.device("meta"):
        torch.export.save(torch.export.export(torch.nn.Linear(3, 2), (torch.ones(4, 3),)), "meta.pt2")
    assert "on the meta device" in cli(*command, "meta.pt2", fails=True)


def test_a_weight_that_wraps_other_tensors_is_refused(cli):
    from torch.testing._internal.two_tensor import TwoTensor

    layer = torch.nn.PReLU()
    layer.weight = torch.nn.Parameter(TwoTensor(torch.ones(1), torch.ones(1)))
    torch.export.save(torch.export.export(layer, (torch.ones(4),)), "wrapped.pt2")
    assert "cannot run with a TwoTensor" in cli("run", "wrapped.pt2", "--trust", "--verify", fails=True)
