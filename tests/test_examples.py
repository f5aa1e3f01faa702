import runpy
from pathlib import Path

import pytest
import stepwell
import torch
from stepwell.tools.cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
WITH_ASM = ["fp8_quantisation", "fast_gelu", "int4_unpacking"]
each_example = pytest.mark.parametrize(
    "name", ["min_gru", "discounted_returns", "stream_compaction", "int4_linear", *WITH_ASM]
)


def load(name, run_name=None):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name=run_name)


@each_example
def test_runs_as_a_script(name, capsys):
    load(name, "__main__")
    assert "matches eager" in capsys.readouterr().out


@each_example
def test_verifies_with_no_fallback(name, capsys):
    assert main(["run", f"{EXAMPLES / name}.py:program", "--verify", "--strict"]) == 0
    assert "verified" in capsys.readouterr().out


@pytest.mark.parametrize("name", WITH_ASM)
def test_an_asm_example_is_one_kernel(name):
    assert len(stepwell.compile(*load(name)["program"]()).report.kernels) == 1


def test_min_gru_is_the_recurrence_in_one_kernel():
    model, x, state = load("min_gru")["MinGRU"](4), torch.randn(2, 9, 4), 0
    compiled = stepwell.compile(model, (x,))
    assert len(compiled.report.kernels) == 1
    for step, result in zip(x.unbind(1), compiled(x).unbind(1)):
        gate, candidate = model.project(step).chunk(2, dim=-1)
        state = (1 - gate.sigmoid()) * state + gate.sigmoid() * candidate
        torch.testing.assert_close(result, state)


def test_returns_stop_at_the_end_of_an_episode():
    inputs = torch.tensor([[1.0, 2.0, 4.0, 8.0]]), torch.tensor([[False, True, False, False]])
    compiled = stepwell.compile(load("discounted_returns")["discounted_returns"], inputs)
    assert len(compiled.report.kernels) == 1
    torch.testing.assert_close(compiled(*inputs), torch.tensor([[1 + 0.99 * 2, 2, 4 + 0.99 * 8, 8]]))
