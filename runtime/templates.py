"""Running a template by its PyTorch reference. Neither xDSL nor sympy is imported."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ir.dtypes import DType
from ..ir.errors import StepwellError
from ..ir.templates import HOOK_LANES, Definition, template_named

Hook = Callable[..., Tensor]  # takes vectors of one length, and gives another


def dtype_in_torch(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.torch_name)


def tensors_from(result: Any, what: str) -> list[Tensor]:
    tensors = list(result) if isinstance(result, tuple | list) else [result]
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise StepwellError(f"{what} must return a tensor or a tuple of tensors, not {type(result).__name__}")
    return tensors


def run_reference(
    template: Definition, inputs: Sequence[Tensor], hooks: Sequence[Hook], parameters: Mapping[str, Any]
) -> list[Tensor]:
    likes = tensors_from(template.shape(*inputs, **parameters), f"the shape function of {template.name}")
    given = {
        name: partial(_on_any_shape, name, hook, dtypes, inputs[0].device)
        for (name, (dtypes, _)), hook in zip(template.hooks.items(), hooks, strict=True)
    }
    results = tensors_from(template.reference(*inputs, **given, **parameters), f"the reference of {template.name}")
    if (shapes := [list(each.shape) for each in results]) != (expected := [list(like.shape) for like in likes]):
        raise StepwellError(f"the reference of {template.name} gives the shapes {shapes}, and not {expected}")
    return [result.to(like.dtype).clone(memory_format=torch.contiguous_format) for result, like in zip(results, likes)]


def _on_any_shape(name: str, hook: Hook, dtypes: Sequence[DType], device: torch.device, *values: Any) -> Tensor:
    if len(values) != len(dtypes):
        raise StepwellError(f"the hook {name} takes {len(dtypes)} values, and the reference gives it {len(values)}")
    typed = [torch.as_tensor(value, dtype=dtype_in_torch(dtype), device=device) for value, dtype in zip(values, dtypes)]
    spread = torch.broadcast_tensors(*typed)
    return hook(*(tensor.reshape(-1) for tensor in spread)).reshape(spread[0].shape)


def run_traced(
    key: str, inputs: Sequence[Tensor], regions: Sequence[Callable[..., Any]], captured: Sequence[Any], parameters: Any
) -> list[Tensor]:
    """Each region is a hook that takes vectors of `HOOK_LANES` elements, and then all that any hook captured."""
    template = template_named(key)

    def in_pieces(region: Callable[..., Any], result: DType, *vectors: Tensor) -> Tensor:
        length, device = len(vectors[0]), vectors[0].device
        pieces = [torch.empty(0, dtype=dtype_in_torch(result), device=device)]
        for start in range(0, length, HOOK_LANES):
            taken = torch.arange(start, start + HOOK_LANES, device=device).clamp(max=length - 1)  # so always valid
            (piece,) = region(*(vector[taken] for vector in vectors), *captured)
            pieces.append(piece)
        return torch.cat(pieces)[:length]

    hooks = [partial(in_pieces, region, result) for region, (_, result) in zip(regions, template.hooks.values())]
    return run_reference(template, inputs, hooks, parameters)
