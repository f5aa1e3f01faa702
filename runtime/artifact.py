"""Saved programs. Loading one and launching its kernels needs neither xDSL nor the passes.

    manifest.json         the format, the report, how to launch each kernel, and a checksum of each file
    host.py               guards and the launcher
    kernels/              each kernel's source, and its cubin or object file for each architecture built
    program.mlir          the final IR, for the interpreter
    imported.mlir         the program as imported, for inputs whose layout the kernels cannot serve
    weights.safetensors
    inputs.safetensors    example inputs, if there are any
    run.py, runtime.zip   what it takes to run the Python here without Stepwell

An artifact is code, and loading it runs that code. The checksums find damage, not tampering.
"""

import json
import os
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from ..ir.errors import StepwellError
from ..ir.remarks import Remark
from ..tensor_files import load_tensors, write_tensors
from ..whole_files import recover, replacing
from .build import Binary
from .executable import Compiled, Executable
from .levels import Level
from .report import Kernel, Report
from .standalone import SCRIPT, read_own_tensors, write_runtime

KIND = "stepwell-artifact"
FORMAT_VERSION = 1


def is_artifact(path: str | PathLike[str]) -> bool:
    """Whether `path` is a folder that `save` wrote, even if its manifest has since been cut short."""
    try:
        with (Path(path) / "manifest.json").open("rb") as manifest:
            return f'"kind": "{KIND}"'.encode() in manifest.read(4096)
    except OSError:
        return False


def save(executable: Executable, path: str | PathLike[str]) -> None:
    """A failure or a kill leaves what was there."""
    folder = Path(os.path.realpath(_as_path(path)))
    try:
        if _holds_working_folder(folder):
            raise StepwellError("saving replaces this folder, which holds the working one; name another", str(path))
        recover(folder)
        if folder.exists() and not is_artifact(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise StepwellError("this exists and is not a Stepwell artifact, so it is left alone", str(path))
        folder.parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder) as (draft,):
            (draft / "kernels").mkdir(parents=True)
            _write(executable, draft)
            if folder.is_dir():
                _carry_over(folder, draft, _listed_files(folder))
    except OSError as error:
        raise StepwellError(f"cannot write the artifact: {error.strerror}", os.fspath(path)) from None


def _as_path(path: str | PathLike[str]) -> Path:
    try:
        return Path(path)
    except TypeError:
        raise StepwellError(f"an artifact is named by a path, not by {type(path).__name__}") from None


def _holds_working_folder(folder: Path) -> bool:
    try:
        return Path.cwd().is_relative_to(folder)
    except FileNotFoundError:
        return False


def _listed_files(folder: Path) -> set[Path]:
    """Empty if the manifest is damaged, since a stale file does less harm than a lost one."""
    try:
        return {folder / name for name in json.loads((folder / "manifest.json").read_bytes())["contents"]["files"]}
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return set()


def _carry_over(old: Path, draft: Path, listed: set[Path]) -> None:
    """Keeps permissions, and the files that are not `listed` as the old artifact's, such as a tokenizer."""
    for item in old.iterdir():
        new = draft / item.name
        if item.is_dir() and not item.is_symlink() and not new.is_file():
            new.mkdir(exist_ok=True)
            _carry_over(item, new, listed)
        elif not new.exists() and item not in listed:
            _link_or_copy(item, new)
            continue
        with suppress(OSError):  # a stale file has no successor, and some file systems have no modes
            if item.is_dir() == new.is_dir():
                shutil.copymode(item, new)


def _link_or_copy(file: Path, new: Path) -> None:
    """A link is the same file, also to a process that has it open."""
    try:
        os.link(file, new, follow_symlinks=False)
    except OSError:
        shutil.copy2(file, new, follow_symlinks=False)


def _write(executable: Executable, folder: Path) -> None:
    compiled, report, weights = executable.compiled, executable.report, executable.weights
    (folder / "host.py").write_bytes(compiled.host_source.encode())
    (folder / "program.mlir").write_bytes(compiled.final.text.encode())
    if compiled.aten is not None:
        (folder / "imported.mlir").write_bytes(compiled.aten.text.encode())
    (folder / "run.py").write_bytes(SCRIPT.encode())
    write_runtime(folder / "runtime.zip", [kernel.source for kernel in compiled.kernels.values()])
    # A program that writes to a weight which shares memory would never launch its kernels.
    executable.check_no_overlap(weights.tensors, [at for at in executable.host.WRITTEN if at < len(weights.tensors)])
    write_tensors(dict(zip(weights.names, weights.tensors)), folder / "weights.safetensors")

    contents = {
        "kernels": [_write_kernel(compiled, position, folder) for position in range(len(compiled.kernels))],
        "architectures": list(compiled.binaries),
        "example_numbers": _write_examples(executable, folder),
        "fallbacks": report.fallbacks,
        "remarks": [asdict(remark) for remark in report.remarks],
        "timings": report.timings,
    }
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    contents["files"] = {file.relative_to(folder).as_posix(): _file_checksum(file) for file in files}
    manifest = {"kind": KIND, "format": FORMAT_VERSION, "checksum": _checksum(contents), "contents": contents}
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


