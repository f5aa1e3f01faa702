"""`@main` as a Python function that allocates, launches kernels and calls PyTorch."""

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import host, prim
from ...dialects.calls import CallOp
from ...dialects.program import is_compiled, main_of, ranges_of
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.literals import leaves
from ...ir.op import Op, source_of
from ...ir.origins import tracked
from ...ir.symbolic import Size, free_symbols
from ...ir.types import TensorType, tensor_type, type_of
from .sizes import bind_sizes, sightings, stride_sightings
from .spelling import Code, Names, comment, string, targets, tuple_of


class BodyEmitter:
    def __init__(self, module: ModuleOp, code: Code, sizes: list[Size]) -> None:
        self.code = code
        self.main = main_of(module)
        self.ranges = ranges_of(module)
        self.sizes = sizes
        self.known = set(sizes)
        self.names = Names()
        self.variables: dict[SSAValue, str] = {}
        self.faults: list[tuple[str, str | None]] = []

    def emit_main(self) -> None:
        block = self.main.body.block
        parameters = ["device", "kernels", "flags", *map(self._define, block.args), *map(str, self.sizes)]
        with self.code.function("main", parameters):
            self.code.add('"""Runs the program on a GPU. A kernel takes its number of blocks, buffers and sizes."""')
            self._emit_ops(block)

    def _define(self, value: SSAValue, hint: str | None = None) -> str:
        self.variables[value] = self.names.fresh(value.name_hint or hint)
        return self.variables[value]

    def _operands(self, op: Operation) -> list[str]:
        return [self.variables[operand] for operand in op.operands]

    def _emit_ops(self, block: Block) -> None:
        for op in tracked(block.ops, self.code.lines):
            self._check_sizes_are_known(op)
            self._emit(op)

    def _check_sizes_are_known(self, op: Operation) -> None:
        used = list(leaves(op.settings())) if isinstance(op, Op) else []
        if isinstance(op, host.AllocOp | host.ViewOp):
            used += type_of(op.result).shape + type_of(op.result).strides
        if unknown := free_symbols(*used) - self.known:
            message = f"{op.name} uses the size {unknown.pop()}, which no input or earlier call gives"
            raise StepwellError(message, source_of(op))

    def _emit(self, op: Operation) -> None:
        code, literal, operands = self.code, self.code.literal, self._operands(op)
        match op:
            case host.AllocOp():
                code.add(f"{self._define(op.result, 'buffer')} = {self._allocation(op)}")
            case host.ViewOp():
                type_ = type_of(op.result)
                offset = f", {operands[0]}.storage_offset() + {literal(op.offset)}" if op.offset != 0 else ""
                view = f"{operands[0]}.as_strided({literal(type_.shape)}, {literal(type_.strides)}{offset})"
                code.add(f"{self._define(op.result, 'view')} = {view}")
            case host.WriteOp():
                code.add(code.support("fill", *operands))
            case host.FreeOp():
                if operands:
                    code.add(f"del {', '.join(dict.fromkeys(operands))}")
            case host.GuardOp():
                with code.block(f"if not ({literal(op.condition)})"):
                    code.add(f"raise {code.support('StepwellError', string(op.message), literal(source_of(op)))}")
            case host.WhenOp():
                with code.block(f"if {literal(op.condition)}"):
                    self._emit_ops(op.body.block)
            case host.FaultFlagOp():
                code.add(f"{self._define(op.result, 'flag')} = flags[{len(self.faults)}]")
                self.faults.append((op.message, source_of(op)))
            case host.LaunchOp() if op.grid is not None:
                arguments = [literal(op.grid), f"[{', '.join(operands)}]", *([literal(op.sizes)] if op.sizes else [])]
                where = f"  {comment(source)}" if (source := source_of(op)) else ""
                code.add(f"kernels[{string(op.kernel)}]({', '.join(arguments)}){where}")
            case CallOp():
                self._emit_call(op)
            case prim.YieldOp():
                code.add(f"return {operands[0] if 'bare' in op.attributes else tuple_of(operands)}")
            case func.ReturnOp():
                code.add(f"return [{', '.join(operands)}]")
            case _:
                reason = f"the pipeline left {op.name} where only host ops and calls can run"
                raise StepwellError(f"{reason}; are its passes in the default pipeline's order?", source_of(op))

    def _allocation(self, op: host.AllocOp) -> str:
        code, type_ = self.code, type_of(op.result)
        is_scratch = all(isinstance(use.operation, host.LaunchOp | host.FreeOp) for use in op.result.uses)
        if op.zeroed and is_scratch and type_ == tensor_type([type_.numel], DType.i64):
            return code.support("fresh_workspace", code.literal(type_.numel), "device")
        layout = map(code.literal, (type_.shape, type_.strides, type_.dtype))
        empty = code.support("empty", *layout, code.literal(type_.device) if type_.device else "device")
        return f"{empty}.zero_()" if op.zeroed else empty

    def _emit_call(self, op: CallOp) -> None:
        code, operands = self.code, self._operands(op)
        functions = [self._emit_region(region.block, op) for region in op.regions]
        results = [self._define(result, op.callee.split(".")[1]) for result in op.results]
        updates, through = (op.updates, op.through) if isinstance(op, prim.PrimCallOp) else ([], None)
        own_count = len(results) - len(updates)
        for position, copy in zip(updates, results[own_count:]):
            code.add(f"{copy} = {code.support('copy_of', operands[position])}")
            operands[position] = copy

        parts = (source_of(op), op.callee, op.args, op.kwargs, *(through or ()))
        arguments = [code.literal(part, operands.__getitem__, functions.__getitem__) for part in parts]
        if through:
            code.add(f"{results[0]} = {code.support('write_through', *arguments)}")
        elif isinstance(op, prim.PrimCallOp) and op.once and own_count:
            kept = code.support("call_once", "KEPT", string(results[0]), "device", *arguments)
            code.add(f"{targets(results[:own_count])} = {kept}")
        else:
            code.add((f"{targets(results[:own_count])} = " if own_count else "") + code.support("call", *arguments))
        for variable, type_ in zip(results, op.result_types) if op.is_autocast else ():
            if isinstance(type_, TensorType) and type_.dtype.is_float:
                code.add(f"{variable} = {variable}.to({code.literal(type_.dtype)})")
        self._receive(op, list(op.results), f"a result of {op.callee}", stored=isinstance(op, prim.PrimCallOp))

    def _emit_region(self, block: Block, parent: CallOp) -> str:
        name, known_outside = self.names.fresh("region"), set(self.known)
        with self.code.block(f"def {name}({', '.join(map(self._define, block.args))})"):
            self._receive(parent, list(block.args), f"an operand of {parent.callee}", stored=is_compiled(parent, block))
            self._emit_ops(block)
        self.known = known_outside
        self.code.add()
        return name

    def _receive(self, op: CallOp, values: list[SSAValue], label: str, stored: bool) -> None:
        """Learns the sizes that values from PyTorch reveal. `stored` ones are given the layout in their types."""
        code = self.code
        for reveal in (sightings, stride_sightings):
            seen = [found for value in values for found in reveal(self.variables[value], value.type, label)]
            bind_sizes(code, seen, self.known, self.ranges)
        for value in values:
            type_, variable = value.type, self.variables[value]
            # Some ops have by-products whose very shapes differ between devices. They do no harm while unused.
            if stored and host.is_read(value) and isinstance(type_, TensorType):
                if unknown := free_symbols(*type_.shape, *type_.strides) - self.known:
                    raise StepwellError(f"nothing gives the size {unknown.pop()} of {label}")
                layout = map(code.literal, (type_.shape, type_.strides, type_.dtype, source_of(op)))
                code.add(f"{variable} = {code.support('conform', variable, *layout)}")


def written_arguments(module: ModuleOp) -> list[int]:
    """The positions of the arguments that `@main` changes, itself or through a view."""
    main = main_of(module)
    written: set[SSAValue] = set()
    for op in reversed(list(main.walk())):
        if isinstance(op, host.WriteOp):
            written.add(op.target)
        elif isinstance(op, host.LaunchOp):
            written.update(op.buffers[len(op.buffers) - op.outputs :])
        elif isinstance(op, host.ViewOp) and op.result in written:
            written.add(op.source)
    return [argument.index for argument in main.body.block.args if argument in written]
