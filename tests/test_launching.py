"""Building kernels, and launching them through a fake CUDA driver. None of it needs a GPU."""

import ctypes
import dataclasses
import threading
import time
import types
from ctypes import POINTER, c_char_p, c_int, c_int64, c_uint, c_void_p

import pytest
import stepwell
import torch
from harness import run_python
from stepwell import StepwellError, torch_api
from stepwell.runtime import allocation, build, driver, faults
from stepwell.runtime.driver import Driver
from stepwell.runtime.launch import Launcher
from stepwell.runtime.report import Kernel
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("private_cache")
CPU = torch.device("cpu")

COPY = Kernel(
    "copy",
    "triton",
    "flat",
    """import triton
import triton.language as tl


@triton.jit
def copy(source, target, count):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(target + offsets, tl.cumsum(tl.load(source + offsets), 0), offsets < count)
""",
    {"source": "*fp32", "target": "*fp32", "count": "i64"},
    {"num_warps": 8, "enable_fp_fusion": True},
)


def test_a_cache_hit_needs_no_triton_and_a_damaged_entry_is_rebuilt(tmp_path):
    first, second = build.build_all([COPY, COPY], 90)
    assert first == second and first.cubin.startswith(b"\x7fELF")
    assert (first.entry, first.parameters, first.threads) == ("copy", 5, 256) and first.shared_bytes > 0
    code = f"""import sys
from stepwell.runtime.build import Kernel, build_all
assert len(build_all([Kernel(**{dataclasses.asdict(COPY)!r})], 90)[0].cubin) == {len(first.cubin)}
assert "triton" not in sys.modules"""
    run_python(code, tmp_path)
    time.sleep(1)  # a cubin has its source's time, in seconds
    for name in ("kernel.cubin", "kernel.json"):
        (file,) = (tmp_path / "cache").rglob(name)
        file.write_bytes(file.read_bytes()[:40])
        assert build.build(COPY, 90) == first


def test_unlike_kernels_and_architectures_get_their_own_binaries():
    narrow = dataclasses.replace(COPY, options={"num_warps": 2})
    assert [binary.threads for binary in build.build_all([COPY, narrow], 80)] == [256, 64]
    assert build.build(COPY, 80).cubin != build.build(COPY, 90).cubin


def test_build_errors_are_short():
    with pytest.raises(StepwellError, match=r"kernel\.py: Triton cannot build copy for sm_90: .*power of 2"):
        build.build(dataclasses.replace(COPY, source=COPY.source.replace("0, 1024", "0, 1000")), 90)


class LaunchConfig(ctypes.Structure):
    _fields_ = [("geometry", c_uint * 7), ("stream", c_void_p), ("attributes", c_void_p), ("count", c_uint)]


class FakeCuda:
    """C functions with the prototypes of cuda.h, so that arguments go through ctypes as they do to the real driver."""

    HANDLE = 0x7F12_0000_0000  # too wide for a C int
    ERROR_TEXT = b"out of resources"

    def __init__(self):
        self.launches, self.images, self.attributes, self.status = [], [], [], 0
        self.threads = threading.local()
        handle = POINTER(c_void_p)
        functions = {
            "cuInit": (lambda flags: 0, c_uint),
            "cuGetErrorString": (lambda _, out: self.put(out, self.ERROR_TEXT), c_int, POINTER(c_char_p)),
            "cuDeviceGet": (self.put, POINTER(c_int), c_int),
            "cuDevicePrimaryCtxRetain": (lambda out, device: self.put(out, self.HANDLE + device), handle, c_int),
            "cuCtxGetCurrent": (lambda out: self.put(out, self.stack[-1]), handle),
            "cuCtxPushCurrent_v2": (lambda context: self.stack.append(context) or 0, c_void_p),
            "cuCtxPopCurrent_v2": (lambda out: self.put(out, self.stack.pop()), handle),
            "cuModuleLoadData": (self.load, handle, c_void_p),
            "cuModuleGetFunction": (lambda out, module, name: self.put(out, module), handle, c_void_p, c_char_p),
            "cuFuncSetAttribute": (lambda *call: self.attributes.append(call) or 0, c_void_p, c_int, c_int),
            "cuLaunchKernelEx": (self.launch, POINTER(LaunchConfig), c_void_p, POINTER(POINTER(c_int64)), c_void_p),
        }
        functions |= {name: (lambda: 1,) for name in driver._PARAMETER_TYPES if name not in functions}
        self.callbacks = {name: ctypes.CFUNCTYPE(c_int, *types)(body) for name, (body, *types) in functions.items()}
        untyped = {name: ctypes.cast(callback, ctypes.CFUNCTYPE(c_int)) for name, callback in self.callbacks.items()}
        self.library = types.SimpleNamespace(**untyped)

    @property
    def stack(self):
        return vars(self.threads).setdefault("stack", [None])

    def put(self, out, value):
        out[0] = value
        return 0

    def load(self, out, image):
        self.images.append((ctypes.string_at(image, 4096), self.stack[-1]))
        return self.put(out, self.HANDLE + 100 + len(self.images))

    def launch(self, pointer, function, parameters, extra):
        config, values = pointer[0], [parameters[slot][0] for slot in range(5)]
        self.launches.append((function, list(config.geometry), config.stream, values, extra, self.stack[-1]))
        assert (config.attributes, config.count) == (None, 0)
        return self.status


