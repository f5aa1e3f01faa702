"""What is known while one block is translated: which tensor each `aten` value is, and which sizes have been seen."""

from collections.abc import Iterable

from xdsl.ir import Block, Operation, SSAValue

from ...ir.builder import Builder
from ...ir.ranges import Ranges
from ...ir.symbolic import Size, free_symbols
from ...ir.types import TensorType, sizes_in
from .aliases import Alias, Storage
from .tensors import Graph

Entry = Alias | SSAValue  # a tensor, or a Python number


class Scope:
    def __init__(self, block: Block, ranges: Ranges, known_sizes: set[Size]) -> None:
        self.builder = Builder(block, before=block.first_op)
        self.graph = Graph(self.builder, ranges)
        self.known_sizes = known_sizes | sizes_of(block.args)
        self.entries: dict[SSAValue, Entry] = {argument: self.fresh(argument) for argument in block.args}
        self.homes: dict[Storage, SSAValue] = {  # the argument in which each of the caller's storages lives
            entry.storage: argument for argument, entry in self.entries.items() if isinstance(entry, Alias)
        }
        self.device_copies: dict[SSAValue, SSAValue] = {}  # of host scalars
        self.depends_on_layout = False  # with other strides for its arguments, the block would compute something else

    def reveals_size(self, op: Operation) -> bool:
        return not sizes_of(op.results) <= self.known_sizes

    def fresh(self, value: SSAValue, is_stored: bool = True) -> Entry:
        """A value that shares memory with nothing so far."""
        if not isinstance(value.type, TensorType):
            return value
        return Alias.whole(Storage(self.graph, value.type, value, is_stored))

    def write(self, target: Alias, value: SSAValue, is_stored: bool = False) -> None:
        self.depends_on_layout |= target.storage.root.is_shared_by_chance
        target.write(value, is_stored)


def in_memory(entry: Entry, keep_aliasing: bool = False) -> SSAValue:
    return entry.stored(keep_aliasing) if isinstance(entry, Alias) else entry


def sizes_of(values: Iterable[SSAValue]) -> set[Size]:
    return free_symbols(*(size for value in values for size in sizes_in(value.type)))
