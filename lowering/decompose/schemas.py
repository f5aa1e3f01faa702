"""What PyTorch's schemas say of an op: its arguments, what it mutates and aliases, and whether it has other effects."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ... import torch_api
from ...ir.errors import StepwellError
from .tensors import Unsupported

# Products, convolutions, attention, sorting and collectives are called on purpose. Any other call is a fallback.
_LIBRARY = {
    *("mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "vdot", "matmul", "linear", "bilinear"),
    *("einsum", "tensordot", "inner", "linalg_matmul", "linalg_multi_dot", "_int_mm", "_scaled_mm"),
    *("convolution", "_convolution", "convolution_backward", "conv1d", "conv2d", "conv3d"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "scaled_dot_product_attention"),
    *("sort", "argsort", "msort", "topk", "kthvalue"),
}
_LIBRARY_PREFIXES = ("aten._scaled_dot_product_", "_c10d_functional.", "c10d.", "higher_order.flex_attention")
# Reading a number off the device, and arithmetic on it, are the host's own work.
_HOST_WORK = ("number.", "aten.item.", "aten._local_scalar_dense.", "aten._assert_scalar.", "aten.sym_")

# These update their running statistics when the named argument is true, although their schemas do not say so.
_UNDECLARED_UPDATES = {
    "batch_norm": "training",
    "native_batch_norm": "training",
    "cudnn_batch_norm": "training",
    "_batch_norm_impl_index": "training",
    "instance_norm": "use_input_stats",
}
# The result's type already shows what these arguments ask for.
_SHOWN_BY_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


@dataclass(frozen=True)
class Schema:
    callee: str
    parameters: tuple[Any, ...] = ()
    returns_alias: bool = False
    returns_written: bool = False  # its results are the arguments that it mutates
    is_ordered: bool = True

    @property
    def op_name(self) -> str:
        return self.callee.split(".")[1]

    @property
    def is_library(self) -> bool:
        is_listed = self.callee.startswith("aten.") and self.op_name.removesuffix("_") in _LIBRARY
        return is_listed or self.callee.startswith(_LIBRARY_PREFIXES + _HOST_WORK)

    @property
    def is_in_place(self) -> bool:
        return self.written_parameters() == [parameter.name for parameter in self.parameters[:1]] != []

    def rule_names(self) -> tuple[str, ...]:
        """The names under which a rule for this op may stand, the most specific first."""
        namespace, name, *overload = self.callee.split(".")
        if namespace != "aten":
            return (self.callee,)
        if self.is_in_place:
            name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
        elif self.written_parameters():
            return ()
        return ".".join([name, *overload]), name

    def bind(self, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments that were given, by name."""
        return {parameter.name: value for parameter, value in zip(self.parameters, args)} | kwargs

    def written_parameters(self, given: dict[str, Any] | None = None) -> list[str]:
        if given and given.get(_UNDECLARED_UPDATES.get(self.op_name, "")):
            return ["running_mean", "running_var"]
        return [item.name for item in self.parameters if item.alias_info and item.alias_info.is_write]

    def call(self, rule: Callable[..., Any], context: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Calls a rule with the arguments that it takes."""
        if not self.parameters:
            return rule(context, *args, **kwargs)
        positions, names = _accepted_by(rule)
        given = self.bind(args, kwargs)
        positional, named = [], {}
        for parameter in self.parameters:
            value = given.get(parameter.name, parameter.default_value)
            if not parameter.kwarg_only and len(positional) < positions:
                positional.append(value)
            elif parameter.kwarg_only and parameter.name in names:
                named[parameter.name] = value
            elif parameter.name not in _SHOWN_BY_RESULT and value != parameter.default_value:
                raise Unsupported(f"its rule does not handle the argument '{parameter.name}'")
        return rule(context, *positional, **named)


@cache
def _accepted_by(rule: Callable[..., Any]) -> tuple[float, set[str]]:
    """How many arguments a rule takes by position, and which it takes by name."""
    parameters = list(inspect.signature(rule).parameters.values())[1:]
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return float("inf"), {parameter.name for parameter in parameters}
    count = sum(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
    return count, {parameter.name for parameter in parameters}


@cache
def schema_of(callee: str) -> Schema:
    namespace, name, *overload = callee.split(".")
    if namespace in ("number", "higher_order"):
        return Schema(callee, is_ordered=namespace == "higher_order")
    try:
        op = getattr(getattr(getattr(torch.ops, namespace), name), overload[0] if overload else "default")
    except (AttributeError, RuntimeError):
        raise StepwellError(f"PyTorch has no op '{callee}'; if it is a custom op, import its library first") from None
    schema = torch_api.schema_of(op)
    # Nothing is known of what a custom op does besides computing its results.
    is_ordered = namespace != "aten" or torch_api.is_random(op) or not schema.returns or "assert" in name
    writes = [item.alias_info.is_write for item in schema.returns if item.alias_info]
    return Schema(callee, tuple(schema.arguments), False in writes, True in writes, is_ordered)
