"""Printing, parsing and verifying whole programs."""

import io
import itertools
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator

from xdsl.context import Context
from xdsl.dialects import builtin, func, scf
from xdsl.ir import Dialect, Operation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, ParseError, VerifyException

from ..ir import limits
from ..ir.errors import StepwellError
from ..ir.literals import Ref, leaves
from ..ir.op import Op, require, source_of
from ..ir.symbolic import Size, dims, evaluate, free_symbols, is_size_symbol, is_symbolic, to_text
from ..ir.types import TensorType, dtype_of, shape_of
from . import aten, host, kernel, prim, scalar
from .attention import AttendOp, AttentionOp
from .inline_asm import InlineAsmOp
from .program import kernels_of, main_of, ranges_of
from .template import SplicedOp, TemplateOp

_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|//.*')
_OP_NAME = re.compile(r"(?<![!@#\w.])(?:aten|scalar|prim|kernel|host|func|scf|builtin)\.\w+")
_NO_BRACKETS = re.compile(r"[^()\[\]{}]+")
# xDSL would make room for every element or bit of these at once, and no op of Stepwell's has a use for them.
_UNBOUNDED = re.compile(r"(?<![%@\w.])(?:dense\s*<|(?:[su]?i|f)[0-9]{5})|x[su]?i[0-9]{5,}\s*>")
_ALIAS = re.compile(r"[!#][\w$.-]+")
_MOST_CORNERS = 4096

FORMAT_VERSION = 1
FORMAT_ATTRIBUTE = "stepwell.format"
_SCALAR = Dialect("scalar", [*scalar.SCALAR.operations, InlineAsmOp])
_PRIM = Dialect("prim", [*prim.PRIM.operations, TemplateOp, AttentionOp], list(prim.PRIM.attributes))
_KERNEL = Dialect("kernel", [*kernel.KERNEL.operations, SplicedOp, AttendOp], list(kernel.KERNEL.attributes))
DIALECTS = (aten.ATEN, _SCALAR, _PRIM, _KERNEL, host.HOST)


def make_context() -> Context:
    context = Context()
    for dialect in (builtin.Builtin, func.Func, scf.Scf, *DIALECTS):
        context.load_dialect(dialect)
    return context


def new_module(ops: list[Operation]) -> builtin.ModuleOp:
    return builtin.ModuleOp(ops, {FORMAT_ATTRIBUTE: builtin.IntegerAttr(FORMAT_VERSION, 32)})


def print_module(module: builtin.ModuleOp) -> str:
    stream = io.StringIO()
    Printer(stream).print_op(module)
    return stream.getvalue() + "\n"


class _TrackingParser(Parser):
    """Remembers where each op was written, so that the verifier can point there."""

    def __init__(self, text: str, name: str) -> None:
        super().__init__(make_context(), text, name)
        self.text, self.name = text, name
        self.positions: dict[Operation, int] = {}

    def parse_operation(self) -> Operation:
        start = self.pos
        op = super().parse_operation()
        self.positions[op] = start
        return op

    def parse_optional_str_literal(self) -> str | None:
        """xDSL takes a string with an escaped byte above 127 for binary data, though it prints UTF-8 that way."""
        escaped = self.parse_optional_bytes_literal() if "\\" in self._current_token.text else None
        return super().parse_optional_str_literal() if escaped is None else escaped.decode(errors="replace")

    def _parse_alias_def(self) -> None:
        """A few aliases that each name the last one twice would stand for more text than any memory holds."""
        start = self.pos
        super()._parse_alias_def()
        _, *names = _ALIAS.findall(_STRING_OR_COMMENT.sub("", self.text[start : self.pos]))
        if any(name in self.attribute_aliases for name in names):
            self.raise_error("an alias cannot name another", start)

    def describe(self, position: int) -> str:
        line = self.text.count("\n", 0, position) + 1
        return f"{self.name}:{line}:{position - self.text.rfind(chr(10), 0, position)}"


def parse_module(text: str, name: str = "<text>", locate: bool = False) -> builtin.ModuleOp:
    """Parses and verifies IR text. Text without a format version is taken to be of the current one.

    With `locate`, text in which no op names its source is itself the source, which remarks and errors point to.
    """
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if not text.strip():
        raise StepwellError("there is no IR in this file", name)
    _check_limits(text, name)
    parser = None
    try:
        parser = _TrackingParser(text, name)
        module = parser.parse_module()
    except ParseError as error:
        is_cut = not text[error.span.start :].strip()
        raise StepwellError(
            "the text ends too early" if is_cut else error.msg, parser.describe(error.span.start) if parser else name
        ) from None
    except Exception as error:  # what bad text makes xDSL raise is not specified
        raise StepwellError(_reason(error), parser.describe(parser.pos) if parser else name) from None
    version = module.attributes.setdefault(FORMAT_ATTRIBUTE, builtin.IntegerAttr(FORMAT_VERSION, 32))
    if not isinstance(version, builtin.IntegerAttr) or version.value.data != FORMAT_VERSION:
        raise StepwellError(f"this Stepwell reads IR format {FORMAT_VERSION}, not {version}; upgrade it", name)
    verify(module, lambda op: parser.describe(parser.positions.get(op, 0)))
    if locate and not any(map(source_of, parser.positions)):
        line_ends = [match.start() for match in re.finditer("\n", text)]
        for op, position in parser.positions.items():
            line = builtin.IntAttr(bisect_left(line_ends, position) + 1)
            op.location = builtin.FileLineColLoc(builtin.StringAttr(name), line, builtin.IntAttr(0))
    return module


