"""Random programs, as Python source, that eager PyTorch computes exactly.

Floats are small multiples of 1/4, infinities and NaNs, so sums are the same in any order and comparisons cannot fall
the other way. A value that is rounded, or that grows large, is returned and feeds nothing. Any difference from eager
beyond the last op's rounding is therefore a fault.
"""

import math
import random
import re
import sys
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from types import ModuleType

import stepwell
import torch
from torch.nn.attention.flex_attention import flex_attention

FLOATS = ("float32", "float32", "bfloat16", "float16", "float64")
DTYPES = (*FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool")
SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 8, 13, 16, 31, 32, 33, 65, 129, 257, 1025)
_FROM_SIZES = ("{}", "{}", "({} - 1)", "({} // 2)", "({} % 3)", "max({}, 1)", "min({}, 3)")
_ROUNDS = re.compile(r"tanh|sigmoid|softmax|mean|sumexp|gelu|\.var\(|rms_norm")
_LARGEST, _MOST_ELEMENTS = 256, 8192

# {a}, {b} and {c} are earlier values, {d} and {e} dimensions of {a}, {k} and {j} numbers or sizes, and {t} a dtype.
_AT = "{b}.long().remainder({a}.shape[{d}])"
_WHOLE = "{a}.nan_to_num(0, 0, 0).clamp(0, 100)"
STEPS = {
    "pointwise": [
        *(f"{{a}} {operator} {{b}}" for operator in ("+", "-", "*", "<", "==", ">=", "&", "^", "|")),
        *("{a} * {k} - {j}", "{a} / 2", "-{a}", "~{a}", "{a}.abs()", "{a}.relu()", "{a}.floor()", "{a}.isnan()"),
        *("{a} // ({k} - 6)", "{a} % ({k} + 1)", "{a} >> {k}", "{a}.clamp(-{k}, {j})", "{a}.round()"),
        *("torch.maximum({a}, {b})", "torch.where({c} > 0, {a}, {b})", "{a}.masked_fill({b} > 0, {k})"),
        *(
            "{a}.to(torch.{float})",
            _WHOLE + ".to(torch.{t})",
            "{a}.bool()",
            "{a} + torch.arange({a}.shape[-1], device={a}.device)",
        ),
        *("torch.div({a}, {j} + 1, rounding_mode='trunc')", "{a}.fmod({j})", "{a} << {k}", "{a}.sign()", "{a} ** 2"),
        *("torch.addcmul({a}, {b}, {c})", "torch.logical_xor({a}, {b})", "torch.fmin({a}, {b})", "{a}.nan_to_num(1)"),
        "{a}.masked_fill(torch.arange({a}.shape[-1], device={a}.device) % ({j} + 1) >= {k}, 0)",
        "{a}.int().view(torch.uint8)",
    ],
    "rounded": [
        *("{a}.tanh()", "{a}.sigmoid()", "{a}.softmax({d})", "{a}.mean({d})", "{a}.logcumsumexp({d})"),
        *("{a}.logsumexp({d})", "{a}.log_softmax({d})", "F.gelu({a}.nan_to_num(0, 0, 0))"),
        *("{a}.nan_to_num(0, 0, 0).var({d}, correction=0)", "F.rms_norm({a}.nan_to_num(0, 0, 0), {a}.shape[-1:])"),
    ],
    "view": [
        *("{a}.transpose({d}, {e})", "{a}.movedim({d}, {e})", "{a}.unsqueeze({d})", "{a}.flatten()", "{a}.flatten(-2)"),
        *("{a}[{k}:]", "{a}[..., ::{j}]", "{a}[..., 1:-{j}]", "{a}.select({d}, -1)", "{a}.expand_as({b})"),
        *(
            "{a}.unflatten({d}, ({j}, -1))",
            "{a}.diagonal({k}, {d}, {e})",
            "{a}.unfold({d}, {j}, 2)",
            "{a}.chunk(2, {d})[-1]",
        ),
        *("{a}.reshape({a}.shape[::-1])", "{a}.narrow({d}, {k}, {j})", "{a}.split({j}, {d})[0]", "{a}.squeeze()"),
        *("{a}[None].expand({j}, *{a}.shape)", "{a}[-{j}:, ..., {k}::2]"),
    ],
    "copy": [
        *("{a}.flip({d})", "{a}.roll({k}, {d})", "{a}.contiguous()", "{a}.clone()", "{a}.tril({k})"),
        *("torch.cat([{a}, {b}], {d})", "torch.stack([{a}, {b}], {d})", "F.pad({a}, ({k}, {j}))"),
        *("{a}.repeat_interleave({j}, {d})", "{a}.tile(({j}, 2))", "{a}.diff(dim={d})", "{a}.diag_embed()"),
        *("F.pad({a}, (-{k}, {j}), value={k})", "F.pad({a}, ({k}, {j}), 'reflect')", "F.max_pool1d({a}, {j}, 2)"),
        "{a}.slice_scatter({a}.narrow({d}, 0, {j}) * 2, {d}, {k}, {k} + {j})",
    ],
    "mutation": [
        *("{a}.add_({b}.clone())", "{a}.mul_({j})", "{a}.copy_({b}.to({a}.dtype, copy=True))", "{a}.fill_({k})"),
        *("{a}.masked_fill_({b} > 0, {k})", "{a}[..., {k}::{j}].zero_()", "{a}.clamp_(max={k})", "{a}.cumsum_({d})"),
        *("{a}.copy_({a}.flip({d}))", "{a}.select({d}, -1).sub_({a}.select({d}, 0).clone())", "{a}.tril_({k})"),
        f"{{a}}.index_fill_({{d}}, {_AT}.flatten(), {{k}})",
        f"{{a}}.scatter_add_({{d}}, {_AT}, {{c}}.to({{a}}.dtype, copy=True))",
    ],
    "reduction": [
        *("{a}.sum({d})", "{a}.sum({d}, keepdim=True)", "{a}.sum()", "{a}.sum(({d}, {e}))", "{a}.any({d})"),
        *("{a}.amax({d}, keepdim=True)", "{a}.amin({d})", "{a}.argmax({d})", "{a}.min({d}).indices"),
        *("{a} - {a}.amax({d}, keepdim=True)", "{a}.all({d})", "{a}.count_nonzero({d})", "{a}.sign().prod({d})"),
        *("{a}.nansum({d})", "{a}.amax(({d}, {e}))", "{a}.argmin()", "{a}.sum({d}) + {b}.amax({e})"),
    ],
    "scan": [
        *(
            "{a}.cumsum({d})",
            "{a}.flip({d}).cumsum({d}).flip({d})",
            "{a}.cummax({d}).values",
            "{a}.cummin({d}).indices",
        ),
        "{a}.sign().cumprod({d})",
        "stepwell.associative_scan(lambda p, q: torch.where(q > 0, q, p), {a}, {d}, reverse=bool({k} > 1))",
    ],
    "indexing": [
        f"{{a}}.gather({{d}}, {_AT})",
        f"{{a}}.index_select({{d}}, {_AT}.flatten())",
        "{a}[{b}.long().remainder({a}.shape[0]) - {a}.shape[0]]",
        "{a}[{b} > 0].sum(0)",
        "{a}.sort(dim={d}, stable=True).indices",
        *("{a}.nonzero()", "{a}.masked_select({b} > {k}).cumsum(0)", "F.one_hot({a}.long().remainder(3), 4)"),
        "{a}[..., {b}.long().remainder({a}.shape[-1])]",
        "{a}[{b}.long().remainder({a}.shape[0]), ..., {c}.long().remainder({a}.shape[-1])]",
    ],
    "scatter": [
        f"{{a}}.scatter_add({{d}}, {_AT}, {{b}}.to({{a}}.dtype))",
        f"{{a}}.scatter({{d}}, {_AT}, {{k}})",
        f"{{a}}.scatter_reduce({{d}}, {_AT}, {{c}}.to({{a}}.dtype), 'amax', include_self=bool({{k}} > 1))",
        f"{{a}}.index_add({{d}}, {_AT}.flatten(), {{c}}.to({{a}}.dtype))",
        f"{{a}}.index_fill({{d}}, {_AT}.flatten(), {{k}})",
        "{a}.index_put(({b}.long().remainder({a}.shape[0]),), {c}.to({a}.dtype), accumulate=True)",
        f"{{a}}.scatter_reduce({{d}}, {_AT}, {{c}}.to({{a}}.dtype).sign(), 'prod')",
        "{a}.long().remainder(5 * {j}).flatten().bincount(minlength={k})",
    ],
    "control": [
        "torch.cond({b}.any(), lambda p: p.flip({d}).clone() * 2, lambda p: p + p, ({a}.contiguous(),))",
        "{a} + ({b} > 0).sum().clamp(max=3).item()",
    ],
    "product": [
        "{a}.nan_to_num(0, 0, 0).double() @ {b}.nan_to_num(0, 0, 0).double().transpose(-1, 0)",
        *("{a} @ {b}.to({a}.dtype).mT", "{a}.mT @ {b}.to({a}.dtype)", "{a}.bfloat16() @ {b}.bfloat16().mT"),
        "F.linear({a}.half(), {b}.half().flatten(0, -2), {c}.half().flatten()[:1]).relu()",
        "torch.addmm({c}.bfloat16().sum(), {a}.bfloat16().t(), {b}.bfloat16(), beta={k}, alpha={j})",
        "torch.einsum('i...j,k...j->k...i', {a}.half(), {b}.half())",
        "{a}.repeat_interleave(2, -1).bfloat16() @ nibbles({b}.long().byte()).bfloat16().sub({k}).mT",
    ],
    "attention": [
        "F.scaled_dot_product_attention(*[{a}.nan_to_num(0, 0, 0).double()[None]] * 3, is_causal=bool({k} > 1))",
        "attend({a}, {b}, lambda s, b, h, m, n: s / 8 + (n - m) * {k})",
        "attend({a}, {b}, lambda s, b, h, m, n: torch.where((m + {k} >= n) & (m - n < 9 * {j}), s / 8, -torch.inf))",
    ],
    "asm": [
        "xor_bytes({a}.long().byte(), {b}.long().byte())",
        "max_halves({a}.half(), {b}.half())",
        "torch.sub(*abs_and_whole({a}.float()))",
    ],
}
_WEIGHTS = {"pointwise": 6, "view": 4, "copy": 2, "mutation": 2, "reduction": 3, "scan": 2, "indexing": 2, "scatter": 2}
_WEIGHTS["product"] = 3


