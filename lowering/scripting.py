"""The default pipeline as a value that can be edited by the names of its passes."""

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.passes import ModulePass

from ..ir.errors import StepwellError
from ..ir.passes import Pipeline, pipeline_text, resolve_pipeline
from .pipeline import DEFAULT_PIPELINE, PASSES


@dataclass(frozen=True)
class Passes:
    """Passes in order. Each edit gives a new value, and finds the first pass that has the name."""

    steps: tuple[ModulePass, ...]

    def __iter__(self) -> Iterator[ModulePass]:
        return iter(self.steps)

    def __str__(self) -> str:
        return pipeline_text(self.steps)

    def insert_before(self, name: str, passes: Pipeline) -> "Passes":
        return self._splice(self._find(name), 0, passes)

    def insert_after(self, name: str, passes: Pipeline) -> "Passes":
        return self._splice(self._find(name) + 1, 0, passes)

    def replace(self, name: str, passes: Pipeline) -> "Passes":
        return self._splice(self._find(name), 1, passes)

    def remove(self, name: str) -> "Passes":
        return self.replace(name, [])

    def stop_before(self, name: str) -> "Passes":
        return Passes(self.steps[: self._find(name)])

    def stop_after(self, name: str) -> "Passes":
        return Passes(self.steps[: self._find(name) + 1])

    def _find(self, name: str) -> int:
        names = [step.name for step in self.steps]
        if name not in names:
            raise StepwellError(f"there is no pass {name!r} in this pipeline; it has: {', '.join(names) or 'none'}")
        return names.index(name)

    def _splice(self, start: int, count: int, passes: Pipeline) -> "Passes":
        return Passes((*self.steps[:start], *resolve_pipeline(passes, PASSES), *self.steps[start + count :]))


def default_pipeline() -> Passes:
    """The passes that `compile` runs, to be edited and given back as its `pipeline`."""
    return Passes(tuple(resolve_pipeline(DEFAULT_PIPELINE, PASSES)))
