"""CuteDSL at run time: building kernels, launching them, and the library that generated ones import."""

import hashlib
import platform
import threading
from functools import cache
from importlib import metadata, resources

from ...ir.errors import StepwellError

OLDEST_ARCHITECTURE = 80
ENTRY = "launch"  # the host function that a kernel's file defines

lock = threading.Lock()  # CuteDSL traces through global state


@cache
def cutedsl_version() -> str | None:
    """None unless CuteDSL is installed, with tvm-ffi. It imports neither, which takes a second."""
    try:
        metadata.version("apache-tvm-ffi")
        return metadata.version("nvidia-cutlass-dsl")
    except metadata.PackageNotFoundError:
        return None


def require_cutedsl() -> str:
    if (version := cutedsl_version()) is None:
        raise StepwellError("CuteDSL is not installed; install it with: pip install 'stepwell[cutedsl]'")
    return version


def toolchain() -> str:
    """All that a built kernel depends on, apart from its own source and the GPU."""
    return f"CuteDSL {require_cutedsl()} on {platform.machine()}, library {_library_digest()}"


@cache
def _library_digest() -> str:
    folder = resources.files(__name__) / "device"  # which an artifact holds in a zip file
    files = sorted((file for file in folder.iterdir() if file.name.endswith(".py")), key=lambda file: file.name)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
