"""A template means what its reference computes, with its hooks interpreted at whichever level they are."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ...dialects.template import SplicedOp, TemplateOp
from ...ir.literals import Ref, map_leaves
from ...ir.templates import HOOK_LANES
from ..templates import run_traced
from .frame import Frame, runs


@runs(TemplateOp)
def _template(frame: Frame, op: TemplateOp, *actuals: Tensor) -> list[Tensor]:
    tensors = list(map(frame.in_memory, op.operands, actuals))
    hooks = [lambda *values, block=region.block: frame.run_isolated(block, values) for region in op.regions]
    results = run_traced(op.key, tensors[: op.inputs], hooks, tensors[op.inputs :], op.parameters)
    return list(map(frame.conform, op.results, results))


def run_spliced(op: SplicedOp, bodies: Sequence[Callable[..., Any]], registers: list[Any], *operands: Any) -> list[Any]:
    """`bodies` are the hooks, as the kernel interpreter runs blocks."""

    def run_hook(body: Callable[..., Any], *tiles: Tensor) -> list[Tensor]:
        running = body(registers, tiles)
        try:
            while True:
                next(running)
        except StopIteration as end:
            return [end.value[0].expand(HOOK_LANES)]

    tensors = tensors_of(op.tensors, operands)
    hooks = [partial(run_hook, body) for body in bodies]
    results = run_traced(op.key, tensors[: -op.outputs], hooks, (), op.parameters)
    for (buffer, _, _), output, result in zip(op.tensors[-op.outputs :], tensors[-op.outputs :], results):
        output.copy_(result)
        operands[buffer.position].is_written = True
    return []


def tensors_of(entries: list[list[Any]], operands: Sequence[Any]) -> list[Tensor]:
    """Each entry is [buffer, shape, strides], with references to the operands."""
    tensors = []
    for buffer, *layout in entries:
        shape, strides = map_leaves(
            lambda leaf: int(operands[leaf.position]) if isinstance(leaf, Ref) else leaf, layout
        )
        tensors.append(operands[buffer.position].elements.as_strided(shape, strides))
    return tensors
