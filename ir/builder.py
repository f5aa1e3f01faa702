"""Creating and removing ops."""

from typing import TypeVar

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, Operation, SSAValue

from .op import source_at

OperationT = TypeVar("OperationT", bound=Operation)


class Builder:
    """Adds ops at the end of a block, or before one of its ops, and stamps each with the current source location."""

    def __init__(self, block: Block, before: Operation | None = None, location: LocationAttr | None = None) -> None:
        self.block = block
        self.next_op = before
        self.location = location

    @staticmethod
    def before(op: Operation) -> "Builder":
        assert op.parent is not None
        return Builder(op.parent, op, op.location)

    @property
    def source(self) -> str | None:
        return source_at(self.location)

    def add(self, op: OperationT) -> OperationT:
        if self.location is not None:
            op.location = self.location
        if self.next_op is None:
            self.block.add_op(op)
        else:
            self.block.insert_op_before(op, self.next_op)
        return op

    def value(self, op: Operation) -> SSAValue:
        """Adds an op that has one result, and returns that."""
        return self.add(op).results[0]


def erase(op: Operation) -> None:
    op.detach()
    op.erase()


def replace(op: Operation, *values: SSAValue) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    erase(op)


def terminator(block: Block) -> Operation:
    assert block.last_op is not None
    return block.last_op


def erase_unused(block: Block) -> None:
    """Removes the ops whose results nothing needs, in one sweep from the end."""
    for op in reversed(block.ops):
        if getattr(op, "is_removable", False) and not any(result.uses for result in op.results):
            erase(op)
        else:
            for region in op.regions:
                for inner in region.blocks:
                    erase_unused(inner)
