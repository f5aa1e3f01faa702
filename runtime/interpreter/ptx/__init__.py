"""An evaluator for straight-line PTX, so that programs with inline asm run and verify without a GPU.

All runs of an asm go at once: a register is a tensor with an element for each. `table.py` lists what is known.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ....dialects.asm_signature import Operand, Signature
from ....ir.dtypes import DType, signed_int
from ....ir.errors import StepwellError
from ..memory import poison, torch_dtype
from .operands import Register, State
from .program import Program
from .table import Type

_FILLER = 0x5B5B5B5B5B5B5B5B
_program = lru_cache(maxsize=256)(Program)


def evaluate(signature: Signature, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Each output of an asm, contiguous. Inputs broadcast, and `pack` consecutive elements share a run."""
    program, pack, device = _program(signature), signature.pack, inputs[0].device
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in inputs))
    count = math.prod(shape)
    runs = -(-count // pack)
    given: dict[Register, Tensor] = {}
    for operand, tensor in zip(signature.inputs, inputs):
        elements = _to_bits(operand, tensor.detach().cpu()).expand(shape).flatten()
        padded = torch.cat([elements, poison([runs * pack - count], torch.int64)])
        shifts = _shifts(operand, pack)
        fields = Type(f"b{operand.carrier.bits}").wrap(padded).view(runs, len(operand.registers), len(shifts))
        for register, values in zip(operand.registers, (fields << shifts).sum(2).unbind(1)):
            given[program.operands[register.number]] = values

    def run(state: State) -> list[Tensor]:
        program.run(state)
        outputs = []
        for operand in signature.outputs:
            registers = [state[program.operands[register.number]].expand(runs) for register in operand.registers]
            elements = (torch.stack(registers, 1)[:, :, None] >> _shifts(operand, pack)).flatten()[:count]
            outputs.append(_from_bits(operand, elements))
        return outputs

    outputs = run(state := State(given, _FILLER))
    # Reading a register early is harmless if none of its bits last, as when `bfi` fills it field by field.
    if state.has_read_filler:
        for position, (first, second) in enumerate(zip(outputs, run(State(given, ~_FILLER)))):
            if count and not torch.equal(first.view(torch.uint8), second.view(torch.uint8)):
                raise StepwellError(
                    f"result {position} of the asm depends on a register that was not written; "
                    "to start $0 from an input, give that input the constraint '0'"
                )
    return [output.view(shape).to(device) for output in outputs]


def _shifts(operand: Operand, pack: int) -> Tensor:
    """Where each of the elements that share a register lies in it."""
    return torch.arange(pack // len(operand.registers)) * operand.carrier.bits


def _to_bits(operand: Operand, tensor: Tensor) -> Tensor:
    if operand.carrier is DType.f32:
        return tensor.float().view(torch.int32).long()
    if operand.dtype is DType.i1:
        return tensor.long()
    bits = tensor.view(torch_dtype(signed_int(operand.dtype.bits))).long()
    return bits if operand.is_signed else Type(f"b{operand.dtype.bits}").wrap(bits)


def _from_bits(operand: Operand, bits: Tensor) -> Tensor:
    if operand.dtype is DType.i1:
        return Type(f"b{min(operand.carrier.bits, operand.registers[0].bits)}").wrap(bits) != 0
    return bits.to(torch_dtype(signed_int(operand.dtype.bits)), copy=True).view(torch_dtype(operand.dtype))
