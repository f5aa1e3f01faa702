"""Running the IR after each pass until it departs from eager PyTorch."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...compiler import Options, compile_program
from ...dialects.program import kernels_of
from ...dialects.text import verify
from ...ir.errors import StepwellError
from ...ir.op import source_of, structural_key
from ...ir.passes import failed_pass
from ...lowering.importer import Program
from ...runtime.executable import Executable
from ...runtime.interpreter import interpret
from ..arguments import Call, copy_arguments, fill, main_arguments, nest_results
from ..devices import architecture_for
from ..errors import first_line
from ..launchers import launchers_for
from ..verify import SEED, Expected
from .kernels import find_culprit, untiled_kernels

GIVEN, CODE = "the IR as given", "the generated code"


@dataclass(frozen=True)
class Departure:
    stage: str  # a pass, such as `simplify` or `simplify (2)` for its second run; or GIVEN or CODE
    kind: Literal["wrong", "invalid", "crash"]
    detail: str
    kernel: str | None = None
    source: str | None = None  # of the kernel

    def is_like(self, other: "Departure | None") -> bool:
        """Whether another program fails in the same way. The text of an exception starts with its class."""
        if other is None or (self.stage, self.kind) != (other.stage, other.kind):
            return False
        return self.kind != "crash" or self.detail.partition(":")[0] == other.detail.partition(":")[0]


class _Stop(Exception):
    def __init__(self, departure: Departure | None) -> None:
        self.departure = departure


class Search:
    """`eager` is `program` at the `aten` level, and the same object unless that is lowered already."""

    def __init__(self, program: Program, eager: Program, call: Call, options: Options, device: torch.device) -> None:
        self.program, self.eager = (replace(each, example_inputs=call) for each in (program, eager))
        self.is_lowered = program is not eager
        self.options, self.device = options, device
        self.arguments = main_arguments(program, call)
        self.expected = Expected(eager, copy_arguments(self.arguments), device)

    def run(self, only: str | None = None, show: Callable[[str, str], None] = lambda *_: None) -> Departure | None:
        """The first departure, or that at the stage `only`. `show` is told of each stage that has none."""
        runs: Counter[str] = Counter()
        last_right: ModuleOp | None = None
        last_key: Hashable = None

        def stage_of(name: str) -> str:
            return f"{name} ({runs[name] + 1})" if runs[name] else name

        def visit(stage: str, module: ModuleOp) -> None:
            nonlocal last_right, last_key
            if only not in (None, stage):
                return
            try:
                verify(module)
            except Exception as error:  # a pass can break IR in ways that no text can
                raise _Stop(Departure(stage, "invalid", first_line(error))) from None
            if (key := structural_key(module)) == last_key:
                return show(stage, "no change")
            if problem := self._problem_in(module):
                departure = Departure(stage, "wrong", problem)
                raise _Stop(departure if only else self._blame_kernel(departure, module, last_right))
            if only:
                raise _Stop(None)
            last_right, last_key = module.clone(), key
            show(stage, "agrees")

        def after_pass(step: ModulePass, module: ModuleOp) -> None:
            stage = stage_of(step.name)
            runs[step.name] += 1
            visit(stage, module)

        try:
            if self.is_lowered:
                visit(GIVEN, self.program.module)
            executable = compile_program(self.program, self.options, device=self.device, after_pass=after_pass)
            executable.build(architecture_for(self.device))
        except _Stop as stop:
            return stop.departure
        except Exception as error:
            return Departure(stage_of(failed_pass(error) or CODE), "crash", first_line(error))
        if problem := self.device.type == "cuda" and self._problem_in_launcher(executable):
            return Departure(CODE, "wrong", problem)
        show(CODE, "agrees" if self.device.type == "cuda" else "assembles; there is no GPU to run it on")
        return None

    def _problem_in(self, module: ModuleOp, kernels: Mapping[str, Any] | None = None) -> str | None:
        """`kernels` run in place of the module's own."""
        kernels = launchers_for(module, self.device) if kernels is None else kernels
        arguments = copy_arguments(self.arguments)
        torch.manual_seed(SEED)
        try:
            results = interpret(module, arguments, self.device, kernels=kernels)
        except Exception as error:
            return f"running it fails: {first_line(error)}"
        return next(iter(self.expected.problems(nest_results(self.eager, results), arguments)), None)

    def _problem_in_launcher(self, executable: Executable) -> str | None:
        arguments, names = copy_arguments(self.arguments), executable.weights.names
        settings = {"device": self.device, "rebuild_outputs": self.eager.rebuild_outputs}
        fresh = Executable(executable.compiled, executable.report, dict(zip(names, arguments)), **settings)
        args, kwargs = fill(self.expected.signature.inputs, arguments)
        torch.manual_seed(SEED)
        try:
            result = fresh(*args, **kwargs)
            fresh.check()
        except StepwellError as error:
            return f"running it fails: {error}"
        return next(iter(self.expected.problems(result, arguments)), None)

    def _blame_kernel(self, departure: Departure, module: ModuleOp, last_right: ModuleOp | None) -> Departure:
        if last_right is None:
            right, launchers = untiled_kernels(self.eager, self.options, self.device), {}
        else:
            right, launchers = kernels_of(last_right), launchers_for(last_right, self.device)
        own = launchers_for(module, self.device)
        culprit = find_culprit(module, own, right, launchers, lambda mix: self._problem_in(module, mix) is not None)
        if culprit is None:
            return departure
        op, detail = kernels_of(module)[culprit.name], departure.detail
        if culprit.is_right_when_interpreted:
            backend = getattr(op, "backend", None)
            detail += f"; the kernel's IR is right when interpreted, so the fault is in its {backend} code"
        return replace(departure, detail=detail, kernel=culprit.name, source=source_of(op))
