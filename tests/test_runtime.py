"""The driver, generated host code, the build cache, launching and artifacts. None of it needs a GPU."""

import ctypes
import dataclasses
import json
import subprocess
import sys
import threading
import types
import warnings
from ctypes import POINTER, c_char_p, c_int, c_int64, c_uint, c_void_p

import pytest
import stepwell
import torch
from stepwell import StepwellError, torch_api
from stepwell.dialects import host
from stepwell.dialects.program import kernels_of, launches_of
from stepwell.dialects.text import new_module, parse_module, print_module
from stepwell.ir.dtypes import DType
from stepwell.ir.errors import LayoutError
from stepwell.ir.types import dtype_of, tensor_type
from stepwell.runtime import allocation, build, faults
from stepwell.runtime.artifact import is_artifact
from stepwell.runtime.driver import Driver
from stepwell.runtime.interpreter import interpret
from stepwell.runtime.launch import Launcher
from stepwell.runtime.report import Kernel
from stepwell.tensor_files import load_tensors, save_tensors
from torch.export import Dim
from torch.testing import assert_close
from xdsl.dialects import func
from xdsl.ir import Block, Region

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path / "cache"))


def run_python(code, folder):
    result = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def scaled_scan(x, y):
    return (x * y).cumsum(-1)


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.arange(4.0))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total.add_(x)
        return {"sums": (self.total * self.scale).cumsum(0), "count": 4}


# Guards


@pytest.fixture(scope="module")
def guarded():
    def program(x, extra, factor, *, bias):
        return x * extra["pair"][0] * factor + extra["pair"][1].sum() + bias

    rows = Dim("rows", min=2, max=64)
    args = torch.ones(4, 3), {"pair": [torch.ones(4, 3), torch.ones(8)]}, 2
    module = type("Program", (torch.nn.Module,), {"forward": staticmethod(program)})()
    shapes = {"x": {0: rows}, "extra": {"pair": [{0: rows}, {0: 2 * rows}]}, "factor": None, "bias": None}
    exported = torch.export.export(module, args, {"bias": torch.ones(3)}, dynamic_shapes=shapes)
    return program, stepwell.compile(exported)


def guarded_call(rows=5, **changes):
    parts = {"x": torch.randn(rows, 3), "first": torch.randn(rows, 3), "second": torch.randn(2 * rows)}
    parts |= {"factor": 2, "kwargs": {"bias": torch.randn(3)}} | changes
    extra = parts.get("extra", {"pair": [parts["first"], parts["second"]]})
    return (parts["x"], extra, parts["factor"]), parts["kwargs"]


def test_inputs_that_fit_pass(guarded):
    program, compiled = guarded
    args, kwargs = guarded_call(rows=7)
    assert_close(compiled(*args, **kwargs), program(*args, **kwargs))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": 3}, r"input 0 \(x\): expected a tensor, got int"),
        ({"x": torch.ones(5, 3).half()}, "expected dtype torch.float32, got torch.float16"),
        ({"x": torch.ones(5)}, r"expected a shape of 2 dimensions, got \[5\]"),
        ({"x": torch.ones(5, 4)}, r"expected shape \[s\d+, 3\] = \[5, 3\], got \[5, 4\]"),
        ({"x": torch.ones(5, 3).to_sparse()}, "expected a dense tensor"),
        ({"x": torch.ones(5, 3, device="meta")}, "is on cpu, but input 0 .* is on meta"),
        ({"rows": 65}, r"dimension 0 of input 0 \(x\) must be at most 64, but is 65"),
        ({"first": torch.ones(6, 3)}, r"input 1\['pair'\]\[0\]: expected shape .* got \[6, 3\]"),
        ({"second": torch.ones(11)}, r"\[10\], got \[11\]"),
        ({"extra": {"other": 1}}, r"expected the keys \['pair'\], got \['other'\]"),
        ({"extra": {"pair": [1]}}, "expected 2 items, got 1"),
        ({"extra": None}, "expected a dict .* got None"),
        ({"factor": 3}, "traced for the constant 2, got 3"),
        ({"factor": 2.0}, "traced for the constant 2, got 2.0"),
        ({"kwargs": {}}, r"expected the named inputs \['bias'\], got \[\]"),
    ],
)
def test_inputs_that_do_not_fit_are_named(guarded, changes, message):
    args, kwargs = guarded_call(**changes)
    with pytest.raises(StepwellError, match=message):
        guarded[1](*args, **kwargs)


