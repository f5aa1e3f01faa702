"""Holds attention to eager on each back end. Unlike `harness.check`, it traces once, and assembles only if asked."""

import torch
from harness import DEVICE, ENGINES, on_device
from stepwell.compiler import Options, compile_program
from stepwell.dialects.text import verify
from stepwell.lowering.importer import read_program
from stepwell.runtime.cutedsl import cutedsl_version
from stepwell.runtime.executable import Executable
from stepwell.runtime.interpreter import interpret
from stepwell.tools.arguments import copy_arguments, main_arguments
from stepwell.tools.numerics import compare
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._pytree import tree_leaves

HAS_TEMPLATE = cutedsl_version() and (DEVICE.type == "cpu" or torch.cuda.get_device_capability() == (9, 0))
BACKENDS = ["triton", "cutedsl"] if HAS_TEMPLATE else ["triton"]


def inputs(length, batch=1, heads=2, width=64, dtype=torch.bfloat16):
    return tuple(torch.randn(batch, heads, length, width, dtype=dtype) for _ in range(3))


def mask_for(mask_mod, queries, keys=None, **options):
    return create_block_mask(mask_mod, None, None, queries, keys or queries, device=DEVICE, **options)


@torch.no_grad()
def agree(function, *given, also=(), dynamic_shapes=None, backends=BACKENDS, build=False, falls_back=False, **options):
    """Returns an executable for each back end."""
    program, cases, executables = read_program(function, tuple(on_device(given)), dynamic_shapes), [], []
    for case in map(on_device, (given, *also)):
        wide = copy_arguments(main_arguments(program, (tuple(case), {})), widen=True)
        eager = tree_leaves(function(*case))
        cases.append((case, eager, interpret(program.module, wide, DEVICE, widen=True)))
    for backend in backends:
        lowered = compile_program(program, Options(backend=backend, **options), after_pass=lambda _, ir: verify(ir))
        assert bool(lowered.report.fallbacks) == falls_back
        for engine in ENGINES:
            compiled = Executable(lowered.compiled, lowered.report, program.weights, engine=engine)
            for case, eager, reference in cases:
                assert not (problems := compare(tree_leaves(compiled(*case)), eager, reference)), (backend, problems)
            compiled.check()
        if build and DEVICE.type == "cpu":
            lowered.build(90)
        executables.append(lowered)
    return executables
