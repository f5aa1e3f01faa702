"""The PyTorch operator behind `inline_asm_elementwise`: eagerly, and under tracing, autograd and `vmap`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import torch_api
from .dialects.asm_signature import ASM_CALLEE, Signature, dtypes_named, read_signature
from .ir.errors import StepwellError

_SCHEMA = "(Tensor[] inputs, str asm_str, str constraints, str[] dtypes, int pack) -> Tensor[]"  # .pt2 has no dtype[]
_RUNTIME = os.path.join(os.path.dirname(__file__), "runtime", "")
_USUAL_LENGTH = 2**24  # of the tensors that eager kernels are scheduled for
_NO_GRADIENT = "inline_asm_elementwise has no gradient; detach its inputs, or use a torch.autograd.Function"


def call(inputs: Sequence[Tensor], asm_str: str, constraints: str, dtypes: list[torch.dtype], pack: int) -> Any:
    """Refuses the derivatives that an operator cannot refuse by itself: PyTorch would take its tangents for zero."""
    settings = (asm_str, constraints, [str(dtype).removeprefix("torch.") for dtype in dtypes], pack)
    if not torch.compiler.is_compiling() and torch_api.is_under_torch_func():
        return _UnderTorchFunc.apply(lambda *tensors: _operator(list(tensors), *settings), *inputs)
    has_floats = any(dtype.is_floating_point for dtype in dtypes)
    if has_floats and any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in inputs):
        raise StepwellError(_NO_GRADIENT)
    return torch.ops.stepwell.inline_asm_elementwise.default(list(inputs), *settings)


class _UnderTorchFunc(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(run: Callable[..., list[Tensor]], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(run(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.gives_floats = [result.is_floating_point() for result in output]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise StepwellError(_NO_GRADIENT)

    @staticmethod
    def jvp(ctx: Any, *grad_inputs: Any) -> Any:
        if any(ctx.gives_floats):
            raise StepwellError(_NO_GRADIENT)
        return (None,) * len(ctx.gives_floats)


@torch.library.custom_op("stepwell::inline_asm_elementwise", mutates_args=(), schema=_SCHEMA)
def _operator(inputs: list[Tensor], asm_str: str, constraints: str, dtypes: list[str], pack: int) -> list[Tensor]:
    with _at_the_users_line():
        signature = _signature(inputs, asm_str, constraints, dtypes, pack)
        shape, order = _layout(inputs)
        if 0 in shape:
            return _empty_results(inputs, dtypes)
        flat = [tensor.detach().resolve_neg().expand(shape).permute(order).contiguous().view(-1) for tensor in inputs]
        if flat[0].is_cuda:
            results = _kernel(signature)(*flat)
        else:
            from .runtime.interpreter.ptx import evaluate

            results = evaluate(signature, flat)
    strides = torch.empty_permuted(shape, order, device="meta").stride()
    return [result.as_strided(shape, strides).detach() for result in results]


@_operator.register_fake
def _trace(inputs: list[Tensor], asm_str: str, constraints: str, dtypes: list[str], pack: int) -> list[Tensor]:
    with _at_the_users_line():
        _signature(inputs, asm_str, constraints, dtypes, pack)
        return _empty_results(inputs, dtypes)


@_operator.register_vmap
def _batch(_: Any, dims: Sequence[Any], inputs: list[Tensor], *settings: Any) -> tuple[list[Tensor], list[int]]:
    """The batch becomes one more dimension to broadcast over."""
    batches = [tensor[None] if dim is None else tensor.movedim(dim, 0) for tensor, dim in zip(inputs, dims[0])]
    rank = max(batch.ndim for batch in batches)
    results = _operator([batch[(slice(None), *[None] * (rank - batch.ndim))] for batch in batches], *settings)
    return results, [0] * len(results)


# An op of its own, so that `torch.compile` can trace a backward pass that is never run.
@torch.library.custom_op("stepwell::inline_asm_gradient", mutates_args=())
def _gradient(incoming: list[Tensor], of: Tensor) -> Tensor:
    raise StepwellError(_NO_GRADIENT)


def _backward(context: Any, incoming: list[Tensor | None]) -> tuple[Any, ...]:
    given = [gradient for gradient in incoming if gradient is not None]
    gradients = [
        _gradient(given, given[0].new_empty(shape, dtype=dtype)) if is_needed else None
        for shape, dtype, is_needed in context.inputs
    ]
    return gradients, None, None, None, None


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.inputs = [(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in inputs[0]]


_gradient.register_fake(lambda incoming, of: torch.empty_like(of))
_operator.register_autograd(_backward, setup_context=_remember_inputs)


def _signature(inputs: list[Tensor], asm_str: str, constraints: str, dtypes: list[str], pack: int) -> Signature:
    if len(devices := {str(tensor.device) for tensor in inputs}) > 1:
        raise StepwellError(f"the inputs must be on one device, not on {' and '.join(sorted(devices))}")
    given = dtypes_named([str(tensor.dtype).removeprefix("torch.") for tensor in inputs])
    return read_signature(asm_str, constraints, pack, given, dtypes_named(dtypes))


def _layout(inputs: list[Tensor]) -> tuple[Sequence[int], list[int]]:
    """The shape of the results, and their dimensions from the outermost in memory to the innermost."""
    try:
        broadcast = torch.broadcast_tensors(*inputs)
    except (RuntimeError, ValueError):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in inputs)
        raise StepwellError(f"the shapes {shapes} do not broadcast") from None
    return broadcast[0].shape, torch_api.pointwise_order(broadcast)


def _empty_results(inputs: list[Tensor], dtypes: list[str]) -> list[Tensor]:
    shape, order = _layout(inputs)
    return [torch.empty_permuted(shape, order, dtype=getattr(torch, name), device=inputs[0].device) for name in dtypes]


@lru_cache(maxsize=256)
def _kernel(signature: Signature) -> Any:
    """The asm alone, compiled for vectors of any length. It is written as IR, since nothing can be traced in here."""
    from .compiler import compile
    from .dialects.text import parse_module
    from .ir.literals import format_literal

    names = [f"%input{position}" for position in range(len(signature.inputs))]
    arguments = ", ".join(f"{name}: !prim.tensor<[s0], {item.dtype}>" for name, item in zip(names, signature.inputs))
    results = ", ".join(f"%output{position}" for position in range(len(signature.outputs)))
    types = ", ".join(f"!prim.tensor<[s0], {output.dtype}>" for output in signature.outputs)
    dtypes = [output.dtype.torch_name for output in signature.outputs]
    settings = ", ".join(map(format_literal, (signature.asm, signature.constraints, dtypes, signature.pack)))
    text = f"""
    host.symbol(s0, low=1, hint={_USUAL_LENGTH})
    func.func @main({arguments}) -> ({types}) {{
      {results} = aten.call @{ASM_CALLEE}([{", ".join(names)}], {settings}) : {types}
      func.return {results} : {types}
    }}"""
    compiled = compile(parse_module(text, "inline_asm_elementwise"), backend="triton", strict=True)
    return lambda *inputs: torch_api.tree_leaves(compiled(*inputs))


@contextmanager
def _at_the_users_line() -> Iterator[None]:
    try:
        yield
    except StepwellError as error:
        from .lowering.importer.locations import running_line

        frame = running_line()
        if frame and frame[0].startswith(_RUNTIME):  # an interpreter knows the line better
            frame = None
        reason = str(error).removeprefix(f"{error.source}: ")
        raise StepwellError(f"inline_asm_elementwise: {reason}", frame and f"{frame[0]}:{frame[1]}") from None
