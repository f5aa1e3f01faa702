"""A compiled program, ready to call."""

import hashlib
import linecache
import operator
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch

from .. import torch_api
from ..ir.errors import LayoutError, StepwellError
from ..tensor_memory import find_overlap
from .build import Binary, build_all, check_architecture
from .faults import FaultFlags
from .launch import Launch, launcher_for
from .levels import Level
from .replay import Replayer
from .report import Kernel, Report
from .weights import Weights

Engine = Literal["gpu", "prim", "kernel"]


@dataclass
class Compiled:
    """What the compiler makes of a program."""

    host_source: str
    kernels: dict[str, Kernel]  # by the name that the host code launches them by
    final: Level
    prim: Level | None  # before kernels were outlined, unless the program came with them built
    aten: Level | None  # as imported, if the program came at that level
    binaries: dict[int, list[Binary]] = field(default_factory=dict)  # by architecture, in the order of `kernels`


@dataclass(frozen=True)
class _Placement:
    """How a program runs on one device."""

    device: torch.device
    kind: str
    is_interpreted: bool
    run: Callable[..., list[Any]]  # takes the arguments of `@main`, and then the sizes


class _Precedent(NamedTuple):
    """A call that passed every guard and needed no copy. A call with tensors like its own need not be checked."""

    length: int
    matches: Callable[..., bool]
    placement: _Placement
    sizes: tuple[int, ...]
    with_history: list[int]  # the inputs that require a gradient


