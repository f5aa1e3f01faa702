"""Runs one entry of PyTorch's OpInfo database through Stepwell, and says how it fared."""

import itertools
import math
import random
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy
import torch
from gradients import run_three_ways
from stepwell import StepwellError
from stepwell.compiler import Options, compile_program
from stepwell.dialects import prim
from stepwell.lowering.importer import read_program
from stepwell.runtime.interpreter import interpret
from stepwell.tools.arguments import copy_arguments, main_arguments, nest_results
from stepwell.tools.numerics import find_problem
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

DTYPES = ("float32", "bfloat16", "int64", "bool")

# From best to worst. An entry gets the worst verdict among its samples that PyTorch can run and export.
VERDICTS = {
    "unexportable": "PyTorch cannot run or export any sample",
    "compiled": "agree, with no fallback",
    "library": "agree, with no fallback but a library call",
    "fallback": "agree, with a fallback",
    "refused": "make sparse tensors, which Stepwell refuses with a message",
    "strides": "agree but for the strides of a result",
    "crash": "crash or hang",
    "wrong": "are WRONG",
}
# Their elements are unspecified, so only shape, dtype and strides are compared.
UNINITIALISED = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_"),
}
# Likewise the outputs that hold the state of dropout, which eager leaves unset when there is none.
UNINITIALISED_OUTPUTS = {
    "torch.ops.aten._flash_attention_forward": (2, 3),
    "torch.ops.aten._efficient_attention_forward": (2, 3),
}
_MOST_SAMPLES = 200  # to choose among


@cache
def all_entries():
    """Takes seconds, which workers spend side by side."""
    from torch.testing._internal import common_methods_invocations as database

    # The database reseeds inside random ops, which export cannot record. Both runs get one seed from outside instead.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {op.full_name: op for op in database.op_db}


@dataclass(frozen=True)
class Settings:
    engine: str = "kernel"
    samples: int = 3  # for each dtype
    seed: int = 0
    dtypes: tuple[str, ...] = DTYPES
    assemble: bool = False  # also build the kernels for sm_90
    dynamic: bool = False  # with symbolic sizes
    special: bool = False  # with infinities and NaNs among the inputs
    gradients: bool = False  # through torch.compile, forward and backward
    saved: bool = False  # through a .pt2 file

    @property
    def device(self):
        return torch.device("cuda", 0) if self.engine == "gpu" else torch.device("cpu")


@dataclass
class Outcome:
    name: str
    verdict: str = "unexportable"
    reason: str = ""
    fallbacks: list[str] = field(default_factory=list)
    library_calls: list[str] = field(default_factory=list)
    checked: int = 0  # samples
    skipped: int = 0
    seconds: float = 0.0

    def note(self, verdict, reason=""):
        order = list(VERDICTS)
        if order.index(verdict) > order.index(self.verdict) or (verdict == self.verdict and not self.reason):
            self.verdict, self.reason = verdict, reason


