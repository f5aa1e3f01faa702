"""What the importer hands to the compiler."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from xdsl.dialects.builtin import ModuleOp

Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # (args, kwargs)


@dataclass
class Program:
    """A module, and what its text does not hold."""

    module: ModuleOp
    weights: dict[str, Any] = field(default_factory=dict)  # the tensors themselves, by their names in the signature
    example_inputs: Inputs | None = None
    rebuild_outputs: Callable[[Any], Any] | None = None  # puts plainly nested results back into their own classes
