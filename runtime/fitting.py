"""Holding a built kernel to what its GPU has. A schedule only estimates that, and may be for another GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TypeVar

from ..ir.errors import StepwellError
from ..ir.hardware import TENSOR_MEMORY_COLUMNS, shared_bytes_of
from .report import Kernel

Built = TypeVar("Built")


class _TooLarge(StepwellError):
    pass


def check_fit(kernel: Kernel, arch: int, shared_bytes: int, tensor_columns: int = 0) -> None:
    """The assembler checks neither. The driver would refuse the first, and the second would fail on the GPU."""
    needs = [
        (shared_bytes, shared_bytes_of(arch), "bytes of shared memory"),
        (tensor_columns, TENSOR_MEMORY_COLUMNS, "columns of tensor memory"),
    ]
    for needed, most, unit in needs:
        if needed > most:
            raise _TooLarge(f"{kernel.name} takes {needed} {unit}, and a block of sm_{arch} has {most}")


def with_stages_that_fit(kernel: Kernel, build: Callable[[Kernel], Built]) -> Built:
    """Stages say how far ahead a Triton loop loads, so fewer take less memory and give the same results."""
    stages = kernel.options.get("num_stages", 1)
    try:
        return build(kernel)
    except _TooLarge:
        if stages == 1:
            raise
        return with_stages_that_fit(_in_stages(kernel, stages - 1), build)
    except StepwellError:
        if stages > 1:  # for sm_100, Triton 3.6 cannot load ahead in a loop that raises a fault flag
            with suppress(StepwellError):
                return build(_in_stages(kernel, 1))
        raise


def _in_stages(kernel: Kernel, stages: int) -> Kernel:
    return replace(kernel, options=kernel.options | {"num_stages": stages})


@contextmanager
def naming_other_target(kernel: Kernel, arch: int) -> Iterator[None]:
    try:
        yield
    except StepwellError as error:
        if kernel.target not in (None, arch):
            how = f"compile on such a GPU, or with `stepwell compile --arch sm_{arch}`"
            error.args = (f"{error}\nThe kernels were chosen for sm_{kernel.target}. To choose for sm_{arch}, {how}.",)
        raise
