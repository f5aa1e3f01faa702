"""`scalar.inline_asm`: PTX as an elementwise op."""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue
from xdsl.irdl import var_operand_def
from xdsl.utils.exceptions import VerifyException

from ..ir.dtypes import DType
from ..ir.errors import StepwellError
from ..ir.op import define, require, setting, source_of
from ..ir.types import dtype_of
from .asm_signature import Signature, read_signature
from .asm_text import statements_of
from .scalar import ElementwiseOp, elementwise_type


@define
class InlineAsmOp(ElementwiseOp):
    """One output of a pure piece of PTX, which is run once for every `pack` elements.

    `asm` and `constraints` are LLVM's. `$0`, `$1`, ... name the registers of each output in turn, and then those of
    each operand. The `pack` elements of a tensor fill its registers exactly, in order, the first in the lowest bits:

        dtype            pack         registers    constraint
        64 bits          any          pack         l or d
        32 bits          any          pack         r or f
        16 bits          1            1            h
        16 bits          2, 4, ...    pack / 2     r
        8 bits           2            1            h
        8 bits           4, 8, ...    pack / 4     r
        i1               1            1            b

    A letter says how wide a register is, and never converts: an f32 in `r` is its bits. An operand whose constraint is
    a number starts in the register of that output.

    Which elements share a run is unspecified, but it is the same for all tensors. Where fewer than `pack` are at hand,
    the rest are unspecified values whose results are dropped. The asm also runs on masked lanes.

    An asm with several outputs lists their `dtypes`, and is one op for each `output` that is used. Such `siblings`
    are emitted as one.
    """

    name = "scalar.inline_asm"

    inputs = var_operand_def()
    asm: str = setting()
    constraints: str = setting()
    pack: int = setting(1)
    dtypes: list[DType] | None = setting(None)
    output: int = setting(0)

    @property
    def signature(self) -> Signature:
        outputs = tuple(self.dtypes or [dtype_of(self.result)])
        return read_signature(self.asm, self.constraints, self.pack, tuple(map(dtype_of, self.operands)), outputs)

    @property
    def cost(self) -> int:
        """About how many instructions an element takes."""
        return -(-sum(1 for _ in statements_of(self.asm)) // self.pack)

    @property
    def siblings(self) -> list["InlineAsmOp"]:
        """The ops of this block, this one included, that are outputs of the same asm on the same operands."""
        users = dict.fromkeys(use.operation for use in self.operands[0].uses)
        return [
            user
            for user in users
            if isinstance(user, InlineAsmOp)
            and user.parent is self.parent
            and tuple(user.operands) == tuple(self.operands)
            and user.signature == self.signature
        ]

    def check(self) -> None:
        super().check()
        try:
            signature = self.signature
        except StepwellError as error:
            raise VerifyException(str(error)) from None
        require(0 <= self.output < len(signature.outputs), f"has no output {self.output}")
        require(signature.outputs[self.output].dtype is dtype_of(self.result), "the result has the wrong dtype")
        for operand in signature.outputs + signature.inputs:
            fills = operand.carrier is operand.dtype
            require(fills, f"{operand.dtype} does not fill its registers; cast it to or from {operand.carrier}")


def inline_asm(signature: Signature, operands: Sequence[SSAValue]) -> list[InlineAsmOp]:
    """An op for each output. Operands and results have the dtypes of the signature's carriers."""
    dtypes = [output.carrier for output in signature.outputs]
    settings = {"asm": signature.asm, "constraints": signature.constraints, "pack": signature.pack}
    settings["dtypes"] = dtypes if len(dtypes) > 1 else None
    return [
        InlineAsmOp.make(operands, [elementwise_type(operands, dtype)], output=output, **settings)
        for output, dtype in enumerate(dtypes)
    ]


def asms_in(function: Operation) -> list[dict[str, str | None]]:
    """What it takes to assemble each asm of a kernel on its own, and to say where a faulty one was written."""
    sources = {op.signature: source_of(op) for op in function.walk() if isinstance(op, InlineAsmOp)}
    return [{"text": item.asm, "ptx": item.standalone_ptx, "source": source} for item, source in sources.items()]
