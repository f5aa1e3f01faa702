"""The f64 reference of an `aten` program.

The program runs as eager runs it, and beside each storage of floats lies a shadow in f64. An op that computes floats
runs a second time, on the shadows. Integers, masks, bits and random numbers only ever come from the first run, so they
and all that led to them keep their dtypes. Views need no second run: they mean the same on a shadow.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ... import torch_api
from ...dialects.asm_signature import ASM_CALLEE
from ...ir.errors import StepwellError
from ...ir.literals import map_leaves
from ...tensor_memory import shares_memory
from .. import calls

# Their results are integers or masks held in floats, or depend on the format of the operand.
_NARROW_OPS = frozenset(
    ("floor", "ceil", "trunc", "round", "floor_divide", "eq", "ne", "lt", "le", "gt", "ge", "nextafter", "frexp")
)
ON_BITS = ("aten.view.dtype", "aten.view_copy.dtype", ASM_CALLEE)
# These only pass tensors to their regions and back, so shadows follow them there.
_CONTROL_FLOW = frozenset(("cond", "while_loop", "wrap_with_autocast", "wrap_with_set_grad_enabled"))


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point and dtype is not torch.float4_e2m1fn_x2 else dtype


def _has_floats(value: Any) -> bool:
    is_strided = isinstance(value, Tensor) and value.layout is torch.strided
    return is_strided and wide_dtype(value.dtype) in (torch.float64, torch.complex128)


def _component(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


def _mutated(callee: str, args: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    schema = torch_api.schema_of(calls.resolve(callee))
    parameters = schema.arguments if schema is not None else []
    given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
    written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    return [tensor for tensor in calls.flatten(written) if isinstance(tensor, Tensor)]


def _call_wide(callee: str, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    if callee in ON_BITS:
        raise StepwellError("an op on bits cannot be widened")
    arguments = map_leaves(lambda leaf: wide_dtype(leaf) if isinstance(leaf, torch.dtype) else leaf, (args, kwargs))
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # for factories, and for floats made from integers
    try:
        return calls.call(callee, *arguments)
    finally:
        torch.set_default_dtype(default)


class Widener:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # For each storage, the dtype that it is read as, and its elements in f64.
        self.shadows: WeakKeyDictionary[Any, tuple[torch.dtype, Tensor]] = WeakKeyDictionary()
        # Other higher-order ops run as a whole twice, and the ops in their regions once each time.
        self.only: Literal["narrow", "wide"] | None = None

    def wide(self, value: Any) -> Any:
        """The same view of a tensor's shadow. A storage that has no shadow yet is widened as it stands."""
        if not _has_floats(value):
            return value
        storage, component = value.untyped_storage(), _component(value.dtype)
        length = storage.nbytes() // component.itemsize
        if storage not in self.shadows or (self._is_shadowed(value) and len(self.shadows[storage][1]) != length):
            elements = torch.empty(0, dtype=component, device=value.device).set_(storage, 0, [length], [1])
            self.shadows[storage] = component, elements.to(torch.float64, copy=True)
        if not self._is_shadowed(value):  # a bit cast
            return value.to(wide_dtype(value.dtype), copy=True)
        shadow = self.shadows[storage][1]
        if value.is_complex():
            shadow = shadow[: length // 2 * 2].view(torch.complex128)
        shadow = shadow.as_strided(value.shape, value.stride(), value.storage_offset())
        shadow = shadow.conj() if value.is_conj() else shadow
        return -shadow if value.is_neg() else shadow

    def _is_shadowed(self, tensor: Tensor) -> bool:
        entry = self.shadows.get(tensor.untyped_storage())
        return entry is not None and entry[0] is _component(tensor.dtype)

    def narrowed(self, argument: Tensor, dtype: torch.dtype) -> Tensor:
        """An argument in the program's own dtype, whether or not the caller has widened it."""
        if argument.dtype is dtype:
            return argument
        # The whole storage, since the program may depend on the argument's strides and on the memory around it.
        whole = argument.as_strided([argument.untyped_storage().nbytes() // argument.element_size()], [1], 0)
        narrow = whole.to(dtype).as_strided(argument.shape, argument.stride(), argument.storage_offset())
        calls.fill(self.wide(narrow), argument)
        return narrow

    def call(
        self, callee: str, args: list[Any], kwargs: dict[str, Any], run_narrow: Callable[[], list[Any]]
    ) -> list[Any]:
        """Runs an op, brings the shadows up to date, and returns the narrow results."""
        name = callee.split(".")[1]
        if self.only == "wide":
            return _call_wide(callee, args, kwargs)
        if self.only == "narrow" or name in _CONTROL_FLOW or callee.startswith("number."):
            return run_narrow()
        mutated = _mutated(callee, args, kwargs)
        # Integers have no shadows, so the second run must not change them again.
        wide_arguments = map_leaves(
            lambda leaf: leaf.clone() if any(leaf is t and not _has_floats(t) for t in mutated) else self.wide(leaf),
            (args, kwargs),
        )
        random_state = self._random_state()
        with self._running("narrow"):
            results = run_narrow()
        operands = calls.flatten((args, kwargs))
        fresh = [_has_floats(result) and not any(shares_memory(result, x) for x in operands) for result in results]

        wide_results = None
        if any(fresh) or any(map(_has_floats, mutated)):
            drew = not all(map(torch.equal, random_state, self._random_state()))
            if not drew and name.removesuffix("_") not in _NARROW_OPS:
                wide_results = self._try_wide(callee, *wide_arguments)
        for result, is_fresh, wide in zip(results, fresh, wide_results or ()):
            if is_fresh and wide.shape == result.shape:
                calls.fill(self.wide(result), wide)
        for tensor in mutated:
            if not self._is_shadowed(tensor):  # written through a bit cast
                self.shadows.pop(tensor.untyped_storage(), None)
            elif wide_results is None:
                calls.fill(self.wide(tensor), tensor)
        return results

    def _try_wide(self, callee: str, args: list[Any], kwargs: dict[str, Any]) -> list[Any] | None:
        try:
            with self._running("wide"):
                return _call_wide(callee, args, kwargs)
        except StepwellError:  # it has just worked on narrow floats, so it has no kernel for f64
            return None

    @contextmanager
    def _running(self, only: Literal["narrow", "wide"]) -> Iterator[None]:
        self.only = only
        try:
            yield
        finally:
            self.only = None

    def _random_state(self) -> list[Tensor]:
        """Tags do not tell whether an op drew numbers: attention and dropout are tagged even when they do not."""
        on_gpu = [torch.cuda.get_rng_state(self.device)] if self.device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu]
