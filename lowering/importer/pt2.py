"""The one reader of `.pt2` files.

PyTorch's loader can unpickle objects and evaluate size expressions from an archive, so a `.pt2` deserves the same
trust as a Python script.
"""

import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from ... import torch_api
from ...ir.errors import StepwellError
from .containers import member_names
from .quiet import quietly, summary


def read_pt2(path: Path) -> ExportedProgram:
    _check_archive(path)
    torch_api.operators_in("stepwell")
    try:
        with quietly():
            programs = torch_api.load_exported_programs(str(path), _with_known_containers)
    except Exception as error:  # what a damaged archive makes the loader raise is not specified
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        if missing := re.search(r"failed to resolve (?:torch\.ops\.)?(\S+)", str(error)):
            reason = f"it calls {missing[1]}, which is not registered; import the module that defines it first"
        else:
            reason = summary(cause, limit=200)
        raise StepwellError(f"cannot load this exported program: {reason}", str(path)) from error
    if "model" not in programs and len(programs) != 1:
        raise StepwellError(f"expected one exported program in this archive, found {len(programs)}", str(path))
    return programs.get("model") or next(iter(programs.values()))


def _check_archive(path: Path) -> None:
    """PyTorch's reader skips the checksums, and would load damaged weights without a word."""
    try:
        with zipfile.ZipFile(path) as archive:
            # The sample inputs are an archive too, whose directory is found in place of a lost outer one.
            if min((member.header_offset for member in archive.infolist()), default=0) != 0:
                raise zipfile.BadZipFile
            if not any(name.endswith("archive_format") for name in archive.namelist()):
                raise StepwellError(
                    "this archive was not written by torch.export.save of torch 2.8 or later", str(path)
                )
            has_checksums = any(member.CRC for member in archive.infolist())  # torch can be told to write none
            if has_checksums and (member := archive.testzip()) is not None:
                raise StepwellError(f"the file is damaged: {member} fails its checksum", str(path))
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError):
        raise StepwellError("not a .pt2 archive, or one that is damaged or cut short", str(path)) from None
    except OSError as error:
        raise StepwellError(f"cannot read the file: {error.strerror}", str(path)) from None


def _with_known_containers(serialized_spec: str) -> str:
    """A description of nested values, with a dict or tuple in place of each class that this process does not know."""
    protocol, spec = json.loads(serialized_spec)
    return json.dumps([protocol, _plain_spec(spec)])


def _plain_spec(spec: dict[str, Any]) -> dict[str, Any]:
    kind, context = spec["type"], spec["context"]
    children = [_plain_spec(child) for child in spec["children_spec"]]
    # A named tuple's own class is in its context.
    if kind is not None and not torch_api.is_known_container(context if kind == "collections.namedtuple" else kind):
        names = member_names(_decoded(context), len(children))
        kind, context = "builtins.tuple" if names is None else "builtins.dict", json.dumps(names)
    return {"type": kind, "context": context, "children_spec": children}


def _decoded(context: Any) -> Any:
    try:
        return json.loads(context)
    except (TypeError, ValueError):
        return context