def _asm(text, constraints, dtype, pack=1):
    return partial(stepwell.inline_asm_elementwise, asm_str=text, constraints=constraints, dtype=dtype, pack=pack)


def _attend(a, b, score_mod):
    queries, keys = (x.float().nan_to_num(0, 0, 0).clamp(-4, 4).flatten(0, -2)[None, None] for x in (a, b))
    return flex_attention(queries, keys, keys.abs(), score_mod)


_NAMES = {
    "attend": _attend,
    "nibbles": lambda byte: torch.stack([byte & 15, byte >> 4], -1).flatten(-2),
    "torch": torch,
    "F": torch.nn.functional,
    "stepwell": stepwell,
    "xor_bytes": _asm("xor.b32 $0, $1, $2;", "=r,r,r", torch.uint8, pack=4),
    "max_halves": _asm("max.f16x2 $0, $1, $2;", "=r,r,r", torch.half, pack=2),
    "abs_and_whole": _asm("abs.f32 $0, $2; cvt.rzi.s16.f32 $1, $2;", "=f,=h,f", (torch.float, torch.short)),
}


@dataclass(frozen=True)
class Input:
    shape: tuple  # None stands for the size that varies
    dtype: str
    layout: str
    seed: int

    def make(self, varying):
        shape = [varying if size is None else size for size in self.shape]
        generator = torch.Generator().manual_seed(self.seed)
        stored = {"transposed": shape[::-1], "sliced": [2 * size + 1 for size in shape]}.get(self.layout, shape)
        low, high = {"bool": (0, 2), "uint8": (0, 5)}.get(self.dtype, (-4, 5))
        values = torch.randint(low, high, stored, generator=generator).to(getattr(torch, self.dtype))
        if values.is_floating_point():
            for special in (math.inf, -math.inf, math.nan)[: self.seed % 8] if self.seed % 8 < 4 else ():
                values[torch.rand(stored, generator=generator) < 0.02] = special
            values /= 2
        if self.layout == "transposed":
            return values.permute(list(range(len(shape)))[::-1])
        if self.layout == "windows" and values.numel():
            return values.as_strided(shape, [1] * len(shape))
        if self.layout == "repeated" and shape:
            return values[..., :1].clone().expand(shape)
        return values[(slice(1, None, 2),) * len(shape)] if self.layout == "sliced" else values


