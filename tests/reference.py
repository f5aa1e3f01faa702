"""Writes docs/reference.md from the definitions of the ops and passes: python tests/reference.py"""

import inspect
from pathlib import Path

from stepwell.dialects.scalar import TableOp
from stepwell.dialects.text import DIALECTS
from stepwell.ir.literals import format_literal
from stepwell.ir.passes import annotation_text, options_of
from stepwell.lowering.pipeline import PASSES
from xdsl.irdl import OptionalDef, VariadicDef

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

_INTRODUCTION = """\
# Reference of ops and passes

`python tests/reference.py` writes this page from the code. [The IR](ir.md) explains the syntax and the types, and
[Passes](passes.md) how the passes work together. In a signature, `...` marks any number of values and `?` an optional
one. A setting without a default is required.
"""


def _table(columns, rows):
    lines = [columns, ["---"] * len(columns), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def _code(text):
    return "" if text is None else f"`{text}`"


def _description(kind):
    return inspect.cleandoc(vars(kind).get("__doc__") or "")


def _values(definitions):
    marks = ("?" if isinstance(each, OptionalDef) else "..." * isinstance(each, VariadicDef) for _, each in definitions)
    return ", ".join(f"%{name}{mark}" for (name, _), mark in zip(definitions, marks))


def _default(value):
    return None if type(value) is object else format_literal(value)


def _op(kind):
    definition = kind.get_irdl_definition()
    results = f"{_values(definition.results)} = " * bool(definition.results)
    label = f" @{kind.LABEL}" if kind.LABEL else ""
    regions = "".join(f" {{{name}}}" for name, _ in definition.regions)
    rows = [
        [_code(name), _code(annotation_text(annotation)), _code(_default(default))]
        for name, (annotation, default) in kind.SETTINGS.items()
    ]
    signature = f"`{results}{kind.name}{label}({_values(definition.operands)}){regions}`"
    return [f"### {kind.name}", signature, _description(kind), _table(["setting", "type", "default"], rows)]


def _table_ops(kinds):
    rows = [
        [
            _code(kind.name),
            str(kind.SPEC.arity),
            ", ".join(kind.SPEC.kinds),
            "`i1`" if kind.SPEC.predicate else "the same",
        ]
        for kind in kinds
    ]
    return ["### Arithmetic", _description(TableOp), _table(["op", "operands", "of kind", "result's dtype"], rows)]


def _pass(kind):
    rows = [list(map(_code, option)) for option in options_of(kind)]
    return [f"### {kind.name}", _description(kind), _table(["option", "type", "default"], rows)]


def render():
    parts = [_INTRODUCTION.strip(), "## Passes", *(part for kind in PASSES.values() for part in _pass(kind))]
    for dialect in DIALECTS:
        from_table = [kind for kind in dialect.operations if issubclass(kind, TableOp)]
        parts.append(f"## The {dialect.name} dialect")
        parts += [part for kind in dialect.operations if kind not in from_table for part in _op(kind)]
        parts += _table_ops(from_table) if from_table else []
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
