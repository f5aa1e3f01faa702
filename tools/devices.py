"""Choosing the device to run on, and the GPU architecture to build for."""

import torch

from ..ir.errors import StepwellError
from ..runtime.executable import architecture_of, usable_device

DEFAULT_ARCHITECTURE = 90


def choose_device(name: str | None) -> torch.device:
    """The named device; by default the GPU when there is one."""
    device = usable_device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type not in ("cpu", "cuda"):
        raise StepwellError(f"cannot run on the device '{name}'; choose from cpu, cuda and cuda:N")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def architecture_for(device: torch.device) -> int:
    return architecture_of(device) if device.type == "cuda" else DEFAULT_ARCHITECTURE