def test_a_wrong_count_of_inputs_is_named(guarded):
    with pytest.raises(StepwellError, match="expected 3 positional inputs, and bias by name; got 1"):
        guarded[1](torch.ones(5, 3))


def test_a_size_is_solved_for_and_checked_for_divisibility():
    compiled = stepwell.compile(
        parse_module("""
        host.symbol(s0, multiple_of=4, hint=8)
        host.signature(inputs=((#0,), {}), outputs=(#0, s0 * s0, "text", none))
        func.func @main(%x: !prim.tensor<[2 * s0 + 1], f32>) -> !prim.tensor<[2 * s0 + 1], f32> {
          func.return %x : !prim.tensor<[2 * s0 + 1], f32>
        }""")
    )
    assert compiled(torch.ones(17))[1:] == (64, "text", None)
    with pytest.raises(StepwellError, match="must be a multiple of 4, but is 6"):
        compiled(torch.ones(13))
    with pytest.raises(StepwellError, match=r"= \[17\], got \[18\]"):
        compiled(torch.ones(18))


def test_a_dataclass_is_unpacked_and_rebuilt():
    @dataclasses.dataclass
    class Pair:
        left: torch.Tensor
        right: torch.Tensor

    torch.export.register_dataclass(Pair, serialized_type_name="test_runtime.Pair")
    pair = Pair(torch.randn(3), torch.randn(3))
    result = stepwell.compile(lambda pair: Pair(pair.right + 1, pair.left * 2), (pair,))(pair)
    assert_close((result.left, result.right), (pair.right + 1, pair.left * 2))


def test_names_and_strings_of_a_program_stay_data():
    text = "\"'\n{x}\\ #"
    escaped = "".join(f"\\{ord(letter):02X}" for letter in text)
    names = ("torch", "device", "lambda", "s0", "arranged", "min")
    tensor = "!prim.tensor<[s0], f32>"
    module = parse_module(f"""
        host.symbol(s0, hint=8)
        host.signature(inputs=((#0, #1, #2, #3, #4), {{"{escaped}": #5}}), outputs={{"{escaped}": #0}})
        func.func @main({", ".join(f"%{name}: {tensor}" for name in names)}) -> {tensor} {{
          host.guard(lt(min(s0, 9), 4), message="{escaped}") loc("{escaped}":1:1)
          func.return %s0 : {tensor}
        }}""")
    compiled = stepwell.compile(module)
    inputs = list(torch.randn(6, 3))
    assert_close(compiled(*inputs[:5], **{text: inputs[5]})[text], inputs[3])
    with pytest.raises(StepwellError) as error:
        compiled.host.main(CPU, {}, [], *torch.randn(6, 4), 4)
    assert str(error.value) == f"{text}:1: {text}"


# Layouts and weights


@pytest.mark.parametrize("engine", ["prim", "kernel"])
def test_other_strides_are_copied_and_results_have_no_history(engine):
    compiled = stepwell.compile(scaled_scan, (torch.ones(3, 5), torch.ones(3, 5)), engine=engine)
    x, y = torch.randn(5, 3, requires_grad=True).t(), torch.randn(5).expand(3, 5)
    result = compiled(x, y)
    assert_close(result, scaled_scan(x, y))
    assert not result.requires_grad


def add_twice(x, y):
    x.add_(1)
    return x + y


def test_overlapping_or_strided_mutated_inputs_run_eagerly_with_one_warning():
    compiled = stepwell.compile(add_twice, (torch.ones(4), torch.ones(4)))
    memory, expected = torch.arange(8.0), torch.arange(8.0)
    with pytest.warns(UserWarning, match="shares memory with input 1"):
        assert_close(compiled(memory[:4], memory[2:6]), add_twice(expected[:4], expected[2:6]))
    with warnings.catch_warnings(action="error"):
        assert_close(compiled(memory[::2], torch.ones(4)), add_twice(expected[::2], torch.ones(4)))
    assert_close(memory, expected)