@dataclass(frozen=True)
class Program:
    inputs: tuple  # of (name, Input)
    sizes: tuple  # that the varying size takes; the first is traced
    steps: tuple  # of (name, expression)
    outputs: tuple
    shared: tuple = ()  # for each size, whether the other inputs lie in the memory of the first

    @property
    def source(self):
        lines = [f"{name} = {expression}" for name, expression in self.steps] + [f"return {', '.join(self.outputs)},"]
        return f"def program({', '.join(name for name, _ in self.inputs)}):" + "".join(
            f"\n    {line}" for line in lines
        )

    def function(self):
        namespace = _NAMES | {"__name__": "__main__"}
        exec(self.source, namespace)
        return namespace["program"]

    def function_in_a_module(self):
        """Dynamo may look up a function's globals in the module that they name."""
        module = sys.modules["fuzzed"] = ModuleType("fuzzed")
        vars(module).update(_NAMES)
        exec(self.source, vars(module))
        return module.program

    def values(self, case):
        """What eager gives for each step."""
        names = [name for name, _ in self.steps]
        return dict(zip(names, replace(self, outputs=(*names, *self.outputs)).function()(*case)))

    def rounding_in_f64(self):
        """With its inexact steps, whose results nothing uses, made on doubles."""

        def widened(step):
            return re.sub(r"\b([xv]\d+)\b(?!\.shape)", r"\1.double()", step) if _ROUNDS.search(step) else step

        return replace(self, steps=tuple((name, widened(step)) for name, step in self.steps))

    def cases(self):
        cases = [[given.make(size) for _, given in self.inputs] for size in self.sizes]
        return [_in_one_memory(*case) if is_shared else case for case, is_shared in zip_longest(cases, self.shared)]

    def dynamic_shapes(self):
        """With `Dim.AUTO` a size is at least 2. A named one may be less, but export refuses any guard on it."""
        if len(set(self.sizes)) == 1:
            return None
        varies = torch.export.Dim.AUTO if min(self.sizes) > 1 else torch.export.Dim("n", min=0, max=max(self.sizes))
        return tuple({dim: varies for dim, size in enumerate(each.shape) if size is None} for _, each in self.inputs)

    def __str__(self):
        inputs = (f"# {name}: {given}" for name, given in self.inputs)
        return "\n".join([*inputs, f"# sizes: {self.sizes}, shared: {self.shared}", self.source])

    def smaller(self):
        """Programs with one part less."""
        if len(self.sizes) > 1:
            yield from (replace(self, sizes=(size,), shared=self.shared[at:][:1]) for at, size in enumerate(self.sizes))
        for name in self.outputs if len(self.outputs) > 1 else ():
            yield replace(self, outputs=tuple(other for other in self.outputs if other != name))
        for name, expression in reversed(self.steps):
            others = tuple(step for step in self.steps if step[0] != name)
            if not any(name in names_in(used) for _, used in others):
                outputs = tuple(
                    dict.fromkeys(names_in(expression)[0] if item == name else item for item in self.outputs)
                )
                yield replace(self, steps=others, outputs=outputs)
        used = {*self.outputs, *(name for _, expression in self.steps for name in names_in(expression))}
        if len(inputs := tuple(item for item in self.inputs if item[0] in used)) < len(self.inputs):
            yield replace(self, inputs=inputs)


