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


def test_an_artifact_of_format_1(tmp_path):
    with zipfile.ZipFile(SAMPLES / "format-1-artifact.zip") as archive:
        archive.extractall(tmp_path)
    loaded = stepwell.load(tmp_path)
    assert_is_the_sample_program(loaded)
    assert len(loaded.build(90)) == len(loaded.report.kernels)