def _write_kernel(compiled: Compiled, position: int, folder: Path) -> dict[str, Any]:
    launched_as, kernel = list(compiled.kernels.items())[position]
    stem = f"kernels/{position:02}_{kernel.name[:100]}"
    settings = asdict(kernel)
    (folder / f"{stem}.py").write_bytes(settings.pop("source").encode())
    for arch, binaries in compiled.binaries.items():
        (folder / _binary_name(stem, kernel.backend, arch)).write_bytes(binaries[position].cubin)
    launches = {str(arch): binaries[position].launch_settings() for arch, binaries in compiled.binaries.items()}
    return {"launched_as": launched_as, "stem": stem, "settings": settings, "launches": launches}


def _binary_name(stem: str, backend: str, arch: int) -> str:
    return f"{stem}.sm_{arch}.{'o' if backend == 'cutedsl' else 'cubin'}"


def _write_examples(executable: Executable, folder: Path) -> dict[str, Any] | None:
    """Writes the tensors among the example inputs and returns the rest, both by position among `@main`'s arguments."""
    if executable.example_inputs is None:
        return None
    _, inputs, _ = executable.host.check_inputs(*executable.example_inputs, executable.device)
    values = {str(position): value for position, value in enumerate(inputs, len(executable.weights.names))}
    tensors = {key: value for key, value in values.items() if isinstance(value, torch.Tensor)}
    write_tensors(tensors, folder / "inputs.safetensors")
    return {key: value for key, value in values.items() if key not in tensors}


def _checksum(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents).encode())


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def load(path: str | PathLike[str], *, cuda_graphs: bool = True) -> Executable:
    """Reads what `Executable.save` wrote. Kernels are built from their source for a GPU that has no cubins there."""
    folder = _as_path(path)
    if not folder.exists():
        recover(folder)
    try:
        return _open(folder, _read_manifest(folder), load_tensors, cuda_graphs)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(folder, f"it is not as manifest.json describes it ({error!r:.200})") from error


def _damaged(folder: Path, reason: str) -> StepwellError:
    return StepwellError(f"the artifact is damaged: {reason}; compile the program again", str(folder))


def load_sources(folder: Path) -> Executable:
    """For an artifact's `run.py`: builds its kernels from their source, which may have been edited."""
    contents = json.loads((folder / "manifest.json").read_bytes())["contents"]
    return _open(folder, contents | {"architectures": []}, read_own_tensors, cuda_graphs=False)


def _open(
    folder: Path, contents: dict[str, Any], read_tensors: Callable[[Path], dict[str, torch.Tensor]], cuda_graphs: bool
) -> Executable:
    def text(name: str) -> str:
        return (folder / name).read_bytes().decode()

    def level(name: str) -> Level:
        return Level(text(name), str(folder / name))

    def binary(record: dict[str, Any], arch: int) -> Binary:
        name = _binary_name(record["stem"], record["settings"]["backend"], arch)
        return Binary((folder / name).read_bytes(), **record["launches"][str(arch)])

    records = contents["kernels"]
    kernels = {item["launched_as"]: Kernel(source=text(f"{item['stem']}.py"), **item["settings"]) for item in records}
    binaries = {arch: [binary(record, arch) for record in records] for arch in contents["architectures"]}
    aten = level("imported.mlir") if "imported.mlir" in contents["files"] else None
    compiled = Compiled(text("host.py"), kernels, level("program.mlir"), None, aten, binaries)
    remarks = [Remark(**remark) for remark in contents["remarks"]]
    report = Report(list(kernels.values()), contents["fallbacks"], remarks, contents["timings"])
    weights = read_tensors(folder / "weights.safetensors")
    executable = Executable(compiled, report, weights, owns_weights=True, cuda_graphs=cuda_graphs)
    if contents["example_numbers"] is not None:
        values = contents["example_numbers"] | read_tensors(folder / "inputs.safetensors")
        inputs = [values[key] for key in sorted(values, key=int)]
        executable.example_inputs = executable.host.nest_inputs(torch.device("cpu"), *inputs)
    return executable


def _read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest's contents, once it and every file that it lists have been found whole."""
    if not (folder / "manifest.json").is_file():
        reason = "this is not a Stepwell artifact: it has no manifest.json"
        if dumped := sorted(folder.glob("*.mlir")):
            reason += f"; to run a dump, name one of its files, such as {dumped[0].name}"
        raise StepwellError(reason if folder.exists() else "there is no such folder", str(folder))
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
    except (OSError, ValueError):
        raise _damaged(folder, "manifest.json cannot be read") from None
    if not isinstance(manifest, dict) or manifest.get("kind") != KIND:
        raise StepwellError("this is not a Stepwell artifact: its manifest.json is of another kind", str(folder))
    if (version := manifest.get("format")) != FORMAT_VERSION:
        raise StepwellError(
            f"this Stepwell reads artifact format {FORMAT_VERSION}, not {version}; compile the program again",
            str(folder),
        )
    if "contents" not in manifest or manifest.get("checksum") != _checksum(manifest["contents"]):
        raise _damaged(folder, "manifest.json has changed")
    for name, checksum in manifest["contents"]["files"].items():
        try:
            if _file_checksum(folder / name) != checksum:
                raise _damaged(folder, f"{name} has changed")
        except OSError:
            raise _damaged(folder, f"{name} is missing or cannot be read") from None
    return manifest["contents"]
