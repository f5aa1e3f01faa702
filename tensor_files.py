"""Named tensors in a safetensors file.

The format holds contiguous tensors of common dtypes, each once. What else there is to say of a tensor goes into the
file's metadata, so other programs can still read the file, and files that they write can be read here.
"""

import json
import os
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from .ir.errors import StepwellError
from .tensor_memory import copy_into_one_stretch, copy_with_strides, identity_of, shared_stretches
from .whole_files import replacing

_METADATA_KEY = "stepwell"
_NATIVE_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2),
}


def save_tensors(tensors: Mapping[str, torch.Tensor], path: str | PathLike[str]) -> None:
    try:
        with replacing(path) as (draft,):
            write_tensors(tensors, draft)
    except OSError as error:
        raise StepwellError(f"cannot write this file: {error.strerror}", str(path)) from None


def write_tensors(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    """Into a new file, which is part of a draft."""
    from safetensors import SafetensorError  # here, since an artifact runs without it
    from safetensors.torch import save_file

    stored: dict[str, torch.Tensor] = {}
    notes: dict[str, dict[str, Any]] = {}
    first_names: dict[Hashable, str] = {}
    for name, tensor in tensors.items():
        if tensor.layout is not torch.strided or tensor.is_meta:
            raise StepwellError(f"cannot save '{name}': it is not a dense tensor with data")
        note = notes[name] = {}
        if (first := first_names.setdefault(identity_of(tensor), name)) != name:
            note["same_as"] = first
            continue
        stored[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        if tensor.stride() != stored[name].stride():
            note["strides"] = tensor.stride()
        if tensor.dtype not in _NATIVE_DTYPES:
            note |= {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": tensor.shape}
            stored[name] = stored[name].view(-1).view(torch.uint8)
    for number, starts in enumerate(shared_stretches({name: tensors[name] for name in stored})):
        for name, start in starts.items():
            notes[name] |= {"stretch": number, "start": start}
    path.touch()
    mode = path.stat().st_mode  # the library would let nobody else read it
    try:
        save_file(stored, path, {_METADATA_KEY: json.dumps(notes)})
    except SafetensorError as error:
        code = int(found[1]) if (found := re.search(r"os error (\d+)", str(error))) else None
        raise OSError(code, os.strerror(code) if code else str(error), str(path)) from None
    if path.stat().st_mode != mode:
        path.chmod(mode)


def load_tensors(path: str | PathLike[str]) -> dict[str, torch.Tensor]:
    """The tensors of a file, on the CPU."""
    from safetensors import SafetensorError, safe_open

    if not Path(path).is_file():
        raise StepwellError("there is no such file", str(path))
    try:
        with safe_open(Path(path), "pt") as file:  # which maps the file, and that may change or go
            return restore_tensors(file.metadata() or {}, file.keys(), lambda name: file.get_tensor(name).clone())
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise StepwellError(f"this is not a readable safetensors file ({error})", str(path)) from None


def restore_tensors(
    metadata: Mapping[str, str], names: Iterable[str], read: Callable[[str], torch.Tensor]
) -> dict[str, torch.Tensor]:
    notes, tensors = json.loads(metadata.get(_METADATA_KEY, "{}")), {}
    notes |= {name: {} for name in names if name not in notes}
    stretches: dict[int, dict[str, int]] = {}
    for name, note in notes.items():
        if "same_as" not in note:
            tensors[name] = _restore(read(name), note)
        if "stretch" in note:
            stretches.setdefault(note["stretch"], {})[name] = note["start"]
    for starts in stretches.values():
        tensors |= copy_into_one_stretch(tensors, starts, torch.device("cpu"))
    return {name: tensors[note.get("same_as", name)] for name, note in notes.items()}


def _restore(tensor: torch.Tensor, note: dict[str, Any]) -> torch.Tensor:
    if "dtype" in note:
        tensor = tensor.view(getattr(torch, note["dtype"])).view(note["shape"])
    return copy_with_strides(tensor, note["strides"]) if "strides" in note else tensor
