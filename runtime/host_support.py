"""What generated host code calls: checks of inputs, and calls into PyTorch. A `label` names an input in errors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_api
from ..ir.errors import LayoutError, StepwellError
from ..tensor_memory import copy_with_strides, has_strides, may_repeat_places
from ..tensor_memory import fill as fill
from . import calls
from .allocation import empty as empty
from .allocation import fresh_workspace as fresh_workspace
from .calls import conform as conform
from .calls import copy_of as copy_of
from .calls import resolve as resolve


def _kind(value: object) -> str:
    return "None" if value is None else type(value).__name__


def unpack_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], count: int, names: tuple[str, ...]
) -> Sequence[Any]:
    if len(args) != count:
        also = f", and {', '.join(names)} by name" if names else ""
        advice = "; pass each input by position or by name, as its example was" if kwargs or names else ""
        expected = f"{count} positional input{'' if count == 1 else 's'}{also}"
        raise StepwellError(f"expected {expected}; got {len(args)}{advice}")
    if not kwargs and not names:
        return args
    if kwargs.keys() != set(names):
        raise StepwellError(f"expected the named inputs {list(names)}, got {list(kwargs)}")
    return [*args, *(kwargs[name] for name in names)]


def unpack_sequence(label: str, value: Any, length: int) -> Sequence[Any]:
    members = value
    if not isinstance(value, list | tuple):
        children = None if isinstance(value, Mapping) else torch_api.tree_children(value)
        if children is None:
            raise StepwellError(f"{label}: expected a list or tuple of {length}, got {_kind(value)}")
        members = children[0]
    if len(members) != length:
        raise StepwellError(f"{label}: expected {length} item{'' if length == 1 else 's'}, got {len(members)}")
    return members


def unpack_mapping(label: str, value: Any, keys: tuple[Any, ...]) -> list[Any]:
    if isinstance(value, Mapping):
        if tuple(value) != keys:  # the program may have iterated over it
            raise StepwellError(f"{label}: expected the keys {list(keys)}, in that order, got {list(value)}")
        return [value[key] for key in keys]
    # A registered class that names its members, as a dataclass does, is traced as the dict of them.
    members, context = torch_api.tree_children(value) or ([], None)
    if isinstance(context, list | tuple) and context and list(keys) in (list(context), context[0]):
        return list(members)
    raise StepwellError(f"{label}: expected a dict with the keys {list(keys)}, got {_kind(value)}")


def expect_tensor(label: str, value: Any, dtype: torch.dtype, rank: int) -> None:
    if not isinstance(value, Tensor):
        raise StepwellError(f"{label}: expected a tensor, got {_kind(value)}")
    if value.dtype is not dtype:
        raise StepwellError(f"{label}: expected dtype {dtype}, got {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        raise StepwellError(f"{label}: expected a dense tensor, got a {'nested' if value.is_nested else 'sparse'} one")
    if type(value) is not Tensor and torch_api.overrides_dispatch(value):
        raise StepwellError(f"{label}: expected a tensor that holds its own data, got {_kind(value)}")
    if value.ndim != rank:
        dimensions = f"{rank} dimension{'' if rank == 1 else 's'}"
        raise StepwellError(f"{label}: expected a shape of {dimensions}, got {list(value.shape)}")


def wrong_shape(label: str, tensor: Tensor, shape: Sequence[int], formula: str | None = None) -> StepwellError:
    expected = f"{formula} = {list(shape)}" if formula else list(shape)
    return StepwellError(f"{label}: expected shape {expected}, got {list(tensor.shape)}")


def expect_number(label: str, value: Any, integer: bool) -> None:
    if not (type(value) is int if integer else isinstance(value, int | float)):
        raise StepwellError(f"{label}: expected {'an int' if integer else 'a number'}, got {_kind(value)}")


def expect_range(label: str, value: int, low: int | None, high: int | None, multiple_of: int) -> None:
    if low == high and low is not None and value != low:
        raise StepwellError(f"{label} must be {low}, but is {value}")
    if low is not None and value < low:
        raise StepwellError(f"{label} must be at least {low}, but is {value}")
    if high is not None and value > high:
        raise StepwellError(f"{label} must be at most {high}, but is {value}")
    if value % multiple_of:
        raise StepwellError(f"{label} must be a multiple of {multiple_of}, but is {value}")


def expect_constant(label: str, value: Any, traced: Any) -> None:
    if isinstance(traced, torch.device):
        same = isinstance(value, torch.device) and value.type == traced.type
    elif isinstance(traced, float):
        same = isinstance(value, float) and value.hex() == traced.hex()  # NaN is itself, and -0.0 is not 0.0
    else:
        same = (
            isinstance(value, type(traced)) and isinstance(value, bool) == isinstance(traced, bool) and value == traced
        )
    if not same:
        given = "a tensor" if isinstance(value, Tensor) else repr(value)
        raise StepwellError(f"{label}: the program was traced for the constant {traced!r}, got {given}")


def expect_device(label: str, tensor: Tensor, device: str) -> None:
    if device not in (tensor.device.type, str(tensor.device)):
        raise StepwellError(f"{label}: expected a tensor on {device}, got one on {tensor.device}")


def common_device(labels: Sequence[str], *tensors: Tensor) -> torch.device:
    device = tensors[0].device
    for label, tensor in zip(labels, tensors):
        if tensor.device != device:
            raise StepwellError(f"{label} is on {tensor.device}, but {labels[0]} is on {device}")
    return device


def arranged(label: str, tensor: Tensor, strides: tuple[int, ...], fixed: bool = False) -> Tensor:
    """The tensor with these strides and no autograd history. A `fixed` one is mutated or aliased: no copy will do."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    lazy_sign = tensor.is_neg() or tensor.is_conj()  # its memory does not hold its values
    if has_strides(tensor, strides) and not lazy_sign:
        return tensor
    if fixed or may_repeat_places(tensor.shape, strides):
        found = "a negated or conjugated view" if lazy_sign else list(tensor.stride())
        raise LayoutError(f"{label}: the program was compiled for the strides {list(strides)}, got {found}")
    return copy_with_strides(tensor, strides)


def _located(error: StepwellError, source: str | None) -> StepwellError:
    return error if error.source else StepwellError(str(error), source)


def call(source: str | None, callee: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    try:
        return calls.call(callee, args, kwargs)
    except StepwellError as error:
        raise _located(error, source) from error.__cause__


def call_once(kept: dict[Any, list[Any]], name: str, device: torch.device, *arguments: Any) -> list[Any]:
    """The results of the first such call on this device."""
    if (results := kept.get((name, device))) is not None:
        return results
    results = call(*arguments)
    if device.type == "cuda":
        if torch.cuda.is_current_stream_capturing():  # nothing has been computed yet
            return results
        torch.cuda.current_stream(device).synchronize()  # the next call may come on another stream
    return kept.setdefault((name, device), results)


def write_through(source: str | None, *arguments: Any) -> Tensor:
    try:
        return calls.write_through(*arguments)
    except StepwellError as error:
        raise _located(error, source) from error.__cause__
