"""`stepwell bisect` finds planted faults, and reduces the programs that show them."""

import shlex
from pathlib import Path

import pytest
import torch
from stepwell.dialects.scalar_table import SCALAR_OPS
from stepwell.runtime.interpreter.grid import launch
from stepwell.tools.bisect import search

PLANTED = """
import torch
from stepwell.dialects import kernel, prim, scalar
from stepwell.ir.builder import Builder, erase, replace
from xdsl.passes import ModulePass

def named(op, name):
    return [inner for inner in op.walk() if inner.name == name]

class BadFold(ModulePass):
    "abs(sin(x)) is not sin(x)"
    name = "bad-fold"
    def apply(self, ctx, module):
        for op in named(module, "scalar.abs"):
            if op.operands[0].owner in named(module, "scalar.sin"):
                replace(op, op.operands[0])

class BadKernel(ModulePass):
    name = "bad-kernel"
    def apply(self, ctx, module):
        for op in named(module, "scalar.tanh"):
            replace(op, op.operands[0])

class BadIR(ModulePass):
    name = "bad-ir"
    def apply(self, ctx, module):
        for op in named(module, "prim.scan"):
            op.dim = 7

def long():
    def function(x, w):
        for step in range(50):
            x = x * 1.01 + w
            x = (x * 9).sin().abs() if step == 31 else x.cos()
            x = x.flip(1) if step % 2 else x - 0.25
        return x
    return function, (torch.randn(4, 8), torch.randn(8))

class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8)
        self.register_buffer("calls", torch.zeros(()))
    def forward(self, x):
        self.calls.add_(1)
        x = self.linear(x.softmax(1))
        x = self.linear((x * 5).tanh_())
        return {"sums": x.cumsum(1) + self.calls, "rows": x.shape[0]}

def layers():
    return Layers(), (torch.randn(4, 8),)

def branched():
    def taken(x):
        for _ in range(5):
            x = (x * 3).cos()
        return (x * 9).sin().abs() + 1
    return lambda x: torch.cond(x.sum() > 0, taken, lambda x: x.exp(), (x,)), (torch.rand(9),)

def dynamic():
    def function(x):
        doubled = torch.cat([x, x * 2])
        return doubled[doubled > -9].sin().abs().sum() + x.shape[0], x.shape[0] * 2
    return function, (torch.randn(7),), ({0: torch.export.Dim.DYNAMIC},)
"""


@pytest.fixture
def bisect(cli):
    Path("planted.py").write_text(PLANTED)
    return lambda name, *flags, fails=True: cli(
        "bisect", f"planted.py:{name}", "--load", "planted.py", *flags, fails=fails
    )


def field(out, label):
    return next(line.removeprefix(f"{label}:").strip() for line in out.splitlines() if line.startswith(f"{label}:"))


def callees():
    return [
        line.split("@aten.")[1].split(".")[0]
        for line in Path("reduced/reduced.mlir").read_text().splitlines()
        if "@aten." in line
    ]


@pytest.mark.parametrize("name", ["layers", "dynamic"])
def test_a_right_program_passes_every_stage(bisect, name):
    out = bisect(name, fails=False)
    assert "verified" in out and "  tile                 agrees" in out and "no change" in out
    assert not Path("reduced").exists()


def test_a_size_among_the_results_verifies(bisect, cli):
    assert "verified" in cli("run", "planted.py:dynamic", "--verify")


def test_a_faulty_pass_is_named_and_200_ops_become_2(bisect, cli):
    out = bisect("long", "--insert-after", "simplify=bad-fold")
    assert field(out, "FAULT") == "the pass 'bad-fold' gives a wrong result"
    assert field(out, "reduced").startswith("202 ops to 2,") and callees() == ["sin", "abs"]
    command = field(out, "reproduce")
    assert f"// {command}\n" in Path("reduced/reduced.mlir").read_text()
    assert field(cli(*shlex.split(command)[1:], fails=True), "FAULT") == field(out, "FAULT")
    assert "verified" in cli("run", "reduced/reduced.mlir", "--verify")  # without the pass


