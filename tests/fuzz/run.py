"""Compiles random programs with random options, compares each engine with eager, and shrinks what fails.

python tests/fuzz/run.py --count 1000
python tests/fuzz/run.py --start 417 --count 1
python tests/fuzz/run.py --count 1000 --torch-compile
"""

import argparse
import os
import random
import re
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from fuzz.programs import generate, names_in
from harness import DEVICE, ENGINES, compare_with_eager, forcing, on_device, on_engine, sharing
from stepwell import StepwellError
from stepwell.compiler import Options, compile_program
from stepwell.dialects.program import main_of, ranges_of
from stepwell.dialects.text import parse_module, print_module, verify
from stepwell.ir.symbolic import is_symbolic, substitute
from stepwell.lowering.importer import read_program
from stepwell.lowering.pipeline import default_pipeline
from stepwell.lowering.scatter.choose import STRATEGIES
from stepwell.runtime.cutedsl import cutedsl_version
from stepwell.tools.numerics import find_problem
from workers import Lost, Workers, is_gpu_usable

SEED_SECONDS = 600  # shrinking included, after which a worker counts as hung
_FIRST_COPY = 100  # the number of a value that no generated step has
_SCHEDULES = [("loop", (1, 32)), ("loop", (4, 8)), ("split", (1, 64)), ("split", (2, 32))]
_PLAIN_OPTIONS = ("backend", "numerics", "deterministic", "scatter")
_ENDS_OF_LEVELS = ("decompose", "fuse", "plan-memory")
_REFUSED_SCHEDULE = re.compile(r"cannot be split|needs the block strategy")
_GUARDS = re.compile(
    r"expected shape|traced assuming|was traced for|must be (at least|at most|between|a multiple)|at these sizes"
    r"|too small for this op|tests a size|another sign than when traced"
)
# Tracing takes a size that depends on data to be over 1. Where it is not, the program is refused when it runs.
_ASSUMED_OF_SIZES = re.compile(
    r"on data is not|traced for other|Runtime assertion failed|but PyTorch gave|\bu\d.* do not broadcast"
)
_SIZES_FROM_DATA = re.compile(r"nonzero\(\)|masked_select|bincount")


class SetApart(Exception):
    """The program shows no fault of Stepwell's, but was not checked in full. The message is a heading for the tally."""


def options_for(seed):
    chance = random.Random(f"options {seed}")
    return {
        "backend": chance.choice(["triton", "cutedsl"]) if cutedsl_version() else "triton",
        "numerics": chance.choice(["fused", "fused", "eager"]),
        "deterministic": chance.random() < 0.15,
        "scatter": chance.choice(["auto", *STRATEGIES]),
        "schedule": chance.choice(_SCHEDULES) if chance.random() < 0.3 else None,
        "matmul": chance.choice(["", "strategy=library", "strategy=fused", "strategy=fused", "strategy=fused parts=2"]),
    }


def check(program, options, thorough=False):
    """Raises if a result is wrong. `thorough` also parses and verifies each dump, and assembles the kernels."""
    if DEVICE.type != "cpu":
        check_eager(program)
    if options.get("torch_compile"):
        return check_through_dynamo(program, options)
    function, (traced, *others) = program.function(), program.cases()
    try:
        imported = read_program(function, tuple(on_device(traced)), program.dynamic_shapes())
    except StepwellError as error:
        raise SetApart("not exported") if "torch.export failed" in str(error) else error from error
    is_copied = program.outputs[0] == f"v{_FIRST_COPY}"
    is_mistraced = (_has_mistraced_strides(imported, function, on_device(case)) for case in program.cases())
    if not is_copied and (any(is_mistraced) or _is_a_view_only_at_one(program)):
        copy = "{}.clone(memory_format=torch.contiguous_format)"
        copies = tuple((f"v{_FIRST_COPY + at}", copy.format(name)) for at, name in enumerate(program.outputs))
        return check(replace(program, steps=program.steps + copies, outputs=tuple(dict(copies))), options, thorough)

    texts = set()

    def after_pass(step, module):
        if thorough and (text := print_module(module)) not in texts:
            texts.add(text)
            assert print_module(parse_module(text)) == text, "a dump does not parse back to itself"
        elif step.name in _ENDS_OF_LEVELS:
            verify(module)

    schedule, plain = options["schedule"], {key: options[key] for key in _PLAIN_OPTIONS}
    first, *rest = forcing(*schedule) if schedule else [default_pipeline(options["numerics"])]
    pipeline = [first.replace("choose-matmul", f"choose-matmul{{{options['matmul']}}}"), *rest]
    try:
        lowered = compile_program(imported, Options(pipeline=pipeline, **plain), after_pass=after_pass)
    except StepwellError as error:
        if schedule and _REFUSED_SCHEDULE.search(str(error)):
            return check(program, options | {"schedule": None}, thorough)
        raise
    for engine in ENGINES:
        compiled = on_engine(lowered, imported, engine)
        admitted = [case for case in others if _passes_the_guards(compiled, case)]
        for case in (traced, *admitted):
            compare_with_eager(compiled, function, imported, case)
    if thorough and DEVICE.type == "cpu":
        compiled.build(90)
    if len(admitted) < len(others):
        raise SetApart("right, but guarded against its other size")


