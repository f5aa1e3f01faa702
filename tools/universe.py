"""Gives `xdsl-opt` our dialects and passes, through the `xdsl.universe` entry point."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from xdsl.universe import XDSL_UNIVERSE, Universe

from ..dialects.text import DIALECTS
from ..lowering.pipeline import PASSES

T = TypeVar("T")


def _offer(ours: Mapping[str, T], taken: Mapping[str, object]) -> dict[str, Callable[[], T]]:
    """A name defined twice stops `xdsl-opt` from starting at all, so one that xDSL also has gets a prefix."""
    return {f"stepwell-{name}" if name in taken else name: (lambda item=item: item) for name, item in ours.items()}


UNIVERSE = Universe(
    all_dialects=_offer({dialect.name: dialect for dialect in DIALECTS}, XDSL_UNIVERSE.all_dialects),
    all_passes=_offer(PASSES, XDSL_UNIVERSE.all_passes),
)