def _in_one_memory(first, *others):
    """The others keep their layouts, and end where the memory of the first does, if they fit in it."""

    def moved(other):
        spare = (first.untyped_storage().nbytes() - other.untyped_storage().nbytes()) // other.element_size()
        if other.dtype != first.dtype or spare < 0:
            return other
        return first.as_strided(other.shape, other.stride(), spare + other.storage_offset())

    return [first, *map(moved, others)]


def names_in(expression):
    return re.findall(r"\b[xv]\d+\b", expression)


def generate(seed):
    chance = random.Random(seed)
    sizes = tuple(chance.sample(SIZES[3:-2], 2)) if chance.random() < 0.25 else (chance.choice(SIZES),)
    if len(sizes) > 1 and chance.random() < 0.3:
        sizes = (sizes[0], chance.choice([0, 1]))
    shape = _shape(chance)
    while math.prod(size or max(sizes) for size in shape) > _MOST_ELEMENTS // 2:
        shape = _shape(chance)
    inputs = tuple((f"x{number}", _input(chance, shape, number)) for number in range(chance.randint(1, 3)))
    program, usable = _sharing(Program(inputs, sizes, (), ()), seed), [name for name, _ in inputs]
    states, from_sizes = _states(program), _numbers_from_sizes(program)
    for number in range(chance.randint(2, 12)):
        (kind,) = chance.choices(list(STEPS), [_WEIGHTS.get(kind, 1) for kind in STEPS])
        for template in [template for template in chance.choices(STEPS[kind], k=4) for _ in range(6)]:
            expression = _filled(chance, template, usable, states[0], from_sizes)
            verdicts = {_try(expression, state, kind == "mutation") for state in states}
            if "fails" not in verdicts and (kind != "mutation" or verdicts == {"exact"}):
                program = replace(program, steps=(*program.steps, (f"v{number}", expression)))
                usable += [f"v{number}"] * (verdicts == {"exact"} and kind not in ("rounded", "attention"))
                for state in states:
                    state[f"v{number}"] = eval(expression, state)
                break
    used = {name for _, expression in program.steps for name in names_in(expression)}
    outputs = [name for name, _ in program.steps if name not in used or chance.random() < 0.15]
    return replace(program, outputs=tuple(outputs or usable[:1]))


