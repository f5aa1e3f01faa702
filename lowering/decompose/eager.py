"""Leaving an op to PyTorch, as a `prim.call` that works on copies of whatever the op mutates."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from xdsl.ir import Attribute, SSAValue

from ...dialects import prim
from ...dialects.aten import AtenCallOp
from ...ir.errors import StepwellError
from ...ir.literals import Ref, leaves, map_leaves
from ...ir.op import name_value, source_of
from ...ir.types import TensorType, type_of
from .aliases import Alias, suits_kernels
from .apply import is_resized
from .host_scalars import is_host_arithmetic
from .opaque_views import BitCastView, OpaqueView
from .schemas import SEED_RANGE, Schema
from .scope import Entry, Scope, in_memory

# These only set a flag that says how to read the memory, which a compiled program's tensors never carry.
_FLAG_VIEWS = ("conj", "_conj", "mH", "adjoint", "matrix_H", "_neg_view")


class EagerCall:
    def __init__(self, scope: Scope, op: AtenCallOp, schema: Schema) -> None:
        self.scope, self.op, self.schema = scope, op, schema
        self.entries: list[Any] = [scope.entries[operand] for operand in op.operands]
        self.layouts: dict[int, TensorType] = {}  # for the operands that need other strides than they have
        draws_seed = op.callee == "aten.randint.low" and tuple(op.args[:2]) == SEED_RANGE
        self.is_library = schema.is_library or self._is_bit_cast() or is_host_arithmetic(op) or draws_seed
        given = schema.bind(op.args, op.kwargs)
        written = leaves([given.get(name) for name in schema.written_parameters(given)])
        self.written = [leaf.position for leaf in written if isinstance(leaf, Ref)]
        if schema.op_name == "as_strided" and given.get("storage_offset") is not None:
            self.entries[0] = Alias.whole(self.entries[0].storage)  # the offset counts from its start

    def also_updates(self, positions: Iterable[int]) -> None:
        self.written += positions

    def run(self) -> Sequence[Entry]:
        scope, op, schema = self.scope, self.op, self.schema
        scope.depends_on_layout |= schema.reads_storage
        if schema.returns_alias and self.entries and isinstance(self.entries[0], Alias):
            return self._views(self.entries[0])
        returns_targets = schema.returns_written and len(self.written) == len(op.results)
        updates = {self._shared(position): self._type_of(position) for position in self.written}
        resized = set()
        for position, result in zip(self.written, map(type_of, op.results)) if returns_targets else ():
            if is_resized(scope, op, self.entries[position], result):
                updates[self._shared(position)] = result
                resized.add(self._shared(position))

        operands = [self._operand(position) for position in range(len(self.entries))]
        types = [*op.result_types, *updates.values()]
        is_ordered = schema.is_ordered or bool(updates) or scope.reveals_size(op)
        results = self._emit(operands, types, ordered=is_ordered, updates=list(updates))
        for position, value in zip(updates, results[len(op.results) :]):
            if position in resized:
                self.entries[position] = scope.fresh(value)
            else:
                scope.write(self.entries[position], value, is_stored=True)
        if returns_targets:
            return [self.entries[self._shared(position)] for position in self.written]
        return [scope.fresh(value) for value in results[: len(op.results)]]

    def _shared(self, position: int) -> int:
        """A mutated tensor that is passed twice gets one copy, through which the op sees its own writes."""
        return next((other for other in self.written if self.entries[other] == self.entries[position]), position)

    def _type_of(self, position: int) -> TensorType:
        return self.layouts.get(position) or self.entries[position].type

    def _operand(self, position: int) -> SSAValue:
        entry = self.entries[position]
        if position in self.layouts and entry.type != self.layouts[position]:
            return entry.copied(self.layouts[position])
        if self.schema.reads_storage and position == 0:
            self._check_storage_is_the_callers()
        return in_memory(entry, keep_aliasing=self.schema.reads_storage or self.schema.returns_alias)

    def _check_storage_is_the_callers(self) -> None:
        """Until the program ends, a changed input lives in a copy, which has nothing of the memory around it."""
        storage = self.entries[0].storage.root
        if storage in self.scope.homes and storage.version:
            message = f"{self.op.callee} addresses the memory around an input that the program has changed"
            raise StepwellError(message, source_of(self.op))

    def _emit(self, operands: list[SSAValue], types: Sequence[Attribute], **settings: Any) -> Sequence[SSAValue]:
        op = self.op
        args, kwargs = map_leaves(
            lambda leaf: Ref(self._shared(leaf.position)) if isinstance(leaf, Ref) else leaf, (op.args, op.kwargs)
        )
        settings |= {"callee": op.callee, "args": args, "kwargs": kwargs, "library": self.is_library}
        blocks = [region.detach_block(region.block) for region in op.regions]
        results = self.scope.builder.add(prim.PrimCallOp.make(operands, types, blocks, **settings)).results
        for new, old in zip(results, op.results):
            name_value(new, old.name_hint)
        return results

    def _is_bit_cast(self) -> bool:
        if self.op.callee != "aten.view.dtype":
            return False
        old, new = type_of(self.op.operands[0]), type_of(self.op.results[0])
        return old.dtype.bits == new.dtype.bits and all(
            suits_kernels(type_) and type_.dtype.kind != "bool" for type_ in (old, new)
        )

    def _views(self, parent: Alias) -> list[Alias]:
        op = self.op
        others = [self._operand(position) for position in range(1, len(self.entries))]

        def take(which: int, base: SSAValue | None) -> SSAValue:
            return self._emit([base or self._operand(0), *others], op.result_types)[which]

        def write_through(which: int, value: SSAValue) -> SSAValue:
            if self.schema.reads_storage and not parent.is_whole:
                raise StepwellError(f"cannot write through {op.callee} of a part of a tensor", source_of(op))
            operands = [self._operand(0), *others, value]
            return self._emit(operands, [parent.type], through=(which, Ref(len(operands) - 1)))[0]

        kind = BitCastView if self._is_bit_cast() else OpaqueView
        first: Sequence[SSAValue | None] = [None]
        if kind is OpaqueView:  # at once, since the call may reveal sizes or have effects
            first = self._emit([self._operand(0), *others], op.result_types, ordered=self.scope.reveals_size(self.op))
        shares = self.schema.op_name not in _FLAG_VIEWS
        return [
            Alias.whole(kind(parent, type_of(old), new, partial(take, which), partial(write_through, which), shares))
            for which, (old, new) in enumerate(zip(op.results, first))
        ]
