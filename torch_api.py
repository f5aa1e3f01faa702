"""The one module that reaches PyTorch's private APIs, so that a new release of it breaks in one place."""

import io
import math
import operator
import pickle
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from importlib import import_module
from types import CodeType
from typing import Any

import torch
import torch._prims_common
from torch.utils import _pytree as pytree

OpOverload = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
TreeSpec = pytree.TreeSpec
tree_leaves = pytree.tree_leaves
tree_flatten = pytree.tree_flatten
tree_unflatten = pytree.tree_unflatten
tree_map_only = pytree.tree_map_only
is_view = torch.Tensor._is_view
is_under_torch_func = torch._C._are_functorch_transforms_active


def schema_of(op: Any) -> Any:
    """The schema of an operator overload, or None for any other callable."""
    return op._schema if isinstance(op, OpOverload) else None


def default_of(argument: Any) -> Any:
    """Of an argument in a schema, which gives a dtype, a layout or a memory format as a number."""
    kind, value = str(argument.real_type).removeprefix("Optional[").rstrip("]"), argument.default_value
    if kind == "ScalarType" and isinstance(value, int):
        with for_real():
            return torch.ops.aten.empty.memory_format([0], dtype=value, device="meta").dtype
    members = {
        "Layout": (torch.strided, torch.sparse_coo, torch.sparse_csr),
        "MemoryFormat": (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d),
    }
    return members[kind][value] if kind in members and isinstance(value, int) else value


def _has_kernel(callee: str, key: str) -> bool:
    namespace, _, name = callee.removesuffix(".default").partition(".")
    return namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)


def has_autocast_policy(callee: str, device: str) -> bool:
    return _has_kernel(callee, "AutocastCUDA" if device == "cuda" else "AutocastCPU")


def may_call_other_ops(callee: str) -> bool:
    """Whether autocast may still be on for the ops that this one is made of."""
    return not callee.startswith(("aten.", "stepwell.")) or _has_kernel(callee, "CompositeImplicitAutograd")


def is_random(op: Any) -> bool:
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


def tree_children(container: Any) -> tuple[list[Any], Any] | None:
    """The members and context of a container class that is registered with PyTorch."""
    node = pytree.SUPPORTED_NODES.get(pytree._get_node_type(container))
    return None if node is None else node.flatten_fn(container)


def is_known_container(serialized_name: str) -> bool:
    return serialized_name in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE


def size_node(value: Any) -> Any:
    """The `.expr`, `.hint` and `.shape_env` behind a `SymInt`, `SymFloat` or `SymBool`."""
    return value.node


def guard_code(exported: torch.export.ExportedProgram) -> list[str]:
    """Conditions on input sizes that tracing assumed, as Python text. It must be parsed, never run."""
    return list(getattr(exported, "_guards_code", ()))


def size_range(value: Any, symbol: Any) -> Any:
    """The `.lower` and `.upper` bounds of a symbol that occurs in the `SymInt` `value`, or None."""
    return value.node.shape_env.var_to_range.get(symbol)


def size_guards(value: Any) -> list[Any]:
    """The conditions, as sympy expressions, that were assumed in the trace that the `SymInt` `value` belongs to."""
    shape_env = value.node.shape_env
    return [shape_env.replace(guard.expr) for guard in shape_env.guards]


def graph_call_specs(graph: torch.fx.Graph) -> tuple[Any, Any] | None:
    """How the inputs and outputs of a graph nest, if its module flattens them on the way in and out."""
    info = getattr(graph._codegen, "pytree_info", None)
    return None if info is None else (info.in_spec, info.out_spec)


