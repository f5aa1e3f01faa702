"""Any dump can be edited and run."""

import json
import re
from pathlib import Path

import pytest
import stepwell
import torch

PROGRAMS = """import torch

def mixed():
    def function(x, weights, rows, state):
        state.mul_(2)
        sums = torch.zeros(9, 70, device=x.device).index_add(0, rows, weights)
        return x.flip(0).cumsum(0).flip(0).sum(), ((weights.half() * 3 + 1) > 2) * weights.softmax(1), sums
    return function, (torch.randn(70_000), torch.randn(40, 70), torch.randint(9, (40,)), torch.randn(5))

def dynamic():
    return lambda x: (x.cumsum(1), x.var(1)), (torch.randn(3, 100),), ({1: torch.export.Dim("n", min=2)},)

class Windows(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("whole", whole := torch.zeros(6))
        self.register_buffer("part", whole[2:4])

    def forward(self, first, second):
        self.whole.add_(1)
        first.add_(2)
        return self.part + second

def windows():
    memory = torch.zeros(3)
    return Windows(), (memory[:2], memory[1:])

def layer():
    return torch.nn.LayerNorm(100), (torch.randn(8, 100),)
"""


@pytest.fixture
def dump(cli):
    Path("p.py").write_text(PROGRAMS)

    def write(name, level="*"):
        cli("run", f"p.py:{name}", "--dump-ir", "dump")
        return sorted(Path("dump").glob(f"*-{level}.mlir"))

    return write


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text())
    assert count
    path.write_text(text)


@pytest.mark.parametrize("name", ["mixed", "dynamic"])
def test_every_level_continues_to_the_same_kernels(dump, name):
    files = {file.read_text().partition("\n")[2]: file for file in dump(name)}.values()
    first, *others = ([kernel.source for kernel in stepwell.compile(file).report.kernels] for file in files)
    assert [file.name for file, kernels in zip(list(files)[1:], others) if kernels != first] == []


def test_a_changed_schedule_takes_effect(cli, dump):
    (file,) = dump("layer", "schedule")
    edit(file, r'strategy="block", tile=\[\d+, \d+\]', 'strategy="loop", tile=[2, 32]')
    (kernel,) = json.loads(cli("explain", file, "--json"))["kernels"]
    assert kernel["strategy"] == "loop" and "tl.arange(0, 32)" in kernel["code"]
    assert "verified" in cli("run", file, "--verify", "--engine", "gpu" if torch.cuda.is_available() else "kernel")


@pytest.mark.parametrize(
    ("pattern", "replacement", "cause"),
    [
        (r"tile=\[\d+, \d+\]", "tile=[1, 100]", "powers of two"),
        ('"block"', '"blocks"', "'strategy'.*choose from \"flat\""),
        (r"tile=\[\d+, \d+\]", "tile=[2, 4]", "do not fit in its tile"),
        ('"block"', '"split"', "cannot be split"),
        ('"block"', '"serial", width=8', "serial strategy"),
        (r"scalar\.rsqrt", "scalar.rsqr", "scalar.rsqr"),
        (r"scalar\.rsqrt\(%", "scalar.rsqrt(%absent", "before assignment"),
    ],
)
def test_a_mistake_has_its_line_and_column(cli, dump, pattern, replacement, cause):
    (file,) = dump("layer", "schedule")
    edit(file, pattern, replacement)
    line = next(at for at, text in enumerate(file.read_text().splitlines(), 1) if replacement in text)
    assert re.search(rf"{file.name}:{line}:\d+: .*{cause}", cli("run", file, fails=True))


def test_line_ends_a_byte_order_mark_and_comments_change_nothing(cli, dump):
    (file,) = dump("layer", "fuse")
    before = cli("opt", file)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_text().replace("\n", '  // why, é "\r\n').encode())
    assert cli("opt", file) == before and "verified" in cli("run", file, "--verify")


def test_text_alone_runs_on_seeded_weights_and_inputs_but_makes_no_artifact(cli, dump):
    (file,) = dump("layer", "import")
    for tensors in Path("dump").glob("*.safetensors"):
        tensors.unlink()
    out = cli("run", file, "--verify")
    assert "random; the weights are random" in out and "verified" in out and out == cli("run", file, "--verify")
    assert "is missing" in cli("compile", file, "-o", "artifact", fails=True)


def test_text_without_locations_is_its_own_source(cli):
    lines = [
        "func.func @main(%x: !prim.tensor<[3], f32>) -> !prim.tensor<[], f32> {",
        "  %y = aten.call @aten.median.default(%x) : !prim.tensor<[], f32>",
        "  func.return %y : !prim.tensor<[], f32>",
        "}",
    ]
    Path("median.mlir").write_text("\n".join(lines))
    assert "median.mlir:2: aten.median.default has no lowering" in cli("run", "median.mlir", "--strict", fails=True)


@pytest.mark.filterwarnings("ignore:.*shares memory")
def test_weights_and_inputs_overlap_as_they_did(cli, dump):
    (imported,) = dump("windows", "import")
    assert "= [3, 1]" in cli("run", imported, "--verify")


@pytest.mark.parametrize("name", ["weights.safetensors", "inputs.safetensors", "00-import.mlir", "02-fuse.mlir"])
def test_a_dump_replaces_only_a_dump(cli, dump, name):
    Path("mine").mkdir()
    Path("mine", name).write_text("mine")
    assert f"holds the {name} of another" in cli("run", "p.py:layer", "--dump-ir", "mine", fails=True)
    assert [path.read_text() for path in Path("mine").iterdir()] == ["mine"]


def test_a_dump_stays_out_of_the_artifact(cli, dump):
    assert "outside the artifact" in cli("compile", "p.py:layer", "-o", "out", "--dump-ir", "out/ir", fails=True)
    assert not Path("out").exists()


def test_a_command_overwrites_no_file_that_it_reads(cli, dump):
    (imported,) = dump("layer", "import")
    for command in (f"run {imported} --output dump/inputs.safetensors", "explain p.py:layer --html p.py"):
        assert "would overwrite it" in cli(*command.split(), fails=True)
