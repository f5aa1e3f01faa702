"""The passes on attention: finding it, simplifying its modifications, scheduling it, and making it a kernel."""

from .find import FindAttention
from .schedule import ScheduleAttention
from .simplify import SimplifyAttention
from .tile import TileAttention

__all__ = ["FindAttention", "ScheduleAttention", "SimplifyAttention", "TileAttention"]
