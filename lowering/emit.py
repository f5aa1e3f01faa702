"""A kernel as source text for its back end."""

from typing import Any

from ..dialects import kernel
from ..dialects.attention import attend_in
from .cutedsl import emitter as cutedsl
from .cutedsl.attention_emitter import emit_attention
from .cutedsl.template_emitter import emit_template
from .triton import emitter as triton


def emit_kernel(function: kernel.FuncOp) -> dict[str, Any]:
    """The fields of a `runtime.report.Kernel`."""
    if function.strategy == "template":
        return (emit_attention if attend_in(function.body.block) else emit_template)(function)
    return (cutedsl if function.backend == "cutedsl" else triton).emit_kernel(function)
