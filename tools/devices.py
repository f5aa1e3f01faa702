"""Choosing the device to run on."""

import torch

from ..ir.errors import StepwellError


def choose_device(name: str | None) -> torch.device:
    """The named device; by default the GPU when there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, colon, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise StepwellError(f"unknown device '{name}'; the devices are cpu, cuda and cuda:N")
    if int(number or 0) >= torch.cuda.device_count():
        raise StepwellError(f"there is no device '{name}': PyTorch sees {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(int(number or 0))
    return torch.device("cuda", int(number or 0))
