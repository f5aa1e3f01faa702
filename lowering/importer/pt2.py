"""The one reader of `.pt2` files. Unless a file is trusted, `screen.py` keeps its content from running."""

import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ... import torch_api
from ...ir import limits
from ...ir.errors import StepwellError
from .containers import member_names
from .module import import_trace
from .program import Program, main_arguments
from .quiet import quietly, summary
from .screen import screen_payloads, screen_pickle, screen_program
from .trace import trace_of_export

_PAYLOADS = ("data/weights/", "data/constants/")
_SYMBOL_NUMBERS = 10**7  # the loader counts up to the highest, one by one


def import_pt2(path: Path, trust: bool = False) -> Program:
    inspector = _Inspector(trust)
    try:
        trace = trace_of_export(_load(path, inspector))
        for node, (name, _) in trace.weights.items():
            if node.users and name in inspector.without_data:
                raise StepwellError(f"the weight {name!r:.80} was saved without data, as a fake tensor is", str(path))
        return _without_unfit_samples(import_trace(trace))
    except StepwellError as error:
        error.args = (f"{error}{_versions(inspector)}",)
        raise
    except Exception as error:  # the loader checks no types, so damage shows late, and as any error at all
        raise StepwellError(f"cannot load this exported program: {_reason(error, inspector)}", str(path)) from error


def _without_unfit_samples(program: Program) -> Program:
    try:
        if program.example_inputs is not None:
            main_arguments(program, program.example_inputs)
    except (LookupError, TypeError, AttributeError):
        program.example_inputs = None
    return program


def _load(path: Path, inspector: "_Inspector") -> ExportedProgram:
    try:
        inspector.empty_members = _check_archive(path)
        torch_api.operators_in("stepwell")
        with quietly():
            programs = torch_api.load_exported_programs(
                str(path), _with_known_containers, inspector.inspect, inspector.trust
            )
    except StepwellError as error:
        raise StepwellError(str(error), str(path)) from None
    if "model" not in programs and len(programs) != 1:
        raise StepwellError(f"expected one exported program in this archive, found {len(programs)}", str(path))
    return programs.get("model") or next(iter(programs.values()))


class _Inspector:
    """Sees each member before PyTorch's loader does."""

    def __init__(self, trust: bool) -> None:
        self.trust = trust
        self.torch_version: object = None
        self.empty_members: set[str] = set()
        self.without_data: set[str] = set()  # the names of weights
        self._ops = self._zeros = 0

    def inspect(self, name: str, read: Callable[[], bytes]) -> None:
        if name.startswith("models/"):
            self._inspect_program(read())
        elif name.lower().endswith(".pt") and (content := read()):  # the loader finds a member in any case
            if zipfile.is_zipfile(io.BytesIO(content)):
                with zipfile.ZipFile(io.BytesIO(content)) as archive:
                    _check_expansion(archive, len(content))
            if name.startswith(_PAYLOADS) and not self.trust:
                screen_pickle(name, content)
        elif name.endswith(".json") and name.startswith(_PAYLOADS):
            config = _parse(read())
            if not self.trust:
                screen_payloads(config)
            self._find_weights_without_data(config, name.rpartition("/")[0])

    def _inspect_program(self, text: bytes) -> None:
        self._ops += text.count(b'"target"')
        limits.within(limits.OPS, self._ops, "the ops of the program")
        program = _parse(text)
        self.torch_version = program.get("torch_version")
        for symbol in program.get("range_constraints", ()):
            if found := re.fullmatch(r"uf?(.*)", symbol, re.DOTALL):
                limits.within(_SYMBOL_NUMBERS, int(found[1]), "the number of a symbol")
        if not self.trust:
            screen_program(program)

    def _find_weights_without_data(self, config: Any, folder: str) -> None:
        """For a weight that was saved without data, the loader makes zeros of any size that the file names."""
        for name, payload in config["config"].items():
            meta = payload["tensor_meta"]
            if f"{folder}/{payload['path_name']}".lower() not in self.empty_members or meta["device"]["type"] == "meta":
                continue
            if elements := math.prod(abs(size["as_int"]) for size in meta["sizes"]):
                self.without_data.add(name)
                self._zeros += elements
        limits.within(limits.ZEROS, self._zeros, "the elements of weights without data")


def _parse(text: bytes) -> Any:
    limits.within(limits.GRAPH_ITEMS, sum(map(text.count, b",[{")), "the commas and brackets of a JSON file")
    return json.loads(text.decode())  # as the loader decodes it


def _reason(error: Exception, inspector: _Inspector) -> str:
    cause: BaseException = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    if missing := re.search(r"failed to resolve (?:torch\.ops\.)?(\S+)", str(error)):
        reason = f"it calls {missing[1]}, which is not registered; import the module that defines it first"
    else:
        reason = summary(cause, limit=200)
    return reason + _versions(inspector)


def _versions(inspector: _Inspector) -> str:
    if inspector.torch_version in (None, torch.__version__):
        return ""
    return f" (it was saved by torch {inspector.torch_version!s:.40}, and this is torch {torch.__version__})"


def _check_archive(path: Path) -> set[str]:
    """Gives the empty members. PyTorch's reader skips the checksums, and would load damaged weights without a word."""
    if not path.is_file():
        raise StepwellError("a .pt2 must be a plain file")
    try:
        with zipfile.ZipFile(path) as archive:
            # The sample inputs are an archive too, whose directory is found in place of a lost outer one.
            if min((member.header_offset for member in archive.infolist()), default=0) != 0:
                raise zipfile.BadZipFile
            if not any(name.endswith("archive_format") for name in archive.namelist()):
                raise StepwellError("this archive was not written by torch.export.save of torch 2.8 or later")
            _check_expansion(archive, path.stat().st_size)
            has_checksums = any(member.CRC for member in archive.infolist())  # torch can be told to write none
            if has_checksums and (member := archive.testzip()) is not None:
                raise StepwellError(f"the file is damaged: {member} fails its checksum")
            return {member.filename.partition("/")[2].lower() for member in archive.infolist() if not member.file_size}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError):
        raise StepwellError("not a .pt2 archive, or one that is damaged or cut short") from None
    except OSError as error:
        raise StepwellError(f"cannot read the file: {error.strerror}") from None


def _check_expansion(archive: zipfile.ZipFile, size: int) -> None:
    unpacked = sum(member.file_size for member in archive.infolist())
    limits.within(limits.FREE_EXPANSION_BYTES + limits.EXPANSION * size, unpacked, "the bytes that it unpacks to")
    for member in archive.infolist():
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack past their size
            raise StepwellError(f"{member.filename} is compressed in a way that PyTorch cannot read")
        if member.filename.endswith(".json") or "/models/" in member.filename:
            limits.within(limits.GRAPH_BYTES, member.file_size, f"the bytes of {member.filename}")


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
