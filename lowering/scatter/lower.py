"""The `lower-scatter` pass."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects import prim
from ...dialects.program import ranges_of, target_of
from ...ir.dtypes import signed_int
from ...ir.op import source_of
from ...ir.remarks import remark
from ..decompose.tensors import Tensor, apply, where
from ..simplify import simplify_block
from . import runs
from .costs import Costs, can_use_bins
from .partition import PartitionScatter
from .writes import Writes, has_constant_keys, scatters_in

_USUAL_CHUNK = 1024


@dataclass(frozen=True)
class LowerScatter(ModulePass):
    """Spells out each scatter's strategy, in ops that a kernel can do. One that has none gets plain atomics."""

    name = "lower-scatter"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        blocks, target = {}, target_of(op)
        for writes in scatters_in(op):
            scatter = writes.op
            blocks[scatter.parent] = None
            if scatter.combine == "mul":
                remark(self.name, "there is no atomic product, so the writes are sorted", source_of(scatter))
                scatter.strategy = "deterministic"
            if scatter.strategy == "bins" and not can_use_bins(target):
                remark(self.name, "bins need CuteDSL, so this scatter uses plain atomics", source_of(scatter))
                scatter.strategy = "atomics"
            if scatter.strategy == "deterministic":
                longest = Costs(writes, target).sorted_run
                writes.replace_by(runs.write_in_order(writes, runs.sorted_whole(writes), longest))
            elif scatter.combine != "set":
                _lower_to_atomics(_on_integers(writes), op)
        for block in filter(None, blocks):
            simplify_block(block, ranges_of(op))


def _lower_to_atomics(writes: Writes, module: ModuleOp) -> None:
    scatter, target = writes.op, target_of(module)
    match scatter.strategy:
        case "partition":
            return PartitionScatter().rewrite(writes, target)
        case "runs":
            ordered = runs.Ordered.as_given(writes)
        case "local_sort":
            ordered = runs.sorted_in_chunks(writes, scatter.chunk or _USUAL_CHUNK)
        case "sort":
            ordered = runs.sorted_whole(writes, once=has_constant_keys(writes, module))
        case _:
            scatter.profile = None  # so that equal kernels look equal
            return None
    costs = Costs(writes, target)
    longest = costs.sorted_run if scatter.strategy == "sort" else costs.run
    return writes.replace_by(runs.write_runs(writes, ordered, longest))


def _on_integers(writes: Writes) -> Writes:
    """A GPU has no atomic maximum of floats, but has one of integers, which can be made to sort in the same way."""
    op, dtype = writes.op, writes.dtype
    if op.combine == "add" or not dtype.is_float:
        return writes
    integer = signed_int(dtype.bits)

    def mirrored(bits: Tensor) -> Tensor:
        return where(bits < 0, apply("xor", bits, integer.highest), bits)

    def encoded(x: Tensor) -> Tensor:
        return where(
            x.isnan(), integer.highest if op.combine == "max" else integer.lowest, mirrored(x.bitcast(integer))
        )

    settings = {key: value for key, value in op.settings().items() if key != "index"}
    result = encoded(writes.target).scatter(
        encoded(writes.source), op.index, *writes.indices, mask=writes.mask, **settings
    )
    scatter = result.value.owner
    writes.replace_by(mirrored(result).bitcast(dtype))
    assert isinstance(scatter, prim.ScatterOp)
    return Writes(scatter, writes.ranges)
