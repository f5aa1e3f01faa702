"""The lowering rules, by family. Importing a file registers its rules."""

from . import (
    activations,
    arithmetic,
    compaction,
    factories,
    losses,
    normalizations,
    norms,
    pointwise,
    reductions,
    scans,
    special,
    views,
)

__all__ = [
    "activations",
    "arithmetic",
    "compaction",
    "factories",
    "losses",
    "normalizations",
    "norms",
    "pointwise",
    "reductions",
    "scans",
    "special",
    "views",
]
