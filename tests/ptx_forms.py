"""Every instruction that the PTX evaluator knows, as an asm on 64-bit integers, with operands that probe its edges."""

import math
import random
from functools import cache

import stepwell
import torch
from stepwell.dialects.program import kernels_of
from stepwell.runtime.interpreter.ptx.formats import FORMATS
from stepwell.runtime.interpreter.ptx.table import FORMS
from xdsl.passes import ModulePass

SAMPLES = 2048
ALL_FORMS = list(FORMS.values())
_SOURCES = 4


def _register(name, type_):
    return f".reg {'.pred' if type_.bits == 1 else f'.b{max(type_.bits, 16)}'} {name};"


def ptx_of(form):
    """Puts what the instruction makes of $1, $2, ... into the register `result`."""
    lines, names = [], [f"source{position}" for position in range(len(form.sources))]
    for number, (name, type_) in enumerate(zip(names, form.sources), 1):
        narrow = f"setp.ne.b64 {name}, ${number}, 0;"
        narrow = narrow if type_.bits == 1 else f"cvt.u{max(type_.bits, 16)}.u64 {name}, ${number};"
        lines += [_register(name, type_), narrow]
    if form.name == "lop3":  # its table must be a constant
        names[-1] = "0xd2"
    has_two = form.name == "setp" and form.types[-1].name not in ("f16", "bf16")
    lines += [_register("first", form.result), ".reg .pred second;"]
    lines.append(f"{form.opcode} first{'|second' * has_two}, {', '.join(names)};")
    if form.result.bits == 1:
        lines += ["selp.b64 result, 1, 0, first;", "@second or.b64 result, result, 2;" * has_two]
    else:  # not by `cvt`, through which ptxas 12.8 folds the 1.0 of a `set` to 1
        zeros = ", 0" * (64 // max(form.result.bits, 16) - 1)
        lines.append(f"mov.b64 result, {{first{zeros}}};" if zeros else "mov.b64 result, first;")
    return f"{{ {' '.join(lines)} }}"


def _special_floats(name):
    exponent_bits, fraction_bits = (
        (11, 52) if name == "f64" else (FORMATS[name].exponent_bits, FORMATS[name].fraction_bits)
    )
    top, bias, full = 2**exponent_bits - 1, 2 ** (exponent_bits - 1) - 1, 2**fraction_bits - 1
    # Where each narrower float or integer overflows, and where it becomes subnormal or zero.
    edges = (0, 1, -1, 7, 8, 15, 16, 31, 32, 63, 64, 127, 128, -6, -10, -14, -17, -25, -126, -127, -134, -150)
    exponents = [0, 0, 0, 1, top - 1, top, top, top, *(bias + edge for edge in edges if 0 < bias + edge < top)]
    halves = [1 << bit for bit in range(fraction_bits) if fraction_bits - bit in (1, 2, 3, 4, 8, 11, 24)]
    ties = [half * odd + nudge & full for half in halves for odd in (1, 3, -1) for nudge in (0, 0, 1, -1)]

    def draw(generator):
        sign = generator.getrandbits(1) << exponent_bits + fraction_bits
        kind = generator.randrange(4)
        exponent = generator.choice(exponents) if kind else bias + generator.randint(-3, 3)
        fractions = [generator.getrandbits(fraction_bits)], [0, 0, 0, 1, full], ties
        return sign | exponent << fraction_bits | generator.choice(fractions[max(kind - 1, 0)])

    return draw


def _special_integers(bits):
    def draw(generator):
        if generator.randrange(3) == 0:
            return generator.randint(-2, 70) % 2**bits
        peak = generator.choice([1, -1, 3]) << generator.choice([generator.randrange(bits), bits - 1, 7, 15, 31])
        return (peak + generator.choice([0, 0, 1, -1, peak >> 8, peak >> 11, peak >> 24, peak >> 53])) % 2**bits

    return draw


@cache
def samples(type_, position):
    """A quarter are random bits."""
    generator, element = random.Random(f"{type_.name} {position}"), type_.element
    special = _special_floats(element.name) if element.is_float else _special_integers(element.bits)

    def draw():
        return special(generator) if generator.randrange(4) else generator.getrandbits(element.bits)

    values = [draw() | (draw() << element.bits if type_.is_pair else 0) for _ in range(SAMPLES)]
    values = torch.tensor([(value + 2**63) % 2**64 - 2**63 for value in values])
    if position == 1:  # equal and opposite operands
        values[:64], values[64:128] = samples(type_, 0)[:64], samples(type_, 0)[64:128] ^ -(1 << type_.bits - 1)
    return type_.wrap(values)


def operands_of(form):
    given = [samples(type_, position) for position, type_ in enumerate(form.sources)]
    return given + given[:1] * (_SOURCES - len(given))


def _run(ptx, *operands):
    constraints = "=l" + ",l" * len(operands)
    return stepwell.inline_asm_elementwise(
        *operands, asm_str=f".reg .b64 result; {ptx}", constraints=constraints, dtype=torch.int64
    )


def evaluated(form, operands=None):
    return _run(f"{ptx_of(form)} mov.b64 $0, result;", *(operands or operands_of(form)))


def as_one_kernel(forms, device):
    """A program that gives a row of results for each form, and its inputs. Each row keeps the result of its own."""
    keep = "setp.eq.b64 mine, $5, {}; @mine mov.b64 $0, result;\n"
    ptx = ".reg .pred mine; mov.b64 $0, 0;" + "".join(ptx_of(form) + keep.format(n) for n, form in enumerate(forms))
    inputs = [*map(torch.stack, zip(*map(operands_of, forms))), torch.arange(len(forms))[:, None]]
    inputs = [tensor.to(device) for tensor in inputs]
    pipeline = ["decompose,fuse,outline", _OneElementForEachThread()]
    return stepwell.compile(lambda *given: _run(ptx, *given), inputs, pipeline=pipeline, backend="triton"), inputs


class _OneElementForEachThread(ModulePass):
    """So that the kernel holds a single copy of the long asm."""

    name = "one-element-for-each-thread"

    def apply(self, ctx, op):
        for kernel in kernels_of(op).values():
            kernel.strategy, kernel.tile, kernel.warps = "flat", [128, 1], 4


# (relative, absolute), from the PTX manual's notes on each instruction.
_DOCUMENTED_ERRORS = {
    "rcp.f32": (2**-23, 0),
    "div.f32": (2**-22, 0),
    "sqrt.f32": (2**-23, 0),
    "rsqrt.f32": (2**-22.9, 0),
    "sin.f32": (0, 2**-20.5),
    "cos.f32": (0, 2**-20.5),
    "lg2.f32": (2**-22, 2**-22),
    "ex2.f32": (2**-22, 0),
    "ex2.f16": (2**-9.9, 0),
    "ex2.bf16": (2**-7, 0),
    "tanh.f32": (2**-11, 0),
    "tanh.f16": (0, 2**-10.987),
    "tanh.bf16": (0, 2**-8),
}


def disagreements(form, ours, hardware):
    """Which results differ by more than PTX allows."""
    if not form.has("approx") and not form.has("full"):
        return ours != hardware
    format_, (relative, absolute) = FORMATS[form.type.name], _DOCUMENTED_ERRORS[f"{form.name}.{form.type.name}"]
    wrong = torch.zeros(SAMPLES, dtype=torch.bool)
    for bits in zip(*map(form.result.split, (ours, hardware, operands_of(form)[0]))):
        expected, actual, source = map(format_.decode, bits)
        # The evaluator rounds the true value, and a subnormal result has an ulp of its own.
        size = expected.abs().clamp(min=2.0 ** (1 - format_.bias))
        is_close = (actual - expected).abs() <= (relative + 2.0 ** -(format_.fraction_bits + 1)) * size + absolute
        has_no_bound = (source.abs() > 2 * math.pi) & source.isfinite() & (form.name in ("sin", "cos"))
        wrong |= ~((is_close & expected.isfinite()) | (bits[0] == bits[1]) | has_no_bound)
    return wrong
