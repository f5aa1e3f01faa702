"""The lowering rules, by family. Importing a file registers its rules."""

from . import factories, pointwise, reductions, scans, views

__all__ = ["factories", "pointwise", "reductions", "scans", "views"]
