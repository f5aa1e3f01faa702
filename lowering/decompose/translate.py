"""One sweep over a block of `aten` calls, replacing each by what its rule builds, or else by a call into PyTorch."""

from dataclasses import replace
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import host, prim
from ...dialects.aten import AtenCallOp
from ...ir.builder import Builder, erase, erase_unused, terminator
from ...ir.errors import StepwellError
from ...ir.layout import same_strides
from ...ir.literals import Named, Ref, leaves
from ...ir.op import name_value, source_of
from ...ir.ranges import Ranges
from ...ir.remarks import remark
from ...ir.symbolic import Size, free_symbols
from ...ir.types import TensorType, sizes_in, type_of
from . import rules  # noqa: F401 (fills the tables)
from .aliases import Alias, OpaqueView, Storage, suits_kernels
from .registry import RULES, VIEW_RULES, Call
from .schemas import Schema, schema_of
from .tensors import Graph, Tensor, Unsupported

Entry = Alias | SSAValue  # a tensor, or a Python number


def translate_block(block: Block, ranges: Ranges) -> bool:
    """Makes `block` functional. Returns whether what it computes depends on the strides of its arguments."""
    translator = _Translator(block, ranges, set())
    translator.run()
    erase_unused(block)
    return translator.depends_on_layout