def _sharing(program, seed):
    """Now and then the inputs overlap: when the program is traced, when it is called again, or both."""
    chance, (_, first) = random.Random(f"sharing {seed}"), program.inputs[0]
    if len(program.inputs) == 1 or chance.random() > 0.15:
        return program
    inputs = tuple((name, replace(given, dtype=first.dtype)) for name, given in program.inputs)
    shared = chance.choice([(False, True), (True, False), (True, True)])
    return replace(program, inputs=inputs, sizes=(program.sizes * 2)[:2], shared=shared)


def _shape(chance):
    shape = [chance.choice(SIZES[1:]) for _ in range(chance.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4]))]
    for _ in range(chance.choice([1, 1, 1, 2]) if shape else 0):
        shape[chance.randrange(len(shape))] = None
    return shape


def _input(chance, shape, number):
    if number and chance.random() < 0.5:  # one that broadcasts
        shape = [1 if chance.random() < 0.3 else size for size in shape[chance.randint(0, len(shape)) :]]
    layout = chance.choice(["dense"] * 7 + ["transposed", "sliced"] * 2 + ["repeated", "windows"])
    return Input(tuple(shape), chance.choice(DTYPES), layout, chance.randrange(10_000))


def _states(program):
    return [_NAMES | {name: tensor for (name, _), tensor in zip(program.inputs, case)} for case in program.cases()]


def _numbers_from_sizes(program):
    """Tracing takes these to be positive, which at another size they may not be."""
    name, first = program.inputs[0]
    if len(set(program.sizes)) == 1 or None not in first.shape:
        return []
    return [form.format(f"{name}.shape[{first.shape.index(None)}]") for form in _FROM_SIZES]


def _filled(chance, template, usable, state, from_sizes):
    a, b, c = chance.choices(usable, [2**age for age in range(len(usable))]) + chance.choices(usable, k=2)
    d, e = (chance.randrange(max(state[a].ndim, 1)) for _ in range(2))
    numbers = {"k": chance.randint(0, 3), "j": chance.randint(1, 3)}
    if from_sizes and chance.random() < 0.3:
        numbers[chance.choice("kj")] = chance.choice(from_sizes)
    return template.format(a=a, b=b, c=c, d=d, e=e, t=chance.choice(DTYPES), float=chance.choice(FLOATS), **numbers)


def _try(expression, state, mutates):
    """Whether a step "fails" in eager or is undefined, is "exact", or is "rounded"."""
    operands = {name: state[name] for name in names_in(expression)}
    if mutates and _overlaps(operands[names_in(expression)[0]]):
        return "fails"
    for name in re.findall(r"(\w+)\.long\(\)", expression):
        if not operands[name].isfinite().all():
            return "fails"
    if ".to(" in expression and ".dtype" in expression and not _converts_safely(operands.values()):
        return "fails"
    if "index_put" in expression:  # it writes a whole row for each index, however small its result
        target, index = (operands[name] for name in names_in(expression)[:2])
        if index.numel() * math.prod(target.shape[1:]) > _MOST_ELEMENTS:
            return "fails"
    if re.search(r"\battend|_attention", expression) and not all(x.numel() for x in operands.values()):
        return "fails"  # with no heads, PyTorch 2.11 divides by zero and ends the process
    wide = {name: x.double() if x.is_floating_point() else x for name, x in operands.items()}
    if "attend" in expression and max(x.numel() // x.shape[-1] if x.ndim else 0 for x in operands.values()) > 300:
        return "fails"
    try:
        result, exact = (
            eval(expression, _NAMES | (deepcopy(given) if mutates else given)) for given in (operands, wide)
        )
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError, stepwell.StepwellError):
        return "fails"
    if result.numel() > _MOST_ELEMENTS or result.ndim > 5:
        return "fails"
    finite = result.double().nan_to_num(0, 0, 0)
    is_small = bool((finite.abs() <= _LARGEST).all() and (finite * 4 % 1 == 0).all())
    is_exact = torch.allclose(result.double(), exact.double(), rtol=0, atol=0, equal_nan=True)
    return "exact" if is_small and is_exact else "rounded"


def _converts_safely(operands):
    """A float that no integer dtype holds converts to what the machine likes."""
    floats = [x for x in operands if x.is_floating_point()]
    return len(floats) == len(operands) or all(((x >= 0) & (x < 128)).all() for x in floats)


def _overlaps(x):
    offsets = torch.arange(x.untyped_storage().nbytes() // x.element_size()).as_strided(x.shape, x.stride())
    return offsets.unique().numel() < x.numel()
