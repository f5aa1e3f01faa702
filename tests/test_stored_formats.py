"""Files that an earlier Stepwell wrote keep opening. Never write the samples again: a new format gets new ones."""

import zipfile
from pathlib import Path

import pytest
import stepwell
import torch
from harness import on_device

SAMPLES = Path(__file__).parent / "samples"


def assert_is_the_sample_program(compiled):
    x, at = torch.arange(21.0).view(7, 3), torch.tensor([6, 3, 1, 3])
    given = on_device([x, at])
    results, doubled = compiled(*given), x * 2
    sums = doubled.index_add(0, torch.tensor([2, 2, 1, 2]), doubled[at].cumsum(1) - doubled.amax(0))
    torch.testing.assert_close(results, {"sums": sums, "product": doubled @ doubled.t()}, check_device=False)
    torch.testing.assert_close(given[0].cpu(), doubled)


@pytest.mark.parametrize("level", ["aten", "prim", "kernel"])
def test_ir_of_format_1(level):
    assert_is_the_sample_program(stepwell.compile(SAMPLES / f"format-1-{level}.mlir", strict=True))


def load_sample(name, folder):
    with zipfile.ZipFile(SAMPLES / name) as archive:
        archive.extractall(folder)
    return stepwell.load(folder)


def test_an_artifact_of_format_1(tmp_path):
    loaded = load_sample("format-1-artifact.zip", tmp_path)
    assert_is_the_sample_program(loaded)
    assert len(loaded.build(90)) == len(loaded.report.kernels)


def test_an_artifact_of_format_1_whose_kernels_import_the_cutedsl_device_library(tmp_path):
    pytest.importorskip("cutlass")
    loaded = load_sample("format-1-cutedsl-artifact.zip", tmp_path)
    q, x = torch.randn(1, 1, 128, 64).half(), torch.randn(3, 100)
    attended, shares = loaded(*on_device([q, x]))
    scores = (q.double() @ q.double().mT / 8).tanh()
    torch.testing.assert_close(attended.cpu().double(), scores.softmax(-1) @ q.double(), atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(shares.cpu(), x.softmax(1))
    assert [kernel.backend for kernel in loaded.report.kernels] == ["cutedsl", "cutedsl"]
    assert len(loaded.build(90)) == 2
