"""The ops that users call in their programs. Each runs eagerly too, so a program needs no compiler to be tested."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import asm_operator, torch_api
from .ir.errors import StepwellError
from .runtime.calls import scan_slices

Tree = TypeVar("Tree")  # a tensor, or tensors nested in tuples, lists, dicts and registered classes
FlatCombine = Callable[..., list[Tensor]]  # takes the earlier values and then the later ones


def inline_asm_elementwise(
    *inputs: Tensor,
    asm_str: str,
    constraints: str,
    dtype: torch.dtype | Sequence[torch.dtype],
    is_pure: bool = True,
    pack: int = 1,
) -> Any:
    """Runs a piece of PTX on each element of `inputs`, which broadcast. Without a GPU, an evaluator runs it.

    Args:
        asm_str: The PTX. Its operands are `$0`, `$1`, ..., the outputs first.
        constraints: The register of each operand as LLVM writes it, such as `"=f,f,f"`.
        dtype: Of the result. A tuple of dtypes gives a tuple of results.
        is_pure: Must be true: the asm may be run more often than the program says, or not at all.
        pack: How many elements one run takes. Those of 8 and 16 bits then share registers.
    """
    dtypes: list[Any] = list(dtype) if isinstance(dtype, tuple | list) else [dtype]
    if not inputs or not all(isinstance(x, Tensor) and x.layout is torch.strided for x in inputs):
        advice = "write a number into the asm, or pass it as a 0-d tensor"
        raise StepwellError(f"inline_asm_elementwise: the inputs must be one or more dense tensors; {advice}")
    if not isinstance(asm_str, str) or not isinstance(constraints, str) or type(pack) is not int or abs(pack) >= 2**63:
        raise StepwellError("inline_asm_elementwise: asm_str and constraints must be strings, and pack a small int")
    if not dtypes or not all(isinstance(item, torch.dtype) for item in dtypes):
        raise StepwellError("inline_asm_elementwise: dtype must be a torch.dtype, or a tuple of them")
    if not is_pure:
        raise StepwellError("inline_asm_elementwise: is_pure=False is not supported; the asm may have no side effects")
    results = asm_operator.call(inputs, asm_str, constraints, dtypes, pack)
    return tuple(results) if isinstance(dtype, tuple | list) else results[0]


def associative_scan(
    combine_fn: Callable[[Tree, Tree], Tree],
    xs: Tree,
    dim: int,
    reverse: bool = False,
    combine_mode: Literal["pointwise", "generic"] = "pointwise",
) -> Tree:
    """The running combination of `xs` along `dim`: `out[i] = combine_fn(out[i - 1], xs[i])`, on any device.

    Args:
        combine_fn: Takes the combination so far and the next slice, each nested as `xs` but without `dim`, and returns
            the like. It must be associative and need not commute. It may use tensors from outside.
        xs: Tensors of any dtypes, with one length along `dim`.
        dim: The dimension to scan.
        reverse: Whether to start from the end, so that `out[i] = combine_fn(out[i + 1], xs[i])`.
        combine_mode: As PyTorch takes it. In either mode, a pointwise `combine_fn` over tensors of one shape compiles
            to one kernel, and any other is left to eager PyTorch and named in the report's `fallbacks`. Under
            `torch.compile`, "generic" unrolls the scan, and "pointwise" refuses any other function.
    """
    leaves, spec = torch_api.tree_flatten(xs)
    _check_options(combine_fn, dim, reverse, combine_mode)
    _check_tensors(leaves, dim)
    dim %= leaves[0].ndim
    inputs = [leaf.movedim(dim, 0).flip(0) if reverse else leaf.movedim(dim, 0) for leaf in leaves]
    # Dynamo lets only a pointwise function into PyTorch's op.
    is_unrolled = combine_mode == "generic" and torch.compiler.is_dynamo_compiling()
    results = (scan_slices if is_unrolled else _scan)(_on_leaves(combine_fn, spec), inputs)
    return torch_api.tree_unflatten([(item.flip(0) if reverse else item).movedim(0, dim) for item in results], spec)


def _check_options(combine_fn: Any, dim: Any, reverse: Any, combine_mode: Any) -> None:
    if not callable(combine_fn):
        raise StepwellError(f"associative_scan: combine_fn must be a function, not {type(combine_fn).__name__}")
    if type(dim) is not int or type(reverse) is not bool:
        raise StepwellError("associative_scan: dim must be an int, and reverse a bool")
    if combine_mode not in ("pointwise", "generic"):
        raise StepwellError(f"associative_scan: combine_mode is 'pointwise' or 'generic', not {combine_mode!r}")


def _check_tensors(leaves: list[Any], dim: int) -> None:
    if not leaves or not all(isinstance(leaf, Tensor) and leaf.layout is torch.strided for leaf in leaves):
        raise StepwellError("associative_scan: xs must hold one or more dense tensors, and nothing else")
    first = leaves[0]
    for leaf in leaves:
        if not -first.ndim <= dim < first.ndim or dim % first.ndim >= leaf.ndim:
            raise StepwellError(f"associative_scan: dim {dim} is out of range for the shape {list(leaf.shape)}")
        if leaf.shape[dim % first.ndim] != first.shape[dim]:
            shapes = f"{list(first.shape)} and {list(leaf.shape)}"
            raise StepwellError(f"associative_scan: the shapes {shapes} differ in length along dim {dim}")


def _on_leaves(combine_fn: Callable[[Any, Any], Any], spec: Any) -> FlatCombine:
    def combine(*slices: Tensor) -> list[Tensor]:
        earlier, later = slices[: len(slices) // 2], slices[len(slices) // 2 :]
        tree = combine_fn(torch_api.tree_unflatten(earlier, spec), torch_api.tree_unflatten(later, spec))
        results = _in_order_of(spec, tree)
        if len(results) != len(later) or not all(isinstance(result, Tensor) for result in results):
            raise StepwellError(f"associative_scan: combine_fn must return {len(later)} tensor(s), nested as xs is")
        for result, given in zip(results, later):
            if result.dtype != given.dtype or result.shape != given.shape:
                raise StepwellError(
                    f"associative_scan: combine_fn turns {given.dtype}{list(given.shape)} "
                    f"into {result.dtype}{list(result.shape)}; it must keep each dtype and shape"
                )
        return results

    return combine


def _in_order_of(spec: Any, tree: Any) -> list[Any]:
    """The leaves of `tree` in the order of `spec`, in whichever order its dicts list their keys."""
    if spec.is_leaf():
        return torch_api.tree_leaves(tree)
    if spec.type is dict and isinstance(tree, dict) and set(tree) == set(spec.context):
        members = [tree[key] for key in spec.context]
    elif spec.type in (tuple, list) and isinstance(tree, tuple | list) and len(tree) == spec.num_children:
        members = tree
    elif torch_api.tree_flatten(tree)[1] == spec:
        return torch_api.tree_leaves(tree)
    else:
        raise StepwellError("associative_scan: combine_fn must return tensors that are nested as xs is")
    return [leaf for child, member in zip(spec.children(), members) for leaf in _in_order_of(child, member)]


def _scan(combine: FlatCombine, inputs: list[Tensor]) -> Sequence[Tensor]:
    length = inputs[0].shape[0]
    if not torch.compiler.is_compiling():
        return scan_slices(combine, inputs)
    if isinstance(length, int) and length < 2:  # PyTorch's op traces `combine` on the first slice
        return [tensor.clone() for tensor in inputs]
    if torch.compiler.is_dynamo_compiling():  # it finds captured tensors by itself
        return torch_api.associative_scan_op(combine, inputs, ())
    captured = _captured_by(combine, inputs)

    def closed(*values: Tensor) -> list[Tensor]:
        with _Substituting(dict(zip(map(id, captured), values[2 * len(inputs) :]))):
            return combine(*values[: 2 * len(inputs)])

    operands = tuple(tensor.view_as(tensor) for tensor in captured)  # the op takes a constant only once it is traced
    return torch_api.associative_scan_op(closed, inputs, operands)


def _captured_by(combine: FlatCombine, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    """The tensors that `combine` takes from outside. A subgraph cannot reach out, so they must become its operands."""
    with torch_api.untraced():
        slices = [tensor.new_empty(tensor.shape[1:]) for tensor in inputs * 2]
        with _Watching(slices) as watcher:
            combine(*slices)
    return tuple(watcher.captured.values())


class _Watching(TorchFunctionMode):
    """Notes each tensor that is used, but was neither given nor made inside."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()
        self.own: dict[int, Any] = {id(tensor): tensor for tensor in given}  # kept alive, so that no id is used twice
        self.captured: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in torch_api.tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor) and id(leaf) not in self.own:
                self.captured[id(leaf)] = leaf
        result = func(*args, **(kwargs or {}))
        self.own |= {id(leaf): leaf for leaf in torch_api.tree_leaves(result)}
        return result


class _Substituting(TorchFunctionMode):
    """Gives every op, in place of a tensor, its stand-in."""

    def __init__(self, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self.stand_ins = stand_ins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = torch_api.tree_map_only(
            Tensor, lambda tensor: self.stand_ins.get(id(tensor), tensor), (args, kwargs or {})
        )
        return func(*args, **kwargs)
