"""The passes by name, and the order in which they run."""

from xdsl.passes import ModulePass

from .align_products import AlignProducts
from .attention import FindAttention, ScheduleAttention, SimplifyAttention, TileAttention
from .channels_last import ChannelsLast
from .cutedsl.distribute import Distribute
from .cutedsl.splice import SpliceHooks
from .decompose import Decompose
from .fold_masks import FoldMasks
from .fuse import Fuse
from .matmul import ChooseMatmul
from .merge_products import MergeProducts
from .outline import Outline
from .plan_memory import PlanMemory
from .prologues.analyze import AnalyzePrologues, NarrowPrologues
from .prologues.packed import PackConversions
from .roundings import ElideRoundings, PinRoundings
from .scatter import ChooseScatter, LowerScatter, PartitionScatter
from .schedule import Schedule
from .simplify import Simplify
from .split_reductions import SplitReductions
from .tile import Tile
from .write_in_place import WriteInPlace

_IN_ORDER: tuple[type[ModulePass], ...] = (
    Decompose,
    Simplify,
    FoldMasks,
    ChannelsLast,
    MergeProducts,
    ChooseScatter,
    PartitionScatter,
    LowerScatter,
    PinRoundings,
    FindAttention,
    SimplifyAttention,
    ScheduleAttention,
    AlignProducts,
    ChooseMatmul,
    SplitReductions,
    Fuse,
    ElideRoundings,
    AnalyzePrologues,
    NarrowPrologues,
    Outline,
    Schedule,
    WriteInPlace,
    Tile,
    PackConversions,
    Distribute,
    TileAttention,
    SpliceHooks,
    PlanMemory,
)
_REQUIRED = (
    Decompose,
    LowerScatter,
    ScheduleAttention,
    ChooseMatmul,
    Fuse,
    Outline,
    Schedule,
    Tile,
    Distribute,
    TileAttention,
    SpliceHooks,
)
PASSES = {step.name: step for step in _IN_ORDER}


def default_pipeline(numerics: str = "fused") -> str:
    options = {PinRoundings.name: "{everywhere=true}"} if numerics == "eager" else {}
    return ",".join(name + options.get(name, "") for name in PASSES)


DEFAULT_PIPELINE = default_pipeline()


def complete(passes: list[ModulePass]) -> list[ModulePass]:
    """`passes`, with those that every program needs put in where they are missing."""
    passes = list(passes)
    for needed in _REQUIRED:
        if not any(isinstance(step, needed) for step in passes):
            later = _IN_ORDER[_IN_ORDER.index(needed) + 1 :]
            passes.insert(
                next((at for at, step in enumerate(passes) if isinstance(step, later)), len(passes)), needed()
            )
    return passes
