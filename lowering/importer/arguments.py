"""The names and literals that stand for PyTorch's callables and constants in IR text."""

import operator
from typing import Any

import torch

from ... import torch_api
from ...ir.dtypes import BY_TORCH_NAME, DType
from ...ir.errors import StepwellError
from ...ir.literals import PROGRAM_DEVICE, Named

GETITEM = "python.getitem"  # never reaches the IR
_PYTHON_FUNCTIONS: dict[Any, str] = {operator.getitem: GETITEM} | {
    function: f"number.{name}" for name, function in torch_api.NUMBER_FUNCTIONS.items()
}


def callee_name(target: Any) -> str | None:
    if isinstance(target, torch_api.OpOverload):
        return str(target)
    if isinstance(target, torch_api.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return _PYTHON_FUNCTIONS.get(target)


def _short_name(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def element_type(dtype: torch.dtype) -> DType:
    if _short_name(dtype) not in BY_TORCH_NAME:
        raise StepwellError(f"tensors of {dtype} are not supported")
    return BY_TORCH_NAME[_short_name(dtype)]


def literal(value: Any, device: str) -> Any:
    """`value` as IR text can hold it, in a program whose own kind of device is `device`."""
    match value:
        case None | bool():
            return value
        case int():
            return int(value)
        case float():
            return float(value)
        case str():
            return str.__str__(value)
        case complex():
            return Named("complex", (value.real, value.imag))
        case torch.dtype():
            return element_type(value)
        case torch.device():
            return PROGRAM_DEVICE if value.type == device else Named("device", value.type)
        case torch.layout():
            return Named("layout", _short_name(value))
        case torch.memory_format():
            return Named("memory_format", _short_name(value))
        case torch_api.OpOverload() | torch_api.HigherOrderOperator():
            return Named("operator", callee_name(value))
        case _:
            raise StepwellError(f"a value of type {type(value).__name__} cannot be part of a compiled program")
