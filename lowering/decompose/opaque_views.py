"""Views that are no window on their parent's elements, such as `view_as_real`. PyTorch takes them."""

from collections.abc import Callable

from xdsl.ir import SSAValue

from ...ir.types import TensorType
from .aliases import Alias, Storage
from .tensors import Tensor


class OpaqueView(Storage):
    """It is taken again after its parent changes, and a write to it gives its parent a new value."""

    def __init__(
        self,
        parent: Alias,
        layout: TensorType,
        value: SSAValue | None,
        take: Callable[[SSAValue | None], SSAValue],  # of the given tensor, or else of the parent as it is now
        write_through: Callable[[SSAValue], SSAValue],
        shares_memory: bool,
    ) -> None:
        super().__init__(parent.graph, layout, parent.storage.value(), is_stored=True)
        self.parent, self.take, self._write_through = parent, take, write_through
        self.shares_memory = shares_memory
        self._stored, self._seen = value, self.version

    @property
    def root(self) -> Storage:
        return self.parent.storage.root

    @property
    def version(self) -> int:
        return self.root.version

    def value(self) -> SSAValue:
        return self.stored()

    def stored(self) -> SSAValue:
        if self._stored is None or self._seen != self.version:
            self._stored, self._seen = self.take(None), self.version
        return self._stored

    def assign(self, value: SSAValue, is_stored: bool = False) -> None:
        value = value if is_stored else Storage(self.graph, self.layout, value, is_stored=False).stored()
        self.parent.write(self._write_through(value), is_stored=True)


class BitCastView(OpaqueView):
    """`view(dtype)` between types of one width, which kernels can read and write through."""

    def value(self) -> SSAValue:
        return self.parent.read().bitcast(self.layout.dtype).value

    def assign(self, value: SSAValue, is_stored: bool = False) -> None:
        self.parent.write(Tensor(self.graph, value).bitcast(self.parent.type.dtype).value)
