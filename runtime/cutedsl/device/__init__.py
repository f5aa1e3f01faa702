"""What generated CuteDSL kernels import as `sw`. It runs while a kernel is traced, never when one is launched."""

from .arithmetic import abs, libdevice, maximum, minimum, ptx, quot, rem, where, where_all
from .attention import Attend, Matrix, attention
from .layout import Layout, program_id, turns
from .memory import atomic, load, opaque, prefetch, raise_flag, shared, store, update
from .reduction import Cluster, reduce
from .templates import Hook, tensor
from .tiles import Tile, full, inline_asm, tile
from .user_asm import map_asm

__all__ = [
    "Attend",
    "Cluster",
    "Hook",
    "Layout",
    "Matrix",
    "Tile",
    "abs",
    "atomic",
    "attention",
    "full",
    "inline_asm",
    "libdevice",
    "load",
    "map_asm",
    "maximum",
    "minimum",
    "opaque",
    "prefetch",
    "program_id",
    "ptx",
    "quot",
    "raise_flag",
    "reduce",
    "rem",
    "shared",
    "store",
    "tensor",
    "tile",
    "turns",
    "update",
    "where",
    "where_all",
]
