"""cuBLAS sets itself up in its first product, which takes about as long as to load a program's kernels."""

from typing import Any

import torch

from .. import torch_api

_started: set[torch.device] = set()


def needs_to_start_blas(host: Any, device: torch.device) -> bool:
    """Not inside a caller's CUDA graph, which would repeat the product."""
    return getattr(host, "CALLS", None) == "blas" and device not in _started and not torch_api.is_capturing()


def start_blas(device: torch.device) -> None:
    matrix = torch.empty(64, 64, dtype=torch.float16, device=device)
    torch.addmm(matrix[0], matrix @ matrix, matrix)  # the plain library, then cuBLASLt
    _started.add(device)
