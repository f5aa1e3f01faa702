"""What the runtime must know to replay `main` as a CUDA graph: whether it can, what that saves, and what it holds."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import host, prim
from ...dialects.calls import CallOp
from ...dialects.program import main_of, ranges_of, signature_of
from ...ir.layout import span
from ...ir.op import source_of
from ...ir.ranges import Ranges
from ...ir.remarks import remark
from ...ir.symbolic import Size, free_symbols, plain
from ...ir.types import NumberType, TensorType, sizes_in, type_of
from ..accesses import has_only_elements_read
from .spelling import Code

_STEPS_OF_A_CALL = 3  # PyTorch's dispatch takes the host as long as so many launches
_FEWEST_STEPS = 4  # that can cost more than a replay and the copy of one result
_WITHOUT_BLAS = ("conv1d", "conv2d", "conv3d", "convolution", "sort", "argsort", "topk")


def emit_replay_facts(module: ModuleOp, code: Code, sizes: list[Size], written: list[int]) -> None:
    """Emits nothing for a program that is never recorded."""
    block = main_of(module).body.block
    steps = _steps(block)
    if steps < _FEWEST_STEPS:
        return
    if found := next(((op, reason) for op in main_of(module).walk() if (reason := _obstacle(op, sizes))), None):
        remark("cuda-graphs", f"calls cannot be replayed as a CUDA graph: {found[1]}", source_of(found[0]))
        return
    numbers = [argument.index for argument in block.args if isinstance(argument.type, NumberType)]
    exposed = [at for at in signature_of(module).fixed_layout if not has_only_elements_read(block.args[at])]
    tensors = sorted({*written, *exposed} - set(numbers))
    names = [f"number_{position}" for position in numbers] + list(map(str, sizes))
    numbers += range(len(block.args), len(block.args) + len(sizes))
    called = {op.callee.split(".")[1] for op in block.walk() if isinstance(op, CallOp)}
    libraries = "blas" if called.difference(_WITHOUT_BLAS) else "others" if called else None
    code.lines += ["", ""]
    code.add("# For CUDA graphs. Positions are among the arguments of `main` that follow its flags.")
    code.add(f"STEPS = {steps}  # the host's work for a call, in launches")
    code.add(f"CALLS = {code.literal(libraries)}")
    code.add(f"FIXED = {tensors}  # the tensors that no copy can stand in for")
    code.add(f"NUMBERS = {numbers}")
    with code.function("peak_bytes", names):
        code.add(f"return {code.literal(_peak_bytes(block, ranges_of(module)))}")


def _obstacle(op: Operation, sizes: list[Size]) -> str | None:
    """A graph repeats what the GPU did, and nothing that the host did."""
    arguments = [argument for region in op.regions for argument in region.block.args]
    for type_ in (value.type for value in (*op.results, *arguments)):
        if isinstance(type_, TensorType) and type_.device is not None:
            return f"it has a tensor on {type_.device}"
        if free_symbols(*sizes_in(type_)) - set(sizes) or (isinstance(type_, NumberType) and type_.data is None):
            return "it has a number that only the host knows"
    if not isinstance(op, CallOp):
        return None
    if not (isinstance(op, prim.PrimCallOp) and op.library and op.callee.startswith(("aten.", "number."))):
        return f"it calls {op.callee}"
    return f"{op.callee} draws random numbers or has an effect" if op.ordered and not _is_plain_attention(op) else None


def _is_plain_attention(op: CallOp) -> bool:
    """The rate of dropout is the only float that these take by position."""
    rates = [op.kwargs.get("dropout_p"), *(value for value in op.args if isinstance(value, float))]
    return "scaled_dot_product" in op.callee and not any(rates)


def _steps(block: Block) -> int:
    count = 0
    for op in block.ops:
        if isinstance(op, host.WhenOp):  # of several in a row, one runs
            count += not isinstance(op.prev_op, host.WhenOp)
        elif isinstance(op, CallOp):
            count += _STEPS_OF_A_CALL if op.callee.startswith("aten.") else 0
        else:
            count += isinstance(op, host.LaunchOp | host.WriteOp)
    return count


def _peak_bytes(block: Block, ranges: Ranges) -> Size:
    """The memory in use at the point where, for the hinted sizes, it is most."""
    owners: dict[SSAValue, SSAValue] = {}
    last_use: dict[SSAValue, Operation] = {}
    for op in block.ops:
        for result in op.results:
            owners[result] = owners.get(op.source, op.source) if isinstance(op, host.ViewOp) else result
        used = [operand for inner in op.walk() for operand in inner.operands]
        last_use.update({owners[value]: op for value in (*op.results, *used) if value in owners})
    live: dict[SSAValue, tuple[Size, int]] = {}
    peak: list[tuple[Size, int]] = []
    for op in block.ops:
        for result in op.results if isinstance(op, host.AllocOp | CallOp) else ():
            if isinstance(result.type, TensorType):
                size = span(type_of(result).shape, type_of(result).strides) * type_of(result).dtype.itemsize
                live[result] = size, ranges.hint(size)
        peak = max(peak, list(live.values()), key=lambda sizes: sum(hint for _, hint in sizes))
        live = {value: size for value, size in live.items() if last_use[value] is not op}
    return plain(sum(size for size, _ in peak))
