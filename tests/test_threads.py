"""Several threads that call one compiled program. In most tests, stand-ins play the GPU's part."""

import ctypes
import dataclasses
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import stepwell
import torch
from stepwell import StepwellError
from stepwell.compiler import Options, compile_program
from stepwell.lowering.importer import read_program
from stepwell.runtime import faults
from stepwell.runtime.executable import Executable
from stepwell.runtime.weights import Weights
from torch.testing import assert_close


def together(work, count=4):
    barrier = threading.Barrier(count)

    def run(_):
        barrier.wait()
        return work()

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@pytest.fixture
def placed(monkeypatch):
    """The host code of each program that was readied for a device, which takes a while."""
    hosts, place = [], Executable._place

    def slowly(self, device):
        hosts.append(self.host)
        time.sleep(0.05)
        return place(self, device)

    monkeypatch.setattr(Executable, "_place", slowly)
    return hosts


def test_first_calls_load_the_kernels_once(placed):
    """Otherwise some would report bad indices to flags that no one reads."""
    x = torch.arange(5.0)
    compiled = stepwell.compile(lambda x: x.cumsum(0), (x,))
    assert_close(together(lambda: compiled(x)), [x.cumsum(0)] * 4)
    assert placed == [compiled.host]


def test_no_call_overtakes_the_one_that_compiles_again(placed):
    def count(at):
        return torch.zeros(9).index_add(0, at, torch.ones(len(at)))

    at = torch.randint(9, (70_000,))
    compiled = compile_program(dataclasses.replace(read_program(count, (at,)), example_inputs=None), Options())
    before = compiled.host
    assert_close(together(lambda: compiled(at)), [count(at)] * 4)
    assert placed == [compiled.host] != [before]


def test_a_call_keeps_its_weights_when_another_moves_them():
    weights = Weights([("w", torch.float32, (2,), (1,), None, False)], {"w": torch.ones(2)}, owned=True)
    own = weights.on(torch.device("cpu"))
    assert weights.on(torch.device("meta"))[0].is_meta
    assert_close(weights.arranged(own), [torch.ones(2)])


def test_a_flag_that_is_set_while_another_is_cleared_is_kept(monkeypatch):
    monkeypatch.setattr(faults, "pinned_words", lambda *shape: torch.zeros(shape, dtype=torch.int32))
    flags = faults.FaultFlags([("first", None), ("second", None)])

    class Words(ctypes.c_int32 * 8):
        def __setitem__(self, position, value):
            flags.flags[1][0] = 1
            super().__setitem__(position, value)

    flags.flags[0][0], flags._words = 1, Words.from_buffer(flags._words)
    with pytest.raises(StepwellError, match="first"):
        flags.raise_and_clear()
    assert [int(flag) for flag in flags.flags] == [0, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("has_own_streams", [False, True])
def test_threads_share_a_program_on_a_gpu(has_own_streams):
    """Each calls often enough for a CUDA graph to be recorded while the others launch."""

    def program(x):
        for _ in range(4):
            x = x.cumsum(0).flip(0) % 7
        return x

    def work():
        with torch.cuda.stream(torch.cuda.Stream() if has_own_streams else None):
            inputs = torch.randint(7, (20, 50_000))
            return inputs, torch.stack([compiled(x) for x in inputs.cuda()]).cpu()

    compiled = stepwell.compile(program, (torch.zeros(50_000, dtype=torch.int64, device="cuda"),))
    for inputs, results in together(work):
        assert_close(results, torch.stack(list(map(program, inputs))))


def test_threads_may_trace_at_once():
    x = torch.arange(5.0)
    with ThreadPoolExecutor(4) as pool:
        compiled = list(pool.map(lambda factor: stepwell.compile(lambda x: x * factor, (x,)), range(4)))
    assert [function(x)[1].item() for function in compiled] == [0, 1, 2, 3]
