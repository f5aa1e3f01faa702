"""How tensors lie in memory: comparing layouts, finding overlaps, and copying without losing strides or sharing."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeVar

import torch

Key = TypeVar("Key")

_WIDEST_ELEMENT = 16  # bytes


def has_strides(tensor: torch.Tensor, strides: Sequence[int]) -> bool:
    """The stride of a dimension of size 1 is never used, nor is any of an empty tensor."""
    actual = tensor.stride()
    if actual == strides or tensor.numel() == 0:
        return True
    return all(size == 1 or own == wanted for size, own, wanted in zip(tensor.shape, actual, strides))


def without_repeats(tensor: torch.Tensor) -> tuple[slice, ...]:
    """An index that keeps only the first element along each expanded dimension."""
    return tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())


def fill(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`target.copy_(source)`, also for a target that repeats its elements, given a source that repeats them alike."""
    if 0 not in target.stride():
        return target.copy_(source)
    once = without_repeats(target)
    target[once].copy_(source[once])
    return target


def copy_with_strides(tensor: torch.Tensor, strides: Sequence[int], device: torch.device | None = None) -> torch.Tensor:
    """Where `strides` give several elements one place, the copy keeps only one of them."""
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device or tensor.device)
    return fill(copy, tensor.detach())


def may_repeat_places(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements may share a place in memory, as those of an expanded tensor do."""
    reach = 1
    for stride, size in sorted(zip(strides, shape)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def shares_memory(left: Any, right: Any) -> bool:
    """Whether both are tensors over one storage."""
    strided = all(isinstance(value, torch.Tensor) and value.layout is torch.strided for value in (left, right))
    return strided and left.untyped_storage() is right.untyped_storage()


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return start, start + (last + 1) * tensor.itemsize


def find_overlap(arguments: Sequence[object], written: Sequence[int]) -> tuple[int, int] | None:
    """The positions of a written tensor and of another whose stretch of memory meets its own, if there are any."""
    tensors = ((place, value) for place, value in enumerate(arguments) if isinstance(value, torch.Tensor))
    targets = set(written)
    furthest = furthest_target = (0, 0)  # the end and position of the tensors so far that reach furthest
    for (start, end), place in sorted((byte_range(tensor), place) for place, tensor in tensors if tensor.numel()):
        if start < furthest_target[0]:
            return furthest_target[1], place
        if place in targets:
            if start < furthest[0]:
                return place, furthest[1]
            furthest_target = end, place
        furthest = max(furthest, (end, place))
    return None


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors: those that are the same view of the same memory."""
    layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), layout


def shared_stretches(tensors: Mapping[Key, torch.Tensor]) -> Iterator[dict[Key, int]]:
    """For each stretch of memory in which several of the tensors meet, the byte at which each starts.

    Ties alone make no such stretch, and a lazily negated or conjugated view is in none.
    """
    by_device: dict[torch.device, list[tuple[int, int, Key]]] = {}
    for key, tensor in tensors.items():
        if tensor.layout is torch.strided and tensor.numel() and not (tensor.is_conj() or tensor.is_neg()):
            by_device.setdefault(tensor.device, []).append((*byte_range(tensor), key))
    stretches: list[dict[Key, int]] = []
    for ranges in by_device.values():
        first = reach = 0
        for start, end, key in sorted(ranges, key=itemgetter(0)):
            if start >= reach:
                stretches.append({})
                first = start - start % _WIDEST_ELEMENT
            stretches[-1][key], reach = start - first, max(reach, end)
    return (starts for starts in stretches if len({identity_of(tensors[key]) for key in starts}) > 1)


def copy_into_one_stretch(
    tensors: Mapping[Key, torch.Tensor], starts: Mapping[Key, int], device: torch.device
) -> dict[Key, torch.Tensor]:
    """Copies of the tensors that `starts` names, which meet in memory as it says."""
    ranges = {key: byte_range(tensors[key]) for key in starts}
    length = max(starts[key] + end - start for key, (start, end) in ranges.items())
    memory = torch.empty(length + -length % _WIDEST_ELEMENT, dtype=torch.uint8, device=device)

    def copy(tensor: torch.Tensor, start: int) -> torch.Tensor:
        place = memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), start // tensor.itemsize)
        return fill(place, tensor.detach())

    return {key: copy(tensors[key], start) for key, start in starts.items()}


def move_tensors(tensors: Mapping[Key, torch.Tensor], device: torch.device) -> dict[Key, torch.Tensor]:
    """The tensors on `device`, with their strides and shared memory. Those that are there already are not copied."""
    away = {key: tensor for key, tensor in tensors.items() if tensor.device != device}
    copies: dict[Hashable, torch.Tensor] = {}
    for starts in shared_stretches(away):
        copies |= {identity_of(away[key]): copy for key, copy in copy_into_one_stretch(away, starts, device).items()}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device == device or tensor.layout is not torch.strided:
            return tensor.to(device)
        if (identity := identity_of(tensor)) not in copies:
            copies[identity] = copy_with_strides(tensor, tensor.stride(), device)
        return copies[identity]

    return {key: move(tensor) for key, tensor in tensors.items()}
