"""Whether a result is as right as eager PyTorch's.

Structure, integers, masks, infinities and NaNs must equal eager's. Floats cannot, since fusing and reordering change
rounding, so both are measured against a reference computed in f64.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from .. import torch_api

# A sum may be off by this many times ε·Σ|x|, where ε is that of the type it is accumulated in.
SUM_EPSILONS = 4

# (relative, absolute): the defaults of `torch.testing.assert_close`. Other float types get none.
_USUAL_TOLERANCE = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
_PIECE = 2**24  # elements compared at once, which bounds the memory that the f64 temporaries take


def compare(actual: Any, eager: Any, reference: Any, magnitude: Any = None) -> list[str]:
    """What is wrong with `actual`; nothing if it is right. The arguments are tensors, or nests of them.

    `magnitude` holds, for an output that is a sum or a scan, Σ|x| over the terms of each element, and None for others.
    """
    actuals, nesting = torch_api.tree_flatten(actual)
    eagers, eager_nesting = torch_api.tree_flatten(eager)
    if nesting != eager_nesting:
        return [f"the results are nested as {_outline(nesting)}, but eager's as {_outline(eager_nesting)}"]
    magnitudes = [None] * len(actuals) if magnitude is None else torch_api.tree_leaves(magnitude)
    outputs = zip(actuals, eagers, torch_api.tree_leaves(reference), magnitudes, strict=True)
    problems = (find_problem(*output) for output in outputs)
    return [f"output {position}: {problem}" for position, problem in enumerate(problems) if problem]


def _outline(nesting: torch_api.TreeSpec) -> str:
    return repr(torch_api.tree_unflatten(["_"] * nesting.num_leaves, nesting)).replace("'_'", "_")


def find_problem(actual: Any, eager: Any, reference: Any, magnitude: torch.Tensor | None = None) -> str | None:
    """`compare` for one value."""
    if not isinstance(actual, torch.Tensor) or not isinstance(eager, torch.Tensor):
        return _number_problem(actual, eager)
    for name in ("shape", "dtype", "device", "layout"):
        if getattr(actual, name) != getattr(eager, name):
            return f"its {name} is {getattr(actual, name)}, but eager's is {getattr(eager, name)}"
    if actual.numel() == 0:
        return None
    if actual.layout != torch.strided:
        return find_problem(actual.to_dense(), eager.to_dense(), reference.to_dense())
    if any(size != 1 and ours != theirs for size, ours, theirs in zip(actual.shape, actual.stride(), eager.stride())):
        return f"its strides are {actual.stride()}, but eager's are {eager.stride()}"
    if actual.is_complex():
        return find_problem(*(torch.view_as_real(value.resolve_conj()) for value in (actual, eager, reference)))
    if not actual.is_floating_point():
        masks = (ours != theirs for ours, theirs in _pieces(actual, eager))
        return _describe("differ from eager's", masks, got=actual, eager=eager)
    if reference.shape != eager.shape:  # a size that depends on the data, and came out otherwise in f64
        reference, magnitude = eager, None
    return _float_problem(actual.detach(), eager.detach(), reference.detach(), magnitude)


def _number_problem(actual: Any, eager: Any) -> str | None:
    if type(actual) is not type(eager):
        return f"it is a {type(actual).__name__}, but eager's is a {type(eager).__name__}"
    if isinstance(actual, float):  # taken from a tensor whose dtype is no longer known, so judged as an f32
        relative, absolute = _USUAL_TOLERANCE[torch.float32]
        both_nan = math.isnan(actual) and math.isnan(eager)
        same = both_nan or math.isclose(actual, eager, rel_tol=relative, abs_tol=absolute)
    else:
        same = actual == eager
    return None if same else f"it is {actual!r}, but eager's is {eager!r}"


def _float_problem(
    actual: torch.Tensor, eager: torch.Tensor, reference: torch.Tensor, magnitude: torch.Tensor | None
) -> str | None:
    relative, absolute = _USUAL_TOLERANCE.get(actual.dtype, (0.0, 0.0))
    epsilon = torch.finfo(torch.float64 if actual.dtype == torch.float64 else torch.float32).eps
    eager_error = max(_largest_error(*piece) for piece in _pieces(eager, reference))

    def wrong_elements() -> Iterator[torch.Tensor]:
        for piece in _pieces(actual, eager, reference, *([] if magnitude is None else [magnitude])):
            ours, theirs, exact, *terms = (part.double() for part in piece)
            exact = torch.where(exact.isfinite(), exact, theirs)
            allowed = absolute + relative * exact.abs()
            if terms:
                allowed += SUM_EPSILONS * epsilon * terms[0].nan_to_num(0, 0, 0)
            close = ((ours - exact).abs() <= allowed.clamp(min=2 * eager_error)) & exact.isfinite()
            # Fused 16-bit ops keep f32 between them, so they may stay finite, and right, where eager overflows.
            if actual.element_size() != 2:
                close &= theirs.isfinite()
            yield ~(close | (ours == theirs) | (ours.isnan() & theirs.isnan()))

    what = f"are too far from the f64 reference (eager's largest error is {eager_error:.3g})"
    return _describe(what, wrong_elements(), got=actual, eager=eager, reference=reference)


def _largest_error(values: torch.Tensor, reference: torch.Tensor) -> float:
    return (values.double() - reference.double()).abs().nan_to_num(0, 0, 0).max().item()


def _pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(tensor.reshape(-1).split(_PIECE) for tensor in tensors))


def _describe(what: str, masks: Iterator[torch.Tensor], **shown: torch.Tensor) -> str | None:
    """Counts the wrong elements, which `masks` marks piece by piece, and shows the first."""
    count, first = 0, None
    for number, mask in enumerate(masks):
        count += int(mask.sum())
        if count and first is None:
            first = number * _PIECE + int(mask.nonzero()[0])
    if first is None:
        return None
    shape = next(iter(shown.values())).shape
    index = [int(position) for position in torch.unravel_index(torch.tensor(first), shape)] if shape else []
    values = ", ".join(f"{name} {tensor[tuple(index)].item()}" for name, tensor in shown.items())
    return f"{count:,} of {shape.numel():,} elements {what}; the first is at {index}: {values}"
