"""Which registers of an inline asm hold which tensors, read from its constraints and checked against their dtypes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from ..ir.dtypes import BY_TORCH_NAME, DType, signed_int
from ..ir.errors import StepwellError
from .asm_text import renumber, statements_of, substitute

ASM_CALLEE = "stepwell.inline_asm_elementwise.default"  # saved programs hold this name
REGISTER_BITS = {"b": 1, "h": 16, "r": 32, "f": 32, "l": 64, "d": 64}
_LETTERS_FOR_BITS = {16: "'h'", 32: "'r' or 'f'", 64: "'l' or 'd'"}
_CONSTRAINT = re.compile(r"(?P<output>=&?)?(?P<letter>[bchrfld])|(?P<tied>[0-9]{1,4})|(?P<clobber>~\{\w+\})")
_COMPILERS_REGISTER = re.compile(r"%(?:p|r|rs|rd|f|fd)(?:[0-9]+\b|(?=\s*<))")
_MARKED = re.compile(r"#([0-9]{1,9})")
_LARGEST_PACK = 256


@dataclass(frozen=True)
class Register:
    number: int  # the asm calls it `$number`
    letter: str
    is_output: bool
    tied_to: int | None = None  # the output whose register this input starts in

    @property
    def bits(self) -> int:
        return REGISTER_BITS[self.letter]

    @property
    def type(self) -> str:
        return ".pred" if self.bits == 1 else f".b{self.bits}"

    @property
    def constraint(self) -> str:
        return "=" * self.is_output + self.letter if self.tied_to is None else str(self.tied_to)


@dataclass(frozen=True)
class Operand:
    """An input or output tensor. Its elements are cast to or from `carrier`, which fills its registers exactly."""

    dtype: DType
    carrier: DType
    registers: tuple[Register, ...]

    @property
    def is_signed(self) -> bool:
        """Whether an element that is narrower than its carrier is extended by its sign."""
        return self.dtype.is_int and not self.dtype.is_unsigned


@dataclass(frozen=True)
class Signature:
    asm: str
    pack: int
    outputs: tuple[Operand, ...]
    inputs: tuple[Operand, ...]

    @property
    def registers(self) -> list[Register]:
        return [register for operand in self.outputs + self.inputs for register in operand.registers]

    @property
    def constraints(self) -> str:
        """Without clobbers and `&`, which mean nothing to a pure asm on PTX's virtual registers."""
        return ",".join(register.constraint for register in self.registers)

    @property
    def emitted_constraints(self) -> str:
        """Without ties, since LLVM ends the process at a tie between two types."""
        return ",".join("=" * register.is_output + register.letter for register in self.registers)

    @property
    def emitted_asm(self) -> str:
        """Moves stand for ties. A kernel holds many copies, so each needs a scope for the names that it declares."""
        tied = [register for register in self.registers if register.tied_to is not None]
        moves = "".join(f"mov{register.type} ${register.tied_to}, ${register.number};\n" for register in tied)
        asm = moves + renumber(self.asm, {register.number: register.tied_to or 0 for register in tied})
        declares = ":" in asm or any(statement.opcode.startswith(".") for statement in statements_of(asm))
        return f"{{\n{asm}\n}}" if declares else asm

    @property
    def standalone_ptx(self) -> str:
        """The body of a kernel that holds just the asm."""
        declarations = "".join(f".reg {register.type} %operand{register.number};\n" for register in self.registers)
        return declarations + substitute(self.emitted_asm, "%operand{}".format)


def dtypes_named(names: Sequence[str]) -> tuple[DType, ...]:
    if unknown := [name for name in names if name not in BY_TORCH_NAME]:
        raise StepwellError(f"no register holds a {unknown[0]}")
    return tuple(BY_TORCH_NAME[name] for name in names)


def bits_of(dtype: DType) -> DType:
    """The dtype itself if kernels compute in it, and else integers of its width."""
    return dtype if dtype.is_computable else DType.ui8 if dtype.bits == 8 else signed_int(dtype.bits)


@lru_cache(maxsize=1024)
def read_signature(
    asm: str, constraints: str, pack: int, inputs: tuple[DType, ...], outputs: tuple[DType, ...]
) -> Signature:
    """Raises a `StepwellError` for all that can be found wrong without an assembler."""
    if not 1 <= pack <= _LARGEST_PACK:
        raise StepwellError(f"pack must be from 1 to {_LARGEST_PACK}, not {pack}")
    if not inputs or not outputs:
        raise StepwellError("an asm needs at least one input and one output")
    if not asm.strip():
        raise StepwellError("the asm must be PTX, and not empty")
    if foreign := re.search(r"[^\x01-\x7f]", asm):
        raise StepwellError(f"the asm must be ASCII text, even in comments, but holds {foreign[0]!r}")
    registers = _read_constraints(constraints)
    signature = Signature(
        asm,
        pack,
        _share_out([register for register in registers if register.is_output], outputs, pack, "output"),
        _share_out([register for register in registers if not register.is_output], inputs, pack, "input"),
    )
    _check_references(asm, registers)
    return signature


