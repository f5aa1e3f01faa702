"""Matrix products: whether cuBLAS or a kernel of our own runs each, and what that kernel takes in."""

from .choose import ChooseMatmul

__all__ = ["ChooseMatmul"]