def check_through_dynamo(program, options):
    """Only values are compared, since Dynamo and AOTAutograd settle the strides, and what shares memory."""
    function, exact = program.function(), program.rounding_in_f64().function()

    def compare_values(backend, **settings):
        torch.compiler.reset()
        compiled = torch.compile(program.function_in_a_module(), backend=backend, **settings)
        for case in program.cases():
            ours, theirs, wide = on_device(case), on_device(case), on_device(case)
            results = [*compiled(*ours), *ours], [*function(*theirs), *theirs], [*exact(*wide), *wide]
            for tensors in zip(*results, strict=True):
                problem = find_problem(*(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors))
                assert not problem, problem

    try:
        compare_values("stepwell", options={key: options[key] for key in _PLAIN_OPTIONS})
    except (RuntimeError, StepwellError) as error:
        try:
            compare_values("aot_eager")
        except RuntimeError:
            raise SetApart("not traced") from error
        raise


def check_eager(program):
    """Steps were chosen for being exact on a CPU. A GPU lacks some, such as integer products, and rounds in others."""
    used = {name for _, step in program.steps for name in names_in(step)}
    for case, again in zip(program.cases(), program.cases()):
        try:
            values = program.values(on_device(case))
        except RuntimeError as error:
            if "not implemented" not in str(error):
                raise
            raise SetApart("not implemented in eager") from error
        for name, exact in program.values(again).items():
            if name in used and not torch.allclose(values[name].cpu().double(), exact.double(), 0, 0, equal_nan=True):
                raise SetApart("not exact in eager")


def _has_mistraced_strides(imported, function, inputs):
    """Results get the strides that PyTorch's tracer records, which are not always eager's."""
    ranges, signature = ranges_of(imported.module), main_of(imported.module).function_type
    results = list(zip(signature.outputs, function(*inputs)))
    tensors = [*zip(reversed(signature.inputs.data), reversed(inputs)), *results]
    sizes = {size: real for type_, x in tensors for size, real in zip(type_.shape, x.shape) if is_symbolic(size)}
    if any(substitute(size, sizes) != real for type_, x in tensors for size, real in zip(type_.shape, x.shape)):
        return False  # the trace is not for these sizes
    return any(
        size > 1 and result.numel() and ranges.hint(substitute(traced, sizes)) != stride
        for type_, result in results
        for size, traced, stride in zip(result.shape, type_.strides, result.stride())
    )


def _is_a_view_only_at_one(program):
    """A `reshape` that was traced as a copy stays one."""
    cases = program.cases() if program.sizes[1:] == (1,) and program.sizes[0] > 1 else []
    return len({tuple(sharing([*case, *program.function()(*case)])) for case in cases}) > 1


def _passes_the_guards(compiled, case):
    try:
        compiled(*on_device(case))
    except StepwellError as error:
        if _GUARDS.search(str(error)):
            return False
        raise
    return True


def _has_short_size_from_data(program):
    names = [name for name, step in program.steps if _SIZES_FROM_DATA.search(step)]
    return any(len(program.values(case)[name]) <= 1 for name in names for case in program.cases())


def _is_refused_by_its_export(program):
    """Tracing takes two sizes that depend on data to be equal, and never to broadcast. PyTorch then asserts that."""
    module = torch.nn.Module()
    module.forward = program.function()
    exported = torch.export.export(module, tuple(program.cases()[0]), dynamic_shapes=program.dynamic_shapes()).module()
    try:
        for case in program.cases():
            exported(*case)
    except RuntimeError as error:
        return "Runtime assertion failed" in str(error)
    return False


def failure_of(program, options, thorough=False):
    try:
        with warnings.catch_warnings(action="ignore"):
            check(program, options, thorough)
    except Exception as error:
        if _ASSUMED_OF_SIZES.search(str(error)):
            with suppress(Exception):  # then the first error stands
                if _has_short_size_from_data(program) or _is_refused_by_its_export(program):
                    return SetApart("refused for a size from data")
        return error
    return None


def shrink(program, options, error, thorough=False):
    """A program that fails as this one does, and from which no part can be taken."""
    for smaller in program.smaller():
        again = failure_of(smaller, options, thorough)
        if type(again) is type(error) and _place_of(again) == _place_of(error):
            return shrink(smaller, options, again, thorough)
    return program, error


def _place_of(error):
    where = traceback.extract_tb(error.__traceback__)[-1]
    return f"{where.filename}:{where.lineno}"


def run_seed(seed, thorough_every, torch_compile):
    """The outcome, and for a failure its description."""
    with warnings.catch_warnings(action="ignore"):
        program, options, thorough = generate(seed), options_for(seed), seed % thorough_every == 0
    options["torch_compile"] = torch_compile
    error = failure_of(program, options, thorough)
    if error is None or isinstance(error, SetApart):
        return "right" if error is None else str(error), None
    if is_gpu_usable():  # or every smaller program would fail too
        program, error = shrink(program, options, error, thorough)
    return "failed", f"{options}\n{program}\n# {_place_of(error)}: {error!r:.400}"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop early after this long")
    parser.add_argument("--thorough-every", type=int, default=10, metavar="N", help="parse and assemble each Nth")
    parser.add_argument("--torch-compile", action="store_true", help="compile by torch.compile, not by export")
    args = parser.parse_args(arguments)
    seeds, end = range(args.start, args.start + args.count), time.monotonic() + args.seconds
    work = partial(run_seed, thorough_every=args.thorough_every, torch_compile=args.torch_compile)
    workers = Workers(work, min(args.workers, args.count), SEED_SECONDS)
    tally = Counter()
    with suppress(KeyboardInterrupt), closing(workers.run(seeds, end)) as arriving:
        for seed, result in arriving:
            outcome, failure = ("failed", result.reason) if isinstance(result, Lost) else result
            tally[outcome] += 1
            if failure:
                print(f"# seed {seed}: {failure}\n", flush=True)
    print(f"{tally.total()} of {args.count} seeds from {args.start}, on {', '.join(ENGINES)}:", dict(tally))
    return 1 if tally["failed"] or not tally["right"] else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a run that is stopped still prints its tally
    sys.exit(main())
