"""What a compilation produced, and what it has to say about it."""

from dataclasses import dataclass, field
from typing import Any

from ..ir.remarks import Remark

ALIGNMENT = 16  # bytes; what a kernel assumes of its pointers, so that it can use vector loads
MAX_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class Kernel:
    """A generated kernel. `source` is a Python file that defines the function `name`."""

    name: str
    backend: str
    strategy: str
    source: str = field(repr=False)
    signature: dict[str, str] = field(repr=False)  # each parameter's type, such as "*fp32" or "i64", in order
    options: dict[str, Any] = field(repr=False)
    asms: list[dict[str, Any]] = field(default_factory=list, repr=False)  # the user's, for `check_asms`
    template: dict[str, Any] | None = field(default=None, repr=False, compare=False)  # the user's file, for errors
    target: int | None = field(default=None, repr=False, compare=False)  # the architecture that it was scheduled for


@dataclass
class Report:
    kernels: list[Kernel]
    fallbacks: list[str]  # the ops left to eager PyTorch for want of a lowering
    remarks: list[Remark]
    timings: dict[str, float]  # seconds, by pass or step
