"""Ops that follow from the view rules: those that copy a view, and those that overwrite one in a copy."""

from typing import Any

from ....ir.layout import is_dense, may_repeat
from ..aliases import Alias, Storage, suits_kernels
from ..registry import VIEW_RULES, Call, Rule, rule, view_rule
from ..tensors import Tensor, Unsupported
from . import views  # noqa: F401 (fills the table)


def _own_memory(call: Call, value: Tensor, position: int = 0) -> Alias:
    return Alias.whole(Storage(call.graph, call.results[position], value.value, is_stored=False))


def _copying(view: Rule) -> Rule:
    def copy(call: Call, x: Alias, *arguments: Any, implicit: bool = False) -> list[Alias]:
        if not suits_kernels(x.type):
            raise Unsupported(f"kernels do not work on {x.type}")
        parts = view(call, x, *arguments)
        parts = [parts] if isinstance(parts, Alias) else parts
        return [_own_memory(call, part.read(), position) for position, part in enumerate(parts)]

    return copy


_COPIED = "as_strided diagonal expand narrow permute select slice split split_with_sizes squeeze t transpose unbind"
for _name in (*_COPIED.split(), "unfold", "unsqueeze"):
    view_rule(f"{_name}_copy")(_copying(VIEW_RULES.get(_name) or VIEW_RULES[f"{_name}.default"]))


def _overwriting(view: Rule) -> Rule:
    def overwrite(call: Call, x: Tensor, source: Tensor, *arguments: Any) -> Tensor:
        if may_repeat(call.shape, call.results[0].strides, call.graph.ranges):
            raise Unsupported("eager gives its copy the input's strides, under which elements share memory")
        copy = Alias.whole(Storage(call.graph, x.type, x.value, is_stored=False))
        view(Call(call.graph, (source.type,)), copy, *arguments).write(source.to(x.dtype).value)
        return copy.read()

    return overwrite


for _name in ("slice", "select", "diagonal"):
    rule(f"{_name}_scatter")(_overwriting(VIEW_RULES[_name]))


@view_rule("as_strided_scatter")
def _as_strided_scatter(call: Call, x: Alias, source: Alias, shape: Any, strides: Any, offset: Any) -> Alias:
    is_plain = x.is_whole and is_dense(x.shape, x.strides, call.graph.ranges) and x.type == call.results[0]
    if not is_plain or not x.storage.starts_at_zero or not suits_kernels(x.type) or not suits_kernels(source.type):
        raise Unsupported("where its input starts in memory is known only at run time")
    copy = _own_memory(call, x.read())
    window = VIEW_RULES["as_strided"](Call(call.graph, (source.type,)), copy, shape, strides, offset)
    window.require_own_places()
    window.write(source.read().to(call.dtype).value)
    return copy
