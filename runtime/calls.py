"""Calls into PyTorch by name, for the interpreter and for generated launchers. Neither xDSL nor sympy is imported."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import torch_api
from ..ir.errors import StepwellError
from ..tensor_memory import fill, shares_memory, without_repeats
from .attention import attend_in_pieces, differentiate_in_pieces
from .templates import run_traced

Function = Callable[..., Any]


def flatten(result: Any) -> list[Any]:
    """The leaves of what a call returned, without those that are `None`."""
    if isinstance(result, list | tuple | dict):
        return [leaf for item in (result.values() if isinstance(result, dict) else result) for leaf in flatten(item)]
    return [] if result is None else [result]


def _cond(predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any] = ()) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(condition: Function, body: Function, carried: Sequence[Any], captured: Sequence[Any] = ()) -> Any:
    if not flatten(condition(*carried, *captured))[0]:
        return tuple(copy_of(value) if isinstance(value, Tensor) else value for value in carried)  # never aliases
    while True:
        carried = flatten(body(*carried, *captured))
        if not flatten(condition(*carried, *captured))[0]:
            return tuple(carried)


def _with_autocast(
    device: torch.device | str,
    dtype: torch.dtype | None,
    enabled: bool,
    caches: bool | None,
    body: Function,
    *args: Any,
) -> Any:
    with torch.autocast(torch.device(device).type, dtype, enabled, caches):
        return body(*args)


def _with_grad_mode(enabled: bool, body: Function, *args: Any) -> Any:
    """Programs are run for inference, so the mode changes nothing."""
    return body(*args)


def tree_scan(combine: Function, inputs: Sequence[Tensor], captured: Sequence[Any] = ()) -> list[Tensor]:
    """The running combination along dimension 0, with O(n) work in O(log n) calls of `combine(*earlier, *later)`."""
    length = len(inputs[0])
    results = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
    if length < 2:
        return results
    pairs = combine(*(tensor[:-1:2] for tensor in inputs), *(tensor[1::2] for tensor in inputs), *captured)
    pairs = [pair.expand_as(tensor[1::2]) for pair, tensor in zip(flatten(pairs), inputs)]
    at_odd = tree_scan(combine, pairs, captured)
    for result, values in zip(results, at_odd):
        result[1::2] = values
    if length > 2:
        earlier = [values[: (length - 1) // 2] for values in at_odd]
        for result, values in zip(results, flatten(combine(*earlier, *(tensor[2::2] for tensor in inputs), *captured))):
            result[2::2] = values
    return results


def scan_slices(combine: Function, inputs: Sequence[Tensor], captured: Sequence[Any] = ()) -> list[Tensor]:
    """`tree_scan` for a `combine` that is written for single slices, so that it need not be pointwise."""
    on_stacks = torch.vmap(lambda *slices: flatten(combine(*slices, *captured)))
    return [torch.empty_like(tensor).copy_(result) for tensor, result in zip(inputs, tree_scan(on_stacks, inputs))]


# PyTorch's own versions of these trace their bodies again, or insist on a GPU.
_HIGHER_ORDER: dict[str, Function] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "wrap_with_autocast": _with_autocast,
    "wrap_with_set_grad_enabled": _with_grad_mode,
    "associative_scan": scan_slices,
    "template": run_traced,
    "flex_attention": attend_in_pieces,
    "flex_attention_backward": differentiate_in_pieces,
}


def _operator(namespace: str, name: str) -> Function | None:
    name, _, overload = name.partition(".")
    qualified = f"{namespace}.{name}"
    if not torch_api.is_harmless_operator(qualified):
        raise StepwellError(f"refusing to run {qualified}: a program may not reach files or the process around it")
    packet: Any = getattr(torch_api.operators_in(namespace), name, None)
    if not hasattr(packet, "overloads"):
        return None
    if not overload:
        return packet
    return getattr(packet, overload) if overload in packet.overloads() else None


@cache
def resolve(callee: str) -> Function:
    """The function behind a name such as `aten.add.Tensor`, `number.mul` or `higher_order.cond`."""
    namespace, _, name = callee.partition(".")
    if namespace == "number":
        function = torch_api.NUMBER_FUNCTIONS.get(name)
    elif namespace == "higher_order":
        function = _HIGHER_ORDER.get(name) or torch_api.higher_order_op(name)
    else:
        function = _operator(namespace, name)
    if function is None:
        advice = "" if namespace in ("aten", "number", "higher_order") else "; import the library that defines it first"
        raise StepwellError(f"PyTorch {torch.__version__} has no op {callee}{advice}")
    return function


def _failure(callee: str, error: Exception) -> StepwellError:
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return StepwellError(f"{callee} failed: {reason}")


def call(callee: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The leaves of the result, without those that are `None`."""
    try:
        return flatten(resolve(callee)(*args, **kwargs))
    except torch.OutOfMemoryError:
        raise  # callers catch this one by its class
    except (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError, AssertionError) as error:
        raise _failure(callee, error) from error


def copy_of(tensor: Tensor) -> Tensor:
    """A private copy with the same strides, so that a write to a repeated element reaches all of its repeats."""
    if tensor.layout is not torch.strided or tensor.numel() == 0:
        return tensor.clone()
    return fill(tensor.new_empty_strided(tensor.shape, tensor.stride()), tensor)


def write_through(callee: str, args: Sequence[Any], kwargs: Mapping[str, Any], which: int, value: Tensor) -> Tensor:
    """A copy of `args[0]` in which `value` has overwritten the view that is the callee's result number `which`."""
    source = args[0]
    if callee.startswith("aten.as_strided"):  # it addresses the storage, not the tensor
        storage = source.new_empty(0).set_(source.untyped_storage().clone())
        base = storage.as_strided(source.shape, source.stride(), source.storage_offset())
    else:
        base = copy_of(source)
    view = call(callee, [base, *args[1:]], kwargs)[which]
    if view.numel() and not shares_memory(view, base):
        raise StepwellError(f"cannot write through {callee}: with these strides it makes a copy, not a view")
    once = without_repeats(view)
    call("aten.copy_.default", [view[once], value[once]], {})
    return base


def conform(
    tensor: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, source: str | None = None
) -> Tensor:
    """The tensor if it has this layout, and otherwise a copy that has.

    Types record the strides that eager gave when the program was traced, and another device's ops may give others.
    """
    if tensor.shape != tuple(shape):
        raise StepwellError(f"expected a tensor of shape {list(shape)}, but PyTorch gave {list(tensor.shape)}", source)
    if tensor.dtype is not dtype:
        raise StepwellError(f"tracing recorded a tensor of {dtype}, but PyTorch gave one of {tensor.dtype}", source)
    if tensor.layout is not torch.strided:
        return tensor
    if not tensor.is_conj() and not tensor.is_neg():
        actual = tensor.stride()
        if actual == strides or 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, actual, strides)):
            return tensor
    return fill(torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device), tensor)
