"""The `outline` pass: from values to memory. Each fusion becomes a kernel, allocations and a launch."""

from collections.abc import Container, Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects import host, prim
from ..dialects.program import compiled_blocks, kernels_of, main_of
from ..ir.builder import Builder, replace
from ..ir.op import structural_key


@dataclass(frozen=True)
class Outline(ModulePass):
    """Moves each fusion out to a named kernel that the host launches. Equal fusions share one kernel."""

    name = "outline"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        main, taken, names = main_of(op), set(kernels_of(op)), dict[Hashable, str]()
        for block in compiled_blocks(op):
            for fusion in block.ops:
                if not isinstance(fusion, prim.FusionOp):
                    continue
                stem = _describe(fusion)
                body = fusion.body.detach_block(fusion.block)
                kernel = prim.KernelOp.make([], [], [body], rows=fusion.rows, length=fusion.length)
                key = structural_key(kernel)
                if key not in names:
                    names[key] = kernel.sym_name = unused_name(stem, taken)
                    taken.add(kernel.sym_name)
                    Builder(op.body.block, before=main, location=fusion.location).add(kernel)
                builder = Builder.before(fusion)
                outputs = [
                    fusion.inputs[body.args.index(store.target)]  # type: ignore[arg-type]
                    if isinstance(store, prim.ScatterOp)
                    else builder.value(host.AllocOp.make([], store.result_types))
                    for store in kernel.stores
                ]
                builder.add(host.LaunchOp.make([*fusion.inputs, *outputs], kernel=names[key], outputs=len(outputs)))
                replace(fusion, *outputs)


def _describe(fusion: prim.FusionOp) -> str:
    kinds = {type(op) for op in fusion.block.ops}
    named = (prim.MatmulOp, prim.ScatterOp, prim.SortOp, prim.ScanOp, prim.ReduceOp)
    kind = next((each.name.removeprefix("prim.") for each in named if each in kinds), "map")
    return f"{kind}_{fusion.stores[-1].result.name_hint or 'result'}"


def unused_name(stem: str, taken: Container[str]) -> str:
    count = 1
    while (name := stem if count == 1 else f"{stem}_{count}") in taken:
        count += 1
    return name
