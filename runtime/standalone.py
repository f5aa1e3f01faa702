"""Running an artifact where Stepwell is not installed: it carries a script, and the few modules that launch kernels."""

import ast
import json
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from ..tensor_files import restore_tensors

_ROOT = Path(__file__).parents[1]
_NEED_XDSL = ("runtime/interpreter", "dialects", "asm_operator")

SCRIPT = '''"""Runs the Python in this folder, edits included. It needs a GPU, torch and the kernels' back end.

`python run.py` calls the program on its example inputs, and `load()` gives it as a function.
"""

import sys
from pathlib import Path

import torch

FOLDER = Path(__file__).resolve().parent
sys.path.append(str(FOLDER / "runtime.zip"))  # last, so that an installed Stepwell comes first

from stepwell.runtime.artifact import load_sources
from stepwell.torch_api import tree_map_only


def load():
    return load_sources(FOLDER)


if __name__ == "__main__":
    program = load()
    if program.example_inputs is None or not torch.cuda.is_available():
        sys.exit("this needs a GPU, and a program that was saved with example inputs")
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cuda, program.example_inputs)
    results = program(*args, **kwargs)
    program.check()
    print(results)
'''

_DTYPES = {
    **{"BOOL": "bool", "U8": "uint8", "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64"},
    **{"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
}


def read_own_tensors(path: Path) -> dict[str, torch.Tensor]:
    """What `save_tensors` wrote, without the safetensors library: a length, a header in JSON, and the data."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    data = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)[8 + length :]
    metadata = header.pop("__metadata__")

    def read(name: str) -> torch.Tensor:
        entry = header[name]
        stored = data[slice(*entry["data_offsets"])].clone()
        return stored.view(getattr(torch, _DTYPES[entry["dtype"]])).view(entry["shape"])

    return restore_tensors(metadata, header, read)


def write_runtime(path: Path, sources: Iterable[str]) -> None:
    """A zip of the modules that loading imports, and of those that the generated `sources` do."""
    pending = [_ROOT / "runtime/artifact.py", *(file for text in sources for file in _imports(text, _ROOT))]
    files: set[Path] = set()
    while pending:
        file = pending.pop()
        if file not in files and not file.relative_to(_ROOT).as_posix().startswith(_NEED_XDSL):
            files.add(file)
            packages = [folder / "__init__.py" for folder in file.parents if _ROOT in folder.parents]
            pending += [*packages, *_imports(file.read_text(encoding="utf-8"), file.parent)]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("stepwell/__init__.py"), "")
        for file in sorted(files):
            name = f"stepwell/{file.relative_to(_ROOT).as_posix()}"
            archive.writestr(zipfile.ZipInfo(name), file.read_bytes(), zipfile.ZIP_DEFLATED)


def _imports(source: str, folder: Path) -> Iterator[Path]:
    """The files of Stepwell that a module in `folder` imports."""
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.ImportFrom):
            continue
        parts = (node.module or "").split(".")
        if node.level or parts[0] == "stepwell":
            base = (
                [folder, *folder.parents][node.level - 1].joinpath(*parts) if node.level else _ROOT.joinpath(*parts[1:])
            )
            for stem in (base, *(base / alias.name for alias in node.names)):
                found = (file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file())
                yield from (file for file in found if stem != _ROOT)
