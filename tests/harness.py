"""Runs a function through Stepwell and holds it to eager PyTorch.

With a GPU, `check` launches the kernels. Without, it runs both interpreters and assembles the kernels for sm_90.
"""

import runpy
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from stepwell.compiler import Options, compile_program
from stepwell.dialects import prim
from stepwell.dialects.program import top_level
from stepwell.dialects.text import verify
from stepwell.lowering.importer import read_program
from stepwell.lowering.pipeline import default_pipeline
from stepwell.runtime.executable import Executable
from stepwell.runtime.interpreter import interpret
from stepwell.tools.arguments import copy_arguments, main_arguments
from stepwell.tools.numerics import compare, find_problem
from torch.utils._pytree import tree_leaves
from xdsl.passes import ModulePass

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ENGINES = ["gpu"] if DEVICE.type == "cuda" else ["prim", "kernel"]
DEFAULTS = {}  # options from pytest's command line


@dataclass(frozen=True)
class ForceSchedule(ModulePass):
    """Gives each kernel that sweeps a chosen schedule, so that small tensors exercise those meant for large ones."""

    name = "force-schedule"

    strategy: str
    tile: tuple[int, int]
    warps: int = 4
    window: int = 128

    def apply(self, ctx, op):
        for kernel in top_level(op, prim.KernelOp):
            scans = any(isinstance(inner, prim.ScanOp) for inner in kernel.block.ops)
            if kernel.length is not None and (scans or self.strategy != "split"):
                kernel.strategy, kernel.tile = self.strategy, list(self.tile)
                kernel.warps, kernel.window = self.warps, self.window


def forcing(*schedule, **options):
    """The default pipeline, with a schedule of the test's choosing."""
    before, after = default_pipeline().split(",schedule,")
    return [before, ForceSchedule(*schedule, **options), "schedule", after]


def on_device(inputs):
    """Copies that keep the strides of `inputs`, and share memory as they do."""
    storages = {}

    def move(tensor):
        storage = tensor.untyped_storage()
        moved = storages.setdefault(storage.data_ptr(), storage.clone() if DEVICE.type == "cpu" else storage.cuda())
        empty = torch.empty(0, dtype=tensor.dtype, device=DEVICE)
        return empty.set_(moved, tensor.storage_offset(), tensor.shape, tensor.stride())

    return [move(value) if isinstance(value, torch.Tensor) else value for value in inputs]


def check(function, *inputs, kernels=None, fallbacks=(), also=(), dynamic_shapes=None, magnitude=None, **options):
    """Compiles `function` for `inputs`, and compares it with eager on those and on each tuple in `also`.

    `magnitude(*inputs)` gives Σ|x| for results that are sums. Returns the executable.
    """
    if isinstance(function, torch.nn.Module):
        function = function.to(DEVICE)
    program = read_program(function, tuple(on_device(inputs)), dynamic_shapes)
    lowered = compile_program(program, Options(**DEFAULTS | options), after_pass=lambda _, ir: verify(ir))
    for engine in ENGINES:
        compiled = on_engine(lowered, program, engine)
        for case in (inputs, *also):
            compare_with_eager(compiled, function, program, case, magnitude)
    assert sorted(compiled.report.fallbacks) == sorted(fallbacks)
    assert kernels is None or len(compiled.report.kernels) == kernels, [k.name for k in compiled.report.kernels]
    if DEVICE.type == "cpu":
        compiled.build(90)
    return compiled


def on_engine(lowered, program, engine):
    """The same compiled code, run by another engine."""
    return Executable(
        lowered.compiled,
        lowered.report,
        program.weights,
        engine=engine,
        example_inputs=program.example_inputs,
        rebuild_outputs=program.rebuild_outputs,
    )


def compare_with_eager(compiled, function, program, case, magnitude=None):
    ours, theirs = on_device(case), on_device(case)
    wide = copy_arguments(main_arguments(program, (tuple(theirs), {})), widen=True)
    sums = magnitude and magnitude(*wide[len(wide) - len(case) :])

    def seeded(run):
        torch.manual_seed(1)
        with torch.no_grad():
            return run()

    exact = iter(seeded(lambda: interpret(program.module, wide, DEVICE, widen=True)))
    actual, eager = seeded(lambda: compiled(*ours)), seeded(lambda: function(*theirs))
    compiled.check()
    exact = (value for value in exact if isinstance(value, torch.Tensor))
    reference = [next(exact) if isinstance(leaf, torch.Tensor) else leaf for leaf in tree_leaves(eager)]
    assert not (problems := compare(actual, eager, reference, sums)), problems
    tensors = [(a, b) for a, b in zip(ours, theirs) if isinstance(a, torch.Tensor)]
    wide_tensors = [value for value in wide if isinstance(value, torch.Tensor)]
    for (mine, eagers), exact_input in zip(tensors, wide_tensors[len(wide_tensors) - len(tensors) :]):
        assert not (problem := find_problem(mine, eagers, exact_input)), f"an input afterwards: {problem}"
    assert sharing([*ours, *tree_leaves(actual)]) == sharing([*theirs, *tree_leaves(eager)])


def sharing(values):
    """For each tensor, the first that has the same storage."""
    pointers = [
        value.untyped_storage().data_ptr() for value in values if isinstance(value, torch.Tensor) and value.numel()
    ]
    return [pointers.index(pointer) for pointer in pointers]


def example(name):
    """The names that a file in `examples/` defines."""
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def run_python(code, folder):
    result = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.arange(4.0))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total.add_(x)
        return {"sums": (self.total * self.scale).cumsum(0), "count": 4}