@pytest.fixture
def launching(monkeypatch):
    monkeypatch.setattr(torch_api, "current_stream", lambda index: 0x5500_0000_0000 + index)
    cuda, binary = FakeCuda(), build.build(COPY, 90)
    return cuda, binary, Launcher(Driver(cuda.library), COPY, binary, 1, 90)


@pytest.mark.parametrize("current", [None, FakeCuda.HANDLE, FakeCuda.HANDLE + 1])
def test_a_launch_packs_its_parameters_in_the_devices_context(launching, current):
    cuda, binary, launch = launching
    x, y, context, function = torch.ones(8), torch.ones(8), cuda.HANDLE + 1, cuda.HANDLE + 101
    cuda.stack[0] = current
    launch(2**31 - 1, [x, y], [-(2**40)])
    geometry = [2**31 - 1, 1, 1, 256, 1, 1, binary.shared_bytes]
    values = [x.data_ptr(), y.data_ptr(), -(2**40), 0, 0]
    assert cuda.launches == [(function, geometry, 0x5500_0000_0001, values, None, context)]
    assert cuda.images == [(binary.cubin[:4096], context)]
    assert cuda.attributes == [(function, 8, binary.shared_bytes)]
    assert cuda.stack == [current]


def test_grid_limits_and_driver_errors(launching):
    cuda, _, launch = launching
    buffers = [torch.ones(8), torch.ones(8)]
    launch(0, buffers, [0])
    with pytest.raises(StepwellError, match="copy needs 2147483648 blocks"):
        launch(2**31, buffers, [8])
    assert not cuda.launches
    cuda.status = 701
    with pytest.raises(StepwellError, match=r"cannot launch copy: out of resources \(CUDA error 701\)"):
        launch(1, buffers, [8])


def test_an_unaligned_pointer_gets_a_variant(launching):
    cuda, binary, launch = launching
    memory = torch.ones(16)
    for start in (1, 4, 3):
        launch(1, [memory[start:], memory], [4])
    assert [call[0] - cuda.HANDLE for call in cuda.launches] == [102, 101, 102]
    assert build.build(COPY, 90, (0,)).cubin != binary.cubin


def test_threads_do_not_share_parameters(launching):
    cuda, _, launch = launching
    buffers = [torch.ones(8), torch.ones(8)]

    def work(number):
        for _ in range(300):
            launch(number, buffers, [number])

    threads = [threading.Thread(target=work, args=(number,)) for number in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(cuda.launches) == 1200
    assert all(geometry[0] == values[2] for _, geometry, _, values, _, _ in cuda.launches)


def test_a_fault_is_raised_once_by_the_next_call(monkeypatch):
    monkeypatch.setattr(faults, "pinned_words", lambda *shape: torch.zeros(shape, dtype=torch.int32))
    compiled = stepwell.compile(lambda x: -x, (torch.ones(2),))
    flags = compiled._faults = faults.FaultFlags([("first", None), ("bad index", "model.py:3")])
    assert [flag.data_ptr() % 16 for flag in flags.flags] == [0, 0]
    flags.flags[1][0] = 1
    with pytest.raises(StepwellError, match=r"model\.py:3: bad index"):
        compiled(torch.ones(2))
    assert_close(compiled(torch.ones(2)), -torch.ones(2))


def test_no_workspace_is_handed_out_twice():
    taken = [allocation._next_of_batch(32, CPU, stream) for stream in (0, 1) * 40]
    assert len({workspace.data_ptr() for workspace in taken}) == 80 and not torch.stack(taken).any()
    storages = [{workspace.untyped_storage().data_ptr() for workspace in taken[stream::2]} for stream in (0, 1)]
    assert len(storages[0]) == 2 and not storages[0] & storages[1]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_program_runs_on_a_device_that_is_not_the_current_one():
    def program(x):
        return x.cumsum(0), x.view(-1, 100).amax(1)

    x = torch.randint(9, (100_000,))
    compiled = stepwell.compile(program, (x.to("cuda:1"),))
    for device in ["cuda:1"] * 4 + ["cuda:0"] * 4:
        torch.testing.assert_close(compiled(x.to(device)), program(x.to(device)))
        assert torch.cuda.current_device() == 0