def load_exported_programs(
    path: str, edit_spec: Callable[[str], str], inspect: Callable[[str, Callable[[], bytes]], None], trust: bool
) -> dict[str, torch.export.ExportedProgram]:
    """The programs in a `.pt2`, without the native code that it may also hold.

    First `inspect` gets each member's name, and a function that reads it as the loader will. Each serialised `TreeSpec`
    passes through `edit_spec`. Sample inputs are left out if they hold more than tensors and plain containers, unless
    the file has `trust` and this process has their classes.
    """
    from unittest.mock import patch

    from torch._export.serde import serialize
    from torch.export.pt2_archive import _package

    unpickle = serialize.deserialize_torch_artifact

    def unpickle_if_possible(artifact: Any) -> Any:
        try:
            if trust or isinstance(artifact, dict | tuple) or not artifact:
                return unpickle(artifact)
            return torch.load(io.BytesIO(artifact), weights_only=True)
        except (ImportError, AttributeError, pickle.UnpicklingError):
            return {}

    with (
        patch.object(serialize, "treespec_loads", lambda text: pytree.treespec_loads(edit_spec(text))),
        patch.object(serialize, "deserialize_torch_artifact", unpickle_if_possible),
        _package.PT2ArchiveReader(path) as reader,
    ):
        names = reader.get_file_names()
        for name in sorted(names, key=lambda name: not name.startswith("models/")):  # which say who saved the rest
            inspect(name, partial(reader.read_bytes, name))
        return _package._load_exported_programs(reader, names, None)


def with_torch_function() -> AbstractContextManager[Any]:
    """Turns it on, and afterwards back to what it was. An export that fails inside Dynamo can leave it off."""
    return vars(torch._C)["_EnableTorchFunction"]()


def without_naming_aliases() -> AbstractContextManager[Any]:
    """Dynamo traces FlexAttention's modifications. To log why it does so again for operands that are one tensor, it
    looks up what the earlier ones captured, and raises if these capture less.
    """
    from unittest.mock import patch

    explain = "torch._dynamo.guards.recompilation_reason_for_no_tensor_aliasing_guard"
    return patch(explain, lambda *_: ["some operands are one tensor"], create=True)


def with_builtin_min_and_max() -> AbstractContextManager[Any]:
    """Export puts functions of its own in their place. Dynamo, which traces the bodies of `cond`, `while_loop` and
    `flex_attention`, then asks whether a call is of `max`, finds that it is not, and traces `min`.
    """
    from unittest.mock import patch

    return patch.multiple("torch._dynamo.variables.builtin", min=min, max=max, create=True)


def is_behind_min_or_max(code: CodeType) -> bool:
    """Whether a function stands between a traced program's `max(n, 1)` and the method of its operand."""
    relays = {"_tensor_min_max", "sym_min", "sym_max", "handle_torch_function", "__torch_function__"}
    return not relays.isdisjoint(code.co_qualname.split("."))


@contextmanager
def watching_answers(note: Callable[[str, Any, Any], None]) -> Iterator[None]:
    """Gives `note` each node that becomes a "bool", "int" or "float" or passes a "check", and the answer."""
    from unittest.mock import patch

    from torch.fx.experimental.sym_node import SymNode

    def watched(method: Any, name: str) -> Any:
        def answer(node: Any, *where: Any) -> Any:
            note(name, node, result := method(node, *where))
            return result

        return answer

    names = {"guard_bool": "bool", "guard_int": "int", "guard_float": "float", "expect_true": "check"}
    with patch.multiple(SymNode, **{method: watched(getattr(SymNode, method), name) for method, name in names.items()}):
        yield


def is_folded_literal(tensor: Any) -> bool:
    """Whether tracing knows a tensor's value, as it does for what is computed from literals of one element."""
    return isinstance(tensor, torch.Tensor) and is_fake(tensor) and getattr(tensor, "constant", None) is not None


@contextmanager
def without_folding_literals() -> Iterator[None]:
    from unittest.mock import patch

    with (
        patch("torch._subclasses.fake_tensor.CONSTANT_NUMEL_LIMIT", -1),
        patch("torch.fx.experimental.proxy_tensor.CONSTANT_NUMEL_LIMIT", -1),
    ):
        yield


def with_own_numbers_in_bodies() -> AbstractContextManager[Any]:
    """Tracing gives every `.item()` or `nonzero` of one tensor the same symbol. What a branch of a `cond` checks of
    that would then be taken to hold in the other branch, and outside.
    """
    from unittest.mock import patch

    from torch._subclasses.fake_tensor import FakeTensor

    def is_kept_apart(number: Any) -> bool:
        if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) or number.node.hint is not None:
            return False
        return any("_higher_order_ops" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))

    def outside_bodies(memo: Any) -> property:
        return property(
            lambda tensor: None if is_kept_apart(number := memo.__get__(tensor)) else number,
            lambda tensor, number: None if is_kept_apart(number) else memo.__set__(tensor, number),
        )

    names = ("item_memo", "nonzero_memo", "unique_memo", "unique_consecutive_memo")
    memos: dict[str, Any] = {name: outside_bodies(vars(FakeTensor)[name]) for name in names}
    return patch.multiple(FakeTensor, **memos)


