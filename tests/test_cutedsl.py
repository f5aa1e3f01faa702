"""The CuteDSL back end. `pytest --backend cutedsl` also sends every other test of behaviour through it."""

import math
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest
import stepwell
import torch
from harness import DEVICE, check, forcing, on_device
from stepwell import StepwellError, compiler
from stepwell.dialects import kernel, prim
from stepwell.dialects.program import ranges_of, top_level
from stepwell.dialects.scalar_table import SCALAR_OPS, spell
from stepwell.dialects.text import parse_module
from stepwell.ir.dtypes import DType
from stepwell.lowering.candidates import candidates_for
from stepwell.lowering.pipeline import default_pipeline
from stepwell.runtime import cutedsl
from stepwell.runtime.build import build
from stepwell.runtime.cutedsl.loading import load_object
from stepwell.runtime.report import Kernel
from torch.export import Dim
from xdsl.passes import ModulePass

pytestmark = pytest.mark.skipif(cutedsl.cutedsl_version() is None, reason="needs the extra cutedsl")
needs_clusters = pytest.mark.skipif(
    DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (9, 0), reason="needs clusters"
)


def on_cutedsl(function, *inputs, **options):
    compiled = check(function, *inputs, backend="cutedsl", **options)
    assert {each.backend for each in compiled.report.kernels} == {"cutedsl"}
    return compiled


def widths_of(compiled):
    ops = parse_module(compiled.compiled.final.text).walk()
    return [op.width for op in ops if isinstance(op, kernel.LoadOp | kernel.StoreOp)]


def lowered(function, *inputs, **options):
    return stepwell.compile(function, tuple(on_device(inputs)), **options)


def softmax(x):
    return x.softmax(-1)


def test_every_dtype_is_loaded_cast_and_stored():
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    dtypes += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    inputs = [(torch.arange(-40, 216) * (0.5 if dtype.is_floating_point else 1)).to(dtype) for dtype in dtypes]

    def program(*xs):
        narrowed = [xs[-1].abs().to(dtype) for dtype in dtypes[:-1]]
        weighted = sum(x.double() * weight for weight, x in enumerate(xs, 1))
        return *narrowed, weighted, xs[1] >> 1

    on_cutedsl(program, *inputs)


