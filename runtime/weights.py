"""A program's weights, checked against their types and laid out as its kernels expect."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import torch_api
from ..ir.errors import StepwellError
from ..tensor_memory import has_strides, move_tensors
from .host_support import arranged, expect_device, expect_tensor, wrong_shape

# name, dtype, shape, strides, device unless the program's, must not be copied
WeightType = tuple[str, torch.dtype, tuple[int, ...], tuple[int, ...], str | None, bool]


class _Checked(NamedTuple):
    device: torch.device | None
    addresses: list[int]
    matches: Callable[..., bool]
    detached: list[Tensor]
    misfits: list[int]  # that lack the strides in their types


class Weights:
    """Live references: a change to a module's parameter shows in the next call, and the program's changes show there.

    Weights that were read from a file belong to no one else. They are `owned`, and follow the inputs to any device.
    """

    def __init__(self, types: Sequence[WeightType], tensors: Mapping[str, Tensor], owned: bool) -> None:
        self._types, self._owned = types, owned
        self.names = [name for name, *_ in types]
        self.labels = [f"weight '{name}'" for name in self.names]
        for name in self.names:
            if name not in tensors:
                raise StepwellError(f"the weight '{name}' is missing")
        self.tensors = [tensors[name] for name in self.names]
        self._roaming = [position for position, type_ in enumerate(types) if type_[4] is None]
        self.device = self.tensors[self._roaming[0]].device if self._roaming else None
        self._checked = _Checked(None, [], lambda *_: False, [], [])
        self._moving = threading.Lock()  # threads may call on different devices

    def on(self, device: torch.device) -> list[Tensor]:
        """The weights as they lie in memory, without autograd history."""
        checked_device, addresses, matches, detached, _ = self._checked
        tensors = self.tensors
        # `module.to(...)` and `parameter.data = ...` give the same tensor other memory, layout, dtype or device.
        if device != checked_device or list(map(Tensor.data_ptr, tensors)) != addresses or not matches(*tensors):
            with self._moving:
                return self._check(device)
        return detached

    def arranged(self, detached: list[Tensor]) -> list[Tensor]:
        """The weights that `on` gave, with the strides in their types. A kept copy would go stale, so none is."""
        if misfits := self._checked.misfits:
            detached = list(detached)
            for position in misfits:
                _, _, _, strides, _, fixed = self._types[position]
                detached[position] = arranged(self.labels[position], detached[position], strides, fixed)
        return detached

    def _check(self, device: torch.device) -> list[Tensor]:
        if self._owned:
            with torch.inference_mode(False):  # or a later call outside that mode could not mutate them
                for position, moved in move_tensors({at: self.tensors[at] for at in self._roaming}, device).items():
                    self.tensors[position] = moved
        misfits = []
        for position, (label, tensor) in enumerate(zip(self.labels, self.tensors)):
            _, dtype, shape, strides, own_device, _ = self._types[position]
            expect_tensor(label, tensor, dtype, len(shape))
            if tensor.shape != shape:
                raise wrong_shape(label, tensor, shape)
            if own_device is not None:
                expect_device(label, tensor, own_device)
            elif tensor.device != device:
                raise StepwellError(
                    f"the inputs are on {device}, but {label} is on {tensor.device}; "
                    f"compile with example inputs on {device} to move the weights there"
                )
            if not has_strides(tensor, strides) or tensor.is_neg() or tensor.is_conj():
                misfits.append(position)
        detached = [tensor.detach() for tensor in self.tensors]
        matches = torch_api.matcher_of(self.tensors) if self.tensors else lambda: True
        self._checked = _Checked(device, [tensor.data_ptr() for tensor in detached], matches, detached, misfits)
        self.device = device if self._roaming else None
        return detached
