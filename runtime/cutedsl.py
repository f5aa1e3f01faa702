"""Building CuteDSL kernels."""

from functools import cache
from importlib import metadata

from ..ir.errors import StepwellError

OLDEST_ARCHITECTURE = 80


@cache
def cutedsl_version() -> str | None:
    """None unless CuteDSL is installed. It does not import it, which takes a second."""
    try:
        return metadata.version("nvidia-cutlass-dsl")
    except metadata.PackageNotFoundError:
        return None


def require_cutedsl() -> str:
    if (version := cutedsl_version()) is None:
        raise StepwellError("CuteDSL is not installed; install it with: pip install 'stepwell[cutedsl]'")
    return version
