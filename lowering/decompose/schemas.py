"""What PyTorch's schemas say of an op: its arguments, what it mutates and aliases, and whether it has other effects."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ... import torch_api
from ...ir.errors import StepwellError
from .registry import VIEW_RULES, Rule
from .tensors import Unsupported

# Products, convolutions, attention, sorting and collectives are called on purpose. Any other call is a fallback.
_LIBRARY = {
    *("mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "vdot", "matmul", "linear", "bilinear"),
    *("einsum", "tensordot", "inner", "linalg_matmul", "linalg_multi_dot", "_int_mm", "_scaled_mm"),
    *("_grouped_mm", "_scaled_grouped_mm", "_scaled_mm_v2", "_weight_int4pack_mm", "_weight_int8pack_mm"),
    *("convolution", "_convolution", "convolution_backward", "conv1d", "conv2d", "conv3d"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "scaled_dot_product_attention"),
    *("sort", "argsort", "msort", "topk", "kthvalue"),
}
_LIBRARY_PREFIXES = ("aten._scaled_dot_product_", "_c10d_functional.", "c10d.", "higher_order.flex_attention")
SEED_RANGE = (-(2**63), 2**63 - 1)  # a `randint` over it gives the generator's raw bits, and is no fallback either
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
_DECLARED_UPDATES = ("_native_batch_norm_legit", "_batch_norm_with_update")
# Whether these give a view or a copy depends on the strides of their input.
_MAY_COPY = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_CHANGES_METADATA = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"),
    *("resize_", "resize_as_", "set_"),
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
    overload: str = ""  # for an `out=` form, the overload that returns its results instead

    @property
    def op_name(self) -> str:
        return self.callee.split(".")[1]

    @property
    def is_library(self) -> bool:
        is_listed = self.callee.startswith("aten.") and self.op_name.removesuffix("_") in _LIBRARY
        return is_listed or self.callee.startswith(_LIBRARY_PREFIXES + _HOST_WORK)

    @property
    def is_in_place(self) -> bool:
        first = [parameter.name for parameter in self.parameters[:1] if not parameter.kwarg_only]
        return self.written_parameters() == first != []

    @property
    def keeps_statistics(self) -> bool:
        """Whether the op may write to running statistics, whose new values its rule gives after the results."""
        return self.callee.startswith("aten.") and self.op_name in (*_UNDECLARED_UPDATES, *_DECLARED_UPDATES)

    @property
    def may_copy(self) -> bool:
        return self.callee.startswith("aten.") and self.op_name in _MAY_COPY

    @property
    def changes_metadata(self) -> bool:
        return self.callee.startswith("aten.") and self.op_name in _CHANGES_METADATA

    @property
    def reads_storage(self) -> bool:
        """Whether the op addresses the memory under its input, rather than its elements."""
        return self.callee.startswith(("aten.as_strided", "aten.resize_"))

    @property
    def has_view_rule(self) -> bool:
        return self.rule_in(VIEW_RULES) is not None

    @property
    def may_autocast(self) -> bool:
        """Autocast leaves alone views, conversions, and ops that write to an argument."""
        if self.callee.startswith(_HOST_WORK) or self.written_parameters():
            return False
        return self.is_library or not (self.returns_alias or self.has_view_rule)

    def rule_names(self) -> tuple[str, ...]:
        """The names under which a rule for this op may stand, the most specific first."""
        namespace, name, *overload = self.callee.split(".")
        if namespace != "aten":
            return (self.callee,)
        if self.is_in_place:
            name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
        elif self.written_parameters() and (self.overload or not self.keeps_statistics):
            return (f"{name}.{self.overload}", name) if self.overload else ()
        return ".".join([name, *overload]), name

    def rule_in(self, table: dict[str, Rule]) -> Rule | None:
        if table is VIEW_RULES and self.overload:
            return None
        return next((table[name] for name in self.rule_names() if name in table), None)

    def bind(self, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments that were given, by name."""
        return {parameter.name: value for parameter, value in zip(self.parameters, args)} | kwargs

    def written_parameters(self, given: dict[str, Any] | None = None) -> list[str]:
        if given and given.get(_UNDECLARED_UPDATES.get(self.op_name, "")):
            return [name for name in ("running_mean", "running_var") if given.get(name) is not None]
        return [item.name for item in self.parameters if item.alias_info and item.alias_info.is_write]

    def call(self, rule: Callable[..., Any], context: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Calls a rule with the arguments that it takes."""
        if not self.parameters:
            return rule(context, *args, **kwargs)
        positions, names = _accepted_by(rule)
        given = self.bind(args, kwargs)
        positional, named = [], {}
        for parameter in _without_outputs(self.parameters):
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


def _without_outputs(parameters: Sequence[Any]) -> list[Any]:
    return [item for item in parameters if not (item.kwarg_only and item.alias_info and item.alias_info.is_write)]


def _returning_overload(packet: Any, parameters: Sequence[Any]) -> str:
    """The overload that takes the same arguments as an `out=` form but for its outputs, if there is one."""

    def describe(items: Sequence[Any]) -> list[tuple[str, str]]:
        return [(item.name, str(item.type)) for item in items if item.name not in _SHOWN_BY_RESULT]

    inputs = _without_outputs(parameters)
    for name in packet.overloads() if len(inputs) < len(parameters) else ():
        if describe(torch_api.schema_of(getattr(packet, name)).arguments) == describe(inputs):
            return name
    return ""


@cache
def schema_of(callee: str) -> Schema:
    namespace, name, *overload = callee.split(".")
    if namespace in ("number", "higher_order"):
        return Schema(callee, is_ordered=namespace == "higher_order")
    try:
        packet = getattr(torch_api.operators_in(namespace), name)
        op = getattr(packet, overload[0] if overload else "default")
    except (AttributeError, RuntimeError):
        raise StepwellError(f"PyTorch has no op '{callee}'; if it is a custom op, import its library first") from None
    schema = torch_api.schema_of(op)
    # Nothing is known of what a custom op does besides computing its results.
    is_custom = namespace not in ("aten", "prims", "stepwell")
    is_ordered = is_custom or torch_api.is_random(op) or not schema.returns or "assert" in name
    writes = [item.alias_info.is_write for item in schema.returns if item.alias_info]
    returning = _returning_overload(packet, schema.arguments)
    return Schema(callee, tuple(schema.arguments), False in writes, True in writes, is_ordered, returning)
