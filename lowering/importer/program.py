"""What the importer hands to the compiler."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...dialects.program import signature_of
from ...ir.literals import Ref

Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # (args, kwargs)


@dataclass
class Program:
    """A module, and what its text does not hold."""

    module: ModuleOp
    weights: dict[str, Any] = field(default_factory=dict)  # the tensors themselves, by their names in the signature
    example_inputs: Inputs | None = None
    rebuild_outputs: Callable[[Any], Any] | None = None  # puts plainly nested results back into their own classes
    kernel_positions: dict[str, str] = field(default_factory=dict)  # `file:line:column`, for those that came as text


def main_arguments(program: Program, call: Inputs) -> list[Any]:
    """The weights, then the inputs."""
    signature = signature_of(program.module)
    inputs = input_positions(signature.inputs, call)
    return [program.weights[name] for name in signature.weights] + [inputs[position] for position in sorted(inputs)]


def input_positions(nest: Any, given: Any) -> dict[int, Any]:
    """What is `given` where a signature's nest has `#2`, by that number."""
    if isinstance(nest, Ref):
        return {nest.position: given}
    members = nest.items() if isinstance(nest, dict) else enumerate(nest) if isinstance(nest, list | tuple) else ()
    found: dict[int, Any] = {}
    for key, inner in members:
        by_attribute = isinstance(key, str) and not hasattr(given, "__getitem__")  # a dataclass
        found |= input_positions(inner, getattr(given, str(key)) if by_attribute else given[key])
    return found
