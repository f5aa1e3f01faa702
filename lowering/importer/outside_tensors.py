"""The real tensors that a trace meets: plain attributes, and whatever a function captures.

Export makes fakes only of a module's own parameters and buffers. On the others it runs some ops for real, in-place ones
among them, and reading one into Python gives the value that it has just then.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ... import torch_api
from ...tensor_memory import fill, identity_of

RESHAPES_IN_PLACE = ("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_")
_READS = ("item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__", "__complex__")
_OPERATORS = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in _OPERATORS}
_FIRST_PARAMETERS = ("self", "input", "tensor")


def _is_in_place(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def written_by(name: str, args: Any, kwargs: dict[str, Any], kind: type = Tensor) -> list[Any]:
    """The tensors that a call of the program's changes, or the nodes that stand for them."""
    name = name.partition(".")[0]
    is_in_place = _is_in_place(name) or name == "__setitem__" or kwargs.get("inplace")
    if not is_in_place:
        target = kwargs.get("out")
    else:
        target = args[0] if args else next((kwargs[key] for key in _FIRST_PARAMETERS if key in kwargs), None)
    return [each for each in _as_items(target) if isinstance(each, kind)]


class OutsideTensors:
    def __init__(self) -> None:
        self.is_read_into_python = False
        self._seen: dict[int, Tensor] = {}
        self._derived: dict[int, Tensor] = {}  # the fakes that were computed from them alone
        self._saved: dict[int, tuple[Tensor, Tensor]] = {}

    def watch(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Makes a call of the program's."""
        tensors = [each for item in (*args, *kwargs.values()) for each in tensors_in(item)]
        real = [tensor for tensor in tensors if torch_api.holds_data(tensor)]
        self._seen.update((id(tensor), tensor) for tensor in real)
        if not tensors or not all(id(tensor) in self._seen or id(tensor) in self._derived for tensor in tensors):
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "").partition(".")[0]
        if _is_in_place(name) or "out" in kwargs:
            with torch_api.for_real():
                self._saved = {id(tensor): (tensor, tensor.detach().clone()) for tensor in real} | self._saved
        result = function(*args, **kwargs)
        if name in _READS and not any(map(_is_symbolic, torch_api.tree_leaves(result))):
            self.is_read_into_python = True
        self._derived.update((id(each), each) for each in tensors_in(result))
        return result

    @contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            for tensor, before in self._saved.values():  # the latest first, in case some share memory
                with torch.inference_mode(tensor.is_inference()):
                    if tensor.shape == before.shape:
                        fill(tensor.data, before)

    def put_into(self, exported: ExportedProgram) -> None:
        """Export holds a detached twin of a parameter, which an assignment to its `.data` would leave behind."""
        seen = [tensor for tensor in self._seen.values() if tensor.layout is torch.strided]
        parameters = {identity_of(tensor): tensor for tensor in seen if isinstance(tensor, torch.nn.Parameter)}
        for name, constant in exported.constants.items() if parameters else ():
            if isinstance(constant, Tensor) and constant.layout is torch.strided and torch_api.holds_data(constant):
                exported.constants[name] = parameters.get(identity_of(constant), constant)


def tensors_in(value: Any) -> list[Tensor]:
    """Without the wrappers that `vmap` and `grad` put around them, which have no memory of their own."""
    return [torch.func.debug_unwrap(each) for each in _as_items(value) if isinstance(each, Tensor)]


def _as_items(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else (value,)


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