def test_integer_division_rounds_as_eager_does():
    x, y = torch.cartesian_prod(torch.arange(-9, 10), torch.tensor([-4, -3, -1, 1, 3, 4])).unbind(1)
    on_cutedsl(lambda x, y: (x // y, x % y, x.div(y, rounding_mode="trunc"), x.fmod(y), x // 4, x % -4), x, y)


@pytest.mark.parametrize("dtype", [DType.f32, DType.f64], ids=str)
def test_every_float_function_links(dtype):
    name, functions = dtype.torch_name.title(), [spec for spec in SCALAR_OPS.values() if spec.kinds == ("float",)]
    stores = "".join(f"    sw.store(x, at, {spell(spec.cutedsl, dtype)})\n" for spec in functions)
    source = f"""from cutlass import Int32, cute
from stepwell.runtime.cutedsl import device as sw
@cute.kernel
def every(x):
    at = sw.program_id()
    a, b = sw.load(x, at), sw.load(x, at + 1)
{stores}
@cute.jit
def launch(blocks: Int32, x: cute.Pointer, stream):
    every(x).launch(grid=(blocks, 1, 1), block=(32, 1, 1), stream=stream)
"""
    assert build(Kernel("every", "cutedsl", "flat", source, {"x": f"*{name}"}, {}), 90).cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("function", "shape", "widths"),
    [
        (lambda x: x * 2, (600, 1024), [8, 8]),
        (lambda x: x.float() * 2, (600, 1024), [4, 4]),
        (lambda x: x + x[0], (600, 1000), [8, 8, 8]),
        (lambda x: x[:, 1:-7] * 2, (600, 1032), [1, 8]),
        (lambda x: x[:, 2:-6] * 2, (600, 1032), [2, 8]),
        (lambda x: x.flip(1), (600, 1024), [1, 8]),
        (lambda x: x * 2, (600_001,), [8, 1, 8, 1]),
    ],
)
def test_accesses_are_as_wide_as_alignment_allows(function, shape, widths):
    assert widths_of(lowered(function, torch.randn(shape).bfloat16(), backend="cutedsl")) == widths


def test_a_division_that_rounds_towards_zero_makes_no_vectors():
    def program(table):
        position = torch.arange(600 * 256, device=table.device) - 64
        return table.view(-1)[(position.div(64, rounding_mode="trunc") + 1) * 4 + position % 4]

    on_cutedsl(program, torch.randn(10_000))


def test_gathers_wrap_and_report_bad_indices():
    table, index = torch.randn(50, 64).half(), torch.randint(-50, 50, (300,))
    compiled = on_cutedsl(lambda table, index: table[index] * 2, table, index)
    index[123] = 50
    with pytest.raises(StepwellError, match="out of range"):
        compiled(*on_device([table, index]))
        compiled.check()


@pytest.mark.parametrize(
    ("shape", "dim", "pipeline"),
    [((9, 3000), 1, None), ((700, 5), 1, None), ((90, 64), 0, None), ((70, 300), 1, forcing("loop", (4, 64)))],
    ids=["warps", "lanes", "columns", "loop"],
)
def test_reductions_of_several_values(shape, dim, pipeline):
    x = torch.randint(9, shape).float()
    x[3, 2] = math.nan
    on_cutedsl(lambda x: (*x.max(dim), (x > 7).any(dim), (x > 4).sum(dim)), x, pipeline=pipeline)


def test_one_build_serves_all_sizes_and_alignments():
    also = [(torch.randn(rows * length + 1)[1:].view(rows, length),) for rows, length in ((1, 1), (3, 129), (2, 5000))]
    on_cutedsl(softmax, torch.randn(4, 100), also=also, dynamic_shapes=({0: Dim("rows"), 1: Dim("length")},))


@pytest.mark.parametrize("shape, dtype", [((132, 200), torch.float32), ((67, 131), torch.bfloat16)])
def test_a_transposed_operand_is_turned_in_shared_memory(shape, dtype):
    inputs = torch.randn(shape).to(dtype), torch.randn(shape[::-1]).to(dtype)
    (kernel,) = check(lambda x, y: (x + y.t()).relu().contiguous(), *inputs, backend="cutedsl").report.kernels
    assert kernel.backend == "cutedsl" and "sw.shared(" in kernel.source


def test_a_scan_stays_on_triton_with_a_remark():
    report = lowered(lambda x, y: (x.cumsum(1), -y), torch.randn(8, 64), torch.randn(5), backend="cutedsl").report
    assert sorted(each.backend for each in report.kernels) == ["cutedsl", "triton"]
    assert any("stays on Triton" in str(each) and "kernel.scan" in str(each) for each in report.remarks)


def test_distributed_ir_continues_to_the_same_kernels():
    compiled = lowered(softmax, torch.randn(8, 3000), backend="cutedsl")
    assert stepwell.compile(parse_module(compiled.compiled.final.text)).report.kernels == compiled.report.kernels


# Clusters

WITHOUT_SPLITTING = default_pipeline().replace("split-reductions,", "")  # which would take tests' few rows for itself


@dataclass(frozen=True)
class ForceCluster(ModulePass):
    name = "force-cluster"

    tile: tuple[int, int]
    blocks: int

    def apply(self, ctx, op):
        for each in top_level(op, prim.KernelOp):
            each.strategy, each.tile, each.warps, each.cluster = "cluster", list(self.tile), 2, self.blocks


def in_clusters(*schedule):
    before, after = default_pipeline().split(",schedule,")
    return [before, ForceCluster(*schedule), after]


@needs_clusters
@pytest.mark.parametrize(("length", "tile", "blocks"), [(4096, (1, 1024), 4), (3001, (1, 512), 7), (200, (4, 64), 5)])
def test_a_cluster_reduces_twice(length, tile, blocks):
    x = (torch.randn(5, length) * 9).bfloat16()
    x[1, : length // 2], x[2, 7] = -math.inf, math.nan
    on_cutedsl(lambda x: (x.softmax(1), x.argmax(1)), x, pipeline=in_clusters(tile, blocks))


@needs_clusters
@pytest.mark.parametrize(("length", "blocks"), [(32768, 2), (20_008, 5)])
def test_long_rows_are_read_once_and_held_in_16_bits(length, blocks):
    compiled = check(softmax, torch.randn(3, length).bfloat16(), backend="auto", pipeline=WITHOUT_SPLITTING)
    (only,) = compiled.report.kernels
    assert (only.backend, only.strategy) == ("cutedsl", "cluster")
    assert widths_of(compiled) == [8, 8]
    assert "kernel.opaque" in compiled.compiled.final.text
    assert f"cluster=({blocks}, 1, 1)" in only.source


@needs_clusters
def test_rows_that_do_not_fill_a_cluster_or_do_not_fit_go_to_a_loop():
    also = [(torch.randn(2, length),) for length in (4096, 4097, 16_001, 20_464, 20_465)]
    sizes = ({0: Dim("rows"), 1: Dim("length")},)
    options = {"dynamic_shapes": sizes, "backend": "auto", "pipeline": WITHOUT_SPLITTING}
    compiled = check(softmax, torch.randn(3, 20_000), also=also, **options)
    assert sorted(each.strategy for each in compiled.report.kernels) == ["block", "cluster", "loop"]


@pytest.mark.parametrize(
    ("function", "length", "options"),
    [
        (softmax, 32768, {"backend": "triton"}),
        (softmax, 32768, {"arch": 80}),
        (softmax, 2**19, {}),
        (softmax, 50257, {}),
        (lambda x: x.sum(1), 32768, {}),
    ],
)
def test_where_no_cluster_is_chosen(function, length, options):
    program = compiler.read_program(function, (torch.empty(300, length, dtype=torch.bfloat16),))
    kernels = compiler.compile_program(program, compiler.Options(**options)).report.kernels
    assert [(each.backend, each.strategy) for each in kernels] == [("triton", "loop")]


def test_a_cluster_refuses_a_scan():
    with pytest.raises(StepwellError, match="a cluster can only reduce"):
        lowered(lambda x: x.cumsum(1), torch.randn(4, 256), pipeline=in_clusters((1, 128), 2))


def test_tuning_keeps_the_room_of_a_cluster():
    module = stepwell.import_program(lambda x: x.softmax(1), (torch.randn(4, 4096),))
    stepwell.run_passes(module, in_clusters((1, 1024), 4)[:2])
    candidates = candidates_for(*top_level(module, prim.KernelOp), ranges_of(module), 132)
    assert len(candidates) > 1
    assert {(each.strategy, each.rows, each.length) for each in candidates} == {("cluster", 1, 1024)}


# The runtime


def test_without_the_extra_all_runs_on_triton_and_asking_says_what_to_install(monkeypatch):
    for module in (cutedsl, compiler):
        monkeypatch.setattr(module, "cutedsl_version", lambda: None)
    x = torch.empty(300, 32768).bfloat16()
    assert [each.backend for each in lowered(softmax, x).report.kernels] == ["triton"]
    with pytest.raises(StepwellError, match=r"pip install 'stepwell\[cutedsl\]'"):
        lowered(softmax, x, backend="cutedsl")


def test_a_second_process_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path / "cache"))
    compiled = lowered(lambda x: x * 3, torch.ones(64), backend="cutedsl")
    compiled.save(tmp_path / "artifact", arch=90)
    assert len(list(tmp_path.glob("artifact/kernels/*.sm_90.o"))) == 1
    code = """
import stepwell, sys, torch
from stepwell.runtime import build
build.compile_object = None
loaded = stepwell.load("artifact")
assert build.build_all(loaded.report.kernels, 90) == loaded.compiled.binaries[90]
assert "cutlass" not in sys.modules
if torch.cuda.is_available():
    assert loaded(torch.ones(64, device="cuda")).sum() == 192
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("linker", ["working", "failing", "missing"])
def test_a_built_kernel_loads_without_importing_cutedsl_where_there_is_a_linker(linker, tmp_path):
    if linker == "working" and not shutil.which("ld"):
        pytest.skip("needs ld")
    if linker == "failing":
        (tmp_path / "ld").symlink_to(shutil.which("false"))
    lowered(lambda x: x * 3, torch.ones(64), backend="cutedsl").save(tmp_path / "artifact", arch=90)
    code = """
