"""The ops whose results PyTorch's tracing gets wrong, and the right types for them.

A wrong type spreads to all that is computed from it, so it is put right while tracing, and a graph that came with a
wrong dtype, or with strides that would lose elements, is traced again. `runtime.calls.conform` refuses a result whose
dtype is wrong in a way not known here.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ... import torch_api
from ...ir.literals import leaves, map_leaves
from .nodes import all_nodes

aten = torch.ops.aten
Kernel = Callable[..., Any]  # gives an op's results as tensors without data


def _bincount_dtypes(self: Tensor, weights: Tensor | None = None, *_: Any, **__: Any) -> list[torch.dtype]:
    if weights is None:
        return [torch.int64]
    return [torch.float32 if weights.dtype is torch.float32 else torch.float64]


def _unique_dtypes(self: Tensor, *_: Any, **__: Any) -> list[torch.dtype]:
    return [self.dtype, torch.int64, torch.int64]


# PyTorch 2.11 gives every result of these the dtype of the first argument.
_DTYPES: dict[Any, Callable[..., list[torch.dtype]]] = {
    aten.bincount.default: _bincount_dtypes,
    aten._unique2.default: _unique_dtypes,
    aten.unique_dim.default: _unique_dtypes,
    aten.unique_consecutive.default: _unique_dtypes,
}


# Each writes into a copy of its first argument. If that is expanded, tracing may record the copy as expanded too.
_OVERWRITING = [getattr(aten, f"{view}_scatter").default for view in ("select", "slice", "diagonal", "as_strided")]


def _is_expanded(tensor: Tensor) -> bool:
    def is_constant(size: Any, value: int) -> bool:
        return type(size) is int and size == value

    return any(is_constant(step, 0) and not is_constant(size, 1) for size, step in zip(tensor.shape, tensor.stride()))


def is_mistyped(graph_module: GraphModule) -> bool:
    def is_wrong(node: Node) -> bool:
        if node.target in _OVERWRITING:
            return _is_expanded(node.meta["val"])
        args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
        results = zip(leaves(node.meta["val"]), _DTYPES[node.target](*args, **kwargs))
        return any(getattr(result, "dtype", dtype) is not dtype for result, dtype in results)

    nodes = (node for node in all_nodes(graph_module) if "val" in node.meta)
    return any(is_wrong(node) for node in nodes if node.target in _DTYPES or node.target in _OVERWRITING)


def _retyped(op: Any, kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    dtypes = iter(_DTYPES[op](*args, **kwargs))
    return map_leaves(lambda result: result.new_empty(result.shape, dtype=next(dtypes)), kernel(*args, **kwargs))


def _stacked_along(dim: int | None, values: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    """A CPU stacks the distinct slices, so their dimension is the outermost in memory."""
    if dim is not None and values.device.type == "cpu":
        strides = values.new_empty(values.movedim(dim, 0).shape).movedim(0, dim).stride()
        values = values.new_empty_strided(values.shape, strides)
    return values, *others


def _unique_dim(kernel: Kernel, self: Tensor, dim: int, *args: Any, **kwargs: Any) -> Any:
    return _stacked_along(dim, *_retyped(aten.unique_dim.default, kernel, self, dim, *args, **kwargs))


def _unique_consecutive(
    kernel: Kernel, self: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    # Eager ignores `dim` for a vector, and tracing gets the rank wrong for -1.
    dim = None if dim is None or self.ndim == 1 else dim % max(self.ndim, 1)
    results = _retyped(aten.unique_consecutive.default, kernel, self, return_inverse, return_counts, dim)
    return _stacked_along(dim, *results)


def _overwritten(kernel: Kernel, self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return kernel(self.clone() if _is_expanded(self) else self, *args, **kwargs)


def _max_unpool2d(kernel: Kernel, self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A CPU keeps the channels last."""
    result = kernel(self, *args, **kwargs)
    layout = torch_api.memory_format_like(self) if self.device.type == "cpu" else torch.contiguous_format
    return torch.empty_like(result, memory_format=layout)


def _masked_select(kernel: Kernel, self: Tensor, mask: Tensor) -> Tensor:
    """PyTorch bounds the result's size by that of `self`, which a larger mask repeats."""
    return kernel(self.new_empty(torch.broadcast_shapes(self.shape, mask.shape)), mask)


def _efficient_attention(kernel: Kernel, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Outside a CUDA graph, eager keeps the state of dropout on the CPU, where the backward pass reads it."""
    output, log_sums, seed, offset = kernel(*args, **kwargs)
    return output, log_sums, *(state.new_empty((), device="cpu") for state in (seed, offset))


def _convolution(kernel: Kernel, x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Export traces with cuDNN turned off, and only cuDNN keeps the channels last."""
    result = kernel(x, weight, *args, **kwargs)
    layouts = {torch_api.memory_format_like(tensor) for tensor in (x, weight)} - {torch.contiguous_format}
    if not layouts or not x.is_cuda or x.ndim != weight.ndim or x.dtype is torch.float64:
        return result
    return torch.empty_like(result, memory_format=layouts.pop())


def _running(kernel: Kernel, self: Tensor, dim: int, **kwargs: Any) -> Tensor:
    """PyTorch 2.11 traces a scan through a square of its length, whose size overflows for a very long one."""
    if self.ndim == 0 or not all(type(size) is int for size in self.shape) or self.numel() * self.shape[dim] < 2**56:
        return kernel(self, dim, **kwargs)
    return kernel(self.narrow(dim, 0, 1), dim, **kwargs).new_empty(self.shape)


_CORRECTIONS: dict[Any, Callable[..., Any]] = {
    **{op: partial(_retyped, op) for op in _DTYPES},
    aten.unique_dim.default: _unique_dim,
    aten.unique_consecutive.default: _unique_consecutive,
    **dict.fromkeys(_OVERWRITING, _overwritten),
    aten.max_unpool2d.default: _max_unpool2d,
    aten.masked_select.default: _masked_select,
    **dict.fromkeys([aten.cumsum.default, aten.cumprod.default], _running),
    aten._scaled_dot_product_efficient_attention.default: _efficient_attention,
    # A graph that is traced again asserts the dtypes that it was first traced with. The importer drops these anyway.
    aten._assert_tensor_metadata.default: lambda *_, **__: None,
}


def right_types() -> AbstractContextManager[Any]:
    """Tracing inside it records the right types."""
    convolutions = (aten.convolution.default, aten.conv2d.default, aten.conv2d.padding, aten.conv3d.default)
    by_cudnn = dict.fromkeys(convolutions if torch.backends.cudnn.enabled else (), _convolution)
    return torch_api.wrap_fake_kernels(_CORRECTIONS | by_cudnn)
