"""Templates: a user's CuteDSL kernel, with hooks into which a program's own functions are spliced.

Under tracing, a call runs each hook on stand-ins, between two operators that only mark the place. So a hook may
capture any tensor of the program, and the importer then moves the ops between the marks into a region.
"""

import ast
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor

from .ir.dtypes import BY_TORCH_NAME, DType
from .ir.errors import StepwellError
from .ir.templates import HOOK_LANES, PROBE_LANES, Definition, define_template
from .lowering.importer.capture import named_forward
from .runtime.templates import dtype_in_torch, run_reference, tensors_from

_IMPORTABLE = {"cutlass", "cuda", *sys.stdlib_module_names}


class Template:
    """A CuteDSL kernel that a PyTorch program can call, with Python functions for its hooks.

    Args:
        kernel: `"file.py:function"`, a `@cute.jit` function that launches the kernel. It takes the inputs and then the
            outputs as `cute.Tensor`s, and by name each hook, each compile-time parameter and `stream`.
        hooks: For each hook, the dtypes of its arguments and the dtype of its result.
        shape: Takes the inputs and parameters, and returns an empty tensor like the output, or a tuple of them.
        reference: Computes the same in PyTorch from the inputs, and the hooks and parameters by name.
    """

    def __init__(
        self,
        kernel: str | os.PathLike[str],
        *,
        hooks: Mapping[str, tuple[Sequence[torch.dtype], torch.dtype]] | None = None,
        shape: Callable[..., Any],
        reference: Callable[..., Any],
    ) -> None:
        if not callable(shape) or not callable(reference):
            raise StepwellError("a template's shape and reference must be functions")
        path, name, source = _read_kernel(kernel)
        signatures = {hook: _read_signature(hook, signature) for hook, signature in (hooks or {}).items()}
        self._definition = Definition(name, source, path, signatures, shape, reference)
        self._key = define_template(self._definition)
        self._argument_names = [[dtype.torch_name for dtype in dtypes] for dtypes, _ in signatures.values()]
        self._result_types = [dtype_in_torch(result) for _, result in signatures.values()]

    def __call__(self, *inputs: Tensor, **named: Any) -> Any:
        """The output, or a tuple if there are several. `named` holds a function for each hook, and the parameters."""
        template = self._definition
        parameters = {key: value for key, value in named.items() if key not in template.hooks}
        self._check_call(inputs, named, parameters)
        hooks = [partial(_run_hook, key, named[key], dtype) for key, dtype in zip(template.hooks, self._result_types)]
        if torch.compiler.is_compiling():
            results = self._trace(list(inputs), hooks, parameters)
        else:
            results = run_reference(template, inputs, hooks, parameters)
        return results[0] if len(results) == 1 else tuple(results)

    def _check_call(self, inputs: Sequence[Any], named: dict[str, Any], parameters: dict[str, Any]) -> None:
        name = self._definition.name
        if not inputs or not all(isinstance(tensor, Tensor) for tensor in inputs):
            raise StepwellError(f"the template {name} takes one or more tensors, and all else by name")
        for hook in self._definition.hooks:
            if not callable(named.get(hook)):
                raise StepwellError(f"the template {name} needs a function for its hook {hook}")
        for key, value in parameters.items():
            if value is not None and type(value) not in (bool, int, float, str):
                raise StepwellError(
                    f"{key} is no hook of the template {name}, so it must be a constant number, string or None"
                )

    def _trace(self, inputs: list[Tensor], hooks: list[Any], parameters: dict[str, Any]) -> list[Tensor]:
        template, arguments, results = self._definition, [], []
        likes = tensors_from(template.shape(*inputs, **parameters), f"the shape function of {template.name}")
        for hook, dtypes in zip(hooks, self._argument_names):
            for lanes in (HOOK_LANES, PROBE_LANES):
                own = _hook_arguments(inputs[0].detach(), dtypes, lanes)
                results.append(hook(*own))
                arguments += own
        needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *results))
        if needs_gradient and torch.compiler.is_dynamo_compiling():  # an export is only ever run for inference
            refuse: Any = torch.compiler.disable(_refuse_gradient)  # Dynamo 2.11 fails to trace the raising
            return refuse(template.name)
        values = [repr(value) for value in parameters.values()]
        return _template(self._key, inputs, likes, arguments, results, list(parameters), values)