def _read_constraints(constraints: str) -> list[Register]:
    registers: list[Register] = []
    for text in map(str.strip, constraints.split(",")):
        match = _CONSTRAINT.fullmatch(text)
        if match is None:
            raise StepwellError(
                f"'{text}' is no constraint: write one of {', '.join(REGISTER_BITS)}, with '=' ahead for an output, "
                "or the number of the output whose register an input shares"
            )
        if match["letter"]:
            if match["output"] and registers and not registers[-1].is_output:
                raise StepwellError(f"the constraints '{constraints}' must list all outputs first")
            registers.append(Register(len(registers), match["letter"].replace("c", "h"), bool(match["output"])))
        elif match["tied"]:
            tied = int(text)
            if tied >= len(registers) or not registers[tied].is_output or any(r.tied_to == tied for r in registers):
                raise StepwellError(f"the constraint '{text}' must name an output that no other input shares")
            registers.append(Register(len(registers), registers[tied].letter, False, tied))
    return registers


def _share_out(registers: list[Register], dtypes: Sequence[DType], pack: int, role: str) -> tuple[Operand, ...]:
    carriers, counts = [], []
    for dtype in dtypes:
        letter = registers[sum(counts)].letter if sum(counts) < len(registers) else None
        carriers.append(_carrier(dtype, letter, pack, role))
        counts.append(-(-pack * min(carriers[-1].bits, 32) // 32))
    if sum(counts) != len(registers):
        needs = ", ".join(f"{count} for {dtype.torch_name}" for count, dtype in zip(counts, dtypes))
        raise StepwellError(
            f"the constraints list {len(registers)} {role} register(s), but pack={pack} takes {sum(counts)}: {needs}"
        )
    remaining = iter(registers)
    operands = [
        Operand(dtype, carrier, tuple(islice(remaining, count)))
        for dtype, carrier, count in zip(dtypes, carriers, counts)
    ]
    for operand in operands:
        _check_widths(operand, pack, role)
    return tuple(operands)


def _carrier(dtype: DType, letter: str | None, pack: int, role: str) -> DType:
    if dtype.kind == "complex":
        raise StepwellError(f"no register holds a {dtype.torch_name}; use torch.view_as_real")
    if dtype in (DType.f16, DType.bf16):
        return DType.f32 if letter == "f" and role == "input" else dtype
    if pack == 1 and dtype is DType.i1 and letter == "b":
        return dtype
    if pack == 1 and letter in ("h", "r") and dtype.bits < REGISTER_BITS[letter]:
        return signed_int(REGISTER_BITS[letter])
    return DType.ui8 if dtype is DType.i1 else bits_of(dtype)


def _check_widths(operand: Operand, pack: int, role: str) -> None:
    name, element = operand.dtype.torch_name, operand.carrier.bits
    if operand.carrier is DType.i1:
        return
    if pack * element > 16 and pack * element % 32:
        raise StepwellError(f"pack={pack} elements of {name} do not fill whole registers")
    bits = max(16, pack * element // len(operand.registers))
    for register in operand.registers:
        if register.bits != bits or (register.letter == "f" and element < 32):
            letters = "'r'" if bits == 32 > element else _LETTERS_FOR_BITS[bits]
            raise StepwellError(
                f"${register.number} has the constraint '{register.letter}', "
                f"but an {role} of {name} with pack={pack} takes a {bits}-bit register: {letters}"
            )


def _check_references(asm: str, registers: list[Register]) -> None:
    def mark(number: int) -> str:
        if number >= len(registers):
            raise StepwellError(f"the asm uses ${number}, but its constraints give only $0 to ${len(registers) - 1}")
        return f"#{number}"

    written: set[int | None] = {register.tied_to for register in registers}
    named: set[int] = set()
    for statement in statements_of(substitute(asm, mark)):
        named.update(map(int, _MARKED.findall(statement.text)))
        written.update(map(int, _MARKED.findall(statement.target)))
        if clash := _COMPILERS_REGISTER.search(statement.operands):
            raise StepwellError(f"names like {clash[0]} belong to the kernel around the asm; choose one without '%'")
    for register in registers:
        if register.is_output and register.number not in written:
            advice = "is a ';' or ',' missing beside it?" if register.number in named else "operands are $0, $1, ..."
            raise StepwellError(f"the asm never writes its output ${register.number}; {advice}")
        if not register.is_output and register.tied_to is None and register.number in written:
            raise StepwellError(f"the asm writes its input ${register.number}; move that to a .reg of its own first")