def architecture_of(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return major * 10 + minor


def usable_device(device: torch.device | str) -> torch.device:
    """The device as a tensor on it would name it."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise StepwellError(f"unknown device {device!r}") from None
    if device.type != "cuda":
        return torch.device("cpu") if device.type == "cpu" else device
    if not torch.cuda.is_available() or (device.index or 0) >= torch.cuda.device_count():
        raise StepwellError(f"there is no device {device} on this machine")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _are_same_tensors(args: tuple[Any, ...], inputs: list[Any]) -> bool:
    """Whether a call's arguments are its flat inputs, and are all tensors."""
    is_flat = 0 < len(args) == len(inputs) and all(map(operator.is_, args, inputs))
    return is_flat and all(isinstance(value, torch.Tensor) for value in args)


def _load_host(source: str) -> Any:
    name = f"<stepwell host {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)  # so tracebacks show the code
    host = ModuleType("stepwell_host")
    exec(compile(source, name, "exec"), vars(host))
    return host


class Executable:
    """What `compile` and `load` give. Only calling it, `report`, `check`, `build` and `save` are public."""

    def __init__(
        self,
        compiled: Compiled,
        report: Report,
        weights: dict[str, torch.Tensor],
        *,
        owns_weights: bool = False,
        engine: Engine | Literal["auto"] = "auto",
        cuda_graphs: bool = True,
        device: torch.device | None = None,
        example_inputs: tuple[tuple[Any, ...], dict[str, Any]] | None = None,
        rebuild_outputs: Callable[[Any], Any] | None = None,
    ) -> None:
        """`device` is where the program runs if neither inputs nor weights tell."""
        self.compiled = compiled
        self.report = report
        self.host = _load_host(compiled.host_source)
        self.weights = Weights(self.host.WEIGHTS, weights, owns_weights)
        self.engine: Engine | Literal["auto"] = engine
        self.cuda_graphs = cuda_graphs
        self.example_inputs = example_inputs
        can_run_as_traced = self.host.TRACED_ON != "cuda" or torch.cuda.is_available()
        self.device = device or usable_device(self.host.TRACED_ON if can_run_as_traced else "cpu")
        self._rebuild_outputs = rebuild_outputs
        self._placements: dict[torch.device, _Placement] = {}
        self._faults: FaultFlags | None = None
        self._precedent: _Precedent | None = None
        self._apart_at: object = None
        self._has_warned = False
        self._preparing = threading.Lock()  # threads that make their first calls together must share what those set up
        # Where the best kernels depend on data that no example showed: compiles again, for a call's arguments.
        self.recompile: Callable[[list[Any], torch.device], Executable] | None = None

    def engine_for(self, device: torch.device | str) -> Engine:
        """The engine that runs a call with tensors on `device`."""
        engine = self.engine
        if engine == "auto":
            engine = "gpu" if torch.device(device).type == "cuda" else "prim"
        return "kernel" if engine == "prim" and self.compiled.prim is None else engine

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._faults is not None and self._faults.any_set():
            self.check()
        known = self._precedent
        if known is None or kwargs or len(args) != known.length or not known.matches(*args):
            return self._checked_call(args, kwargs)
        _, _, placement, sizes, with_history = known
        inputs = [*args]
        for position in with_history:
            inputs[position] = inputs[position].detach()
        if self.weights.tensors or self.host.WRITTEN:
            results = self._run(placement, inputs, sizes, are_arranged=True)
        else:
            results = placement.run(*inputs, *sizes)
        outputs = self.host.nest_outputs(placement.device, results, *sizes)
        return outputs if self._rebuild_outputs is None else self._rebuild_outputs(outputs)

    def _checked_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        device, inputs, sizes = self.host.check_inputs(args, kwargs, self.weights.device or self.device)
        if self.recompile is not None:
            return self._first_call(device, inputs, args, kwargs)
        placement = self._placements.get(device) or self._place_once(device)
        if torch.is_autocast_enabled(placement.kind):  # tracing fixed the dtypes
            with torch.autocast(placement.kind, enabled=False):
                results = self._run(placement, inputs, sizes)
        else:
            results = self._run(placement, inputs, sizes, sets_precedent=not kwargs and _are_same_tensors(args, inputs))
        outputs = self.host.nest_outputs(device, results, *sizes)
        return outputs if self._rebuild_outputs is None else self._rebuild_outputs(outputs)

    def _first_call(self, device: torch.device, inputs: list[Any], args: Any, kwargs: Any) -> Any:
        is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        with self._preparing:
            try:
                if self.recompile is not None and device.type != "meta" and not is_capturing:
                    with torch.autocast(device.type, enabled=False):
                        other = self.recompile(self.weights.on(device) + inputs, device)
                    self.compiled, self.host = other.compiled, other.host
                    vars(self.report).update(vars(other.report), timings=self.report.timings | other.report.timings)
            finally:
                self.recompile = None
        return self(*args, **kwargs)

    def _run(
        self,
        placement: _Placement,
        inputs: list[Any],
        sizes: tuple[int, ...],
        are_arranged: bool = False,
        sets_precedent: bool = False,
    ) -> list[Any]:
        host = self.host
        weights = self.weights.on(placement.device)
        given = weights + inputs
        try:
            if host.WRITTEN:
                self._check_written_are_apart(given, sizes if are_arranged else None)
            weights = self.weights.arranged(weights)
            arranged = inputs if are_arranged else host.arrange_inputs(*inputs, *sizes)
        except LayoutError as error:
            return self._run_as_imported(given, placement.device, error)
        if sets_precedent and all(
            old.numel() and old.data_ptr() == new.data_ptr() for old, new in zip(inputs, arranged)
        ):
            with_history = [position for position, tensor in enumerate(inputs) if tensor.requires_grad]
            self._precedent = _Precedent(len(inputs), torch_api.matcher_of(inputs), placement, sizes, with_history)
        results = placement.run(*weights, *arranged, *sizes)
        if host.WRITTEN:  # autograd cannot see what a kernel writes
            torch.autograd.graph.increment_version([given[position] for position in host.WRITTEN])
        return results

    def _check_written_are_apart(self, arguments: list[Any], sizes: tuple[int, ...] | None) -> None:
        """Where the `sizes` settle every layout, a call at the same addresses as the last needs no check."""
        places = None if sizes is None else (sizes, [*map(torch.Tensor.data_ptr, arguments)])
        if places is None or places != self._apart_at:
            self.check_no_overlap(arguments, self.host.WRITTEN)
            self._apart_at = places

    def check_no_overlap(self, arguments: list[Any], written: list[int]) -> None:
        if overlap := find_overlap(arguments, written):
            target, other = ([*self.weights.labels, *self.host.INPUTS][position] for position in overlap)
            raise LayoutError(f"the program changes {target}, which shares memory with {other}")

    def _run_as_imported(self, arguments: list[Any], device: torch.device, error: LayoutError) -> list[Any]:
        if self.compiled.aten is None:
            raise error
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{error}; such calls run the traced ops in eager PyTorch instead", stacklevel=5)
        detached = [value.detach() if isinstance(value, torch.Tensor) else value for value in arguments]
        return self.compiled.aten.run(detached, device)

    def _place_once(self, device: torch.device) -> _Placement:
        with self._preparing:
            return self._placements.get(device) or self._place(device)

    def _place(self, device: torch.device) -> _Placement:
        engine = self.engine_for(device)
        if device.type == "meta":
            raise StepwellError("the inputs are meta tensors, which hold no data")
        if engine != "gpu":
            level = (self.compiled.prim if engine == "prim" else None) or self.compiled.final
            count = len(self.weights.tensors) + len(self.host.INPUTS)
            placement = _Placement(device, device.type, True, lambda *values: level.run([*values[:count]], device))
        elif device.type == "cuda":
            placement = _Placement(device, device.type, False, self._main_on(device))
        else:
            raise StepwellError(f"the engine 'gpu' needs CUDA tensors, but the inputs are on {device}")
        self._placements[device] = placement
        return placement

    def _main_on(self, device: torch.device) -> Callable[..., list[Any]]:
        main = partial(self.host.main, device, self._load_kernels(device), self._faults and self._faults.flags)
        can_replay = self.cuda_graphs and hasattr(self.host, "STEPS")
        return Replayer(self.host, main, device, self.report.remarks) if can_replay else main

    def _load_kernels(self, device: torch.device) -> dict[str, Launch]:
        arch = architecture_of(device)
        if self.host.FAULTS and self._faults is None:
            self._faults = FaultFlags(self.host.FAULTS)

        def load() -> dict[str, Launch]:
            pairs = zip(self.compiled.kernels.items(), self._binaries_for(arch))
            return {name: launcher_for(kernel, binary, device.index, arch) for (name, kernel), binary in pairs}

        if arch in self.compiled.binaries:
            with suppress(StepwellError):  # built elsewhere, perhaps by a toolchain that is newer than this driver
                return load()
            self.compiled.binaries.pop(arch, None)
        return load()

    def _binaries_for(self, arch: int) -> list[Binary]:
        if arch not in self.compiled.binaries:
            start = time.perf_counter()
            self.compiled.binaries[arch] = build_all(list(self.compiled.kernels.values()), arch)
            self.report.timings[f"build sm_{arch}"] = time.perf_counter() - start
        return self.compiled.binaries[arch]

    def build(self, arch: int) -> list[Binary]:
        """Assembles the kernels for an architecture, such as 90. It needs no GPU."""
        check_architecture(arch)
        return self._binaries_for(arch)

    def has_met_fault(self) -> bool:
        """Without waiting for the GPU."""
        return self._faults is not None and self._faults.any_set()

    def check(self) -> None:
        """Waits for the GPU, and raises the error that a kernel has reported since the last check, if one has."""
        for device, placement in list(self._placements.items()):
            if not placement.is_interpreted:
                torch.cuda.synchronize(device)
        if self._faults is not None:
            self._faults.raise_and_clear()

    def save(self, path: str | PathLike[str], arch: int | None = None) -> None:
        """Writes a folder that `stepwell.load` reads, with cubins for `arch`, or else for this machine's GPU if any."""
        from .artifact import save

        if arch is not None:
            self.build(arch)
        elif torch.cuda.is_available():
            self._binaries_for(architecture_of(usable_device("cuda")))
        save(self, path)
