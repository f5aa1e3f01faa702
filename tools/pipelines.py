"""The flags that choose passes: files that define them, a pipeline, and edits to it. No torch is imported."""

from argparse import Namespace
from pathlib import Path

from xdsl.passes import ModulePass

from ..ir.errors import StepwellError
from ..ir.passes import is_pass_class, pipeline_text, resolve_pipeline
from ..lowering.pipeline import DEFAULT_PIPELINE, PASSES, complete
from ..lowering.scripting import Passes
from .python_file import run_file

_OTHER_FLAGS = ("backend", "numerics", "scatter", "deterministic", "strict")


def known_passes(files: list[Path]) -> dict[str, type[ModulePass]]:
    """Stepwell's passes, and those that the files define. Running a file also registers its ops and lowerings."""
    known: dict[str, type[ModulePass]] = dict(PASSES)
    for path in files:
        module = run_file(path)
        for found in filter(is_pass_class, vars(module).values()):
            if known.setdefault(found.name, found) is not found:
                raise StepwellError(f"there is a pass '{found.name}' already; give this one another name", str(path))
    return known


def chosen_passes(arguments: Namespace) -> Passes | None:
    """None if no flag chooses any. Edits apply in the order of their flags, to `--pipeline` or else to the default."""
    known = known_passes(arguments.load)
    if arguments.pipeline is None and not arguments.edits:
        return None
    pipeline = DEFAULT_PIPELINE if arguments.pipeline is None else arguments.pipeline
    passes = Passes(tuple(resolve_pipeline(pipeline, known)))
    for method, name, *new in arguments.edits:
        passes = getattr(passes, method)(name, *(resolve_pipeline(text, known) for text in new))
    removed = {name for method, name, *_ in arguments.edits if method == "remove"} - {step.name for step in passes}
    for step in complete(list(passes)) if arguments.command != "opt" else ():
        if step.name in removed:
            raise StepwellError(f"the pass '{step.name}' is needed to reach kernels, so only 'opt' can do without it")
    return passes


def repeating_flags(arguments: Namespace) -> list[str]:
    """The flags that make another command compile as this one does, from any folder."""
    flags = [part for path in arguments.load for part in ("--load", str(path.resolve()))]
    if arguments.passes is not None:
        flags += ["-p", pipeline_text(arguments.passes)]
    for name in _OTHER_FLAGS:
        if value := getattr(arguments, name, None):
            flags += [f"--{name}"] if value is True else [f"--{name}", value]
    return flags
