"""The `splice-hooks` pass: from `prim.template` to a kernel that the host launches."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import host, kernel, prim, scalar
from ...dialects.program import compiled_blocks, kernels_of, main_of, ranges_of
from ...dialects.template import SplicedOp, TemplateOp
from ...ir.builder import Builder, erase, erase_unused, replace
from ...ir.dtypes import DType
from ...ir.errors import StepwellError
from ...ir.literals import Ref
from ...ir.op import name_value, source_of, structural_key
from ...ir.ranges import Ranges
from ...ir.remarks import remark
from ...ir.symbolic import Size, compare, is_symbolic, minimum
from ...ir.templates import HOOK_LANES
from ...ir.types import TensorType, dtype_of, scalar_type, tile_type, type_of
from ..outline import unused_name
from ..tile.elements import build_kernel

_I32_LIMIT = 2**31


@dataclass(frozen=True)
class SpliceHooks(ModulePass):
    """Lowers the hooks of each template to tiles, and makes it a kernel. Equal uses of a template share one."""

    name = "splice-hooks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        ranges, taken, names = ranges_of(op), set(kernels_of(op)), dict[Hashable, str]()
        templates = [inner for block in compiled_blocks(op) for inner in block.ops if isinstance(inner, TemplateOp)]
        for template in templates:
            splicer = _Splicer(template, ranges)
            function = splicer.build()
            if (key := structural_key(function)) not in names:
                names[key] = function.sym_name = unused_name(f"template_{template.key.partition(':')[0]}", taken)
                taken.add(function.sym_name)
                Builder(op.body.block, before=main_of(op), location=template.location).add(function)
            remark(self.name, f"{names[key]} goes to CuteDSL, as every template does", source_of(template))
            splicer.launch(names[key])


class _Splicer:
    """Builds one template's kernel, whose parameters are its buffers and then its sizes, and then its launch."""

    def __init__(self, op: TemplateOp, ranges: Ranges) -> None:
        self.op, self.ranges, self.body = op, ranges, Block()
        # The source is the key in the cache, so none of the program's own names may reach it.
        roles = ["input"] * op.inputs + ["captured"] * len(op.captured) + ["output"] * len(op.results)
        self.buffers = list(map(self._add_buffer, map(dtype_of, (*op.operands, *op.results)), roles))
        self.sizes: dict[Size, SSAValue] = {}
        self.gathers: list[Operation] = []  # one for each fault flag
        self.extents: list[Size] = []

    def _add_buffer(self, dtype: DType, name: str) -> SSAValue:
        position = sum(isinstance(type_, kernel.BufferType) for type_ in self.body.arg_types)
        return name_value(self.body.insert_arg(kernel.BufferType(dtype), position), f"{name}_ptr")

    def _size(self, size: Size) -> SSAValue:
        if size not in self.sizes:
            argument = self.body.insert_arg(scalar_type(DType.i64), len(self.body.args))
            self.sizes[size] = name_value(argument, getattr(size, "name", "size"))
        return self.sizes[size]

    def build(self) -> kernel.FuncOp:
        op, operands = self.op, list[SSAValue]()
        hooks = [self._hook(region.block) for region in op.regions]
        pairs = list(zip((*op.operands, *op.results), self.buffers))
        inputs, outputs = pairs[: op.inputs], pairs[len(op.operands) :]
        tensors = [self._describe(type_of(tensor), buffer, operands) for tensor, buffer in inputs + outputs]
        settings = {"key": op.key, "tensors": tensors, "outputs": len(outputs), "parameters": op.parameters}
        Builder(self.body, location=op.location).add(SplicedOp.make(operands, [], hooks, **settings))
        return kernel.FuncOp.make([], [], [self.body], strategy="template", warps=1, backend="cutedsl")

    def _describe(self, type_: TensorType, buffer: SSAValue, operands: list[SSAValue]) -> list[Any]:
        """[buffer, shape, strides]. What is given only at the launch is added to `operands`, and referred to."""

        def refer(value: SSAValue) -> Ref:
            operands.append(value)
            return Ref(len(operands) - 1)

        def size(value: Size, is_argument: bool) -> Ref | Size:
            return refer(self._size(value)) if is_argument or is_symbolic(value) else value

        self.extents += type_.shape
        fixed = [(extent, step) for extent, step in zip(type_.shape, type_.strides) if step and not is_symbolic(step)]
        is_wide = sum(self.ranges.bounds(extent)[1] * step for extent, step in fixed) >= _I32_LIMIT
        # CuteDSL refuses a constant size of 0, and would multiply by a constant stride in 32 bits.
        shape = [size(extent, extent == 0) for extent in type_.shape]
        strides = [size(step, is_wide and step not in (0, 1)) for step in type_.strides]
        return [refer(buffer), shape, strides]

    def _hook(self, hook: Block) -> Block:
        """Tiles the hook as a pointwise kernel, and makes of that a function of tiles."""
        count = len(hook.args) - len(self.op.captured)
        settings = {"sym_name": "hook", "rows": HOOK_LANES, "strategy": "flat", "tile": [HOOK_LANES, 1]}
        assert hook.parent is not None
        tiled = build_kernel(prim.KernelOp.make([], [], [hook.parent.clone().detach_block(0)], **settings), self.ranges)
        body = tiled.function.body.detach_block(0)
        parameters = list(body.args)
        self._pass_tiles_directly(body, parameters[:count])

        # The kernel's other parameters become the template's. The buffers of the arguments and the result are unused.
        captured = self.buffers[self.op.inputs : len(self.op.operands)]
        outer: list[SSAValue | None] = [*[None] * count, *captured, None]
        if tiled.fault is not None:
            self.gathers.append(tiled.fault)
            outer.append(self._add_buffer(DType.i32, "fault"))
        for parameter, value in zip(parameters, [*outer, *map(self._size, tiled.sizes)], strict=True):
            if value is not None:
                parameter.replace_all_uses_with(value)
            body.erase_arg(parameter)  # type: ignore[arg-type]
        return body

    def _pass_tiles_directly(self, body: Block, buffers: Sequence[SSAValue]) -> None:
        """The body takes a tile in place of loading from each of `buffers`, and yields what it stored."""
        (store,) = (op for op in body.ops if isinstance(op, kernel.StoreOp))
        for buffer in buffers:
            given = body.insert_arg(tile_type([HOOK_LANES], kernel.element_type(buffer)), len(body.args))
            for load in [use.operation for use in buffer.uses]:
                if load.operands[1] is not store.offset:
                    raise self._not_pointwise(load)
                replace(load, name_value(given, "given"))
        body.add_op(scalar.YieldOp.make([store.value]))
        erase(store)
        erase_unused(body)
        for result in (result for op in body.walk() for result in op.results):
            result.name_hint = None
        if uses_position := [op for op in body.ops if isinstance(op, kernel.RangeOp)]:
            raise self._not_pointwise(_first_located(uses_position[0]))

    def _not_pointwise(self, op: Operation) -> StepwellError:
        message = "a hook sees one set of arguments at a time, so it cannot reorder or count them"
        return StepwellError(message, source_of(op) or source_of(self.op))

    def launch(self, name: str) -> None:
        op, builder, flags = self.op, Builder.before(self.op), []
        for extent in dict.fromkeys(self.extents):
            if not self.ranges.proves_le(extent, _I32_LIMIT - 1):
                message = f"a dimension of a template's tensor must be shorter than {_I32_LIMIT}"
                builder.add(host.GuardOp.make(condition=compare("lt", extent, _I32_LIMIT), message=message))
        outputs = [name_value(builder.value(host.AllocOp.make([], [each.type])), each.name_hint) for each in op.results]
        for gather in self.gathers:
            flag = builder.add(host.FaultFlagOp.make([], [host.FAULT_TYPE], message="an index is out of range"))
            flag.location = (gather if source_of(gather) else op).location
            flags.append(name_value(flag.result, "fault"))
        grid = self.ranges.simplify(minimum(sum(type_of(output).numel for output in outputs), 1))  # none for no work
        settings = {"kernel": name, "outputs": len(outputs) + len(flags), "sizes": list(self.sizes), "grid": grid}
        builder.add(host.LaunchOp.make([*op.operands, *outputs, *flags], **settings))
        replace(op, *outputs)


def _first_located(op: Operation) -> Operation:
    """The op, or else the first that uses it and has a source line."""
    while not source_of(op) and op.results and (use := next(iter(op.results[0].uses), None)):
        op = use.operation
    return op
