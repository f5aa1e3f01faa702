"""Kernels for GPUs other than Hopper: each kind assembles and fits, and one for another GPU builds or says why not.

Under pytest a kind is built for the GPU that is hardest for it. As a script, this builds each kind for all of them.
"""

import dataclasses
import re
import subprocess
import tempfile
from types import SimpleNamespace

import pytest
import stepwell
import torch
import torch.nn.functional as F
from harness import example
from stepwell import StepwellError, compiler
from stepwell.compiler import Options, compile_program
from stepwell.lowering.importer import read_program
from stepwell.runtime import artifact, fitting
from stepwell.runtime.cutedsl import cutedsl_version
from torch.nn.attention.flex_attention import flex_attention
from triton import knobs

pytestmark = pytest.mark.usefixtures("private_cache")
needs_cutedsl = pytest.mark.skipif(not cutedsl_version(), reason="needs CuteDSL")

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # for a block, by the CUDA programming guide
BF16, F32, F64, I64 = torch.bfloat16, torch.float32, torch.float64, torch.int64
FUSED = {"pipeline": stepwell.default_pipeline().replace("choose-matmul", "choose-matmul{strategy=fused}")}
TRITON, CUTEDSL = {"backend": "triton"}, {"backend": "cutedsl"}


def blank(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def scatter(strategy, width=100):
    inputs = blank(501, width, dtype=F32), blank(2**16, dtype=I64), blank(2**16, width, dtype=F32)
    return lambda x, at, rows: x.index_add_(0, at, rows), inputs, {"scatter": strategy}


def product(function, *others, rows=4096, options=FUSED):
    return function, (blank(rows, 1024), *others), options


def attention(width, dtype=BF16, options=TRITON):
    return lambda x: flex_attention(x, x, x), (blank(2, 16, 2048, width, dtype=dtype),), options


def int4(rows):
    weights = blank(8192, 512, dtype=torch.uint8), blank(8192, 8)
    return product(example("int4_linear")["linear"], *weights, rows=rows)


def fp8():
    return product(lambda x, w: x @ w.to(BF16), blank(1024, 64, dtype=torch.float8_e4m3fn), rows=64)


def normalised(x, keep):
    return x / (x * keep).sum(-1, keepdim=True)


KINDS = {  # the GPU that is hardest for it, and what gives its function, inputs and options
    "gather": (80, lambda: (lambda x, at: x[at].exp(), (blank(99, 67), blank(9999, dtype=I64)), TRITON)),
    "transpose": (86, lambda: (lambda x: x + x.t(), (blank(2048, 2048, dtype=F64),), TRITON)),
    "transpose in CuteDSL": (80, lambda: (lambda x: x + x.t(), (blank(2048, 2048, dtype=F64),), CUTEDSL)),
    "short rows": (89, lambda: (lambda x: x.softmax(-1), (blank(300, 16384),), TRITON)),
    "long rows": (
        86,
        lambda: (normalised, (blank(300, 2**16, dtype=F64), blank(300, 2**16, dtype=torch.bool)), TRITON),
    ),
    "cluster in CuteDSL": (120, lambda: (lambda x: x.softmax(-1), (blank(300, 2**16),), CUTEDSL)),
    "split scan": (100, lambda: (lambda x: x.cumsum(0), (blank(2**24, dtype=F32),), {})),
    "atomics": (80, lambda: scatter("atomics")),
    "partition": (89, lambda: scatter("partition")),
    "bins": (120, lambda: scatter("bins")),
    "runs": (100, lambda: scatter("runs")),
    "local sort": (86, lambda: scatter("local_sort", 1)),
    "sort": (120, lambda: scatter("sort", 1)),
    "deterministic": (None, lambda: scatter("deterministic")),
    "product": (89, lambda: product(lambda x, w, b: F.gelu(F.linear(x, w, b)), blank(4096, 1024), blank(4096))),
    "product with a wide epilogue": (
        90,
        lambda: product(lambda x, w, y: (x @ w).double() + y.t(), blank(1024, 2048), blank(2048, 4096, dtype=F64)),
    ),
    "product with a table": (
        100,
        lambda: product(lambda x, w, table: x @ table[w.long()], blank(1024, 64).byte(), blank(256), rows=64),
    ),
    "int8 product": (100, lambda: product(lambda x, w: F.linear(x, w.to(BF16)), blank(4096, 1024).char())),
    "int4 product": (120, lambda: int4(16)),
    "int4 product of many rows": (None, lambda: int4(256)),
    "fp8 product": (80, fp8),
    "attention of 64": (120, lambda: attention(64)),
    "attention of 128": (100, lambda: attention(128)),
    "attention of 256": (86, lambda: attention(256)),
    "attention in f32": (100, lambda: attention(128, F32)),
    "attention in CuteDSL": (90, lambda: attention(64, options=CUTEDSL)),
    "template in CuteDSL": (100, lambda: (*example("softmax_template")["program"](), CUTEDSL)),
    "inline asm": (89, lambda: (example("fp8_quantisation")["quantise"], (blank(64, 4096),), {})),
}


def compiled_for(arch, function, inputs, options):
    program = dataclasses.replace(read_program(function, inputs), example_inputs=None)  # which hold no data
    return compile_program(program, Options(arch=arch, strict=True, **options))


def registers_and_threads(binary):
    cubin = binary.cubin[binary.cubin.rindex(b"\x7fELF", 0, binary.cubin.index(b".nv.info")) :]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", "-elf", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    threads = re.search(r"EIATTR_(?:REQNTID|MAX_THREADS)\s.*?Value:\s+(0x\w+)", listing, re.DOTALL)[1]
    return int(re.search(r"REG:(\d+)", listing)[1]), int(threads, 16)


def check_fits(compiled, arch):
    for kernel, binary in zip(compiled.report.kernels, compiled.build(arch), strict=True):
        registers, threads = registers_and_threads(binary)
        assert threads <= 1024 and -(-registers // 8) * 8 * threads <= 2**16
        assert kernel.options.get("shared_bytes", binary.shared_bytes) <= SHARED_KIB[arch] * 1024
        if "sw.attention" in kernel.source:  # with fewer, its warpgroups would wait for ever for those they ask for
            assert (registers, threads) == (168, 384)


@pytest.mark.parametrize("kind", [kind for kind, (arch, _) in KINDS.items() if arch])
def test_each_kind_assembles_and_fits(kind, monkeypatch):
    if "CuteDSL" in kind and not cutedsl_version():
        pytest.skip("needs CuteDSL")
    if kind != "product with a table":  # so that the schedule itself must fit
        monkeypatch.delattr(fitting, "_in_stages")
    arch, make = KINDS[kind]
    check_fits(compiled_for(arch, *make()), arch)


def test_hoppers_product_loads_less_far_ahead_on_a_smaller_gpu():
    compiled = compiled_for(90, *product(lambda x, w: (x @ w).relu(), blank(1024, 1024), rows=16))
    assert compiled.build(90)[0].shared_bytes > SHARED_KIB[86] * 1024
    check_fits(compiled, 86)


@pytest.mark.parametrize(
    ("make", "arch", "reason"),
    [
        (fp8, 80, "requires .target sm_89"),
        pytest.param(lambda: scatter("bins"), 120, r"takes \d+ bytes of shared .* has 101376", marks=needs_cutedsl),
        pytest.param(lambda: scatter("bins", 4), 80, None, marks=needs_cutedsl),
        pytest.param(KINDS["cluster in CuteDSL"][1], 89, "needs sm_90 or later", marks=needs_cutedsl),
        pytest.param(KINDS["attention in CuteDSL"][1], 100, "runs only on sm_90", marks=needs_cutedsl),
    ],
)
def test_an_artifact_for_hopper_builds_elsewhere_or_says_why_not(make, arch, reason, tmp_path):
    compiled = compiled_for(90, *make())
    artifact.save(compiled, tmp_path / "saved")
    loaded = stepwell.load(tmp_path / "saved")
    if reason is None:
        return check_fits(loaded, arch)
    with pytest.raises(StepwellError, match=rf"(?s){reason}.*chosen for sm_90.*--arch sm_{arch}"):
        loaded.build(arch)


def test_too_much_tensor_memory_is_refused():
    with pytest.raises(StepwellError, match="mm takes 1024 columns of tensor memory, and a block of sm_100 has 512"):
        fitting.check_fit(SimpleNamespace(name="mm"), 100, 0, 1024)


def test_a_program_traced_on_a_cpu_is_scheduled_for_this_machines_gpu(monkeypatch):
    program = read_program(lambda x: -x, (torch.ones(2),))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(compiler, "cutedsl_version", lambda: None)
    monkeypatch.setattr(compiler, "usable_device", torch.device)
    monkeypatch.setattr(compiler, "architecture_of", lambda device: 86)
    assert compile_program(program, Options()).report.kernels[0].target == 86


if __name__ == "__main__":
    for kind, (_, make) in KINDS.items():
        architectures = [arch for arch in SHARED_KIB if kind != "inline asm" or arch >= 89]  # its instruction is newer
        for arch in architectures:
            check_fits(compiled_for(arch, *make()), arch)
        print(f"{kind}: {', '.join(f'sm_{arch}' for arch in architectures)}", flush=True)