import pytest, stepwell, sys, torch
from stepwell.runtime.cutedsl.loading import load_object
loaded = stepwell.load("artifact")
with pytest.raises(TypeError, match="blocks: int32"):
    load_object(loaded.compiled.binaries[90][0].cubin)()
if torch.cuda.is_available():
    assert loaded(torch.ones(64, device="cuda")).sum() == 192
print("cutlass" in sys.modules)
"""
    env = os.environ if linker == "working" else os.environ | {"PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{linker != 'working'}\n"), done.stderr


def test_a_kernel_loads_through_any_temporary_folder_that_exists(tmp_path, monkeypatch):
    (binary,) = lowered(lambda x: x * 3, torch.ones(64), backend="cutedsl").build(90)
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    with pytest.raises(StepwellError, match="set TMPDIR"):
        load_object.__wrapped__(binary.cubin)
    folder.mkdir()
    with pytest.raises(TypeError, match="blocks: int32"):
        load_object.__wrapped__(binary.cubin)()


def test_the_runtime_in_an_artifact_keys_the_cache_on_its_own_device_library(tmp_path):
    lowered(lambda x: x * 3, torch.ones(64), backend="cutedsl").save(tmp_path / "artifact")
    code = """
import sys
sys.path.insert(0, "artifact/runtime.zip")
from stepwell.runtime import cutedsl
assert "runtime.zip" in cutedsl.__file__
print(cutedsl.toolchain())
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == f"{cutedsl.toolchain()}\n", done.stderr


