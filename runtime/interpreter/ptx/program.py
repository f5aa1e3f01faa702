"""Reading straight-line PTX into steps, and running those."""

import re
from collections import ChainMap
from dataclasses import dataclass

import torch

from ....dialects.asm_signature import Signature
from ....dialects.asm_text import statements_of, substitute
from ....ir import limits
from ....ir.errors import StepwellError
from . import bits, comparisons, conversions, floats, integers  # noqa: F401 (they fill the table)
from .operands import Constant, Negated, Register, State, Vector, read_constant
from .table import FORMS, Form, Type, key_of

_DECLARATION = re.compile(r"\.reg\s*\.(pred|[bsuf](?:8|16|32|64)|f16x2)\s+(.*)", re.DOTALL)
_DECLARED = re.compile(r"\s*([A-Za-z_$%][\w$]*)\s*(?:<\s*(\d{1,4})\s*>)?\s*")
_OPERAND = re.compile(r"(?:^|,)((?:\{[^}]*+|[^,{])*+)")

Source = Register | Constant | Negated | Vector


@dataclass(frozen=True)
class _Step:
    form: Form
    guard: Source | None
    targets: list[Register | Vector]
    sources: list[Source]

    def run(self, state: State) -> None:
        form = self.form
        values = [type_.wrap(source.read(state)) for type_, source in zip(form.sources, self.sources)]
        results = form.meaning(form, *torch.broadcast_tensors(*values))
        where = None if self.guard is None else self.guard.read(state) & 1 != 0
        for target, result in zip(self.targets, results if isinstance(results, list) else [results]):
            target.write(state, form.result.wrap(result), where)


class Program:
    def __init__(self, signature: Signature) -> None:
        self.operands = [Register(register.bits) for register in signature.registers]
        self._names = ChainMap({f"#{number}": register for number, register in enumerate(self.operands)})
        self._steps: list[_Step] = []
        self._declared = 0
        for statement in statements_of(substitute(signature.emitted_asm, "#{}".format)):
            try:
                self._read(statement.text, statement.guard, statement.opcode, statement.operands)
            except StepwellError as error:
                message = f"the PTX evaluator cannot run `{' '.join(statement.text.split()):.200}`: {error}"
                raise StepwellError(message.replace("#", "$")) from None
        if len(self._names.maps) > 1:
            raise StepwellError("the asm has a '{' that is never closed")

    def run(self, state: State) -> None:
        for step in self._steps:
            step.run(state)

    def _read(self, text: str, guard: str | None, opcode: str, operands: str) -> None:
        if text == "{":
            limits.within(limits.NESTING, len(self._names.maps), "the nesting of braces")
            self._names = self._names.new_child()
        elif text == "}" and len(self._names.maps) > 1:
            self._names = self._names.parents
        elif not text.endswith(";"):
            raise StepwellError("it closes nothing" if text == "}" else "it does not end with ';'")
        elif declaration := _DECLARATION.fullmatch(text[:-1]):
            for name in declaration[2].split(","):
                self._declare(name, Type(declaration[1]))
        elif (form := FORMS.get(key_of(opcode))) is None:
            unknown = "this kind of declaration" if opcode == ".reg" else f"'{opcode}'"
            raise StepwellError(f"it does not know {unknown}; if `build(arch)` accepts that, run the program on a GPU")
        else:
            self._steps.append(self._step(form, guard, [operand.strip() for operand in _OPERAND.findall(operands)]))

    def _declare(self, text: str, type_: Type) -> None:
        if (match := _DECLARED.fullmatch(text)) is None:
            raise StepwellError(f"'{text.strip()}' is no name for a register")
        self._declared += int(match[2] or 1)
        limits.within(limits.REGISTERS, self._declared, "the registers of the asm")
        for name in [f"{match[1]}{count}" for count in range(int(match[2]))] if match[2] else [match[1]]:
            if name in self._names.maps[0]:
                raise StepwellError(f"'{name}' is declared twice")
            self._names[name] = Register(type_.bits)

    def _step(self, form: Form, guard: str | None, operands: list[str]) -> _Step:
        if len(operands) != 1 + len(form.sources):
            raise StepwellError(f"it takes {1 + len(form.sources)} operands, not {len(operands)}")
        targets = operands[0].split("|", 1) if form.name == "setp" else operands[:1]
        return _Step(
            form,
            self._source(form, guard, Type("pred")) if guard else None,
            [self._target(form, text.strip()) for text in targets],
            [self._source(form, text, type_) for text, type_ in zip(operands[1:], form.sources)],
        )

    def _target(self, form: Form, text: str) -> Register | Vector:
        def register(name: str, type_: Type) -> Register:
            return Register(type_.bits) if name == "_" else self._register(form, name, type_)

        if not text.startswith("{"):
            return register(text, form.result)
        names, part_type = _parts(form, text)
        return Vector(tuple(register(name, part_type) for name in names), part_type)

    def _source(self, form: Form, text: str, type_: Type) -> Source:
        if text.startswith("{"):
            names, part_type = _parts(form, text)
            return Vector(tuple(self._single(form, name, part_type) for name in names), part_type)
        if text.startswith("!") and type_.bits == 1:
            return Negated(self._register(form, text[1:].strip(), type_))
        return self._single(form, text, type_)

    def _single(self, form: Form, text: str, type_: Type) -> Register | Constant:
        is_name = text in self._names or text.startswith("%")
        return self._register(form, text, type_) if is_name else read_constant(text, type_)

    def _register(self, form: Form, name: str, type_: Type) -> Register:
        if name not in self._names:
            advice = "; special registers exist only on a GPU" * name.startswith("%")
            raise StepwellError(f"'{name}' is no declared register{advice}")
        register = self._names[name]
        may_be_wider = form.name == "cvt" and not type_.is_pair and type_.name != "bf16"
        if register.bits != type_.bits and not (may_be_wider and register.bits > type_.bits):
            raise StepwellError(f"'{name}' has {register.bits} bits, where .{type_.name} has {type_.bits}")
        return register


def _parts(form: Form, text: str) -> tuple[list[str], Type]:
    names = [name.strip() for name in text.strip("{}").split(",")]
    if form.name != "mov" or form.type.name[0] != "b" or len(names) not in (1, 2, 4) or form.type.bits < 8 * len(names):
        raise StepwellError("only mov.b16, mov.b32 and mov.b64 take a vector, of two or four registers")
    return names, Type(f"b{form.type.bits // len(names)}")
