import math

import pytest
import stepwell
import torch
from harness import check, forcing, on_device
from stepwell import compiler
from stepwell.dialects import prim
from stepwell.dialects.program import ranges_of, top_level
from stepwell.lowering.candidates import MOST_CANDIDATES, Tiling, candidates_for
from stepwell.runtime.tuning import scratch_for
from stepwell.tools.cli import main
from torch.export import Dim


class FakeTimer:
    card = "Fake 100"

    def __init__(self):
        self.trials = []
        self.cost = lambda trial: 100 / trial.kernel.options["num_warps"]

    def measure(self, trials):
        self.trials += trials
        return [self.cost(trial) for trial in trials]


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def timer(monkeypatch, empty_cache):
    fake = FakeTimer()
    monkeypatch.setattr(compiler, "timer_for", lambda device: fake)
    return fake


def running_sum(x):
    return x.cumsum(1)


def tuned(function=running_sum, shape=(2, 40_000), **options):
    return stepwell.compile(function, (torch.zeros(1).expand(shape).contiguous(),), autotune=True, **options)


def remarks(compiled):
    return " ".join(remark.message for remark in compiled.report.remarks if remark.origin == "autotune")


def test_the_fastest_wins_and_the_remark_gives_the_times(timer):
    compiled = tuned()
    assert 4 <= len({(trial.kernel.source, str(trial.kernel.options)) for trial in timer.trials}) <= MOST_CANDIDATES
    assert compiled.report.kernels[0] == min(timer.trials, key=timer.cost).kernel != timer.trials[0].kernel
    assert all(f"{timer.cost(trial):.1f} µs" in remarks(compiled) for trial in timer.trials)


def test_a_gain_within_the_noise_changes_nothing(timer):
    timer.cost = lambda trial: 100 if trial is timer.trials[0] else 99
    assert tuned().report.kernels[0] == timer.trials[0].kernel


def test_trials_have_room_for_the_kernel_and_a_fresh_workspace(timer):
    tuned()
    for trial in timer.trials:
        source, result, workspace = trial.buffers
        assert source.elements == result.elements == 80_000 and not source.zeroed
        assert workspace.zeroed and workspace.elements > trial.blocks
        assert not scratch_for(workspace, torch.device("cpu")).any()


def test_times_are_cached_by_kernel_sizes_and_card(timer, empty_cache):
    def is_timed(*arguments):
        timer.trials.clear()
        return tuned(*arguments).report.kernels and bool(timer.trials)

    first, again = tuned(), tuned()
    assert again.report.kernels == first.report.kernels and "cached" in remarks(again)
    assert not is_timed()
    (entry,) = (empty_cache / "tuning").iterdir()
    entry.write_text("{")
    assert is_timed()
    assert is_timed(running_sum, (2, 50_000))
    assert is_timed(lambda x: x.cumprod(1))
    timer.card = "Fake 200"
    assert is_timed()


def test_a_kernel_that_cannot_be_timed_keeps_its_schedule(timer, empty_cache):
    timer.cost = lambda trial: math.inf
    compiled = tuned()
    assert "could not be timed" in remarks(compiled) and compiled.report.kernels[0] == timer.trials[0].kernel
    assert not (empty_cache / "tuning").exists()


def test_only_the_variant_that_the_examples_launch_is_timed(timer):
    compiled = tuned(shape=(40, 100), dynamic_shapes=({0: Dim("rows"), 1: Dim("length")},))
    assert {trial.kernel.strategy for trial in timer.trials} == {"block"}
    assert all(trial.buffers[0].elements == 4000 and 100 in trial.sizes for trial in timer.trials)
    assert "do not launch it" in remarks(compiled)


def test_sizes_that_depend_on_the_data_are_not_guessed(timer):
    assert "depend on the data" in remarks(tuned(lambda x: x[x > 0].sin(), (100,)))


