"""The `schedule` pass: a strategy, a tile and a number of warps for each kernel."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass

from ...dialects import host, prim
from ...dialects.program import kernels_of, launches_of, processors_of, ranges_of, top_level
from ...ir.builder import Builder, erase
from ...ir.op import source_of
from ...ir.remarks import remark
from ..outline import unused_name
from .choice import Choice, Workload
from .maps import choose_map
from .products import choose_product
from .scatters import choose_for_scatter
from .sweeps import choose_sweep


@dataclass(frozen=True)
class Schedule(ModulePass):
    """Picks a schedule for each kernel that has none; where sizes vary, several for the host to choose from."""

    name = "schedule"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        ranges, processors = ranges_of(op), processors_of(op)
        launches, taken = launches_of(op), set(kernels_of(op))
        for kernel in top_level(op, prim.KernelOp):
            if kernel.strategy is not None:
                continue
            work = Workload(kernel, ranges, processors)
            choices = _choose(work)
            variants = [kernel, *(Builder.before(kernel).add(kernel.clone()) for _ in choices[1:])]
            for variant, choice in zip(variants, choices):
                if variant is not kernel:
                    variant.sym_name = unused_name(f"{kernel.sym_name}_{choice.strategy}", taken)
                    taken.add(variant.sym_name)
                choice.write_to(variant)
                remark(self.name, f"{variant.sym_name} is {choice.strategy}: {choice.reason}", source_of(kernel))
            for launch in launches.get(kernel.sym_name, []) if len(choices) > 1 else ():
                for variant, choice in zip(variants, choices):
                    branch = launch.clone()
                    branch.kernel = variant.sym_name
                    Builder.before(launch).add(host.WhenOp.make([], [], [Block([branch])], condition=choice.when))
                erase(launch)


def _choose(work: Workload) -> list[Choice]:
    if work.kernel.product is not None:
        return choose_product(work, work.kernel.product)
    if choice := choose_for_scatter(work):
        return [choice]
    return [choose_map(work)] if work.kernel.length is None else choose_sweep(work)
