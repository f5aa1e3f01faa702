"""Deciding when a call is recorded as a CUDA graph, and whether a recording still stands for a call."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import torch_api
from ..ir.errors import StepwellError
from ..ir.remarks import Remark
from . import capture
from .recording import Recording, extent, made_bytes

# A step is the host's work for one launch. A replay costs a few, and each of its copies one more.
_STEPS_OF_A_REPLAY = 3
_COPIED_BYTES_A_STEP = 256 << 10  # which take the GPU less time than the gap between two launches
_MOST_RECORDINGS, _MOST_KINDS = 32, 1024  # that a program keeps
_CALLS_A_RECORDING = 32  # that earn another, once the first are spent; to record takes as long as a few calls


@dataclass
class _Kind:
    """What is known of the calls that have one stream, one set of sizes, and one set of PyTorch's settings."""

    result_bytes: list[int]
    recording: Recording | None = None
    addresses: list[int] | None = None  # that the recording reads from; 0 for an argument that is copied
    copied: Sequence[int] = ()
    is_hopeless: bool = False
    last_call: int = 0


class Replayer:
    """Stands in for `main`. A kind of call runs as it is at first, and is recorded when it comes again.

    How the graph gets at an argument depends on how often its address has changed:

    - never: it is read there, so its changes are seen, as a weight's must be;
    - once: likewise, after a plain call has shown that it stays at the new address;
    - more often: it is copied in, or if the copies would cost too much, it is treated as after one move.

    A `fixed` argument is changed or aliased by the program, and each of its addresses is another kind of call.
    """

    def __init__(self, host: Any, main: Callable[..., list[Any]], device: torch.device, remarks: list[Remark]) -> None:
        self._host, self._main, self._device, self._remarks = host, main, device, remarks
        self._index = device.index
        self._fixed = host.FIXED
        self._numbers = host.NUMBERS
        self._kinds: dict[Hashable, _Kind] = {}
        self._last_addresses: list[int] | None = None
        self._moves: Counter[int] = Counter()
        self._calls = self._recordings = 0

    def __call__(self, *arguments: Any) -> list[Any]:
        """Takes the arguments of `@main`, and then the sizes."""
        if torch_api.current_device() != self._index or torch_api.is_capturing():
            return self._main(*arguments)
        numbers, stream = self._numbers, torch_api.current_stream(self._index)
        key = (
            stream,
            torch_api.library_settings() if self._host.CALLS else (),
            *[arguments[position] for position in numbers],
            *[arguments[position].data_ptr() for position in self._fixed],
        )
        kind = self._kinds.get(key)
        self._calls += 1
        if kind is not None and kind.is_hopeless:
            return self._main(*arguments)
        if numbers:
            addresses = [value.data_ptr() if isinstance(value, Tensor) else 0 for value in arguments]
        else:
            addresses = list(map(Tensor.data_ptr, arguments))
        if kind is not None and (recording := kind.recording) is not None:
            baked = addresses.copy()
            for position in kind.copied:
                baked[position] = 0
            if baked == kind.addresses:
                kind.last_call = self._calls
                return recording.replay(arguments)
        # A capture fails when another thread waits for the whole device, as the workers of a server may.
        if threading.current_thread() is not threading.main_thread():
            return self._main(*arguments)
        return self._learn(key, stream, arguments, addresses)

    def _learn(self, key: Hashable, stream: int, arguments: Sequence[Any], addresses: list[int]) -> list[Any]:
        pairs = enumerate(zip(self._last_addresses or addresses, addresses))
        moved = [position for position, (old, new) in pairs if old != new and position not in self._fixed]
        self._moves.update(moved)
        self._last_addresses = addresses
        if (kind := self._kinds.get(key)) is None:
            results = self._main(*arguments)  # which also loads kernels and lets libraries make their plans
            if len(self._kinds) == _MOST_KINDS:
                self._kinds = {key: kind for key, kind in self._kinds.items() if kind.recording}
            self._kinds[key] = _Kind(made_bytes(results, arguments))
            return results
        copied = [position for position, count in self._moves.items() if count > 1]
        if not self._is_worth(_bytes_copied(kind, arguments, copied)):
            self._note("calls are not recorded where copying their inputs and results would cost more")
            copied, kind.is_hopeless = [], not self._is_worth(kind.result_bytes)
        if kind.is_hopeless or not set(moved) <= set(copied):
            return self._main(*arguments)
        if self._recordings >= _MOST_RECORDINGS + self._calls // _CALLS_A_RECORDING:
            self._note(f"after {_MOST_RECORDINGS} recordings, only one call in {_CALLS_A_RECORDING} is recorded")
            return self._main(*arguments)
        self._forget_the_oldest(but=key)
        recording = self._record(capture.lane_of(self._device, stream), arguments, copied, kind)
        baked = [0 if position in copied else address for position, address in enumerate(addresses)]
        # Replaced whole, since other threads may be reading it.
        self._kinds[key] = _Kind(kind.result_bytes, recording, baked, copied, recording is None, self._calls)
        return self._main(*arguments) if recording is None else recording.replay(arguments)

    def _is_worth(self, copies: list[int]) -> bool:
        steps = self._host.STEPS
        return len(copies) + _STEPS_OF_A_REPLAY <= steps and sum(copies) <= steps * _COPIED_BYTES_A_STEP

    def _forget_the_oldest(self, but: Hashable) -> None:
        recorded = [key for key, kind in self._kinds.items() if kind.recording and key != but]
        if len(recorded) >= _MOST_RECORDINGS:
            del self._kinds[min(recorded, key=lambda key: self._kinds[key].last_call)]

    def _record(self, lane: capture.Lane, arguments: Sequence[Any], copied: list[int], kind: _Kind) -> Recording | None:
        host = self._host
        peak = host.peak_bytes(*(arguments[position] for position in self._numbers))
        peak += sum(_bytes_copied(kind, arguments, copied))
        if not lane.has_room_for(peak):
            return self._note("calls are not recorded where their graph would hold too much memory")
        self._recordings += 1
        try:
            recording = Recording(lane, self._device, self._main, arguments, copied, self._fixed, host.CALLS == "blas")
        except (RuntimeError, StepwellError) as error:  # nothing has run, so the call can still be made
            return self._note(f"a call could not be recorded: {str(error).partition(chr(10))[0]}")
        self._note("calls that repeat are replayed as a CUDA graph")
        return recording

    def _note(self, message: str) -> None:
        if (remark := Remark("cuda-graphs", message)) not in self._remarks:
            self._remarks.append(remark)


def _bytes_copied(kind: _Kind, arguments: Sequence[Any], copied: list[int]) -> list[int]:
    return [*kind.result_bytes, *(extent(arguments[position]) for position in copied)]