def test_lowered_text_has_no_eager_program_to_fall_back_on():
    module = stepwell.run_passes(stepwell.import_program(add_twice, (torch.ones(4), torch.ones(4))), "decompose")
    compiled, memory = stepwell.compile(module), torch.zeros(8)
    with pytest.raises(LayoutError, match=r"strides \[1\], got \[2\]"):
        compiled(memory[::2], torch.ones(4))
    assert_close(compiled(memory[:4], memory[4:]), torch.ones(4))


def test_weights_are_live():
    model, x = Counter(), torch.ones(4)
    compiled = stepwell.compile(model, (x,))
    compiled(x)
    assert_close(model.total, x)
    model.scale.data = torch.ones(8)[::2]
    assert_close(compiled(x), {"sums": torch.tensor([2.0, 4, 6, 8]), "count": 4})
    model.scale.data = model.scale.data.half()
    with pytest.raises(StepwellError, match=r"weight 'scale': expected dtype torch\.float32"):
        compiled(x)


def test_the_callers_autocast_does_not_reach_the_program():
    x = torch.randn(8, 8)
    compiled = stepwell.compile(lambda x: x @ x, (x,))
    with torch.autocast("cpu", torch.bfloat16):
        result = compiled(x)
    assert_close(result, x @ x)


# Options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cuda"}, "unknown backend 'cuda'"),
        ({"engine": "fast"}, "unknown engine"),
        ({"numerics": None}, "unknown numerics"),
        ({"pipeline": "fuze"}, "did you mean 'fuse'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(StepwellError, match=message):
        stepwell.compile(torch.neg, (torch.ones(2),), **options)


def test_fallbacks_are_reported_or_refused():
    def program(x):
        return torch.linalg.matrix_exp(x @ x) + 1

    assert stepwell.compile(program, (torch.eye(3),)).report.fallbacks == ["aten.linalg_matrix_exp.default"]
    with pytest.raises(StepwellError, match=r"test_runtime\.py:\d+: aten\.linalg_matrix_exp\.default has no lowering"):
        stepwell.compile(program, (torch.eye(3),), strict=True)


def test_engine_for_names_the_level_that_runs():
    inputs = torch.randn(2, 9), torch.randn(2, 9)
    compiled = stepwell.compile(scaled_scan, inputs, backend="cutedsl")
    assert (compiled.engine_for("cpu"), compiled.engine_for("cuda")) == ("prim", "gpu")
    assert "CuteDSL" in str(compiled.report.remarks)
    continued = stepwell.compile(parse_module(compiled.compiled.final.text))
    assert continued.engine_for("cpu") == "kernel"
    assert continued.report.kernels == compiled.report.kernels
    assert_close(continued(*inputs), scaled_scan(*inputs))
    with pytest.raises(StepwellError, match="needs CUDA tensors"):
        stepwell.compile(scaled_scan, inputs, engine="gpu")(*inputs)


def test_compiling_leaves_the_callers_module_alone():
    module = stepwell.import_program(scaled_scan, (torch.ones(3), torch.ones(3)))
    before = print_module(module)
    assert len(stepwell.compile(module, pipeline="decompose").report.kernels) == 1
    assert print_module(module) == before


# The generated `main`, with the interpreter in place of each launch


def interpreted_launcher(kernel, launch):
    def run(blocks, buffers, sizes=()):
        flat = [b.as_strided([b.untyped_storage().nbytes() // b.itemsize - b.storage_offset()], [1]) for b in buffers]
        block = Block(arg_types=[tensor_type(b.shape, dtype_of(value)) for b, value in zip(flat, launch.buffers)])
        settings = {"kernel": launch.kernel, "outputs": launch.outputs, "sizes": list(sizes), "grid": blocks}
        block.add_ops([host.LaunchOp.make(block.args, **settings), func.ReturnOp()])
        interpret(new_module([kernel.clone(), func.FuncOp("main", (block.arg_types, []), Region(block))]), flat, CPU)

    return run


def run_main(compiled, *args):
    module, code = compiled.compiled.final.module, compiled.host
    kernels = {
        name: interpreted_launcher(kernels_of(module)[name], ops[0]) for name, ops in launches_of(module).items()
    }
    flags = [torch.zeros(1, dtype=torch.int32) for _ in code.FAULTS]
    device, inputs, sizes = code.check_inputs(args, {}, CPU)
    arguments = compiled.weights.on(device) + code.arrange_inputs(*inputs, *sizes)
    return code.nest_outputs(device, code.main(device, kernels, flags, *arguments, *sizes), *sizes)


def data_dependent(x):
    kept = x[x > 0]
    return (kept * 2).cumsum(0), kept.shape[0] + 1


def branches(x):
    return torch.cond(x.sum() > 0, lambda x: x.cumsum(1) + 1, lambda x: x * 2, (x,))


def updates_without_lowering(x):
    y = x * 2
    y.diagonal().erfinv_()
    x.renorm_(2, 0, 0.5)
    return y


@pytest.mark.parametrize(
    "program",
    [
        lambda x: (x.t()[1:], (x @ x.t()).relu().cumsum(0), x.new_ones(2, device="cpu")),
        lambda x: x[1:, ::2].mul_(2).sum(),
        lambda x: torch.fft.rfft(x).mul(2j).abs() + x.shape[0],
        data_dependent,
        branches,
        updates_without_lowering,
    ],
)
def test_main_matches_eager(program):
    compiled = stepwell.compile(program, (torch.randn(5, 6),), dynamic_shapes=({0: Dim.AUTO},))
    x = torch.rand(7, 6, generator=torch.Generator().manual_seed(0)) * 0.6 - 0.2
    expected_x = x.clone()
    assert_close(run_main(compiled, x), program(expected_x), check_stride=True)
    assert_close(x, expected_x)


def test_main_writes_to_an_expanded_input():
    memory = torch.arange(4.0)
    compiled = stepwell.compile(lambda x: x[0].add_(1).sum(), (torch.zeros(4).expand(3, 4),))
    assert run_main(compiled, memory.expand(3, 4)) == 10
    assert memory.tolist() == [1, 2, 3, 4]


@torch.library.custom_op("runtime_tests::mistraced", mutates_args=[])
def mistraced(x: torch.Tensor) -> torch.Tensor:
    return x / 2


mistraced.register_fake(lambda x: torch.empty_like(x))


def test_a_result_of_another_dtype_than_was_traced_is_refused():
    x = torch.arange(4)
    compiled = stepwell.compile(lambda x: mistraced(x) + 1, (x,))
    for run in (compiled, lambda x: run_main(compiled, x)):
        with pytest.raises(StepwellError, match=r"test_runtime.py:\d+: .*int64, but PyTorch gave one of torch.float32"):
            run(x)


def test_a_result_under_autocast_keeps_its_traced_dtype_on_any_device():
    def program(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x

    x = torch.eye(2)
    module = stepwell.import_program(program, (x,))
    (autocast,) = (op for op in module.walk() if getattr(op, "is_autocast", False))
    autocast.args = [autocast.args[0], DType.f16, *autocast.args[2:]]  # as if this device chose otherwise
    compiled = stepwell.compile(module)
    assert_close([compiled(x), run_main(compiled, x)], [x.bfloat16()] * 2)


def test_an_output_may_be_a_size_that_no_tensor_has():
    compiled, x = (
        stepwell.compile(lambda x: (-x, x.nonzero().shape[0] * 2), (torch.ones(3),)),
        torch.tensor([1.0, 0, 2]),
    )
    assert compiled(x)[1] == run_main(compiled, x)[1] == 4


# Building and launching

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
    for name in ("kernel.cubin", "kernel.json"):
        (file,) = (tmp_path / "cache").rglob(name)
        file.write_bytes(file.read_bytes()[:40])
        assert build.build(COPY, 90) == first


def test_unlike_kernels_and_architectures_get_their_own_binaries():
    narrow = dataclasses.replace(COPY, options={"num_warps": 2})
    assert [binary.threads for binary in build.build_all([COPY, narrow], 80)] == [256, 64]
    assert build.build(COPY, 80).cubin != build.build(COPY, 90).cubin


def test_build_errors_are_short(tmp_path, monkeypatch):
    with pytest.raises(StepwellError, match=r"kernel\.py: Triton cannot build copy for sm_90: .*power of 2"):
        build.build(dataclasses.replace(COPY, source=COPY.source.replace("0, 1024", "0, 1000")), 90)
    (tmp_path / "file").touch()
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(StepwellError, match="set STEPWELL_CACHE_DIR"):
        build.build(COPY, 90)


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
            "cuLaunchKernel": (self.launch, c_void_p, *[c_uint] * 7, c_void_p, POINTER(POINTER(c_int64)), c_void_p),
        }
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

    def launch(self, function, *rest):
        *geometry, stream, parameters, extra = rest
        values = [parameters[slot][0] for slot in range(5)]
        self.launches.append((function, geometry, stream, values, extra, self.stack[-1]))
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


# Files


def test_tensor_files_keep_strides_ties_and_rare_dtypes(tmp_path):
    base = torch.randn(4, 6)
    tensors = {"base": base, "tied": base, "turned": base.t(), "sliced": base[1:, ::2], "wide": base[0].expand(3, 6)}
    tensors |= {"complex": torch.randn(3, dtype=torch.complex128).conj(), "scalar": base[0, 0], "empty": base[:0]}
    save_tensors(tensors, tmp_path / "file")
    loaded = load_tensors(tmp_path / "file")
    assert_close(loaded, tensors, rtol=0, atol=0, check_stride=True)
    assert loaded["tied"] is loaded["base"]
    (tmp_path / "file").write_bytes((tmp_path / "file").read_bytes()[:-3])
    with pytest.raises(StepwellError, match="not a readable safetensors file"):
        load_tensors(tmp_path / "file")


@pytest.fixture
def artifact(tmp_path):
    stepwell.compile(Counter(), (torch.ones(4),)).save(tmp_path / "saved", arch=90)
    return tmp_path / "saved"


def test_an_artifact_runs_and_keeps_its_state(artifact):
    loaded, model = stepwell.load(artifact), Counter()
    assert loaded.engine_for("cpu") == "kernel"
    args, _ = loaded.example_inputs
    for _ in range(2):
        assert_close(loaded(*args), model(*args))
    loaded.save(artifact, arch=80)
    again = stepwell.load(artifact)
    assert_close(again(*args), model(*args))
    assert sorted(again.compiled.binaries) == [80, 90]
    assert sorted(path.name for path in artifact.parent.iterdir()) == ["cache", "saved"]
    with pytest.raises(StepwellError, match="unknown GPU architecture 91"):
        again.build(91)


def test_loading_imports_no_compiler(artifact):
    code = """import sys, stepwell
assert stepwell.load("saved").build(90)
assert not {"xdsl", "triton", "stepwell.lowering", "stepwell.dialects"} & set(sys.modules)"""
    run_python(code, artifact.parent)


def test_damage_to_any_file_is_named(artifact):
    for file in [path for path in artifact.rglob("*") if path.is_file()]:
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 2])
        assert is_artifact(artifact)
        with pytest.raises(StepwellError, match=f"damaged: .*{file.name}"):
            stepwell.load(artifact)
        file.unlink()
        with pytest.raises(StepwellError, match=file.name):
            stepwell.load(artifact)
        file.write_bytes(content)
    manifest = json.loads((artifact / "manifest.json").read_text())
    (artifact / "manifest.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(StepwellError, match="format 1, not 99"):
        stepwell.load(artifact)


def test_saving_leaves_other_folders_alone(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    compiled = stepwell.compile(lambda x: -x, (torch.ones(2),))
    for path in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(StepwellError, match="not a Stepwell artifact"):
            compiled.save(path)
    assert (tmp_path / "manifest.json").read_text() == "{}"


def test_no_workspace_is_handed_out_twice():
    taken = [allocation._next_of_batch(32, CPU, stream) for stream in (0, 1) * 40]
    assert len({workspace.data_ptr() for workspace in taken}) == 80 and not torch.stack(taken).any()
    storages = [{workspace.untyped_storage().data_ptr() for workspace in taken[stream::2]} for stream in (0, 1)]
    assert len(storages[0]) == 2 and not storages[0] & storages[1]
