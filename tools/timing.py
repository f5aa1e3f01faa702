"""Timing a call, and the rates of the machine that no program can beat."""

import platform
import statistics
import time
from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch

_SLOW_MS = 20  # a call that takes longer is steady enough to be timed a few times by the clock


def median_ms(call: Callable[[], Any], device: torch.device) -> float:
    for _ in range(3 if device.type == "cuda" else 1):  # the first call compiles, and the next may record a graph
        call()
    estimate = _clock_ms(call, device)
    if estimate > 1000:
        return estimate
    if estimate > _SLOW_MS or device.type != "cuda":
        return statistics.median(_clock_ms(call, device) for _ in range(3 if estimate > _SLOW_MS else 15))
    from triton.testing import do_bench  # times on the GPU, and empties its L2 cache before each call

    with torch.cuda.device(device):
        return cast(float, do_bench(call, warmup=10, rep=50, return_mode="median"))


def _clock_ms(call: Callable[[], Any], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    call()
    return (now() - start) * 1000


@cache
def copy_bytes_per_ms(device: torch.device) -> float:
    """Bytes read plus bytes written, by a copy far larger than any cache."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**25, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_ms(lambda: target.copy_(source), device)


@cache
def flops_per_ms(device: torch.device) -> float:
    """The rate of a large square bf16 product."""
    side = 8192 if device.type == "cuda" else 512
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    return 2 * side**3 / median_ms(lambda: matrix @ matrix.t(), device)


def floor_ms(traffic: int, flops: int, device: torch.device) -> float:
    """The time to move `traffic` bytes or to do `flops` operations, whichever is longer."""
    return max(traffic / copy_bytes_per_ms(device), flops / flops_per_ms(device) if flops else 0)


def describe_machine(device: torch.device) -> dict[str, Any]:
    import triton

    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})",
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "copy_gb_per_s": copy_bytes_per_ms(device) / 1e6,
    }
