"""Stepwell, a multi-level compiler for PyTorch. The names in `__all__` are its public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .ir.garbage import without_full_collections

if TYPE_CHECKING:
    from .compiler import compile, import_program, run_passes
    from .ir.errors import StepwellError
    from .lowering.importer.custom_ops import register_lowering
    from .lowering.scripting import default_pipeline
    from .ops import associative_scan, inline_asm_elementwise
    from .runtime.artifact import load
    from .templates import Template

__all__ = [
    "StepwellError",
    "Template",
    "associative_scan",
    "compile",
    "default_pipeline",
    "import_program",
    "inline_asm_elementwise",
    "load",
    "register_lowering",
    "run_passes",
]

# Imported on first use, since torch and xDSL take seconds to load and not every use needs them.
_HOMES = dict.fromkeys(__all__, ".compiler") | {
    "StepwellError": ".ir.errors",
    "Template": ".templates",
    "associative_scan": ".ops",
    "inline_asm_elementwise": ".ops",
    "load": ".runtime.artifact",
    "default_pipeline": ".lowering.scripting",
    "register_lowering": ".lowering.importer.custom_ops",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stepwell' has no attribute '{name}'")
    with without_full_collections():
        return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
