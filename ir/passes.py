"""The pass manager: reads a pipeline string, and runs passes with timing and a hook after each."""

import dataclasses
import difflib
import time
from collections.abc import Callable, Iterable, Mapping

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ArgSpec, parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from .errors import StepwellError

Pipeline = str | ModulePass | Iterable[str | ModulePass]
AfterPass = Callable[[ModulePass, ModuleOp], None]


def resolve_pipeline(pipeline: Pipeline, known: Mapping[str, type[ModulePass]]) -> list[ModulePass]:
    if isinstance(pipeline, ModulePass):
        return [pipeline]
    if not isinstance(pipeline, Iterable):
        raise StepwellError(f"a pipeline is a string of pass names or a list of passes, not {pipeline!r}")
    if not isinstance(pipeline, str):
        return [found for part in pipeline for found in resolve_pipeline(part, known)]
    try:
        specs = list(parse_pipeline(",".join(part.strip() for part in pipeline.split(","))))
    except ArgSpecParseError as error:
        raise StepwellError(f"cannot read the pipeline '{pipeline}'; write it as 'pass,pass{{option=1}}'") from error
    return [_instantiate(spec, known) for spec in specs]


def _instantiate(spec: ArgSpec, known: Mapping[str, type[ModulePass]]) -> ModulePass:
    if spec.name not in known:
        close = difflib.get_close_matches(spec.name, known, n=1)
        advice = f"did you mean '{close[0]}'?" if close else f"the passes are: {', '.join(known)}"
        raise StepwellError(f"unknown pass '{spec.name}'; {advice}")
    options = {field.name: field.type for field in dataclasses.fields(known[spec.name])}
    for option in spec.normalize_parameter_names().parameters:
        if option not in options:
            listed = f"its options are: {', '.join(options)}" if options else "it takes none"
            raise StepwellError(f"the pass '{spec.name}' has no option '{option}'; {listed}")
    try:
        return known[spec.name].from_spec(spec)
    except ValueError as error:
        raise StepwellError(f"bad option in '{spec}': {error}") from error


def run_pipeline(
    module: ModuleOp, passes: Iterable[ModulePass], context: Context, after_pass: AfterPass | None = None
) -> dict[str, float]:
    """Runs `passes` in order, and returns the seconds that each took."""
    timings: dict[str, float] = {}
    for step in passes:
        start = time.perf_counter()
        step.apply(context, module)
        timings[step.name] = timings.get(step.name, 0.0) + time.perf_counter() - start
        if after_pass:
            after_pass(step, module)
    return timings
