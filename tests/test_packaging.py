"""The project installs as one package, and its layers import only what lies below them."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import stepwell
import torch

ROOT = Path(__file__).resolve().parents[1]
LAYERS = {"ir": 0, "dialects": 1, "tensor_memory": 0, "tensor_files": 1, "lowering": 2, "runtime": 2}
LAYERS |= {
    "whole_files": 0,
    "autotune": 3,
    "example_inputs": 3,
    "freeze": 3,
    "dropout": 3,
    "options": 3,
    "program_cache": 3,
    "compiler": 4,
    "asm_operator": 5,
    "templates": 5,
    "ops": 6,
    "tools": 5,
    "scan_gradient": 4,
    "training_formulas": 4,
    "torch_backend": 5,
}
SOURCES = sorted(path for layer in LAYERS for path in [*(ROOT / layer).rglob("*.py"), *ROOT.glob(f"{layer}.py")])


def python(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def modules_loaded_by(code, cwd):
    return set(python("-c", f"{code}\nimport sys; print(*sys.modules)", cwd=cwd).split())


def package_of(path):
    return ("stepwell", *path.parent.relative_to(ROOT).parts)


def imports_of(path):
    """The absolute dotted name of everything that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = package_of(path)
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


def test_every_folder_is_a_listed_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert sorted(listed) == sorted({".".join(package_of(path)) for path in SOURCES})


def test_a_wheel_runs_outside_the_checkout(tmp_path):
    # Built from a copy, since setuptools leaves files in the tree and would put stale ones in the wheel.
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=leftovers), tmp_path / "site"
    offline = ("--no-deps", "--no-index", "--no-build-isolation")
    python("-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, source, cwd=tmp_path)
    python("-m", "pip", "install", *offline, "--target", site, *tmp_path.glob("*.whl"), cwd=tmp_path)
    shutil.copy(source / "examples/quickstart.py", tmp_path)
    shutil.rmtree(source)

    installed = {"cwd": tmp_path, "PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}
    assert python("-c", "import stepwell; print(stepwell.__file__)", **installed).startswith(str(site))
    assert "verified" in python(site / "bin/stepwell", "run", "quickstart.py:program", "--verify", **installed)


def test_imports_run_one_way():
    upward = []
    for path in SOURCES:
        layer = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for name in imports_of(path):
            top, target, *_ = (*name.split("."), None)
            if top == "stepwell" and target != layer and LAYERS.get(target, -1) >= LAYERS[layer]:
                upward.append(f"{path.relative_to(ROOT)} imports {name}")
    assert upward == []


def test_nothing_imports_inductor():
    assert [path for path in SOURCES if any(name.startswith("torch._inductor") for name in imports_of(path))] == []


def test_the_ir_and_the_passes_after_decompose_import_no_torch(tmp_path):
    module = stepwell.import_program(lambda x: (x * 2).cumsum(0), (torch.ones(100_000),))
    stepwell.run_passes(module, "decompose")
    (tmp_path / "prim.mlir").write_text(str(module))
    lower_without_torch = """
from stepwell.lowering.pipeline import DEFAULT_PIPELINE
from stepwell.tools.cli import main
assert main(["opt", "prim.mlir", "-p", DEFAULT_PIPELINE.partition("decompose,")[2]]) == 0
"""
    loaded = modules_loaded_by(lower_without_torch, tmp_path)
    assert "stepwell.dialects.kernel" in loaded
    assert "torch" not in loaded


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_artifact_needs_no_compiler(tmp_path, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    stepwell.compile(lambda x: x.cumsum(0), (torch.ones(8, device=device),)).save(tmp_path / "artifact")
    code = "import stepwell, torch\nloaded = stepwell.load('artifact')"
    if device == "cuda":  # on a CPU a call interprets the IR, which does take xDSL
        code += "\nassert loaded(torch.ones(8, device='cuda'))[-1] == 8"
    loaded = modules_loaded_by(code, tmp_path)
    assert "stepwell.runtime.artifact" in loaded
    assert not {"xdsl", "stepwell.lowering"} & loaded
