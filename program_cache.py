"""The cache of whole programs: from a program as imported to its launcher and kernels, without running a pass."""

import hashlib
import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import sympy
import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from . import torch_api
from .dialects.calls import CallOp
from .dialects.template import TEMPLATE_CALLEE
from .dialects.text import print_module
from .ir.passes import pipeline_text
from .ir.remarks import Remark
from .lowering.pipeline import PASSES
from .runtime.build import triton_version
from .runtime.cache import cache_folder, write_entry
from .runtime.cutedsl import cutedsl_version
from .runtime.report import Kernel, Report

_FEWEST_CALLS = 100  # a smaller program is lowered in a moment
_KNOWN_NAMESPACES = ("aten.", "number.", "higher_order.", "stepwell.")  # whose ops mean the same in every process


def _source_digest() -> str:
    root = Path(__file__).parent
    folders = (root / name for name in ("ir", "dialects", "lowering", "runtime"))
    files = sorted([*root.glob("*.py"), *(file for folder in folders for file in folder.rglob("*.py"))])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


_SOURCE = _source_digest()  # now, since the files may change while this process runs their old code


def entry_for(module: ModuleOp, passes: Sequence[ModulePass], *settings: object) -> Path | None:
    """Where a program's code is kept, or None if it depends on something that no key can hold, such as a user's pass.

    The module holds its target. `settings` are all else that the compiler goes by.
    """
    callees = [op.callee for op in module.walk() if isinstance(op, CallOp)]
    if len(callees) < _FEWEST_CALLS or any(PASSES.get(step.name) is not type(step) for step in passes):
        return None
    if TEMPLATE_CALLEE in callees or not all(callee.startswith(_KNOWN_NAMESPACES) for callee in callees):
        return None
    versions = _SOURCE, torch.__version__, sympy.__version__, triton_version(), cutedsl_version()
    state = torch_api.library_settings(), torch.get_default_dtype()
    key = repr((versions, state, pipeline_text(passes), settings)) + print_module(module)
    return cache_folder() / "programs" / hashlib.sha256(key.encode()).hexdigest()[:32]


def write_program(entry: Path, host_source: str, kernels: dict[str, Kernel], report: Report) -> None:
    record = {
        "host": host_source,
        "kernels": {name: asdict(kernel) for name, kernel in kernels.items()},
        "fallbacks": report.fallbacks,
        "remarks": [asdict(remark) for remark in report.remarks],
    }
    write_entry(entry, zlib.compress(json.dumps(record).encode(), 1))  # which also holds a checksum


def read_program_entry(entry: Path) -> tuple[str, dict[str, Kernel], Report] | None:
    """The launcher's source, the kernels and the report, or None if the entry is missing or damaged."""
    try:
        record: dict[str, Any] = json.loads(zlib.decompress(entry.read_bytes()))
        kernels = {name: Kernel(**fields) for name, fields in record["kernels"].items()}
        remarks = [Remark(**fields) for fields in record["remarks"]]
        return record["host"], kernels, Report(list(kernels.values()), record["fallbacks"], remarks, {})
    except (OSError, zlib.error, ValueError, KeyError, TypeError):
        return None
