"""Saving and loading tensors and compiled programs."""

import dataclasses
import json

import pytest
import stepwell
import torch
from harness import Counter, run_python
from stepwell import StepwellError
from stepwell.runtime import executable
from stepwell.runtime.artifact import is_artifact
from stepwell.tensor_files import load_tensors, save_tensors
from stepwell.tensor_memory import move_tensors
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("private_cache")


def test_tensor_files_keep_strides_ties_and_rare_dtypes(tmp_path):
    base = torch.randn(4, 6)
    tensors = {"base": base, "tied": base, "turned": base.t(), "sliced": base[1:, ::2], "wide": base[0].expand(3, 6)}
    tensors |= {"complex": torch.randn(3, dtype=torch.complex128).conj(), "scalar": base[0, 0], "empty": base[:0]}
    save_tensors(tensors, tmp_path / "file")
    loaded = load_tensors(tmp_path / "file")
    assert_close(loaded, tensors, rtol=0, atol=0, check_stride=True)
    assert loaded["tied"] is loaded["base"]
    (tmp_path / "file").write_bytes((tmp_path / "file").read_bytes()[:-3])
    with pytest.raises(StepwellError, match="not a readable safetensors file"):
        load_tensors(tmp_path / "file")


@pytest.mark.parametrize("way", ["a file", "a device", pytest.param("a GPU", marks=pytest.mark.gpu)])
def test_tensors_still_share_memory_after(way, tmp_path):
    base = torch.arange(24.0)
    tensors = {"head": base[1:9], "tail": base[6:].view(3, 6).t(), "bytes": base.view(torch.uint8)[5:40]}
    tensors |= {"tied": tensors["head"], "wide": base[7].expand(3), "apart": base[:1], "empty": base[3:3]}
    if way == "a file":
        save_tensors(tensors, tmp_path / "file")
        copies = load_tensors(tmp_path / "file")
    else:
        copies = move_tensors(tensors, torch.device("cuda", 0) if way == "a GPU" else torch.device("cpu", 1))
    assert copies["head"].data_ptr() != tensors["head"].data_ptr() and copies["tied"] is copies["head"]
    for changed in (tensors, copies):
        changed["head"].mul_(-3)
    assert_close(copies, tensors, rtol=0, atol=0, check_stride=True, check_device=False)


@pytest.fixture
def artifact(tmp_path):
    stepwell.compile(Counter(), (torch.ones(4),)).save(tmp_path / "saved", arch=90)
    return tmp_path / "saved"


def test_an_artifact_runs_and_keeps_its_state(artifact):
    loaded, model = stepwell.load(artifact), Counter()
    assert loaded.engine_for("cpu") == "kernel"
    args, _ = loaded.example_inputs
    for _ in range(2):
        assert_close(loaded(*args), model(*args))
    loaded.save(artifact, arch=80)
    again = stepwell.load(artifact)
    assert_close(again(*args), model(*args))
    assert sorted(again.compiled.binaries) == [80, 90]
    assert sorted(path.name for path in artifact.parent.iterdir()) == ["cache", "saved"]
    with pytest.raises(StepwellError, match="unknown GPU architecture 91"):
        again.build(91)


def test_loading_imports_no_compiler(artifact):
    code = """import sys, stepwell
assert stepwell.load("saved").build(90)
assert not {"xdsl", "triton", "stepwell.lowering", "stepwell.dialects"} & set(sys.modules)"""
    run_python(code, artifact.parent)


def test_damage_to_any_file_is_named(artifact):
    for file in [path for path in artifact.rglob("*") if path.is_file()]:
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 2])
        assert is_artifact(artifact)
        with pytest.raises(StepwellError, match=f"damaged: .*{file.name}"):
            stepwell.load(artifact)
        file.unlink()
        with pytest.raises(StepwellError, match=file.name):
            stepwell.load(artifact)
        file.write_bytes(content)
    manifest = json.loads((artifact / "manifest.json").read_text())
    (artifact / "manifest.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(StepwellError, match="format 1, not 99"):
        stepwell.load(artifact)


def test_saving_again_keeps_the_users_own_files(tmp_path):
    folder, x = tmp_path / "saved", torch.ones(2)
    stepwell.compile(lambda x: x + 1, (x,)).save(folder)
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer" / "words.txt").write_text("words")
    (folder / "latest").symlink_to("tokenizer")
    (folder / "kernels" / "mine.py").touch()
    (folder / "weights.safetensors").chmod(0o600)
    (old_kernel,) = folder.glob("kernels/00_*.py")
    with (folder / "log").open("w") as log:
        stepwell.compile(lambda x: x * 3, (x,)).save(folder)
        log.write("written later")
    assert (folder / "log").read_text() == "written later"
    assert (folder / "kernels" / "mine.py").exists() and not old_kernel.exists()
    assert (folder / "weights.safetensors").stat().st_mode & 0o777 == 0o600
    assert (folder / "latest" / "words.txt").read_text() == "words" and (folder / "latest").is_symlink()
    assert stepwell.load(folder)(x).tolist() == [3, 3]


def test_saving_leaves_other_folders_alone(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    compiled = stepwell.compile(lambda x: -x, (torch.ones(2),))
    for path in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(StepwellError, match="not a Stepwell artifact"):
            compiled.save(path)
    assert (tmp_path / "manifest.json").read_text() == "{}"


def test_a_path_that_cannot_be_an_artifact_is_refused(artifact, monkeypatch):
    loaded = stepwell.load(artifact)
    for call in (stepwell.load, loaded.save):
        with pytest.raises(StepwellError, match="a path, not by NoneType"):
            call(None)
    monkeypatch.chdir(artifact / "kernels")
    with pytest.raises(StepwellError, match="holds the working one"):
        loaded.save("..")


WITHOUT_STEPWELL = """import runpy, sys, torch
sys.modules.update(dict.fromkeys(["xdsl", "safetensors", "sympy", "networkx", "rich"]))
sys.path.insert(0, "saved/runtime.zip")
program = runpy.run_path("saved/run.py")["load"]()
assert "runtime.zip" in sys.modules["stepwell"].__file__
assert program.weights.tensors[0].tolist() == [0, 1, 2, 3] and program.example_inputs[0][0].tolist() == [1] * 4
assert len(program.build(90)) == len(program.report.kernels) > 0
if torch.cuda.is_available():
    assert program(torch.ones(4, device="cuda"))["sums"].tolist() == [0, 1, 3, 6]
    runpy.run_path("saved/run.py", run_name="__main__")
"""


@pytest.mark.parametrize("backend", ["triton", "cutedsl"])
def test_the_generated_python_runs_without_stepwell(tmp_path, backend):
    stepwell.compile(Counter(), (torch.ones(4),), backend=backend).save(tmp_path / "saved")
    with next(tmp_path.glob("saved/kernels/*.py")).open("a") as kernel:
        kernel.write("# edited\n")
    run_python(WITHOUT_STEPWELL, tmp_path)


def test_a_cubin_that_the_driver_refuses_is_built_again(artifact, monkeypatch):
    def launcher_for(kernel, binary, device_index, arch):
        if binary.cubin == b"too new":
            raise StepwellError("device kernel image is invalid")
        return binary

    monkeypatch.setattr(executable, "launcher_for", launcher_for)
    monkeypatch.setattr(executable, "architecture_of", lambda device: 90)
    loaded = stepwell.load(artifact)
    saved = loaded.compiled.binaries[90]
    loaded.compiled.binaries[90] = [dataclasses.replace(binary, cubin=b"too new") for binary in saved]
    assert list(loaded._load_kernels(torch.device("cuda", 0)).values()) == saved
