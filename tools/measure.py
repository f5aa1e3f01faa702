"""Benchmarks one program: checks Stepwell's results, then times it and its peers on the same inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from .. import torch_api
from ..lowering.importer import Program
from ..runtime.executable import Executable
from .arguments import Call, main_arguments
from .errors import first_line
from .results import COMPILED, EAGER, Result
from .timing import floor_ms, median_ms
from .verify import verify


@dataclass(frozen=True)
class Peer:
    """Another way to run a program: eagerly, or through `torch.compile` with `options`."""

    name: str
    options: dict[str, Any] | None = None
    keywords: dict[str, Any] = field(default_factory=dict)  # passed to the program itself


USUAL_PEERS = (Peer(EAGER), Peer(COMPILED, options={}))


@torch.no_grad()
def measure(
    name: str, executable: Executable, program: Program, call: Call, device: torch.device, flops: int = 0
) -> Result:
    """Stepwell's side of a benchmark. `program` is what `executable` was compiled from, at the `aten` level."""
    outputs, problems = verify(executable, program, call, device)
    report = executable.report
    result = Result(name, problems, executable.engine_for(device), len(report.kernels), list(report.fallbacks))
    if not problems:
        tensors = torch_api.tree_leaves([main_arguments(program, call), outputs])
        traffic = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))
        result.floor_ms = floor_ms(traffic, flops, device)
        result.stepwell_ms = median_ms(partial(executable, *call[0], **call[1]), device)
    return result


@torch.no_grad()
def time_peers(
    result: Result, function: Callable[..., Any], call: Call, device: torch.device, peers: Sequence[Peer]
) -> None:
    for peer in peers:
        try:
            runner = function
            if peer.options is not None:
                torch.compiler.reset()  # or the code compiled for an earlier mode or size could be reused
                runner = torch.compile(function, options=peer.options)
            result.peers_ms[peer.name] = median_ms(partial(runner, *call[0], **call[1], **peer.keywords), device)
        except Exception as error:
            result.failed_peers[peer.name] = first_line(error)
