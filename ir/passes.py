"""The pass manager: reads a pipeline string, and runs passes with timing and a hook after each."""

import dataclasses
import difflib
import inspect
import re
import time
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from typing import Any, TypeGuard

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ArgSpec, parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError, ParseError

from .errors import StepwellError
from .literals import format_literal

Pipeline = str | ModulePass | Iterable["Pipeline"]
AfterPass = Callable[[ModulePass, ModuleOp], None]
ENTRY_POINTS = "stepwell.passes"


def resolve_pipeline(pipeline: Pipeline, known: Mapping[str, type[ModulePass]]) -> list[ModulePass]:
    if isinstance(pipeline, ModulePass):
        return [pipeline]
    if is_pass_class(pipeline):
        raise StepwellError(f"a pipeline holds passes, not their classes; write {pipeline.__name__}()")
    if not isinstance(pipeline, Iterable):
        raise StepwellError(f"a pipeline is a string of pass names or a list of passes, not {pipeline!r}")
    if not isinstance(pipeline, str):
        return [found for part in pipeline for found in resolve_pipeline(part, known)]
    try:
        specs = list(parse_pipeline(",".join(part.strip() for part in pipeline.split(","))))
    except (ArgSpecParseError, ParseError, ValueError) as error:
        raise StepwellError(f"cannot read the pipeline '{pipeline}'; write it as 'pass,pass{{option=1}}'") from error
    return [_instantiate(spec, known) for spec in specs]


def pipeline_text(passes: Iterable[ModulePass]) -> str:
    """The inverse of `resolve_pipeline`. A pass whose options have no text is only named."""

    def text(step: ModulePass) -> str:
        try:
            return str(step.spec())
        except TypeError:
            return step.name

    return ",".join(map(text, passes))


def is_pass_class(value: object) -> TypeGuard[type[ModulePass]]:
    is_subclass = isinstance(value, type) and issubclass(value, ModulePass)
    return is_subclass and not inspect.isabstract(value) and isinstance(getattr(value, "name", None), str)


def summary_of(kind: type[ModulePass]) -> str:
    """The first paragraph of its docstring. `dataclass` makes one up for a class that has none."""
    text = inspect.cleandoc(vars(kind).get("__doc__") or "")
    return "" if text.startswith(f"{kind.__name__}(") else " ".join(text.partition("\n\n")[0].split())


def options_of(kind: type[ModulePass]) -> list[tuple[str, str, str | None]]:
    """The name, type and default of each option, as a pipeline spells them."""

    def default_of(field: dataclasses.Field[Any]) -> str | None:
        if field.default is dataclasses.MISSING:
            return None
        is_plain = isinstance(field.default, int | float | str | None)
        return format_literal(field.default) if is_plain else str(field.default)

    fields = dataclasses.fields(kind)
    return [(field.name.replace("_", "-"), annotation_text(field.type), default_of(field)) for field in fields]


def annotation_text(annotation: object) -> str:
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    text = re.sub(r"(?:\w+\.)+(?=[A-Za-z])", "", text).replace("'", '"')
    text = re.sub(r"Literal\[([^]]*)\]", lambda choices: choices[1].replace(",", " |"), text)
    return re.sub(r"^Optional\[(.*)\]$", r"\1 | None", text).replace("None", "none")


def installed_passes() -> list[str]:
    """The names of the passes that other packages offer."""
    return sorted(metadata.entry_points(group=ENTRY_POINTS).names)


def find_pass(name: str, known: Mapping[str, type[ModulePass]]) -> type[ModulePass]:
    """Another package is imported only when its pass is named, so a broken one harms no other pipeline."""
    if name in known:
        return known[name]
    for entry in metadata.entry_points(group=ENTRY_POINTS, name=name):
        try:
            found = entry.load()
        except Exception as error:
            raise StepwellError(f"cannot load the pass '{name}' from {entry.value}: {error!r}") from error
        if not is_pass_class(found) or found.name != name:
            raise StepwellError(f"the entry point {entry.value} must be a ModulePass whose name is '{name}'")
        return found
    names = [*known, *installed_passes()]
    close = difflib.get_close_matches(name, names, n=1)
    advice = f"did you mean '{close[0]}'?" if close else f"the passes are: {', '.join(names)}"
    raise StepwellError(f"unknown pass '{name}'; {advice}")


def _instantiate(spec: ArgSpec, known: Mapping[str, type[ModulePass]]) -> ModulePass:
    kind = find_pass(spec.name, known)
    options = [field.name for field in dataclasses.fields(kind)]
    for option in spec.normalize_parameter_names().parameters:
        if option not in options:
            listed = f"its options are: {', '.join(options)}" if options else "it takes none"
            raise StepwellError(f"the pass '{spec.name}' has no option '{option}'; {listed}")
    try:
        return kind.from_spec(spec)
    except ValueError as error:
        raise StepwellError(f"bad option in '{spec}': {error}") from error


def failed_pass(error: BaseException) -> str | None:
    """The name of the pass that an exception came out of."""
    return vars(error).get("failed_pass")


def run_pipeline(
    module: ModuleOp, passes: Iterable[ModulePass], context: Context, after_pass: AfterPass | None = None
) -> dict[str, float]:
    """Runs `passes` in order, and returns the seconds that each took."""
    timings: dict[str, float] = {}
    for step in passes:
        start = time.perf_counter()
        try:
            step.apply(context, module)
        except Exception as error:
            vars(error).setdefault("failed_pass", step.name)
            raise
        timings[step.name] = timings.get(step.name, 0.0) + time.perf_counter() - start
        if after_pass:
            after_pass(step, module)
    return timings