class Sample:
    """A call of an op, as a function of the tensors among its arguments."""

    def __init__(self, op, sample):
        self.op = op
        self.leaves, self.nesting = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def call(self, tensors):
        """Takes as many as it needs from the iterator `tensors`."""
        args, kwargs = self._filled(lambda _: next(tensors))
        return tree_leaves(self.op.op(*args, **kwargs))

    def _filled(self, replace):
        leaves = [replace(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        return tree_unflatten(leaves, self.nesting)

    def __str__(self):
        args, kwargs = self._filled(lambda tensor: f"{str(tensor.dtype)[6:]}{list(tensor.shape)}")
        arguments = ", ".join([*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())])
        return "(" + " ".join(arguments.replace("'", "").split())[:160] + ")"


def run_entry(name, settings):
    outcome, start = Outcome(name), time.perf_counter()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        samples = [sample for sample in _samples(all_entries()[name], settings) if _runs_eagerly(sample, outcome)]
        if settings.gradients:
            for sample in samples:
                _check_gradients(sample, settings, outcome)
        elif samples:
            _check_together(samples, settings, outcome)
    outcome.seconds = round(time.perf_counter() - start, 2)
    return outcome


def _samples(op, settings):
    supported = op.supported_dtypes(settings.device.type)
    dtypes = [getattr(torch, name) for name in settings.dtypes if getattr(torch, name) in supported]
    if settings.gradients:
        dtypes = [dtype for dtype in dtypes if dtype.is_floating_point and op.supports_autograd]
    for dtype in dtypes if dtypes or settings.gradients else sorted(supported, key=str)[-1:]:
        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(settings.seed)
        offered = op.sample_inputs(str(settings.device), dtype, requires_grad=settings.gradients)
        offered = list(itertools.islice(offered, _MOST_SAMPLES))
        chooser = random.Random(f"{settings.seed} {op.full_name} {dtype}")
        for sample in chooser.sample(offered, min(settings.samples, len(offered))):
            chosen = Sample(op, sample)
            if op.name == "__rmod__" and not dtype.is_floating_point:  # by zero, which has no result to agree on
                chosen.tensors[0] = chosen.tensors[0].masked_fill(chosen.tensors[0] == 0, 1)
            if settings.special:
                chosen.tensors = [_with_special_values(tensor, chooser) for tensor in chosen.tensors]
            yield chosen


def _with_special_values(tensor, chooser):
    if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.numel() == 0:
        return tensor
    tensor = tensor.clone()
    for value in chooser.choices([math.inf, -math.inf, math.nan, 0.0], k=chooser.randrange(3)):
        tensor[tuple(map(chooser.randrange, tensor.shape))] = value
    return tensor


def _runs_eagerly(sample, outcome):
    try:
        sample.call(iter(copy_arguments(sample.tensors)))
    except Exception as error:  # also a sparse tensor, which has no storage to copy and which export refuses
        outcome.skipped += 1
        outcome.note("unexportable", _one_line(error))
        return False
    return True


def _check_together(samples, settings, outcome):
    """One program holds all the samples, since export is slow. If it fails, halves are tried, to find the culprit."""
    try:
        _check(samples, settings, outcome)
    except Exception as error:
        message = str(error) if isinstance(error, StepwellError) else ""
        is_torchs, is_sparse = "torch.export failed" in message, "torch.sparse_" in message
        if len(samples) > 1:
            _check_together(samples[: len(samples) // 2], settings, outcome)
            _check_together(samples[len(samples) // 2 :], settings, outcome)
            if not is_torchs and not is_sparse and outcome.verdict != "crash":
                outcome.note("crash", f"only with {len(samples)} samples in one program: {_one_line(error)}")
        elif is_torchs:
            outcome.skipped += 1
            outcome.note("unexportable", _one_line(error))
        else:
            outcome.note("refused" if is_sparse else "crash", f"{samples[0]} {_one_line(error)}")


def _check(samples, settings, outcome):
    def function(*tensors):
        remaining = iter(tensors)
        return [sample.call(remaining) for sample in samples]

    def inputs():
        return [tensor for sample in samples for tensor in copy_arguments(sample.tensors)]

    def seeded(run, *arguments, **options):
        torch.manual_seed(settings.seed)
        return run(*arguments, **options)

    library_calls = set()

    def find_library_calls(step, module):
        if step.name == "decompose":
            library_calls.update(op.callee for op in module.walk() if isinstance(op, prim.PrimCallOp) and op.library)

    examples = tuple(inputs())
    sizes = tuple([torch.export.Dim.AUTO] * tensor.ndim for tensor in examples)
    read = _read_through_file if settings.saved else read_program
    program = read(function, examples, (sizes,) if settings.dynamic and examples else None)
    options = Options(engine=settings.engine)
    compiled = compile_program(program, options, device=settings.device, after_pass=find_library_calls)
    ours, theirs = inputs(), inputs()
    wide = copy_arguments(main_arguments(program, (tuple(inputs()), {})), widen=True)
    actual, eager = seeded(compiled, *ours), seeded(function, *theirs)
    compiled.check()
    exact = nest_results(program, seeded(interpret, program.module, wide, settings.device, widen=True))
    if settings.assemble:
        compiled.build(90)

    outcome.checked += len(samples)
    outcome.fallbacks = sorted({*outcome.fallbacks, *compiled.report.fallbacks})
    outcome.library_calls = sorted({*outcome.library_calls, *library_calls})
    outcome.note("fallback" if compiled.report.fallbacks else "library" if library_calls else "compiled")
    changed_inputs = zip(ours, theirs, wide[len(wide) - len(ours) :])
    for sample, *results in zip(samples, actual, eager, exact, strict=True):
        for position, values in enumerate(zip(*results, strict=True)):
            is_unset = position in UNINITIALISED_OUTPUTS.get(sample.op.name, ())
            _compare(sample, f"output {position}", values, outcome, is_unset)
        for position, values in enumerate(itertools.islice(changed_inputs, len(sample.tensors))):
            _compare(sample, f"input {position} afterwards", values, outcome)


def _read_through_file(function, examples, dynamic_shapes):
    module = torch.nn.Module()
    module.forward = function
    with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
        try:
            torch.export.save(torch.export.export(module, examples, dynamic_shapes=dynamic_shapes), file.name)
            torch.export.load(file.name)
        except Exception as error:
            raise StepwellError(f"torch.export failed: {error}") from error
        return read_program(file.name)


def _check_gradients(sample, settings, outcome):
    try:
        found = run_three_ways(sample, settings)
    except Exception as error:
        is_sparse = "torch.sparse_" in str(error)
        return outcome.note("refused" if is_sparse else "crash", f"{sample} {_one_line(error)}")
    if found is None:
        outcome.skipped += 1
        return None
    *results, fallbacks = found
    outcome.checked += 1
    outcome.fallbacks = sorted({*outcome.fallbacks, *fallbacks})
    outcome.note("fallback" if fallbacks else "compiled")
    for position, values in enumerate(zip(*results, strict=True)):
        _compare(sample, f"result or gradient {position}", [value.contiguous() for value in values], outcome)


def _compare(sample, label, values, outcome, is_unset=False):
    if is_unset or sample.op.name in UNINITIALISED:
        values = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).zero_() for x in values]
    problem = find_problem(*values)
    if problem and problem.startswith("its strides"):  # ours are export's, which are not always eager's
        outcome.note("strides", f"{sample} {label}: {problem}")
        problem = find_problem(*(value.contiguous() for value in values))
    if problem:
        outcome.note("wrong", f"{sample} {label}: {problem}")


def _one_line(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:200]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {message}"