@contextmanager
def exporting_quickly() -> Iterator[None]:
    """Without gradients, that is. Export would write Python for each version of the graph, which no one runs, and cut
    the graph up at each `no_grad`, only to join it again.
    """
    from unittest.mock import patch

    from torch._export.passes import replace_set_grad_with_hop_pass as grad_pass
    from torch.fx._lazy_graph_module import _use_lazy_graph_module

    usual = grad_pass.replace_set_grad_with_hop_pass

    def without_idle_switches(module: torch.fx.GraphModule, *rest: Any) -> Any:
        switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        if not torch.is_grad_enabled() and not any(node.args[0] or node.users for node in switches):
            for node in switches:
                module.graph.erase_node(node)
            module.recompile()
        return usual(module, *rest)

    with patch.object(grad_pass, "replace_set_grad_with_hop_pass", without_idle_switches), _use_lazy_graph_module(True):
        yield


def without_guard_code(exported: torch.export.ExportedProgram) -> AbstractContextManager[Any]:
    """PyTorch runs an export's guard code when it traces that again. Given sample inputs, it writes and runs more, with
    their keys and the program's string arguments in it unescaped.
    """
    from unittest.mock import patch

    return patch.multiple(exported, _guards_code=[], _example_inputs=None, create=True)


# A program is data: running one must not read or write files, or reach the process around it.
_REFUSED_OPS = ("aten.from_file", "aten._cufft_")
_REFUSED_NAMESPACES = ("prim", "static_runtime", "debugprims", "streams", "inductor", "_inductor_test", "_test")
_HARMLESS_BUILTINS = ("prim.device", "prim.dtype", "prim.layout", "aten.is_non_overlapping_and_dense")


def is_harmless_operator(callee: str) -> bool:
    """Of `aten`, only tensor ops are: TorchScript's builtins share the namespace, and save files or seed generators."""
    namespace, name, *_ = callee.split(".")
    if f"{namespace}.{name}" in _HARMLESS_BUILTINS:
        return True
    if namespace in _REFUSED_NAMESPACES or callee.startswith(_REFUSED_OPS):
        return False
    is_builtin = namespace == "aten" and name not in _aten_tensor_ops()
    return not (is_builtin and torch._C._jit_get_schemas_for_operator(f"aten::{name}"))


@cache
def _aten_tensor_ops() -> frozenset[str]:
    names = torch._C._dispatch_get_all_op_names()
    return frozenset(name[6:].partition(".")[0] for name in names if name.startswith("aten::"))


VMAP_FUNCTIONS = frozenset(
    f"torch._functorch.predispatch.{name}"
    for name in (
        *("lazy_load_decompositions", "_add_batch_dim", "_remove_batch_dim"),
        *("_vmap_increment_nesting", "_vmap_decrement_nesting"),
    )
)


def vmap_step(target: Any) -> str | None:
    """The name of a node's target, if it is one of the calls by which export records `vmap`."""
    name = getattr(target, "__name__", None)
    is_known = is_function_transform(target) and f"torch._functorch.predispatch.{name}" in VMAP_FUNCTIONS
    return name if is_known else None


@contextmanager
def undoing_transforms() -> Iterator[None]:
    """Ends those, such as `vmap`, that an error inside it has left switched on."""
    functorch = vars(torch._C)["_functorch"]
    depth = functorch.get_dynamic_layer_stack_depth()
    try:
        yield
    finally:
        functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)


