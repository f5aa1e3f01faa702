"""The functions that stand between a caller and `@main` on every engine: guards, layouts and nesting."""

from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...dialects.program import main_of, ranges_of, signature_of
from ...ir.errors import StepwellError
from ...ir.literals import Ref, leaves
from ...ir.symbolic import Size, free_symbols, to_text
from ...ir.types import NumberType, TensorType, sizes_in
from .sizes import bind_sizes, sightings, stride_sightings
from .spelling import Code, Names, string, targets, tuple_of


class InterfaceEmitter:
    def __init__(self, module: ModuleOp, code: Code, written: list[int]) -> None:
        self.code = code
        self.main = main_of(module)
        self.signature = signature_of(module)
        self.ranges = ranges_of(module)
        self.fixed = {*self.signature.fixed_layout, *written}
        self.types = list(self.main.body.block.arg_types)
        if not all(
            isinstance(type_, TensorType | NumberType) for type_ in (*self.types, *self.main.function_type.outputs)
        ):
            raise StepwellError("@main must take and return only !prim.tensor and !prim.number values")
        self.inputs = range(len(self.signature.weights), len(self.types))
        self.names = Names()
        self.variables = {
            position: self.names.fresh(self.main.body.block.args[position].name_hint, "x") for position in self.inputs
        }
        self.labels = {position: f"weight '{name}'" for position, name in enumerate(self.signature.weights)}
        self.sizes: list[Size] = []  # the symbols that the inputs reveal, in the order in which they are passed on

    def emit_weights(self) -> None:
        self.code.add("WEIGHTS = [  # name, dtype, shape, strides, device unless the program's, must not be copied")
        for position, (name, type_) in enumerate(zip(self.signature.weights, self.types)):
            if not isinstance(type_, TensorType) or free_symbols(*type_.shape, *type_.strides):
                raise StepwellError(f"the weight '{name}' must be a tensor with static sizes")
            fixed = position in self.fixed
            self.code.add(
                f"    {self.code.literal((name, type_.dtype, type_.shape, type_.strides, type_.device, fixed))},"
            )
        self.code.add("]")

    def emit_check_inputs(self) -> None:
        code = self.code
        with code.function("check_inputs", ["args", "kwargs", "device"]):
            code.add(
                '"""Returns the device of the call (`device` if no input tells), the flat inputs, and the sizes."""'
            )
            constants = self._unpack_call()
            for position in self.inputs:
                self._check_kind(position)
            self._bind_sizes()
            for position in self.inputs:
                self._check_sizes(position)
            self._check_devices()
            for label, variable, traced in constants:
                code.add(code.support("expect_constant", string(label), variable, code.literal(traced)))
            code.add(f"return device, [{', '.join(self.variables.values())}], {tuple_of(map(str, self.sizes))}")

    def _unpack_call(self) -> list[tuple[str, str, Any]]:
        """Gives each leaf a variable, and returns the label, variable and traced value of those that are constants."""
        code = self.code
        constants: list[tuple[str, str, Any]] = []

        def unpack(members: list[tuple[str, Any]], values: str) -> None:
            variables = [
                self.variables[nest.position] if isinstance(nest, Ref) else self.names.fresh("given")
                for _, nest in members
            ]
            code.add(f"{targets(variables)} = {values}" if variables else values)
            for (label, nest), variable in zip(members, variables):
                if isinstance(nest, Ref):
                    self.labels[nest.position] = label
                elif isinstance(nest, dict):
                    inner = code.support("unpack_mapping", string(label), variable, code.literal(tuple(nest)))
                    unpack([(f"{label}[{key!r}]", item) for key, item in nest.items()], inner)
                elif isinstance(nest, list | tuple):
                    inner = code.support("unpack_sequence", string(label), variable, str(len(nest)))
                    unpack([(f"{label}[{key}]", item) for key, item in enumerate(nest)], inner)
                else:
                    constants.append((label, variable, nest))

        positional, named = self.signature.inputs
        members = [(self._label(place, nest), nest) for place, nest in enumerate(positional)]
        members += [(f"input '{key}'", nest) for key, nest in named.items()]
        expected = str(len(positional)), code.literal(tuple(named))
        unpack(members, code.support("unpack_arguments", "args", "kwargs", *expected))
        return constants

    def _label(self, place: int, nest: Any) -> str:
        hint = self.main.body.block.args[nest.position].name_hint if isinstance(nest, Ref) else None
        return f"input {place} ({hint})" if hint else f"input {place}"

    def _check_kind(self, position: int) -> None:
        code, type_ = self.code, self.types[position]
        subject = string(self.labels[position]), self.variables[position]
        if isinstance(type_, TensorType):
            code.add(code.support("expect_tensor", *subject, code.literal(type_.dtype), f"rank={type_.rank}"))
        else:
            code.add(code.support("expect_number", *subject, f"integer={bool(sizes_in(type_))}"))

    def _bind_sizes(self) -> None:
        known: set[Size] = set()
        inputs = [(self.variables[position], self.types[position], self.labels[position]) for position in self.inputs]
        shapes = [sighting for input_ in inputs for sighting in sightings(*input_)]
        strides = [sighting for input_ in inputs for sighting in stride_sightings(*input_)]
        self.sizes = bind_sizes(self.code, shapes, known, self.ranges)
        self.sizes += bind_sizes(self.code, strides, known, self.ranges)
        for sighting in shapes + strides:
            if free_symbols(sighting.size) - known:
                raise StepwellError(
                    f"{sighting.description} is {to_text(sighting.size)}, and no input gives the symbols in that"
                )

    def _check_sizes(self, position: int) -> None:
        code, type_, variable = self.code, self.types[position], self.variables[position]
        label = string(self.labels[position])
        if not isinstance(type_, TensorType):
            for size in sizes_in(type_):
                code.add(code.support("expect_range", label, variable, *[code.literal(size)] * 2, "1"))
        elif type_.rank:
            shape = code.literal(type_.shape)
            formula = [string(code.literal(list(type_.shape)))] if free_symbols(*type_.shape) else []
            with code.block(f"if {variable}.shape != {shape}"):
                code.add(f"raise {code.support('wrong_shape', label, variable, shape, *formula)}")

    def _check_devices(self) -> None:
        code = self.code
        roaming: list[int] = []
        for position in self.inputs:
            type_ = self.types[position]
            if isinstance(type_, TensorType) and type_.device is not None:
                subject = string(self.labels[position]), self.variables[position]
                code.add(code.support("expect_device", *subject, string(type_.device)))
            elif isinstance(type_, TensorType):
                roaming.append(position)
        if len(roaming) == 1:
            code.add(f"device = {self.variables[roaming[0]]}.device")
        elif roaming:
            labels = code.literal(tuple(self.labels[position] for position in roaming))
            code.add(f"device = {code.support('common_device', labels, *(self.variables[at] for at in roaming))}")

    def emit_arrange_inputs(self) -> None:
        code = self.code
        with code.function("arrange_inputs", [*self.variables.values(), *map(str, self.sizes)]):
            code.add(
                '"""The inputs with the strides that the program was compiled for, and without autograd history."""'
            )
            for position, variable in self.variables.items():
                if isinstance(type_ := self.types[position], TensorType):
                    fixed = ["fixed=True"] if position in self.fixed else []
                    arguments = string(self.labels[position]), variable, code.literal(type_.strides), *fixed
                    code.add(f"{variable} = {code.support('arranged', *arguments)}")
            code.add(f"return [{', '.join(self.variables.values())}]")

    def emit_nest_inputs(self) -> None:
        with self.code.function("nest_inputs", ["device", *self.variables.values()]):
            self.code.add('"""The positional and named arguments of a call, given the flat inputs."""')
            self.code.add(f"return {self.code.literal(self.signature.inputs, self.variables.__getitem__)}")

    def emit_nest_outputs(self) -> None:
        code, outputs = self.code, self.signature.outputs
        with code.function("nest_outputs", ["device", "results", *map(str, self.sizes)]):
            known, needed = set(self.sizes), free_symbols(*leaves(outputs))
            if needed - known:
                types = enumerate(self.main.function_type.outputs)
                seen = [found for at, type_ in types for found in sightings(f"results[{at}]", type_, f"result {at}")]
                bind_sizes(code, seen, known, self.ranges)
            if missing := needed - known:
                raise StepwellError(
                    f"the outputs use the size {missing.pop()}, which no input or result of @main gives"
                )
            code.add(f"return {code.literal(outputs, lambda position: f'results[{position}]')}")
