"""The end of a block: its results are stored as eager would have them, and mutated arguments are written back."""

from collections import Counter
from collections.abc import Sequence

from xdsl.ir import Attribute, Operation, SSAValue

from ...dialects import host
from ...ir.errors import StepwellError
from ...ir.types import TensorType
from .aliases import Alias
from .opaque_views import OpaqueView
from .scope import Entry, Scope


def finish(scope: Scope, last: Operation, result_types: Sequence[Attribute]) -> None:
    """A loop's body gives `result_types`, since what it carries must keep its strides."""
    _check_arguments_keep_their_shapes(scope)
    results = [scope.entries[operand] for operand in last.operands]
    sharers = Counter(result.storage.root for result in results if isinstance(result, Alias))

    def store(result: Entry, required: Attribute | None) -> SSAValue:
        if not isinstance(result, Alias):
            return result
        if isinstance(required, TensorType) and result.type != required:
            return result.copied(required)
        return _in_argument(scope, result) or result.stored(keep_aliasing=sharers[result.storage.root] > 1)

    values = list(map(store, results, result_types or [None] * len(results)))
    for storage in scope.homes:
        storage.check_assumptions()
    changed = {argument: storage.stored() for storage, argument in scope.homes.items() if storage.version}
    for argument, value in changed.items():
        scope.builder.add(host.WriteOp.make([argument, value]))
    last.operands = values


def _in_argument(scope: Scope, result: Alias) -> SSAValue | None:
    """A result that aliases an argument, as a view of the caller's own memory."""
    storage = result.storage
    base = scope.homes.get(storage)
    if isinstance(storage, OpaqueView) and storage.shares_memory and (parent := _in_argument(scope, storage.parent)):
        base = storage.take(parent)
        scope.depends_on_layout = True
    return base and result.within(base)


def _check_arguments_keep_their_shapes(scope: Scope) -> None:
    for storage, argument in scope.homes.items():
        entry = scope.entries[argument]
        if not isinstance(entry, Alias) or entry.storage is not storage or not entry.is_whole:
            name = f"the input '{argument.name_hint}'" if argument.name_hint else "an input"
            raise StepwellError(f"the program changes the shape or strides of {name} in place, as t_() does")
