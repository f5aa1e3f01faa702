"""A kernel's memory: checked accesses, and the slots through which blocks pass values to each other."""

from collections.abc import Callable, Generator, Sequence
from enum import Enum, auto

import torch
from torch import Tensor

from ...ir.errors import StepwellError
from .memory import flat_memory, poison


class Turn(Enum):
    """Why a block lets the others run."""

    PROGRESSED = auto()
    WAITING = auto()


_FLAG = 1 << 32
_PAYLOAD = _FLAG - 1
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes


def _active(tile: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
    """The elements of `tile` in the lanes that take part in an access, in one dimension."""
    tile = tile.expand(offset.shape)
    return tile.reshape(-1) if mask is None else tile.masked_select(mask)


def _spread(values: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
    """The inverse of `_active`, with poison in the other lanes."""
    if mask is None or len(values) == offset.numel():
        return values.view(offset.shape)
    return poison(offset.shape, values.dtype).masked_scatter_(mask, values)


def _turns(places: Tensor) -> Tensor:
    """For each lane, how many lanes before it have the same place."""
    ordered, lanes = places.sort(stable=True)
    return torch.empty_like(lanes).scatter_(0, lanes, torch.arange(len(lanes)) - torch.searchsorted(ordered, ordered))


def check_vectors(offset: Tensor, mask: Tensor | None, width: int, axis: int) -> None:
    """Holds an access to what its `width` promises, since a GPU would look only at the first lane of each vector."""
    if offset.dim() <= axis or offset.shape[axis] % width:
        raise StepwellError(f"an access has too few lanes for its width of {width}")
    active = torch.ones_like(offset, dtype=torch.bool) if mask is None else mask.expand(offset.shape)
    offset, active = (tile.movedim(axis, -1).reshape(-1, width) for tile in (offset, active))
    is_vector = (offset == offset[:, :1] // width * width + torch.arange(width)).all(1)
    if (active.any(1) & ~(active.all(1) & is_vector)).any():
        raise StepwellError(f"the lanes of an access do not form aligned vectors of its width of {width}")


def _to_words(value: Tensor) -> list[Tensor]:
    bits = value.view(_INTEGERS[value.element_size()]).long()
    return [half & _PAYLOAD | _FLAG for half in ([bits, bits >> 32] if value.element_size() == 8 else [bits])]


def _from_words(words: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    bits = words[0] & _PAYLOAD | words[1] << 32 if dtype.itemsize == 8 else words[0]
    return bits.to(_INTEGERS[dtype.itemsize]).view(dtype)


class Buffer:
    """The memory from a tensor's first element to its last."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name = name
        self.home = flat_memory(tensor)
        self.elements = self.home.cpu()
        self.is_written = False

    def write_back(self) -> None:
        if self.is_written and not self.home.is_cpu:
            self.home.copy_(self.elements)

    def _places(self, offset: Tensor, mask: Tensor | None, access: str) -> Tensor:
        places = _active(offset, offset, mask).long()
        for extreme in map(int, places.aminmax() if len(places) else ()):
            if not 0 <= extreme < len(self.elements):
                size = len(self.elements)
                raise StepwellError(f"{access} at offset {extreme} is outside {self.name}, which has {size} elements")
        return places

    def load(self, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return _spread(self.elements[self._places(offset, mask, "a load")], offset, mask)

    def store(self, offset: Tensor, value: Tensor, mask: Tensor | None = None) -> None:
        self.elements[self._places(offset, mask, "a store")] = _active(value, offset, mask)
        self.is_written = True

    def atomic(
        self, offset: Tensor, value: Tensor, mask: Tensor | None = None, *, combine: Callable[[Tensor, Tensor], Tensor]
    ) -> Generator[Turn, None, Tensor]:
        places, operands = self._places(offset, mask, "an atomic"), _active(value, offset, mask)
        yield Turn.PROGRESSED
        before, turns = self.elements[places], _turns(places)
        for turn in range(int(turns.max()) + 1 if len(turns) else 0):
            lanes = turns == turn
            before[lanes] = self.elements[places[lanes]]
            self.elements[places[lanes]] = combine(before[lanes], operands[lanes])
        self.is_written = True
        yield Turn.PROGRESSED
        return _spread(before, offset, mask)

    def publish(self, offset: Tensor, *values: Tensor) -> Generator[Turn, None, None]:
        """Other blocks may run between the words of a slot, which is why each word has its own flag."""
        for number, word in enumerate(word for value in values for word in _to_words(value)):
            if self.load(offset + number).any():
                raise StepwellError(f"a slot of {self.name} is published twice, or was not zeroed")
            self.store(offset + number, word)
            yield Turn.PROGRESSED

    def look_back(
        self, offset: Tensor, mask: Tensor, dtypes: Sequence[torch.dtype]
    ) -> Generator[Turn, None, list[Tensor]]:
        yield Turn.PROGRESSED
        values, start = [], offset
        for dtype in dtypes:
            words = []
            for _ in range(2 if dtype.itemsize == 8 else 1):
                places = self._places(start, mask, "a look-back")
                while not (self.elements[places] & _FLAG).all():
                    yield Turn.WAITING
                words.append(self.elements[places])
                start = start + 1
            values.append(_spread(_from_words(words, dtype), offset, mask))
        return values
