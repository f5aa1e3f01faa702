"""What generated CuteDSL kernels import as `sw`. All of it runs while a kernel is traced, and none when it is launched."""

from .arithmetic import abs, libdevice, maximum, minimum, ptx, quot, rem, where
from .layout import Layout, program_id, turns
from .memory import atomic, load, prefetch, raise_flag, shared, store, update
from .reduction import Cluster, reduce
from .tiles import Tile, full, inline_asm, tile
from .user_asm import map_asm

__all__ = [
    "Cluster",
    "Layout",
    "Tile",
    "abs",
    "atomic",
    "full",
    "inline_asm",
    "libdevice",
    "load",
    "map_asm",
    "maximum",
    "minimum",
    "prefetch",
    "program_id",
    "ptx",
    "quot",
    "raise_flag",
    "reduce",
    "rem",
    "shared",
    "store",
    "tile",
    "turns",
    "update",
    "where",
]