def _refuse_gradient(name: str) -> NoReturn:
    raise StepwellError(f"the template {name} has no gradient; call it under torch.no_grad()")


def _run_hook(name: str, function: Callable[..., Any], dtype: torch.dtype, *vectors: Tensor) -> Tensor:
    if isinstance(function, FunctionType) and not torch.compiler.is_dynamo_compiling():
        function = named_forward(function)
    result = function(*(vector.clone() for vector in vectors))  # it may change its arguments in place
    if isinstance(result, bool | int | float):
        return torch.full_like(vectors[0], result, dtype=dtype)
    if not isinstance(result, Tensor) or (result.ndim and result.shape != vectors[0].shape):
        raise StepwellError(f"the hook {name} must give one number for each set of arguments")
    return result.to(dtype).expand_as(vectors[0])


def _read_kernel(kernel: Any) -> tuple[str, str, str]:
    """The path, the function's name and the source."""
    path, _, name = os.fspath(kernel).rpartition(":") if isinstance(kernel, str | os.PathLike) else ("", "", "")
    if not path or not name.isidentifier():
        raise StepwellError(f"a template's kernel is named like 'file.py:function', not {kernel!r}")
    try:
        source = Path(path).read_text(encoding="utf-8")
        tree = ast.parse(source, path)
    except SyntaxError as error:
        raise StepwellError(error.msg, f"{path}:{error.lineno}") from None
    except (OSError, ValueError) as error:
        raise StepwellError(f"cannot read the template: {getattr(error, 'strerror', error)}", path) from None
    if not any(isinstance(node, ast.FunctionDef) and node.name == name for node in tree.body):
        raise StepwellError(f"this file defines no function {name}", path)
    for node in ast.walk(tree):
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        modules += ["." * node.level + (node.module or "")] if isinstance(node, ast.ImportFrom) else []
        for module in modules:
            if module.partition(".")[0] not in _IMPORTABLE:  # the cache could not see it change
                message = f"a template imports only CuteDSL and the standard library; copy in what it needs of {module}"
                raise StepwellError(message, f"{path}:{getattr(node, 'lineno', 1)}")
    return path, name, source


def _read_signature(hook: Any, signature: Any) -> tuple[tuple[DType, ...], DType]:
    if not isinstance(hook, str) or not hook.isidentifier() or hook == "stream":
        raise StepwellError(f"{hook!r} cannot name a hook")
    match signature:
        case [[_, *_] as arguments, result]:
            found = [BY_TORCH_NAME.get(str(dtype).removeprefix("torch.")) for dtype in (*arguments, result)]
            dtypes = [dtype for dtype in found if dtype is not None and dtype.is_computable]
            if len(dtypes) == len(found):
                return tuple(dtypes[:-1]), dtypes[-1]
    raise StepwellError(
        f"the hook {hook} needs dtypes that kernels compute in, like ([torch.float32, torch.int32], torch.float32)"
    )


_ONLY_COMPILED = "a program that was traced with a template in it runs only through Stepwell"


@torch.library.custom_op(
    "stepwell::hook_arguments", mutates_args=(), schema="(Tensor like, str[] dtypes, int lanes) -> Tensor[]"
)
def _hook_arguments(like: Tensor, dtypes: list[str], lanes: int) -> list[Tensor]:
    raise StepwellError(_ONLY_COMPILED)


@_hook_arguments.register_fake
def _(like: Tensor, dtypes: list[str], lanes: int) -> list[Tensor]:
    return [like.new_empty(lanes, dtype=getattr(torch, name)) for name in dtypes]


_SCHEMA = (
    "(str key, Tensor[] inputs, Tensor[] likes, Tensor[] arguments, Tensor[] results, str[] names, str[] values)"
    " -> Tensor[]"
)


@torch.library.custom_op("stepwell::template", mutates_args=(), schema=_SCHEMA)
def _template(*_: Any) -> list[Tensor]:
    raise StepwellError(_ONLY_COMPILED)


@_template.register_fake
def _(key: str, inputs: list[Tensor], likes: list[Tensor], *_: Any) -> list[Tensor]:
    return [inputs[0].new_empty(like.shape, dtype=like.dtype) for like in likes]
