"""Where arithmetic on a traced integer differs from Python's."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from ...ir.errors import StepwellError


def with_pythons_integers() -> AbstractContextManager[Any]:
    from unittest.mock import patch

    methods = vars(torch.SymInt)
    floordiv, round_ = methods["__floordiv__"], methods["__round__"]

    def divided(dividend: Any, divisor: Any) -> Any:
        """Tracing rewrites `n // 2 // -3` as `n // -6`."""
        return floordiv(-dividend, -divisor) if type(divisor) is int and divisor < 0 else floordiv(dividend, divisor)

    def rounded(number: Any, digits: int | None = None) -> Any:
        if digits is not None and digits < 0:
            raise StepwellError("tracing would ignore round() to tens of a dynamic integer; round with //")
        return round_(number, digits)

    return patch.multiple(torch.SymInt, __floordiv__=divided, __round__=rounded)
