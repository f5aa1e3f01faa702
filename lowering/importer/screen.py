"""Refusing a `.pt2` whose content PyTorch's loader would run.

The loader unpickles some payloads, gives sizes to `eval`, imports modules that containers name, looks up any function
as a node's target, and writes the graph's names into Python source. Each is checked here, on the very bytes that the
loader then reads. Guard code and sample inputs are made harmless where they are used.
"""

import io
import json
import pickle
import re
import sys
from enum import EnumType
from operator import attrgetter
from typing import Any

import torch

from ... import torch_api
from ...ir import limits
from ...ir.errors import StepwellError
from .size_grammar import is_arithmetic

_NAME = re.compile(r"[\w.]*")
_NAME_OR_NUMBER = re.compile(rf"{_NAME.pattern}|-Infinity")  # floats that JSON lacks are saved as strings
_VARIABLE = re.compile(r"\w*")
_QUOTABLE = re.compile(r"""[^'"\\\x00-\x1f\x7f]*""")  # it cannot end the string literal that it is written into
_ATTRIBUTE_PATH = re.compile(rf"(?!(.*\.)?__\w+__(\.|$)){_QUOTABLE.pattern}")  # nor lead into Python's own attributes
_FREE_KEYS = ("as_string", "as_strings", "guards_code", "torch_version")
_PATH_KEYS = ("fqn", "class_fqn", "parameter_name", "buffer_name", "tensor_constant_name", "custom_obj_name")
_PATTERNS = {"name": _VARIABLE, "as_name": _VARIABLE, **dict.fromkeys(_PATH_KEYS, _ATTRIBUTE_PATH)}
_BY_NAME = re.compile(r"\w+_values|as_string_to_argument")  # tables whose keys the program chose, such as `target`
_FACTORIES = ("list", "dict", "set", "tuple", "int", "float", "bool", "str")  # of a defaultdict


class Refusal(StepwellError):
    def __init__(self, what: str) -> None:
        advice = "if you trust the file, pass --trust, or in Python open it with torch.export.load"
        super().__init__(f"{what}, so opening it could run code; {advice}")


def screen_payloads(config: Any) -> None:
    """The table of an archive's weights, or of its constants."""
    for name, payload in config["config"].items():
        if payload["use_pickle"] or not re.fullmatch(r"(weight|tensor)_[0-9]+", payload["path_name"]):
            raise Refusal(f"{name!r:.80} is a pickled object")
        _screen(payload["tensor_meta"], "tensor_meta")
        _expect(_ATTRIBUTE_PATH, name)


def screen_pickle(name: str, content: bytes) -> None:
    """Older releases of PyTorch keep all weights in one."""
    try:
        torch.load(io.BytesIO(content), weights_only=True)
    except pickle.UnpicklingError:
        raise Refusal(f"{name!r:.80} holds a pickled object") from None


def screen_program(program: Any) -> None:
    _screen(program, "")


def _screen(value: Any, key: str, is_metadata: bool = False) -> None:
    if value is not None and key in _CHECKS:
        if not isinstance(value, str):
            raise ValueError(f"{key} is no string")
        _CHECKS[key](value)
    elif isinstance(value, dict):
        for inner_key, item in value.items():
            is_named = isinstance(item, dict) and _BY_NAME.fullmatch(key)
            _screen(item, "" if is_named else inner_key, key == "metadata")
    elif isinstance(value, list):
        for item in value:
            _screen(item, key)
    elif isinstance(value, str) and key not in _FREE_KEYS and not is_metadata:
        _expect(_PATTERNS.get(key, _NAME_OR_NUMBER), value)


def _expect(pattern: re.Pattern[str], name: str) -> None:
    if not pattern.fullmatch(name):
        raise Refusal(f"it holds the name {name!r:.80}, which PyTorch would write into Python source as it is")


def _screen_target(target: str) -> None:
    library, _, name = target.rpartition(".")
    if library in ("_operator", "math", "torch"):
        is_allowed = name == "getitem" or name in torch_api.NUMBER_FUNCTIONS
    elif target.startswith("torch.ops."):
        is_allowed = _is_operator(target.removeprefix("torch.ops."))
    else:
        is_allowed = target in torch_api.VMAP_FUNCTIONS
    if not is_allowed:
        raise Refusal(f"it calls {target!r:.80}")


def _is_operator(callee: str) -> bool:
    """Or nothing at all, which the loader reports. `torch.ops` also has methods, and one of them loads native code."""
    if not re.fullmatch(r"\w+(\.\w+){1,2}", callee) or not torch_api.is_harmless_operator(callee):
        return False
    try:
        found = attrgetter(callee)(torch.ops)
    except AttributeError:
        return True
    return isinstance(found, torch_api.OpOverload | torch_api.HigherOrderOperator)


def _screen_size(text: str) -> None:
    if not is_arithmetic(text):
        raise Refusal(f"the size {text!r:.80} is not plain arithmetic")


def _screen_inputs(text: str) -> None:
    _, spec = json.loads(text)
    _screen_containers(spec, _QUOTABLE)
    for keywords in spec["children_spec"][1:]:
        _screen_context(json.loads(keywords["context"]), _NAME)


def _screen_containers(spec: Any, keys: re.Pattern[str] | None = None, depth: int = 0) -> None:
    limits.within(limits.NESTING, depth, "the nesting of inputs or outputs")
    context = spec["context"]
    if isinstance(context, str) and context.lstrip().startswith(("[", "{")):
        context = json.loads(context, object_hook=_screen_enum)
    _screen_context(context, keys)
    for child in spec["children_spec"]:
        _screen_containers(child, keys, depth + 1)


def _screen_context(context: Any, keys: re.Pattern[str] | None) -> None:
    if isinstance(context, dict) and context.get("default_factory_module", "builtins") != "builtins":
        raise Refusal(f"it imports {context['default_factory_module']!r:.80}")
    if isinstance(context, dict) and context.get("default_factory_name", "list") not in _FACTORIES:
        raise Refusal(f"it calls {context['default_factory_name']!r:.80}")
    if isinstance(context, dict | list):
        for item in context.values() if isinstance(context, dict) else context:
            _screen_context(item, keys)
    elif isinstance(context, str) and keys is not None:
        _expect(keys, context)


def _screen_enum(item: dict[str, Any]) -> dict[str, Any]:
    """A key may be a member of an enum that this process has loaded already."""
    if "__enum__" in item:
        module, _, path = item["fqn"].partition(":")
        found = sys.modules.get(module)
        for name in path.split("."):
            found = getattr(found, "__dict__", {}).get(name)
        if not isinstance(found, EnumType):
            raise Refusal(f"it imports {item['fqn']!r:.80}")
    return item


_CHECKS = {
    "expr_str": _screen_size,
    "target": _screen_target,
    "as_operator": _screen_target,
    "in_spec": _screen_inputs,
    "out_spec": lambda text: _screen_containers(json.loads(text)[1]),
}
