"""`stepwell run`: compiles a program and runs it once."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import torch
from xdsl.passes import ModulePass

from ... import torch_api
from ...lowering.pipeline import PASSES, complete
from ...runtime.report import Report
from ...tensor_files import save_tensors
from ..devices import architecture_for, choose_device
from ..dump import as_tensor
from ..sources import aten_program, compile_source, open_on_device
from ..summary import show, show_report
from ..verify import SEED, verify

_SHOWN_OUTPUTS, _SHOWN_ELEMENTS = 8, 4


def main(arguments: Namespace) -> int:
    device = choose_device(arguments.device)
    source, call, origin = open_on_device(arguments, device)
    eager = aten_program(source) if arguments.verify else None
    if arguments.engine == "auto" and device.type != "cuda" and _has_late_custom_pass(arguments.passes or ()):
        arguments.engine = "kernel"
    executable = compile_source(source, arguments, call, device)
    executable.build(architecture_for(device))  # for the interpreter too: it shows that the kernels assemble

    if eager is not None:
        result, problems = verify(executable, eager, call, device)
    else:
        torch.manual_seed(SEED)
        result, problems = executable(*call[0], **call[1]), []
        executable.check()

    show("engine", _describe_engine(executable.engine_for(device), device))
    show_report(executable.report, architecture_for(device))
    show("inputs", origin)
    outputs = torch_api.tree_leaves(result)
    for position, output in enumerate(outputs[:_SHOWN_OUTPUTS]):
        show(f"output {position}", _describe_value(output))
    if len(outputs) > _SHOWN_OUTPUTS:
        print(f"and {len(outputs) - _SHOWN_OUTPUTS} more outputs")
    if arguments.output:
        kept = {str(at): value for at, value in enumerate(outputs) if isinstance(value, torch.Tensor | int | float)}
        save_tensors({name: as_tensor(value) for name, value in kept.items()}, arguments.output)
        show("saved", str(arguments.output))
    for problem in problems:
        show("WRONG", problem)
    if eager is not None and not problems:
        show("verified", "against eager PyTorch and an f64 reference")
        if unchecked := _unchecked_by(executable.engine_for(device), executable.report):
            show("unchecked", unchecked)
    return int(bool(problems))


def _has_late_custom_pass(passes: Iterable[ModulePass]) -> bool:
    """The prim engine would not show what such a pass does."""
    names = [step.name for step in complete(list(passes))]
    return any(name not in PASSES for name in names[names.index("outline") :])


def _unchecked_by(engine: str, report: Report) -> str | None:
    if engine == "gpu" or not report.kernels:
        return None
    parts = ["schedules and tiling, which --engine kernel runs"] * (engine == "prim")
    parts += ["the generated code, which only a GPU runs"]
    if any(kernel.strategy == "template" for kernel in report.kernels):
        parts += ["each template's own kernel, since its reference stood in for it"]
    return "; ".join(parts)


def _describe_engine(engine: str, device: torch.device) -> str:
    if engine == "gpu":
        return f"gpu ({torch.cuda.get_device_name(device)})"
    reason = "" if torch.cuda.is_available() else "there is no GPU, so "
    return f"{engine} interpreter on {device} ({reason}no kernel was launched)"


def _describe_value(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    dense = value.to_dense()
    last = dense.reshape(-1)[-_SHOWN_ELEMENTS:].tolist()
    texts = ["..."] * (dense.numel() > len(last)) + [f"{x:.6g}" if isinstance(x, float) else str(x) for x in last]
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} = [{', '.join(texts)}]"