def test_a_helper_process_builds_a_kernel_and_one_that_has_died_is_not_missed(tmp_path):
    code = """
import signal, stepwell, sys, torch
from stepwell.runtime import build
from stepwell.runtime.cutedsl import helper
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
helper.start_helper()
(process,), here, built_here = helper._waiting, build.compile_object, []
build.compile_object = lambda *job: built_here.append(job) or here(*job)
for factor in (2, 3):
    compiled = stepwell.compile(lambda x: x * factor, (torch.ones(64),), backend="cutedsl")
    assert compiled.build(90)[0].cubin.startswith(b"\\x7fELF") and len(built_here) == factor - 2
    if torch.cuda.is_available():
        assert compiled(torch.ones(64, device="cuda")).sum() == 64 * factor
    helper._waiting.append(process := helper.Popen([sys.executable, "-c", "exit(1)"], stdin=helper.PIPE))
    process.wait()
"""
    env = os.environ | {"STEPWELL_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_launches_follow_the_current_stream_and_can_be_captured():
    x = torch.randn(300, 32768, device="cuda").bfloat16()
    compiled, graph, stream = (
        stepwell.compile(softmax, (x,), backend="cutedsl"),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        first = compiled(x)
    stream.synchronize()
    torch.testing.assert_close(first, softmax(x))
    with torch.cuda.graph(graph):
        replayed = compiled(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(replayed, softmax(x))
