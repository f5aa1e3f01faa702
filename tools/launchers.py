"""Launching single kernels on the GPU from the interpreter, so that each can be timed, or swapped for another."""

import torch
from xdsl.dialects.builtin import ModuleOp

from ..dialects import kernel
from ..dialects.program import top_level
from ..lowering.emit import emit_kernel
from ..runtime.build import build_all
from ..runtime.executable import architecture_of
from ..runtime.launch import Launch, launcher_for
from ..runtime.report import Kernel


def launchers_for(module: ModuleOp, device: torch.device) -> dict[str, Launch]:
    """One for each tiled kernel, if the device is a GPU."""
    functions = top_level(module, kernel.FuncOp)
    if device.type != "cuda" or not functions:
        return {}
    arch, kernels = architecture_of(device), [Kernel(**emit_kernel(function)) for function in functions]
    return {
        function.sym_name: launcher_for(emitted, binary, device.index, arch)
        for function, emitted, binary in zip(functions, kernels, build_all(kernels, arch))
    }
