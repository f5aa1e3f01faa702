"""Dealing with `ptxas`: finding its complaints about a user's inline asm, and keeping clear of a fault of its own."""

import os
import re
import subprocess
from functools import lru_cache

from ..ir.errors import StepwellError
from .report import Kernel

_COMPLAINT = re.compile(r"(?:error|fatal)\s*:\s*(?!\s|Ptx assembly aborted)(.*)")
_PACKED = re.compile(r"^\t(add|min|max)\.([su])16x2 \t(%r\d+), (%r\d+), (%r\d+);", re.MULTILINE)


def without_packed_integers(ptx: str) -> str:
    """LLVM pairs up 16-bit integers, and `ptxas` 12.8 to 13.0 can lose a constant operand of such an instruction."""
    halves = r"\1.\g<2>16 a_low, a_low, b_low; \1.\g<2>16 a_high, a_high, b_high;"
    apart = r"mov.b32 {a_low, a_high}, \4; mov.b32 {b_low, b_high}, \5;"
    registers = ".reg .b16 a_low, a_high, b_low, b_high;"
    return _PACKED.sub(rf"\t{{ {registers} {apart} {halves} mov.b32 \3, {{a_low, a_high}}; }}", ptx)


def check_asms(kernel: Kernel, arch: int) -> None:
    """Assembles each asm alone, so that an error is about the user's line and not about a generated kernel."""
    for asm in kernel.asms:
        if complaints := complaints_about(asm["ptx"], arch):
            listing = "".join(f"\n    {line.strip()}" for line in asm["text"].strip().splitlines())
            message = f"this asm does not assemble for sm_{arch}: {'; '.join(complaints[:3])}{listing}"
            raise StepwellError(message, asm["source"])


@lru_cache(maxsize=256)
def complaints_about(body: str, arch: int) -> tuple[str, ...]:
    """What `ptxas` finds wrong with the body of a kernel."""
    from triton.backends.nvidia.compiler import get_ptxas, ptx_get_version, sm_arch_from_capability

    ptxas, target = get_ptxas(arch), sm_arch_from_capability(arch)
    major, minor = divmod(ptx_get_version(ptxas.version), 10)
    ptx = f".version {major}.{minor}\n.target {target}\n.address_size 64\n.visible .entry alone() {{\n{body}\n}}\n"
    command = [ptxas.path, f"--gpu-name={target}", "-o", os.devnull, "-"]
    done = subprocess.run(command, input=ptx, capture_output=True, text=True)
    if done.returncode == 0:
        return ()
    return tuple(dict.fromkeys(_COMPLAINT.findall(done.stderr))) or (done.stderr.strip() or "ptxas failed",)