def _reason(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "this is nested too deeply"
    text = str(error).partition("\n")[0]
    if "int_max_str_digits" in text:  # Python's own, higher limit
        return f"the bits of an integer are over the limit of {limits.INTEGER_BITS}"
    is_worded = isinstance(error, StepwellError | DiagnosticException | ValueError)
    return text if is_worded else f"this is malformed ({type(error).__name__}: {text:.100})"


def _check_limits(text: str, name: str) -> None:
    """Parsing takes a millisecond for each op, so text that is too large is found by a quicker look."""
    limits.within(limits.TEXT_BYTES, len(text), "the bytes of IR", name)
    limits.within(limits.TEXT_ITEMS, sum(map(text.count, ',([{"')), "the commas, brackets and quotes of IR", name)
    code = _STRING_OR_COMMENT.sub(lambda match: match[0] if _OP_NAME.fullmatch(match[0][1:-1]) else "", text)
    limits.within(limits.OPS, sum(1 for _ in _OP_NAME.finditer(code)), "the ops of the program", name)
    steps = (1 if bracket in "([{" else -1 for bracket in _NO_BRACKETS.sub("", code))
    limits.within(limits.NESTING, max(itertools.accumulate(steps), default=0), "the nesting of brackets", name)
    if found := _UNBOUNDED.search(code):
        raise StepwellError(f"IR text cannot hold dense attributes or such wide numbers: found '{found[0]}'", name)


def verify(module: builtin.ModuleOp, locate: Callable[[Operation], str | None] = source_of) -> None:
    """Raises a `StepwellError` at the first op that breaks a rule, its own or one of the program as a whole."""
    op: Operation = module
    try:
        for op in module.walk(region_first=True):
            op.verify(verify_nested_ops=False)
        declared, kernels = ranges_of(module).declared, kernels_of(module)
        for op in module.walk():
            for size in free_symbols(*_sizes_used_by(op)):
                require(size in declared or not is_size_symbol(size), f"no host.symbol declares the size {size}")
            if isinstance(op, host.LaunchOp):
                require(op.kernel in kernels, f"there is no kernel @{op.kernel}")
                _verify_launch(op, kernels[op.kernel])
            elif isinstance(op, host.SignatureOp):
                _verify_signature(op, main_of(module))
            elif isinstance(op, prim.ViewOp | prim.GatherOp):
                _verify_corners(op)
    except DiagnosticException as error:
        reason = error
        while isinstance(reason.__cause__, VerifyException):
            reason = reason.__cause__
        raise StepwellError(f"{op.name}: {str(reason.args[0]).strip().splitlines()[0]}", locate(op)) from None
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise StepwellError(f"{op.name}: {_reason(error)}", locate(op)) from error  # its rules cannot even be applied


def _sizes_used_by(op: Operation) -> Iterator[Size]:
    for value in (*op.results, *(arg for region in op.regions for block in region.blocks for arg in block.args)):
        if isinstance(value.type, TensorType):
            yield from value.type.shape + value.type.strides
    if isinstance(op, Op):
        yield from leaves(op.settings())


def _verify_corners(op: prim.ViewOp | prim.GatherOp) -> None:
    """Kernels trust these indices. Where sizes are static, trying the corners catches any linear one that strays."""
    shape = shape_of(op.result)
    ends = {dim.name: (0, size - 1) for dim, size in zip(dims(len(shape)), shape) if not is_symbolic(size)}
    for at, size in zip(op.index, shape_of(op.source)) if 0 not in shape else ():
        names = [variable.name for variable in free_symbols(at)]
        if is_symbolic(size) or not ends.keys() >= set(names):
            continue
        for corner in itertools.islice(itertools.product(*(ends[name] for name in names)), _MOST_CORNERS):
            try:
                position = evaluate(at, dict(zip(names, corner)))
            except ZeroDivisionError:
                raise VerifyException(f"the index {to_text(at)} divides by zero") from None
            require(0 <= position < size, f"the index reaches {position}, which is out of range for a size of {size}")


def _verify_launch(launch: host.LaunchOp, callee: prim.KernelOp | kernel.FuncOp) -> None:
    if isinstance(callee, prim.KernelOp):
        expected = (*callee.block.arg_types, *(store.result.type for store in callee.stores))
        require(launch.operand_types == expected, "the operands must be the kernel's inputs, then its outputs")
        return
    buffers = [kernel.BufferType(dtype_of(buffer)) for buffer in launch.buffers]
    expected = list(callee.body.block.arg_types)
    matches = expected[: len(buffers)] == buffers and len(expected) == len(buffers) + len(launch.sizes)
    require(matches and launch.grid is not None, "needs a grid, and the buffers and sizes that the kernel takes")


def _verify_signature(signature: host.SignatureOp, main: func.FuncOp) -> None:
    def positions(nest: object) -> list[int]:
        return sorted(leaf.position for leaf in leaves(nest) if isinstance(leaf, Ref))

    arguments = list(range(len(signature.weights), len(main.function_type.inputs)))
    require(positions(signature.inputs) == arguments, "the inputs must name each argument after the weights once")
    require(max(positions(signature.outputs), default=-1) < len(main.function_type.outputs), "names a missing result")
