"""The options of a compilation, and the passes that they stand for."""

from dataclasses import dataclass, replace
from types import UnionType
from typing import Any, Literal

import torch
from xdsl.passes import ModulePass

from .ir.errors import StepwellError
from .ir.passes import Pipeline, pipeline_text, resolve_pipeline
from .lowering.attention import ScheduleAttention, SimplifyAttention
from .lowering.fuse import Fuse
from .lowering.matmul import ChooseMatmul
from .lowering.pipeline import PASSES, complete, default_pipeline
from .lowering.roundings import PinRoundings
from .lowering.scatter import ChooseScatter, LowerScatter, PartitionScatter
from .lowering.scatter.choose import STRATEGIES
from .runtime.executable import Engine

Backend = Literal["auto", "triton", "cutedsl"]
Numerics = Literal["fused", "eager"]

_CHOICES: dict[str, tuple[Any, ...]] = {
    "backend": ("auto", "triton", "cutedsl"),
    "engine": ("auto", "gpu", "prim", "kernel"),
    "numerics": ("fused", "eager"),
    "scatter": ("auto", *STRATEGIES),
    **dict.fromkeys(("autotune", "deterministic", "strict", "cuda_graphs", "freeze"), (False, True)),
}


@dataclass(frozen=True)
class Options:
    """The options of `compile`, and the architecture to compile for if that is not the device's."""

    backend: Backend = "auto"
    engine: Engine | Literal["auto"] = "auto"
    pipeline: Pipeline | None = None
    autotune: bool = False
    deterministic: bool = False
    numerics: Numerics = "fused"
    strict: bool = False
    scatter: str = "auto"
    cuda_graphs: bool = True
    freeze: bool = False
    arch: int | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise StepwellError(f"unknown {name} {value!r}; choose from {', '.join(map(repr, choices))}")

    @property
    def is_deterministic(self) -> bool:
        return self.deterministic or torch.are_deterministic_algorithms_enabled()

    def as_flags(self) -> list[str]:
        """For a command that lowers a program in the same way."""
        return ["-p", pipeline_text(self.passes()), "--backend", self.backend]

    def passes(self) -> list[ModulePass]:
        choice = ChooseScatter(self.scatter, self.is_deterministic)
        if self.pipeline is None:
            passes = resolve_pipeline(default_pipeline(self.numerics), PASSES)
            return [choice if isinstance(step, ChooseScatter) else step for step in passes]
        passes, pin = complete(resolve_pipeline(self.pipeline, PASSES)), PinRoundings(everywhere=True)
        if choice != ChooseScatter():
            passes = insert_before(passes, ChooseScatter | PartitionScatter | LowerScatter, choice)
        passes = _with_limits_of_partitioning(passes)
        return (
            insert_before(passes, SimplifyAttention | ScheduleAttention | ChooseMatmul | Fuse, pin)
            if self.numerics == "eager"
            else passes
        )


def _with_limits_of_partitioning(passes: list[ModulePass]) -> list[ModulePass]:
    """Or `choose-scatter` would count on copies that `partition-scatter` then refuses."""
    given = next((step for step in passes if isinstance(step, PartitionScatter)), PartitionScatter())
    names = ("max_partitions", "memory_budget")
    limits = {name: getattr(given, name) for name in names if getattr(given, name) != getattr(PartitionScatter, name)}
    return [replace(step, **limits) if isinstance(step, ChooseScatter) else step for step in passes]


def insert_before(passes: list[ModulePass], kind: type[ModulePass] | UnionType, new: ModulePass) -> list[ModulePass]:
    position = next(at for at, step in enumerate(passes) if isinstance(step, kind))
    return [*passes[:position], new, *passes[position:]]
