"""Calls that repeat are replayed as CUDA graphs. Without a GPU, a tape of PyTorch's ops stands in for the graph."""

import ctypes
import dataclasses
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import stepwell
import torch
import torch.nn.functional as F
from harness import DEVICE
from stepwell import StepwellError, torch_api
from stepwell.runtime import capture, replay
from stepwell.runtime.executable import Executable
from stepwell.runtime.recording import Recording
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


class Tape(TorchDispatchMode):
    """Like a capture, it changes no memory that was there before, and its replay uses the same addresses."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = args[0] if op._schema.is_mutable else op(*args, **(kwargs or {}))
        if not op.is_view and "empty" not in str(op):
            self.steps.append((op, args, kwargs or {}, result))
        return result


class TapeLane:
    def has_room_for(self, peak_bytes):
        return True

    def record(self, work, may_call_blas):
        with Tape() as tape:
            return tape, work()

    def replay(self, tape, before, after):
        for copy in before:
            ctypes.memmove(*copy)
        for op, args, kwargs, result in tape.steps:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs))):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)
        for copy in after:
            ctypes.memmove(*copy)


@pytest.fixture(autouse=True)
def _tapes_on_a_cpu(monkeypatch):
    if DEVICE.type == "cuda":
        return
    place = Executable._place

    def place_with_replay(self, device):
        placement = place(self, device)
        if self.cuda_graphs and hasattr(self.host, "STEPS"):
            run = replay.Replayer(self.host, placement.run, device, self.report.remarks)
            placement = self._placements[device] = dataclasses.replace(placement, run=run)
        return placement

    monkeypatch.setattr(Executable, "_place", place_with_replay)
    monkeypatch.setattr(capture, "lane_of", lambda device, stream: TapeLane())
    for name, value in {"current_device": None, "is_capturing": False, "current_stream": 0}.items():
        monkeypatch.setattr(torch_api, name, lambda *_, value=value: value)


@pytest.fixture
def replays(monkeypatch):
    """Each replay, as its recording."""
    seen, original = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda self, arguments: seen.append(self) or original(self, arguments))
    return seen


def randn(*shape):
    return torch.randn(*shape, device=DEVICE)


def layers(x, weight):
    for _ in range(8):
        x = (x @ weight).cumsum(-1).softmax(-1) + x.sin()
    return x


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(randn(32, 32) / 8, requires_grad=False)

    def forward(self, x):
        return layers(x, self.weight)


def compiled_layers(**options):
    model = Layers()
    return model, stepwell.compile(model, (randn(4, 32),), **options)


def test_no_result_is_overwritten_and_inputs_may_move(replays):
    model, compiled = compiled_layers()
    inputs = [randn(4, 32) for _ in range(8)] + [randn(129)[1:].view(4, 32), randn(32, 4).t()]
    results = [compiled(x) for x in inputs]
    assert_close(results, [model(x) for x in inputs], **CLOSE)
    assert len(replays) == 8 and len(set(replays)) == 1
    assert "replayed as a CUDA graph" in str(compiled.report.remarks)


def test_changes_to_weights_and_inputs_are_seen(replays):
    (model, compiled), x, kept = compiled_layers(), randn(4, 32), []
    changes = [
        x.neg_,
        model.weight.neg_,
        model.weight.data.sin_,
        lambda: setattr(model.weight, "data", randn(32, 32) / 8),
    ]
    for change in changes * 3:
        kept.append(model.weight.data)
        change()
        for _ in range(2):
            assert_close(compiled(x), model(x), **CLOSE)
    assert len(replays) >= 20 and len(set(replays)) == 3


def test_results_keep_their_strides_and_aliases_and_state_advances_once(replays):
    def program(state, x, weight):
        y = layers(x, weight).t()
        state.add_(y.t())
        return y, y[1:], state, state[1], y.shape[0], (x * 2).expand(3, 4, 32), x[:0] + 1

    weight = randn(32, 32) / 8
    compiled = stepwell.compile(program, (randn(4, 32), randn(4, 32), weight))
    ours, theirs, results = torch.zeros(2, 4, 32, device=DEVICE), torch.zeros(2, 4, 32, device=DEVICE), []
    for step, x in enumerate(randn(10, 4, 32)):
        results.append(result := compiled(ours[step % 2], x, weight))
        assert_close(result, program(theirs[step % 2], x, weight), check_stride=True, **CLOSE)
        assert result[1].data_ptr() == result[0][1:].data_ptr() and result[3].data_ptr() == ours[step % 2, 1].data_ptr()
    assert len(replays) == 8 and len({result[0].data_ptr() for result in results}) == 10


def test_each_size_gets_a_graph_up_to_a_limit(replays, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_RECORDINGS", 3)
    model, compiled = compiled_layers(dynamic_shapes=({0: Dim("rows", max=64)},))
    inputs = [randn(rows, 32) for rows in (3, 0, 9, 5, 7) * 3]
    assert_close([compiled(x) for x in inputs], [model(x) for x in inputs], **CLOSE)
    assert len(replays) == 6 and "after 3 recordings" in str(compiled.report.remarks)


def test_graphs_that_fall_out_of_use_make_room(replays, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_RECORDINGS", 2)
    monkeypatch.setattr(replay, "_CALLS_A_RECORDING", 4)
    weight, states = randn(32, 32) / 8, randn(6, 4, 32)
    compiled = stepwell.compile(lambda state: state.copy_(layers(state, weight)).sum(), (randn(4, 32),))
    for state in states:
        expected = state.clone()
        for _ in range(4):
            compiled(state)
            expected = layers(expected, weight)
        assert_close(state, expected, **CLOSE)
    kinds = compiled._placements[weight.device].run._kinds.values()
    assert len(replays) == 18 and sum(kind.recording is not None for kind in kinds) == 2


def test_weights_too_large_to_copy_are_recorded_again_after_each_move(replays, monkeypatch):
    monkeypatch.setattr(replay, "_COPIED_BYTES_A_STEP", 64)
    (model, compiled), x, kept = compiled_layers(), randn(4, 32), []
    for _ in range(4):
        kept.append(model.weight.data)
        model.weight.data = randn(32, 32) / 8
        assert_close([compiled(x) for _ in range(5)], [model(x)] * 5, **CLOSE)
    assert len(replays) == 16 and len(set(replays)) == 4


def test_inputs_may_move_where_the_program_depends_on_their_strides(replays):
    def program(x, weight):
        return layers(x, weight).t().contiguous().flatten().relu_().as_strided((5, 5), (2, 1))

    inputs, weight = randn(8, 4, 32), randn(32, 32) / 8
    compiled = stepwell.compile(program, (inputs[0], weight))
    assert_close([compiled(x, weight) for x in inputs], [program(x, weight) for x in inputs], **CLOSE)
    assert len(replays) == 6


def test_a_change_of_pytorchs_settings_is_another_graph(replays):
    (_, compiled), x = compiled_layers(), randn(4, 32)
    for enabled in (True, True, True, False, False, True):
        with torch.backends.cudnn.flags(enabled=enabled):
            compiled(x)
    assert [recording is replays[0] for recording in replays] == [True, True, False, True]


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        (lambda y: y + torch.rand_like(y), "it calls aten.rand_like"),
        (lambda y: y[y > 0], "only the host knows"),
        (lambda y: y * y.sum().item(), "only the host knows"),
        (lambda y: F.scaled_dot_product_attention(y[None], y[None], y[None], dropout_p=0.5), "random"),
        (lambda y: y.repeat(1 << 16, 1), "would cost more"),
    ],
)
def test_what_cannot_or_need_not_be_replayed_is_not(replays, ending, reason):
    inputs = randn(4, 32), randn(32, 32) / 8
    compiled = stepwell.compile(lambda x, weight: ending(layers(x, weight)), inputs)
    for _ in range(3):
        compiled(*inputs)
    assert not replays and reason in str(compiled.report.remarks)


def test_graphs_can_be_turned_off_and_an_artifact_has_them(replays, tmp_path):
    (model, compiled), x = compiled_layers(cuda_graphs=False), randn(4, 32)
    compiled.save(tmp_path / "saved")
    loaded = [stepwell.load(tmp_path / "saved", cuda_graphs=choice) for choice in (False, True)]
    for function in [compiled, loaded[0], *([loaded[1]] if DEVICE.type == "cuda" else [])]:
        assert not replays
        assert_close([function(x) for _ in range(2)], [model(x)] * 2, **CLOSE)
    assert len(replays) == (DEVICE.type == "cuda")


def test_a_call_that_cannot_be_recorded_still_runs(replays):
    (model, compiled), x = compiled_layers(), randn(4, 32)
    compiled(x)
    replayer = compiled._placements[x.device].run
    main, failures = replayer._main, iter([torch.OutOfMemoryError("no room")])

    def fail_once(*arguments):
        results = main(*arguments)
        if failure := next(failures, None):
            raise failure
        return results

    replayer._main = fail_once
    assert_close([compiled(x) for _ in range(3)], [model(x)] * 3, **CLOSE)
    assert not replays and "could not be recorded: no room" in str(compiled.report.remarks)


def test_threads_replay_but_never_record(replays):
    (model, compiled), inputs = compiled_layers(), list(randn(40, 4, 32))
    with ThreadPoolExecutor(4 if DEVICE.type == "cuda" else 1) as pool:
        list(pool.map(compiled, inputs[:4]))
        assert not replays
        for x in inputs[:3]:
            compiled(x)
        assert_close(list(pool.map(compiled, inputs)), [model(x) for x in inputs], **CLOSE)
    assert len(replays) == 41


@pytest.mark.gpu
def test_streams_and_programs_do_not_disturb_each_other(replays):
    programs, streams = [compiled_layers() for _ in range(2)], [torch.cuda.Stream() for _ in range(2)]
    inputs, results = randn(48, 4, 32), []
    torch.cuda.synchronize()
    for step, x in enumerate(inputs):
        with torch.cuda.stream(streams[step % 2]):
            torch.cuda._sleep(100_000)
            results.append(programs[step // 2 % 2][1](x + 0))
    torch.cuda.synchronize()
    assert_close(results, [programs[step // 2 % 2][0](x) for step, x in enumerate(inputs)], **CLOSE)
    assert len(replays) >= 32


@pytest.mark.gpu
def test_a_caller_may_capture_a_program_that_has_a_graph(replays):
    (model, compiled), x, graph = compiled_layers(), randn(4, 32), torch.cuda.CUDAGraph()
    for _ in range(2):
        compiled(x)
    with torch.cuda.graph(graph):
        results = [compiled(x) for _ in range(3)]
    x.neg_()
    graph.replay()
    assert_close(results, [model(x)] * 3, **CLOSE)
    assert len(replays) == 1


@pytest.mark.gpu
def test_other_threads_may_draw_random_numbers_during_a_recording(replays):
    (model, compiled), x, done = compiled_layers(), randn(4, 32), threading.Event()
    compiled(x)

    def draw():
        while not done.is_set():
            assert torch.rand(100, device=DEVICE).sum().item() > 0

    with ThreadPoolExecutor(1) as pool:
        drawing = pool.submit(draw)
        try:
            assert_close(compiled(x), model(x), **CLOSE)
        finally:
            done.set()
    assert drawing.exception() is None and replays


@pytest.mark.gpu
def test_a_replay_reports_a_bad_index(replays):
    x, weight, rows = randn(4, 32), randn(32, 32) / 8, torch.tensor([0, 3], device=DEVICE)
    compiled = stepwell.compile(lambda x, weight, rows: layers(x[rows], weight), (x, weight, rows))
    for _ in range(2):
        compiled(x, weight, rows)
    compiled(x, weight, rows.add_(1))
    with pytest.raises(StepwellError, match="out of range"):
        compiled.check()
    assert_close(compiled(x, weight, rows.sub_(1)), layers(x[rows], weight), **CLOSE)
    assert len(replays) == 3


@pytest.mark.gpu
def test_libraries_and_workspaces_replay(replays):
    def program(x, kernel):
        for _ in range(3):
            y = F.conv2d(x, kernel, padding=1).tanh()
            y = F.scaled_dot_product_attention(y, y, y, is_causal=True)
            x = y.sort(-1).values + y.float().flatten().cumsum(0).view_as(y).sin().half()
        return x

    inputs, kernel = randn(6, 2, 8, 64, 64).half(), randn(8, 8, 3, 3).half() / 8
    compiled, plain = (stepwell.compile(program, (inputs[0], kernel), cuda_graphs=on) for on in (True, False))
    with torch.inference_mode():
        assert_close([compiled(x, kernel) for x in inputs], [plain(x, kernel) for x in inputs], rtol=0, atol=0)
    assert len(replays) == 4


@pytest.mark.gpu
def test_programs_share_memory_which_is_bounded_and_given_back(monkeypatch):
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    def recorded():
        compiled = stepwell.compile(lambda x, weight: layers(x, weight).amax(0), inputs)
        assert_close(compiled(*inputs), compiled(*inputs))
        return compiled

    inputs, megabytes = (randn(1 << 19, 32), randn(32, 32) / 8), 1 << 20
    recorded()  # cuBLAS keeps its workspaces
    before = reserved()
    programs = [recorded()]
    with_one = reserved()
    programs += [recorded(), recorded()]
    assert before + 128 * megabytes <= with_one and reserved() <= with_one + 64 * megabytes
    programs.clear()
    assert reserved() <= before + 4 * megabytes
    monkeypatch.setattr(capture, "_POOLS_SHARE", 1e-6)
    assert "too much memory" in str(recorded().report.remarks)
