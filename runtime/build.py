"""Kernel source to cubin, through the disk cache. None of it needs a GPU, and a cache hit imports no compiler."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from ..ir.errors import StepwellError
from .assembler import check_asms, without_packed_integers
from .cache import cache_folder, write_entry
from .cutedsl import ENTRY, toolchain
from .cutedsl.helper import built_by_helper
from .cutedsl.objects import compile_object
from .fitting import check_fit, naming_other_target, with_stages_that_fit
from .parallel import build_each
from .report import ALIGNMENT, Kernel
from .scratch import scratch_folder_to
from .triton_cache import private_triton_cache
from .wgmma import with_private_operands

WARP_SIZE = 32
# LLVM ends the process at an architecture that it does not know.
ARCHITECTURES = (70, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)

_FIXED_OPTIONS = {"enable_reflect_ftz": False}  # eager keeps denormals in its math functions
_ENTRY_FORMAT = 3


@dataclass(frozen=True)
class Binary:
    """A cubin, and what it takes to launch it. CuteDSL's lies in an object file, with host code that knows the rest."""

    cubin: bytes = field(repr=False)
    entry: str
    parameters: int = 0  # the kernel's own, then the scratch pointers that Triton appends
    threads: int = 0
    shared_bytes: int = 0
    toolchain: str | None = None  # that an object file can be loaded with

    def launch_settings(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "cubin"}


def check_architecture(arch: object) -> None:
    if type(arch) is not int or arch not in ARCHITECTURES:
        raise StepwellError(f"unknown GPU architecture {arch!r}; choose from {', '.join(map(str, ARCHITECTURES))}")


def build_all(kernels: Sequence[Kernel], arch: int) -> list[Binary]:
    """Builds each distinct kernel once."""
    folders = [_entry_folder(kernel, arch, ()) for kernel in kernels]
    binaries = {folder: binary for folder in set(folders) if (binary := _read_entry(folder))}
    missing = {folder: kernel for folder, kernel in zip(folders, kernels) if folder not in binaries}
    if missing:
        binaries.update(zip(missing, build_each(lambda kernel: build(kernel, arch), missing.values())))
    return [binaries[folder] for folder in folders]


def build(kernel: Kernel, arch: int, unaligned: tuple[int, ...] = ()) -> Binary:
    """`unaligned` lists the pointer parameters of which no alignment may be assumed."""
    folder = _entry_folder(kernel, arch, unaligned)
    if binary := _read_entry(folder):
        return binary
    with scratch_folder_to(f"build {kernel.name}") as scratch, naming_other_target(kernel, arch):
        check_asms(kernel, arch)
        path = folder / "kernel.py"  # both back ends read a function's source from its file
        if not _holds(path, kernel.source) and not write_entry(path, kernel.source.encode()):
            (path := scratch / path.name).write_bytes(kernel.source.encode())
        if kernel.backend == "cutedsl":
            check_fit(kernel, arch, kernel.options.get("shared_bytes", 0))
            job = kernel, path, arch, unaligned
            binary = Binary(built_by_helper(*job, scratch) or compile_object(*job), ENTRY, toolchain=toolchain())
        else:
            binary = with_stages_that_fit(kernel, lambda staged: _compile(staged, path, arch, unaligned, scratch))
    record = {"launch": binary.launch_settings(), "checksum": _checksum(binary)}
    if write_entry(folder / "kernel.cubin", binary.cubin):
        write_entry(folder / "kernel.json", json.dumps(record).encode())
    return binary


def _holds(path: Path, source: str) -> bool:
    """A cubin records when its source was written, so to write that again would change it."""
    try:
        return path.read_bytes() == source.encode()
    except OSError:
        return False


@cache
def triton_version() -> str:
    try:
        return metadata.version("triton")
    except metadata.PackageNotFoundError:  # nightly builds of PyTorch install it under another name
        return import_module("triton").__version__


def compiler_of(kernel: Kernel) -> str:
    return toolchain() if kernel.backend == "cutedsl" else triton_version()


def _entry_folder(kernel: Kernel, arch: int, unaligned: tuple[int, ...]) -> Path:
    options = sorted((kernel.options | _FIXED_OPTIONS).items())
    key = (_ENTRY_FORMAT, kernel.name, kernel.source, kernel.signature, options, arch, unaligned, compiler_of(kernel))
    return cache_folder() / "kernels" / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


def _checksum(binary: Binary) -> str:
    return hashlib.sha256(binary.cubin + json.dumps(binary.launch_settings()).encode()).hexdigest()


def _read_entry(folder: Path) -> Binary | None:
    """The binary in a cache entry, or None if that is missing or damaged."""
    try:
        record = json.loads((folder / "kernel.json").read_bytes())
        binary = Binary((folder / "kernel.cubin").read_bytes(), **record["launch"])
        return binary if _checksum(binary) == record["checksum"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _compile(kernel: Kernel, path: Path, arch: int, unaligned: tuple[int, ...], scratch: Path) -> Binary:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    promises = {
        (position,): [["tt.divisibility", ALIGNMENT]]
        for position, type_ in enumerate(kernel.signature.values())
        if type_.startswith("*") and position not in unaligned
    }
    namespace: dict[str, Any] = {"__name__": "stepwell_kernel"}
    try:
        exec(compile(kernel.source, path, "exec"), namespace)
        source = ASTSource(namespace[kernel.name], kernel.signature, attrs=promises)
        target = GPUTarget("cuda", arch, WARP_SIZE)
        options = kernel.options | _FIXED_OPTIONS
        with private_triton_cache(scratch):
            compiled: Any = triton.compile(source, target=target, options=options)
            if (ptx := with_private_operands(without_packed_integers(compiled.asm["ptx"]))) != compiled.asm["ptx"]:
                (scratch / "mended.ptx").write_bytes(ptx.encode())
                options |= {"ir_override": str(scratch / "mended.ptx")}
                compiled = triton.compile(source, target=target, options=options)
    except OSError:
        raise
    except Exception as error:
        reason = str(error).strip().rpartition("\n")[2] or type(error).__name__
        raise StepwellError(f"Triton cannot build {kernel.name} for sm_{arch}: {reason}", str(path)) from error

    facts = compiled.metadata
    check_fit(kernel, arch, facts.shared, facts.tmem_size or 0)
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise StepwellError(f"{kernel.name} needs Triton's scratch memory, which Stepwell does not provide", str(path))
    entry = re.search(r"\.entry\s+[\w$]+\s*\(([^)]*)\)", compiled.asm["ptx"])
    assert entry is not None, "the PTX has no entry point"
    threads = facts.num_warps * WARP_SIZE
    return Binary(compiled.asm["cubin"], facts.name, entry[1].count(".param"), threads, facts.shared)