class _Translator:
    def __init__(self, block: Block, ranges: Ranges, known_sizes: set[Size]) -> None:
        self.block = block
        self.builder = Builder(block, before=block.first_op)
        self.graph = Graph(self.builder, ranges)
        self.known_sizes = known_sizes | _sizes_revealed_by(block.args)
        self.entries: dict[SSAValue, Entry] = {argument: self._fresh(argument) for argument in block.args}
        self.depends_on_layout = False

    def run(self, result_types: list[Any] | None = None) -> None:
        *ops, last = self.block.ops
        arguments = {argument: self.entries[argument] for argument in self.block.args}
        for op in ops:
            self.builder.next_op, self.builder.location = op, op.location
            if isinstance(op, AtenCallOp):
                self._translate(op)
            else:
                self._keep(op)
            self.known_sizes |= _sizes_revealed_by(op.results)
        self.builder.next_op = last
        self._finish(last, arguments, result_types)
        for op in reversed(ops):
            if isinstance(op, AtenCallOp):
                erase(op)

    def _fresh(self, value: SSAValue, is_stored: bool = True) -> Entry:
        if not isinstance(value.type, TensorType):
            return value
        return Alias.whole(Storage(self.graph, value.type, value, is_stored))

    def _keep(self, op: Operation) -> None:
        """An op of a lower level, as hand-written text may hold among its calls."""
        is_pure = not isinstance(op, prim.PrimCallOp | prim.FusionOp) and op.dialect_name() != "host"
        entries = [self.entries[operand] for operand in op.operands]
        op.operands = [item.read().value if is_pure and isinstance(item, Alias) else _stored(item) for item in entries]
        self.entries.update({result: self._fresh(result, is_stored=not is_pure) for result in op.results})

    def _translate(self, op: AtenCallOp) -> None:
        schema = schema_of(op.callee)
        try:
            results = self._apply_rule(op, schema)
        except Unsupported as refusal:
            results = self._call(op, schema)
            if not schema.is_library and not (op.regions and self._translate_regions(op)):
                remark("decompose", f"{op.callee} runs eagerly: {refusal}", source_of(op))
        if len(results) != len(op.results):
            raise StepwellError(f"{op.callee} has {len(results)} results, not {len(op.results)}", source_of(op))
        self.entries.update(zip(op.results, results))

    def _apply_rule(self, op: AtenCallOp, schema: Schema) -> list[Entry]:
        view_rule, rule = (_find(table, schema) for table in (VIEW_RULES, RULES))
        if view_rule is None and rule is None:
            raise Unsupported("it has no lowering")
        if not all(isinstance(value.type, TensorType) for value in (*op.operands, *op.results)):
            raise Unsupported("it works on a Python number that is known only at run time")
        if not _sizes_revealed_by(op.results) <= self.known_sizes:
            raise Unsupported("the size of its result depends on the data")
        call = Call(self.graph, tuple(map(type_of, op.results)))
        aliases: list[Any] = [self.entries[operand] for operand in op.operands]
        if view_rule and (views := schema.call(view_rule, call, *op.arguments(aliases.__getitem__, lambda leaf: leaf))):
            self.depends_on_layout |= "as_strided" in op.callee
            views = [views] if isinstance(views, Alias) else views
            return [_with_recorded_strides(view, type_) for view, type_ in zip(views, call.results)]
        try:
            if rule is None:
                raise Unsupported("its rule covers only the cases in which it does not copy")
            values = self._compute(op, schema, rule, call, aliases)
        except Unsupported as refusal:
            if view_rule is None:
                raise
            remark("decompose", f"{op.callee} runs eagerly: {refusal}", source_of(op))
            return self._call(op, replace(schema, returns_alias=False))
        if schema.is_in_place:
            self._write(aliases[0], values[0])
            return [aliases[0]]
        storages = [Storage(self.graph, type_, value, False) for type_, value in zip(call.results, values)]
        return [replace(Alias.whole(storage), depends_on_layout=view_rule is not None) for storage in storages]

    def _compute(self, op: AtenCallOp, schema: Schema, rule: Any, call: Call, aliases: list[Alias]) -> list[SSAValue]:
        for type_ in map(type_of, (*op.operands, *op.results)):
            if not suits_kernels(type_):
                raise Unsupported(
                    f"kernels do not work on {type_.dtype}" if type_.device is None else "it mixes devices"
                )
        if not schema.is_in_place and schema.written_parameters(schema.bind(op.args, op.kwargs)):
            raise Unsupported("it updates its arguments")

        def literal(leaf: Any) -> Any:
            if isinstance(leaf, Named) and leaf.kind == "complex":
                raise Unsupported("kernels do not work on complex numbers")
            return op.regions[leaf.value].block if isinstance(leaf, Named) and leaf.kind == "region" else leaf

        if call.results and all(0 in type_.shape for type_ in call.results):
            results = [self.graph.full(type_.shape, 0, type_.dtype) for type_ in call.results]
        else:
            results = schema.call(rule, call, *op.arguments(lambda position: aliases[position].read(), literal))
        values = []
        for result, old, type_ in zip([results] if isinstance(results, Tensor) else results, op.results, call.results):
            value = result.to(type_.dtype, implicit=True).expand(type_.shape).value
            values.append(value if value.name_hint else name_value(value, old.name_hint))
        return values

    def _write(self, target: Alias, value: SSAValue, is_stored: bool = False) -> None:
        self.depends_on_layout |= target.depends_on_layout
        target.write(value, is_stored)

    def _call(self, op: AtenCallOp, schema: Schema) -> list[Entry]:
        """Leaves the op to PyTorch, on copies of whatever it mutates."""
        entries = [self.entries[operand] for operand in op.operands]
        given = schema.bind(op.args, op.kwargs)
        written = [given.get(name) for name in schema.written_parameters(given)]
        updates = [leaf.position for leaf in leaves(written) if isinstance(leaf, Ref)]
        reads_storage = "as_strided" in op.callee
        self.depends_on_layout |= reads_storage

        def emit(types: list[Any], extra: tuple[SSAValue, ...] = (), **settings: Any) -> prim.PrimCallOp:
            operands = [_stored(entry, keep_aliasing=reads_storage) for entry in entries]
            settings |= {"callee": op.callee, "args": op.args, "kwargs": op.kwargs, "library": schema.is_library}
            blocks = [region.detach_block(region.block) for region in op.regions]
            return self.builder.add(prim.PrimCallOp.make([*operands, *extra], types, blocks, **settings))

        targets: list[Any] = [entries[position] for position in updates]
        types = [*op.result_types, *(target.type for target in targets)]
        call = emit(types, ordered=schema.is_ordered or bool(updates), updates=updates)
        for new, old in zip(call.results, op.results):
            name_value(new, old.name_hint)
        for target, value in zip(targets, call.results[len(op.results) :]):
            self._write(target, value, is_stored=True)
        if schema.returns_written and len(targets) == len(op.results):
            return targets
        parent = entries[0] if entries else None
        if not schema.returns_alias or not isinstance(parent, Alias):
            return [self._fresh(value) for value in call.results[: len(op.results)]]

        def opaque(which: int) -> Alias:
            def write_through(value: SSAValue) -> SSAValue:
                return emit([parent.type], (value,), through=(which, Ref(len(entries)))).results[0]

            return Alias.whole(
                OpaqueView(parent, call.results[which], lambda: emit(types).results[which], write_through)
            )

        return [opaque(which) for which in range(len(op.results))]

    def _translate_regions(self, op: AtenCallOp) -> bool:
        """Compiles the bodies of a conditional or a loop, which has just become a `prim.call`."""
        call = op.prev_op
        if op.callee not in ("higher_order.cond", "higher_order.while_loop") or not isinstance(call, prim.PrimCallOp):
            return False
        is_loop = op.callee == "higher_order.while_loop"
        passed = list(leaves(op.args[2 if is_loop else 3 :]))
        blocks = [region.block for region in call.regions]
        if not all(_sizes_revealed_by(block.args) <= self.known_sizes for block in blocks):
            return False
        types = [call.operands[leaf.position].type if isinstance(leaf, Ref) else None for leaf in passed]
        for block in blocks:
            for argument, type_ in zip(block.args, types):
                if isinstance(type_, TensorType) and type_ != argument.type:
                    return False
        for position, block in enumerate(blocks):
            carried = types[: len(terminator(block).operands)] if is_loop and position == 1 else None
            _Translator(block, self.graph.ranges, self.known_sizes).run(carried)
        call.library = True
        return True

    def _finish(self, last: Operation, arguments: dict[Any, Entry], result_types: list[Any] | None) -> None:
        """Stores the results as eager would have them, and writes back the arguments that were mutated."""
        results = [self.entries[operand] for operand in last.operands]
        homes = {entry.storage: argument for argument, entry in arguments.items() if isinstance(entry, Alias)}
        storages = [result.storage for result in results if isinstance(result, Alias)]
        values = []
        for position, result in enumerate(results):
            if isinstance(result, Alias) and result_types and result.type != result_types[position]:
                values.append(
                    self.builder.value(prim.MaterializeOp.make([result.read().value], [result_types[position]]))
                )
            elif isinstance(result, Alias) and result.storage in homes:
                home = homes[result.storage]
                view = host.ViewOp.make([home], [result.type], offset=result.offset)
                values.append(home if result.type == home.type and not result.offset else self.builder.value(view))
            else:
                values.append(_stored(result, isinstance(result, Alias) and storages.count(result.storage) > 1))
        changed = {argument: storage.stored() for storage, argument in homes.items() if storage.version}
        for argument, value in changed.items():
            self.builder.add(host.WriteOp.make([argument, value]))
        last.operands = values


def _find(table: dict[str, Any], schema: Schema) -> Any:
    return next((table[name] for name in schema.rule_names() if name in table), None)


def _stored(entry: Entry, keep_aliasing: bool = False) -> SSAValue:
    return entry.stored(keep_aliasing) if isinstance(entry, Alias) else entry


def _sizes_revealed_by(values: Any) -> set[Size]:
    return free_symbols(*(size for value in values for size in sizes_in(value.type)))


def _with_recorded_strides(view: Alias, recorded: TensorType) -> Alias:
    """Eager gives dimensions of size 1 strides that no rule could derive, and results must have them too."""
    return replace(view, strides=recorded.strides) if same_strides(view.shape, view.strides, recorded.strides) else view
