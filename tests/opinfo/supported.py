"""Writes docs/ops.md from the tables of rules: python tests/opinfo/supported.py"""

import textwrap
from pathlib import Path

from stepwell.lowering.decompose import registry, rules, schemas  # noqa: F401 (importing `rules` fills the tables)

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"

_INTRODUCTION = """\
# Supported ops

Ops are listed by their ATen names, as `torch.export` records them. A bare name covers every overload and the in-place
form, and `max.dim` covers that overload alone. Kernels work on bool, 8- to 64-bit signed integers, uint8, f16, bf16,
f32 and f64. They also read `float8_e4m3fn` and `float8_e5m2` for a conversion to a wider float.

Any other op runs in eager PyTorch, as does a listed one on another dtype or with arguments that its rule declines.
`report.fallbacks` names those ops, `report.remarks` says why, and `strict=True` makes them errors.

Infinities and NaNs follow eager, except where eager's answer is an accident of its order of operations. Given an
infinity, the mean from `var_mean` and the output of a batch or group norm may be infinite where eager has NaN. An input
outside [0, 1] makes `binary_cross_entropy` NaN, where eager raises an error.

| command | does |
| --- | --- |
| `python tests/opinfo/run.py` | compares all of PyTorch's OpInfo entries with eager, on the GPU if there is one |
| `python tests/opinfo/run.py '*norm*' -v --samples 20` | the same for some entries, on more samples |
| `python tests/opinfo/run.py --dynamic` | the same with symbolic sizes; `--special` adds infinities and NaNs instead |
| `python tests/opinfo/run.py --saved` | the same through `.pt2` files |
| `python tests/opinfo/supported.py` | writes this page from the rules in `lowering/decompose/rules/` |
"""


_LIBRARY_CALLS = "Those not [compiled](products.md) call PyTorch on purpose, and are not fallbacks."


def _section(title, description, names):
    ordered = sorted(names, key=lambda name: (name.strip("_"), name))
    listed = textwrap.fill(", ".join(f"`{name}`" for name in ordered), 120)
    return f"\n## {title} ({len(names)})\n\n{description}\n\n{listed}\n"


def render():
    computed = registry.RULES.keys() - registry.VIEW_RULES.keys()
    sections = [
        ("Compiled", "These become kernels, fused with their neighbours.", computed),
        ("Views", "These become index arithmetic, or a fused copy where eager copies.", registry.VIEW_RULES),
        ("Data-dependent sizes", "The host waits for the size of the result.", registry.SIZING_RULES),
        ("Library calls", _LIBRARY_CALLS, schemas._LIBRARY),
    ]
    return _INTRODUCTION + "".join(_section(*section) for section in sections)


if __name__ == "__main__":
    PAGE.write_text(render())
