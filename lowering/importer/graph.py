"""Translating the nodes of an FX graph into `aten.call` ops."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any

import torch
from torch.fx import GraphModule, Node
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.rewriter import Rewriter

from ... import torch_api
from ...dialects import host, prim
from ...dialects.asm_signature import ASM_CALLEE
from ...dialects.aten import AtenCallOp
from ...ir.builder import Builder
from ...ir.errors import StepwellError
from ...ir.literals import PROGRAM_DEVICE, Named, Ref, leaves, map_leaves
from ...ir.op import name_value
from ...ir.symbolic import Size, compare, depends_on_data, divisors_in, is_symbolic
from ...ir.types import NumberType, sizes_in, tensor_type, type_of
from .arguments import GETITEM, callee_name, element_type, literal
from .assumptions import assumed_by_op
from .attention import differentiated_by, fixed_block_size, with_eager_types
from .custom_ops import LOWERINGS, trace_lowering
from .locations import location_of
from .nodes import example_of
from .settled import DIVIDES_TWICE, TESTS_A_SIZE, assumed_by_arithmetic
from .sizes import Sizes, is_size
from .vmaps import Vmap, with_vmaps_grouped

_DROPPED = ("aten._assert_tensor_metadata.", "aten.sym_constrain_range", "prims._make_token.", "prims._sink_tokens.")
_SIZE_QUERIES = ("aten.sym_size.", "aten.sym_numel.", "aten.sym_stride.")
_DIVISIONS = ("number.floordiv", "number.mod")
_OPAQUE = NumberType(None)


def _not_as_traced(callee: str, size: Size) -> str:
    name = callee.split(".")[1]
    if depends_on_data(size):
        return f"a size that depends on data is not what {name} was traced for"
    return f"{name} was traced for other sizes than these"


class GraphImporter:
    """Fills one block. Each node stands for an SSA value, a literal, a subgraph, or a nest of those."""

    def __init__(self, block: Block, sizes: Sizes, device: str) -> None:
        self.builder = Builder(block)
        self.sizes = sizes
        self.device = device
        self.autocast: torch.dtype | None = None  # if it was on for this device around the block
        self.values: dict[Node, Any] = {}
        self._revealed: dict[SSAValue, set[int]] = {}  # for results of data-dependent shape: the dimensions that bind
        self._guarded_extents: set[Size] = set()
        self._guarded_divisors: set[Size] = set()
        self._lowering: set[Any] = set()  # the ops whose lowerings this block is part of, and may itself call

    def type_for(self, example: Any) -> Attribute:
        """The type of a value that tracing saw as `example`. It binds the symbols that it is the first to show."""
        if isinstance(example, torch.Tensor):
            if example.layout is not torch.strided or example.is_nested:
                raise StepwellError(f"{'nested' if example.is_nested else example.layout} tensors are not supported")
            shape = tuple(self.sizes.reveal(size, is_extent=True) for size in example.shape)
            device = None if example.device.type == self.device else example.device.type
            return tensor_type(shape, element_type(example.dtype), self.sizes.strides(example, shape), device)
        if _is_integer(example):
            return NumberType(self.sizes.reveal(example, is_extent=False))
        if isinstance(example, bool | float | complex | torch.SymBool | torch.SymFloat):
            return _OPAQUE
        raise StepwellError(f"a value of type {type(example).__name__} cannot be part of a compiled program")

    def add_argument(self, node: Node, example: Any) -> SSAValue:
        block = self.builder.block
        argument = name_value(block.insert_arg(self.type_for(example), len(block.args)), node.name)
        self.values[node] = _as_operand(argument)
        return argument

    def value_of(self, argument: Any) -> Any:
        def translate(leaf: Any) -> Any:
            if isinstance(leaf, Node):
                return self.values[leaf]
            if isinstance(leaf, torch.SymInt) and (size := self.sizes.known(leaf)) is not None:
                return size
            return literal(leaf, self.device)

        return map_leaves(translate, argument)

    def held(self, node: Node, name: str, tensor: torch.Tensor) -> SSAValue:
        """A tensor that the graph holds. One that stands for a number beside tensors on a GPU goes into the text."""
        is_literal = {user.target for user in node.users} == {torch.ops.aten.lift_fresh_copy.default}
        is_number = is_literal and tensor.ndim == 0 and tensor.device.type != self.device
        return self._build(name, tensor) if is_number else self.constant(name, tensor)

    def constant(self, name: str, tensor: torch.Tensor) -> SSAValue:
        """A region cannot reach the weights, so it builds the tensor itself."""
        return self._build(name, tensor)

    def _build(self, name: str, tensor: torch.Tensor) -> SSAValue:
        dtype = element_type(tensor.dtype)
        device = literal(tensor.device, self.device)

        def build(items: Any, shape: Sequence[int]) -> SSAValue:
            result = [tensor_type(shape, dtype, device=device.value)]
            if shape and items:
                return self.call("aten.stack.default", [[build(item, shape[1:]) for item in items]], {}, result)[0]
            arguments = [list(shape), 0 if shape else literal(items, self.device)]
            return self.call("aten.full.default", arguments, {"dtype": dtype, "device": device}, result)[0]

        return name_value(build(torch_api.elements_of(tensor), tensor.shape), name)

    def guard(self, condition: Any, message: str) -> None:
        if isinstance(condition, SSAValue):
            self.call("aten._assert_scalar.default", [condition, message], {}, [])
        elif condition is not True:
            condition = compare("ne", condition, 0) if is_size(condition) else condition
            self.guard_divisors(divisors_in(condition), message)
            self.builder.add(host.GuardOp.make(condition=condition, message=message))

    def guard_divisors(self, divisors: Iterable[Size], message: str) -> None:
        """Tracing takes a size to be at least 2, so it divides freely. In a kernel, dividing by 0 raises nothing."""
        for divisor in filter(is_symbolic, divisors):
            if divisor not in self._guarded_divisors:
                self._guarded_divisors.add(divisor)
                low, high = self.sizes.ranges().bounds(divisor)
                if low <= 0 <= high:
                    self.guard(compare("ne", divisor, 0), message)

    def call(
        self, callee: str, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Attribute]
    ) -> Sequence[SSAValue]:
        operands: list[SSAValue] = []
        regions: list[Block] = []

        def refer(leaf: Any) -> Any:
            if isinstance(leaf, SSAValue):
                operands.append(leaf)
                return Ref(len(operands) - 1)
            if isinstance(leaf, Block):
                regions.append(leaf)
                return Named("region", len(regions) - 1)
            return leaf

        args, kwargs = map_leaves(refer, (list(args), kwargs))
        op = AtenCallOp.make(operands, results, regions, callee=callee, args=args, kwargs=kwargs)
        return self.builder.add(op).results

    def run(self, graph_module: GraphModule) -> Any:
        """Imports a graph whose placeholders already have their values, and gives what it returns as FX holds it."""
        outer = self.builder.location
        for node in with_vmaps_grouped(graph_module.graph.nodes):
            if isinstance(node, Vmap):
                with self._autocast_as_traced():
                    plain = node.trace(graph_module)
                self.values.update(zip(node.results, self._inline(plain, self.value_of(node.sources))))
            elif node.op == "get_attr" and node.users:
                held: Any = reduce(getattr, str(node.target).split("."), graph_module)
                if isinstance(held, torch.Tensor):
                    self.values[node] = self.held(node, str(node.target), held)
                elif isinstance(held, torch_api.TreeSpec):
                    self.values[node] = None  # describes the arguments of a `flat_apply`
                else:
                    self.values[node] = held if isinstance(held, GraphModule) else literal(held, self.device)
            elif node.op == "call_function":
                where = location_of(node.meta.get("stack_trace"))
                self.builder.location = where or outer
                try:
                    self.values[node] = self._import_call(node)
                except StepwellError as error:
                    if error.source or not where:
                        raise
                    raise StepwellError(str(error), f"{where.filename.data}:{where.line.data}") from None
        self.builder.location = outer
        return graph_module.graph.output_node().args[0]

    def _autocast_as_traced(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device, self.autocast, enabled=self.autocast is not None)

    def _import_call(self, node: Node) -> Any:
        callee, example = callee_name(node.target), node.meta.get("val")
        if callee is None:
            raise StepwellError(
                f"the graph calls {getattr(node.target, '__name__', node.target)}, which is no operator"
            )
        if callee.startswith(_DROPPED):
            return None
        args, kwargs = self.value_of((list(node.args), node.kwargs))
        if callee == GETITEM:
            item = args[0][args[1]]
            return name_value(item, node.name) if isinstance(item, SSAValue) and not item.name_hint else item
        if callee == "higher_order.wrap_with_set_grad_enabled":
            return self._inline(args[1], args[2:])
        if (
            callee == "higher_order.with_effects"
        ):  # (token, op, *args) -> (token, *results); ops keep their order anyway
            results = list(example[1:]) if isinstance(example, tuple | list) else [None]
            return [None, *self._emit(node, args[1].value, args[2:], kwargs, results)]
        if callee == "higher_order.inline_asm_elementwise":  # ours means the same, and also runs on a CPU
            settings = [kwargs["asm_str"], kwargs["constraints"], [kwargs["dtype"].torch_name], kwargs.get("pack", 1)]
            return self._emit(node, ASM_CALLEE, [args, *settings], {}, example)
        if callee == "higher_order.flex_attention":
            block = fixed_block_size(node)
            for size, fixed in zip(args[4][-3:-1], block):
                self.guard(compare("eq", size, fixed), "attention was compiled for a mask with blocks of another size")
            args[3] = with_eager_types(args[3], has_score=True)
            args[4] = (*args[4][:-3], *block, with_eager_types(args[4][-1]))
        if callee == "higher_order.flex_attention_backward":
            kwargs = {**kwargs, "differentiated": differentiated_by(args[8], node.meta["val"])}
        if callee == "higher_order.flat_apply":
            callee, args = _unwrap_indexing(args)
        if callee == "aten._to_copy.default" and not isinstance(node.args[0], Node):  # `vmap` converts a number so
            callee, kwargs = "aten.scalar_tensor.default", {"dtype": kwargs["dtype"]}
        if callee == "higher_order.wrap_with_autocast" and args[0] == self.device:
            args[0] = PROGRAM_DEVICE
        if callee == "aten._assert_scalar.default":
            return self.guard(*args, *kwargs.values())
        if callee in _DIVISIONS and is_size(args[1]):
            self.guard_divisors([args[1]], "the program divides by a size that is 0")
        is_arithmetic = callee.startswith(("number.", *_SIZE_QUERIES)) and not self._reads_unchecked_size(callee, args)
        folded = self.sizes.fold(example) if is_arithmetic else None
        if callee.startswith("number.") and not is_symbolic(folded) and any(isinstance(arg, SSAValue) for arg in args):
            folded = None  # tracing takes no float to be NaN, and a boolean that the program checks to be true
        if folded is not None:
            for condition in assumed_by_arithmetic(callee.split(".")[1], args, folded, self.sizes.ranges()):
                self.guard(condition, DIVIDES_TWICE if callee in _DIVISIONS else TESTS_A_SIZE)
            return folded
        if example is None and node.users:
            raise StepwellError(f"the graph does not record what its node '{node.name}' returns")
        result = self._emit(node, callee, args, kwargs, example)
        op = self.builder.block.last_op
        for condition in assumed_by_op(callee, args, kwargs, result, self.sizes.ranges()):
            self.builder.next_op = None if depends_on_data(condition) else op  # which may reveal a size, or write
            self.guard(condition, _not_as_traced(callee, condition))
        self.builder.next_op = None
        return result

    def _reads_unchecked_size(self, callee: str, args: list[Any]) -> bool:
        """After `torch._check(n == 4)` tracing writes 4 for a data-dependent `n`, which only reading it can confirm."""
        if callee != "aten.sym_size.int" or args[0] not in self._revealed:
            return False
        return args[1] % type_of(args[0]).rank not in self._revealed[args[0]]

    def _emit(self, node: Node, callee: str, args: list[Any], kwargs: dict[str, Any], example: Any) -> Any:
        args, kwargs = map_leaves(
            lambda leaf: self._region(leaf, node) if isinstance(leaf, GraphModule) else leaf, (args, kwargs)
        )
        examples = [leaf for leaf in leaves(example) if leaf is not None]
        if len(examples) == 1 and _is_integer(example) and (expected := self.sizes.known(example)) is not None:
            actual = self.sizes.declare("u", None, None, self.sizes.ranges().hint(expected))
            name_value(self.call(callee, args, kwargs, [NumberType(actual)])[0], node.name)
            self.guard(
                compare("eq", actual, expected), "a value that depends on data is not what the program checks for"
            )
            return expected
        self._guard_extents(callee, examples)
        fresh = [self._unknown_dimensions(leaf) for leaf in examples] if _has_dynamic_shape(node) else []
        results = self.call(callee, args, kwargs, [self.type_for(leaf) for leaf in examples])
        if node.target in LOWERINGS and node.target not in self._lowering:
            self._add_lowering(node, self.builder.block.last_op)
        self._revealed.update(zip(results, fresh))
        for result in results:
            name_value(result, node.name)
        remaining = iter(results)
        return map_leaves(lambda leaf: None if leaf is None else _as_operand(next(remaining)), example)

    def _guard_extents(self, callee: str, examples: list[Any]) -> None:
        """Tracing takes a size to be at least 2, and may write `s0 - 1` where eager clamps that at 0."""
        traced = (size for example in examples for size in getattr(example, "shape", ()) if not isinstance(size, int))
        for extent in map(self.sizes.known, traced):
            if extent is not None and extent not in self._guarded_extents:
                self._guarded_extents.add(extent)
                self.guard_divisors(divisors_in(extent), _not_as_traced(callee, extent))
                if not self.sizes.ranges().proves_le(0, extent):
                    self.guard(compare("ge", extent, 0), _not_as_traced(callee, extent))

    def _add_lowering(self, node: Node, op: Any) -> None:
        graph, assumptions = trace_lowering(node)
        if graph is None:
            return
        inner = GraphImporter(Block(arg_types=op.operand_types), self.sizes, self.device)
        inner.builder.location, inner._lowering = self.builder.location, {*self._lowering, node.target}
        for assumed in assumptions:
            if (condition := self.sizes.condition(assumed)) is None:
                raise StepwellError(f"the lowering of {op.callee} assumes {assumed}, which cannot be checked")
            inner.guard(condition, f"the lowering of {op.callee} was traced for sizes that these do not match")
        arguments = dict(zip(op.operands, inner.builder.block.args))
        given = [self.values[source] for source in node.all_input_nodes]
        with self.sizes.scope():
            returned = inner._inline(graph, [arguments.get(value, value) for value in given])
            yielded = inner.builder.add(prim.YieldOp.make([inner._as_value(leaf) for leaf in returned]))
        for value, result in zip(yielded.operands, op.results):
            if sizes_in(value.type) != sizes_in(result.type):
                raise StepwellError(f"the lowering of {op.callee} gives a size that depends on data")
            name_value(Rewriter.replace_value_with_new_type(value, result.type), node.name)
        op.add_region(Region(inner.builder.block))
        op.lowering = True

    def _unknown_dimensions(self, example: Any) -> set[int]:
        return {dim for dim, size in enumerate(getattr(example, "shape", ())) if self.sizes.known(size) is None}

    def _inline(self, subgraph: GraphModule, arguments: list[Any]) -> Any:
        self.values.update(zip(subgraph.graph.find_nodes(op="placeholder"), arguments, strict=True))
        return self.value_of(self.run(subgraph))

    def _region(self, subgraph: GraphModule, caller: Node) -> Block:
        inner = GraphImporter(Block(), self.sizes, self.device)
        inner.builder.location, inner.autocast = self.builder.location, self.autocast
        if callee_name(caller.target) == "higher_order.wrap_with_autocast" and caller.args[0] == self.device:
            dtype: Any = caller.args[1]
            inner.autocast = (dtype or torch.get_autocast_dtype(self.device)) if caller.args[2] else None
        with self.sizes.scope():
            for node in subgraph.graph.find_nodes(op="placeholder"):
                example = example_of(node)
                if example is None and node.users:
                    raise StepwellError(f"the graph does not record the shape of '{node.name}' in one of its subgraphs")
                inner.add_argument(node, 0.0 if example is None else example)
            returned = inner.value_of(inner.run(subgraph))
            values = [inner._as_value(leaf) for leaf in leaves(returned) if leaf is not None]
        terminator = inner.builder.add(prim.YieldOp.make(values))
        if not isinstance(returned, tuple | list):
            terminator.attributes["bare"] = UnitAttr()
        return inner.builder.block

    def _as_value(self, value: Any) -> SSAValue:
        if isinstance(value, SSAValue):
            return value
        if is_size(value):
            return self.call("number.pos", [value], {}, [NumberType(value)])[0]
        return self.call("number.sym_ite", [True, value, value], {}, [_OPAQUE])[0]


def _unwrap_indexing(args: list[Any]) -> tuple[str, list[Any]]:
    """Attention's `score_mod` and `mask_mod` index a tensor through a Python class, which only calls `aten.index`."""
    if len(args) < 5 or not isinstance(args[2], str) or not args[2].endswith(".ModIndex"):
        raise StepwellError("the program calls a Python function that tracing did not enter (flat_apply)")
    return "aten.index.Tensor", [args[3], args[4:]]


def _is_integer(example: Any) -> bool:
    return type(example) is int or isinstance(example, torch.SymInt)


def _as_operand(value: SSAValue) -> Any:
    """Users of a number that is a size name the size, so that they need no value at compile time."""
    return value.type.data if isinstance(value.type, NumberType) and value.type.data is not None else value


def _has_dynamic_shape(node: Node) -> bool:
    if node.target is torch.ops.aten.index.Tensor:
        indices: Any = node.args[1]
        return any(index is not None and index.meta["val"].dtype in (torch.bool, torch.uint8) for index in indices)
    is_tagged = isinstance(node.target, torch_api.OpOverload) and torch.Tag.dynamic_output_shape in node.target.tags
    return is_tagged or bool(node.meta.get("unbacked_bindings"))