def test_without_a_gpu_or_when_deterministic_the_heuristic_stands(timer, monkeypatch):
    assert "deterministic" in remarks(tuned(deterministic=True)) and not timer.trials
    monkeypatch.setattr(compiler, "timer_for", lambda device: None)
    assert "no GPU" in remarks(tuned())


def test_the_dump_shows_the_winner(timer, tmp_path):
    (tmp_path / "sum.mlir").write_text(str(stepwell.import_program(running_sum, (torch.ones(2, 40_000),))))
    dump = tmp_path / "dump"
    assert main(["run", str(tmp_path / "sum.mlir"), "--autotune", "--dump-ir", str(dump)]) == 0
    (after,) = dump.glob("*-autotune.mlir")
    (before,), winner = dump.glob("*-schedule.mlir"), min(timer.trials, key=timer.cost).kernel
    assert stepwell.compile(after).report.kernels == [winner] != stepwell.compile(before).report.kernels


@pytest.mark.parametrize(
    ("function", "strategy", "others"),
    [(running_sum, "loop", {"split"}), (running_sum, "split", {"loop"}), (lambda x: x.sum(1), "loop", set())],
)
def test_loop_and_split_are_exchanged_where_that_is_legal(function, strategy, others):
    module = stepwell.import_program(function, (torch.ones(200, 3000),))
    stepwell.run_passes(module, forcing(strategy, (1, 1024))[:2])
    (kernel,) = top_level(module, prim.KernelOp)
    own, *rest = candidates_for(kernel, ranges_of(module), 132)
    assert own == Tiling.of(kernel) and {other.strategy for other in rest} - {strategy} == others


@pytest.mark.parametrize(
    ("function", "shape", "pipeline"),
    [
        (lambda x: x + 1, (3000,), None),
        (lambda x: x + x.t(), (70, 70), None),
        (lambda x: x - x.amax(1, keepdim=True), (9, 200), None),
        (lambda x: x.sum(0), (300, 9), forcing("loop", (4, 32), warps=2)),
        (running_sum, (40, 150), forcing("split", (1, 64), warps=1, window=8)),
    ],
    ids=["flat", "grid", "block", "loop", "split"],
)
def test_every_candidate_is_right(timer, monkeypatch, function, shape, pipeline):
    monkeypatch.setattr("stepwell.autotune.read_times", lambda entry, names: None)
    x, winners = on_device([torch.randint(99, shape)])[0], set()
    for winner in range(MOST_CANDIDATES):
        timer.measure = lambda trials, winner=winner: [2 - (at == winner) for at in range(len(trials))]
        engine = "gpu" if x.is_cuda else "kernel"
        compiled = stepwell.compile(function, (x,), autotune=True, pipeline=pipeline, engine=engine)
        assert torch.equal(compiled(x), function(x))
        winners.add(str(vars(compiled.report.kernels[0])))
    assert len(winners) >= 4


@pytest.mark.gpu
def test_on_the_gpu(empty_cache):
    x, index = torch.randint(99, (40, 30_001)), torch.randint(40, (50,))
    compiled = check(lambda x, index: (x.cumsum(1), x[index] + 1), x, index, autotune=True)
    assert "timed on" in remarks(compiled) and "failed" not in remarks(compiled)
    assert "could not be timed" not in remarks(compiled)


def test_a_product_tries_the_neighbours_of_its_tile(timer):
    timer.cost = lambda trial: 100 / trial.kernel.options["num_stages"]
    x, weight = torch.zeros(256, 1024, dtype=torch.bfloat16), torch.zeros(16384, 1024, dtype=torch.int8)
    compiled = stepwell.compile(lambda x, weight: x @ weight.bfloat16().t(), (x, weight), autotune=True)
    assert len({(trial.kernel.source, str(trial.kernel.options)) for trial in timer.trials}) == len(timer.trials) > 3
    assert compiled.report.kernels[0] == min(timer.trials, key=timer.cost).kernel != timer.trials[0].kernel