def test_sizes_that_vary_or_come_from_data_are_reduced_too(bisect):
    bisect("dynamic", "--insert-after", "decompose=bad-fold")
    assert callees() == ["sin", "abs"]


def test_a_branch_is_opened_and_reduced(bisect):
    out = bisect("branched", "--insert-after", "decompose=bad-fold")
    assert field(out, "reduced").startswith("18 ops to 2,") and callees() == ["sin", "abs"]


def test_run_verifies_a_pass_that_changes_kernels_and_says_what_it_cannot(bisect, cli):
    flags = ("planted.py:layers", "--verify", "--load", "planted.py", "--device", "cpu")
    assert "WRONG" in cli("run", *flags, "--insert-after", "tile=bad-kernel", fails=True)
    assert field(cli("run", *flags), "unchecked").startswith("schedules and tiling")


@pytest.mark.parametrize("after", ["schedule", "tile"])
def test_a_faulty_kernel_is_named_among_others(bisect, after):
    out = bisect("layers", "--insert-after", f"{after}=bad-kernel")
    assert "'bad-kernel'" in field(out, "FAULT") and callees() == ["tanh_"]
    assert field(out, "kernel").startswith("map_tanh, from ") and "planted.py:" in field(out, "kernel")


def test_a_kernel_that_was_edited_in_a_dump_is_named(bisect, cli):
    cli("run", "planted.py:layers", "--dump-ir", "dump")
    tiled = next(Path("dump").glob("*-tile.mlir"))
    tiled.write_text(tiled.read_text().replace("scalar.tanh", "scalar.sin"))
    out = cli("bisect", tiled, fails=True)
    assert field(out, "FAULT") == "the IR as given gives a wrong result"
    assert field(out, "kernel").startswith("map_tanh")


def test_a_kernel_whose_code_departs_from_its_ir_is_named(bisect, monkeypatch):
    """Without a GPU, an interpreter stands in for each launcher."""

    def launchers_for(module, device):
        def launcher(function):
            def run(blocks, buffers, sizes):
                launch(function, buffers, sizes, blocks, None)
                buffers[-1].add_("tanh" in function.sym_name)

            return run

        return {op.sym_name: launcher(op) for op in module.ops if op.name == "kernel.func"}

    if torch.cuda.is_available():
        monkeypatch.setitem(vars(SCALAR_OPS["tanh"]), "triton", "libdevice.sin(a)")
    else:
        monkeypatch.setattr(search, "launchers_for", launchers_for)
    out = bisect("layers", "--no-reduce")
    assert field(out, "kernel").startswith("map_tanh") and "the fault is in its triton code" in out


def test_invalid_ir_and_a_second_run_of_a_pass_are_named(bisect):
    out = bisect("layers", "--insert-before", "decompose=bad-ir", "--insert-after", "simplify=bad-ir")
    assert field(out, "FAULT") == "the pass 'bad-ir (2)' leaves invalid IR" and callees() == ["cumsum"]


def test_the_command_loads_the_file_that_defines_a_custom_op(cli):
    """The two ops of its lowering are counted with it."""
    lines = [
        "import stepwell, torch",
        "@torch.library.custom_op('bisected::twice', mutates_args=[])",
        "def twice(x: torch.Tensor) -> torch.Tensor: return x * 2",
        "twice.register_fake(lambda x: torch.empty_like(x))",
        "stepwell.register_lowering(twice)(lambda x: x * 3)",
        "def program(): return lambda x: twice(x.exp()).sum(), (torch.ones(3),)",
    ]
    Path("own.py").write_text("\n".join(lines))
    out = cli("bisect", "own.py:program", fails=True)
    assert "'decompose'" in field(out, "FAULT") and field(out, "reduced").startswith("5 ops to 3,")
    assert field(out, "reproduce").endswith(f"--load {Path('own.py').resolve()}")


def test_another_programs_inputs_are_not_overwritten(bisect, cli):
    cli("run", "planted.py:layers", "--dump-ir", "dump")
    assert "safetensors of another program" in bisect("layers", "-o", "dump")
    assert "would overwrite" in cli("bisect", "dump/00-import.mlir", "-o", "dump", fails=True)