def wrap_functional_ops(wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Inside it, making a graph functional takes each op through `wrapper(run, op, args, kwargs)`."""
    from unittest.mock import patch

    from torch._subclasses.functional_tensor import FunctionalTensorMode

    dispatch = FunctionalTensorMode.__torch_dispatch__

    def wrapped(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return wrapper(lambda op, *given: dispatch(mode, op, types, *given), op, args, kwargs or {})

    return patch.object(FunctionalTensorMode, "__torch_dispatch__", wrapped)


def is_in_builtin_gradient() -> bool:
    """Whether autograd is running one of PyTorch's own formulas."""
    node = torch._C._current_autograd_node()
    return node is not None and not isinstance(node, torch.autograd.function.BackwardCFunction)


def wrap_fake_kernels(wrappers: Mapping[Any, Callable[..., Any]]) -> AbstractContextManager[Any]:
    """Inside it, tracing finds the results of each of these ops by `wrapper(kernel, *args, **kwargs)`."""
    from unittest.mock import patch

    from torch._subclasses.fake_tensor import FakeTensorMode

    dispatch = FakeTensorMode.dispatch

    def wrapped(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in wrappers:
            return dispatch(mode, op, types, args, kwargs)
        return wrappers[op](lambda *given, **named: dispatch(mode, op, types, given, named), *args, **(kwargs or {}))

    return patch.object(FakeTensorMode, "dispatch", wrapped)


def overloads_of(op: Any) -> list[Any]:
    """The overloads that an op, its packet, its `custom_op` or its `library::name` stands for, if it is one."""
    if isinstance(op, str):
        namespace, _, name = op.partition("::")
        op = getattr(operators_in(namespace), name, None) if name.isidentifier() else None
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    op = getattr(op, "_opoverload", op)
    return [op] if isinstance(op, OpOverload) else []


def compile_with_autograd(
    graph: Any, inputs: Sequence[Any], decompositions: Mapping[Any, Any], inference: Any, forward: Any, backward: Any
) -> Callable[..., Any]:
    """AOTAutograd, with a compiler for each kind of graph. The backward one recomputes what is cheaper than to keep."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config

    compile_both = aot_autograd(
        inference_compiler=inference,
        fw_compiler=forward,
        bw_compiler=backward,
        decompositions=decompositions,
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )
    with config.patch(unlift_effect_tokens=True):  # type: ignore[attr-defined]  # or graphs get None for each token
        return compile_both(graph, inputs)


def _partition(joint: Any, *args: Any, **kwargs: Any) -> Any:
    """What a random op gives is kept even under a checkpoint. To draw it again, graphs would pass generators around."""
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch.utils.checkpoint import CheckpointPolicy

    for node in joint.graph.nodes:
        if is_random(node.target) and "recompute" in node.meta:
            for kept in (node, *(user for user in node.users if user.target is operator.getitem)):
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, *args, **kwargs)


def taking_a_list(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Marks a compiled graph as AOTAutograd expects."""
    vars(function)["_boxed_call"] = True
    return function


def decompositions() -> Mapping[Any, Callable[..., Any]]:
    """PyTorch's definitions of ops in terms of others, by overload."""
    return import_module("torch._decomp").decomposition_table


def with_real_tensors() -> AbstractContextManager[Any]:
    """Inside it, ops compute even while a trace is under way."""
    return import_module("torch._subclasses.fake_tensor").unset_fake_temporarily()


def memory_format_like(tensor: torch.Tensor) -> torch.memory_format:
    """The format that eager gives the result of an op that keeps its input's."""
    return torch._prims_common.suggest_memory_format(tensor)


def pointwise_order(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The dimensions of a pointwise op's result, from the outermost in memory. The tensors have one shape."""
    return torch._prims_common.compute_elementwise_output_logical_to_physical_perm(*tensors)[0]


def operators_in(namespace: str) -> Any:
    """`torch.ops.<namespace>`. Stepwell's own are a library like any other, which is loaded when a program names it."""
    if namespace == "stepwell":
        import_module(".asm_operator", __package__)
    return getattr(torch.ops, namespace, None)


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether it is one that tracing uses."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_wrapper(value: Any) -> bool:
    """Whether it is a tensor, such as a `DTensor`, whose data are in other tensors."""
    return isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__")


def plain_tensors(value: Any) -> list[torch.Tensor]:
    """The dense tensors that hold the data of a value, which may be a wrapper or a list."""
    if is_wrapper(value):
        value = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    if isinstance(value, list):
        return [tensor for item in value for tensor in plain_tensors(item)]
    return [value] if isinstance(value, torch.Tensor) and value.layout is torch.strided else []


def holds_data(tensor: torch.Tensor) -> bool:
    return not is_fake(tensor) and not tensor.is_meta


# Takes (shape, strides, dtype), and skips the dispatcher.
empty_on_current_device = vars(torch._C)["_dynamo"].guards._empty_strided_cuda


def _of_cuda(name: str) -> Any:
    """The function itself, since a wrapper would double its cost. Builds without CUDA lack it."""
    return vars(torch._C).get(f"_cuda_{name}")


is_capturing: Callable[[], bool] = _of_cuda("isCurrentStreamCapturing")  # by a CUDA graph
current_stream: Callable[[int], int] = _of_cuda("getCurrentRawStream")  # of the device with this index
current_device: Callable[[], int] = _of_cuda("getDevice")


def matcher_of(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Takes as many values, and compares class, device, dtype, shape, strides, flags and the state of autocast."""
    guards = vars(torch._C)["_dynamo"].guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@contextmanager
def allocating_from(device_index: int, pool: Any) -> Iterator[Callable[[], None]]:
    """Inside it, this thread's tensors come from a pool, which lasts until each function so given has been called."""
    _of_cuda("beginAllocateCurrentThreadToPool")(device_index, pool)
    try:
        yield partial(_of_cuda("releasePool"), device_index, pool)
    finally:
        _of_cuda("endAllocateToPool")(device_index, pool)


_SETTINGS = [
    *(partial(vars(torch._C)["_get_fp32_precision_getter"], "cuda", op) for op in ("matmul", "conv")),
    *(vars(torch._C)[f"_get_{kind}_sdp_enabled"] for kind in ("flash", "mem_efficient", "cudnn", "math")),
    *(vars(torch._C)[f"_get_cublas_allow_{dtype}_reduced_precision_reduction"] for dtype in ("fp16", "bf16")),
    *(vars(torch._C)[f"_get_{name}"] for name in ("cublas_allow_fp16_accumulation", "deterministic_algorithms")),
    *(vars(torch._C)[f"_get_cudnn_{name}"] for name in ("enabled", "deterministic", "benchmark")),
]


def library_settings() -> tuple[Any, ...]:
    """The global settings by which products, convolutions and attention choose their kernels."""
    return tuple(map(operator.call, _SETTINGS))


def overrides_dispatch(tensor: torch.Tensor) -> bool:
    """Whether a tensor's class runs ops its own way, so that its memory need not hold its values."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def higher_order_op(name: str) -> Callable[..., Any] | None:
    import torch._higher_order_ops

    return torch._ops._higher_order_ops.get(name)


def is_function_transform(target: Any) -> bool:
    """Whether a node's target is one of the calls by which export records a transform of `torch.func`."""
    return (getattr(target, "__module__", None) or "").startswith(("torch._functorch", "torch._C._functorch"))


def associative_scan_op(combine: Callable[..., Any], inputs: list[torch.Tensor], captured: tuple[Any, ...]) -> Any:
    """The op behind PyTorch's `associative_scan`: along dimension 0, by `combine(*earlier, *later, *captured)`."""
    from torch._higher_order_ops.associative_scan import associative_scan_op

    return associative_scan_op(combine, inputs, captured)


def ops_called_by(function: Callable[[], Any]) -> list[Any]:
    from torch.utils._python_dispatch import TorchDispatchMode

    called = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            called.append(func)
            return func(*args, **(kwargs or {}))

    with Recording():
        function()
    return called


def untraced() -> AbstractContextManager[Any]:
    """Ops that run inside are left out of the graph being traced."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    return disable_proxy_modes_tracing()


@contextmanager
def for_real() -> Iterator[None]:
    """Ops that run inside work on data, even during a trace."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    with torch._C.DisableTorchFunction(), untraced(), unset_fake_temporarily():
        yield


def elements_of(tensor: torch.Tensor) -> Any:
    """`tolist` copies from a GPU first, and while `torch.compile` traces, that copy would be a fake one."""
    from torch._subclasses.fake_tensor import is_fake as wraps_a_fake

    if wraps_a_fake(tensor):
        return tensor.tolist()
    with for_real():
        return tensor.tolist()


# The Python functions that exported graphs apply to sizes and other numbers.
NUMBER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in "add sub mul truediv floordiv mod pow neg pos abs lshift rshift and_ or_ xor not_".split()  # noqa: SIM905
    },
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(torch, name) for name in dir(torch) if name.startswith(("sym_", "_sym_"))},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc")},
    "round": round,
}
