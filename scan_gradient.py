"""The gradient of an associative scan, as a scan in the other direction.

PyTorch's own takes memory in the square of the length, and leaves out what one scanned tensor gives to another, as
`a` does to `h` in `h = a * h + b`.

With `y[t] = combine(y[t - 1], x[t])`, all that `y[t]` gives to the loss is `g[t] = dy[t] + A[t] g[t + 1]`, where `A[t]`
holds the derivatives of `y[t + 1]` by `y[t]`. That is a linear recurrence, and so itself an associative scan.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from . import torch_api
from .lowering.importer.nodes import redirect_calls
from .runtime.calls import scan_slices

Combine = Callable[..., Sequence[Tensor]]  # takes the earlier values, the later ones, and those that it captures

_KEEP_POSITIONS = ("_to_copy", "alias", "clone", "detach", "device", "lift_fresh_copy", "scalar_tensor")


def use_own_gradients(graph: GraphModule) -> None:
    """Redirects the scans in a graph from Dynamo."""
    ours = {torch_api.higher_order_op("associative_scan"): _scan, torch.cumprod: _cumprod, "cumprod": _cumprod}
    redirect_calls(graph, ours)


def _needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in values)


def _cumprod(input: Tensor, dim: int | None = None, axis: int = 0, **options: Any) -> Any:
    """PyTorch 2.11 traces its gradient one element at a time, and later releases take several scans for it."""
    x, dim = input.to(options.get("dtype") or input.dtype), axis if dim is None else dim
    is_unusual = x.is_complex() or options.keys() - {"dtype"} or torch_api.is_under_torch_func()
    if not _needs_gradient(x) or is_unusual or not x.ndim or x.shape[dim] < 2:
        return torch.cumprod(input, dim, **options)
    return _Product.apply(x, dim)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        ctx.dim = dim
        ctx.save_for_backward(x, y := x.cumprod(dim))
        return y

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor, None]:
        x, y, direct = (each.movedim(ctx.dim, 0) for each in (*ctx.saved_tensors, *given))
        total = _solve_backwards({(0, 0): x[1:]}, {0: direct})[0]
        return (total * torch.cat([torch.ones_like(y[:1]), y[:-1]])).movedim(0, ctx.dim), None


def _scan(combine: Combine, inputs: Sequence[Tensor], captured: Sequence[Any]) -> Any:
    if not _needs_gradient(*inputs, *captured):
        return torch_api.associative_scan_op(combine, list(inputs), tuple(captured))
    if not captured and not torch_api.is_under_torch_func() and _is_pointwise(combine, inputs):
        return _Scan.apply(combine, *inputs)
    return scan_slices(combine, inputs, captured)  # plain ops, which autograd knows


def _is_pointwise(combine: Combine, inputs: Sequence[Tensor]) -> bool:
    if any(x.shape != inputs[0].shape or x.is_complex() for x in inputs):
        return False
    with torch_api.untraced(), torch.no_grad():
        slices = [torch.empty(x.shape[1:], dtype=x.dtype, device=x.device) for x in (*inputs, *inputs)]
        ops = torch_api.ops_called_by(lambda: combine(*slices))
    return all(torch.Tag.pointwise in op.tags or str(op).split(".")[1] in _KEEP_POSITIONS for op in ops)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, combine: Combine, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = torch_api.associative_scan_op(combine, list(inputs), ())
        ctx.combine = combine
        ctx.save_for_backward(*results, *inputs)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        count, saved = len(given), ctx.saved_tensors
        earlier, others = [_as_variable(y[:-1]) for y in saved[:count]], [_as_variable(x[1:]) for x in saved[count:]]
        with torch.enable_grad():
            combined = ctx.combine(*earlier, *others)  # every step at once

        # Only the tensors that reach the loss take part.
        active = [at for at, gradient in enumerate(given) if gradient is not None]
        slopes: dict[tuple[int, int], Tensor] = {}
        for later in active:  # which grows on the way
            for at, slope in enumerate(_gradients([combined[later]], [torch.ones_like(combined[later])], earlier)):
                if slope is not None:
                    slopes[at, later] = slope
                    active += [] if at in active else [at]
        direct = {at: torch.zeros_like(saved[at]) if given[at] is None else given[at] for at in active}
        totals = _solve_backwards(slopes, direct)

        steps = _gradients([combined[at] for at in active], [totals[at][1:] for at in active], others)
        for at in range(count):  # the first element is its own result
            if at in totals or steps[at] is not None:
                first = totals[at][:1] if at in totals else torch.zeros_like(saved[at][:1])
                steps[at] = torch.cat([first, torch.zeros_like(others[at]) if steps[at] is None else steps[at]])
        return None, *steps


def _as_variable(value: Tensor) -> Tensor:
    return value.detach().requires_grad_() if value.is_floating_point() else value


def _gradients(results: Sequence[Tensor], weights: Sequence[Tensor], variables: Sequence[Tensor]) -> list[Any]:
    """One for each variable, or None where the results do not depend on it."""
    pairs = [(result, weight) for result, weight in zip(results, weights) if result.requires_grad]
    wanted = [each for each in variables if each.requires_grad]
    if not pairs:
        return [None] * len(variables)
    outputs, seeds = zip(*pairs)
    found = iter(torch.autograd.grad(outputs, wanted, seeds, retain_graph=True, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in variables]


def _solve_backwards(slopes: dict[tuple[int, int], Tensor], direct: dict[int, Any]) -> dict[int, Tensor]:
    """`g[i][t] = direct[i][t] + Σ slopes[i, j][t] * g[j][t + 1]`, in at least 32 bits."""
    if not slopes:
        return direct
    dtype = torch.float64 if any(each.dtype is torch.float64 for each in direct.values()) else torch.float32
    rows, like = list(direct), next(iter(direct.values()))
    # The entries that a product of these matrices can fill. The others stay 0, and so never meet an infinity.
    entries = set(slopes)
    for middle, row, column in product(rows, repeat=3):
        entries |= {(row, column)} if {(row, middle), (middle, column)} <= entries else set()
    entries = sorted(entries)
    keys: list[Any] = [*entries, *rows]

    def compose(*values: Tensor) -> list[Tensor]:
        """Each side is a map `g -> A g + b`. The one that the scan meets later is applied last."""
        inner, outer = (dict(zip(keys, side)) for side in (values[: len(keys)], values[len(keys) :]))
        terms = [[outer[i, k] * inner[k, j] for k in rows if (i, k) in outer and (k, j) in inner] for i, j in entries]
        matrix = [sum(each[1:], each[0]) if each else torch.zeros_like(values[0]) for each in terms]
        return matrix + [sum((outer[i, k] * inner[k] for k in rows if (i, k) in outer), outer[i]) for i in rows]

    zeros = torch.zeros_like(like, dtype=dtype)
    matrices = [torch.cat([slopes[at].to(dtype), zeros[:1]]) if at in slopes else zeros for at in entries]
    inputs = [each.to(dtype).flip(0) for each in (*matrices, *direct.values())]
    scanned = torch_api.associative_scan_op(compose, inputs, ())[len(entries) :]
    return {at: total.flip(0).to(direct[at].dtype) for at, total in zip(rows, scanned)}
