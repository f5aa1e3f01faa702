"""`torch.compile(backend="stepwell")`, for inference and training."""

import copy
import logging
from pathlib import Path

import pytest
import stepwell
import torch
from harness import DEVICE, ENGINES
from stepwell import torch_backend
from stepwell.runtime import faults
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options).requires_grad_()


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="stepwell", dynamic=dynamic, options={"strict": True} | options)


def step(function, inputs):
    """Results, inputs and state after a forward and a backward pass, and all their gradients."""
    inputs = copy.deepcopy(inputs)
    torch.manual_seed(1)
    results = function(*inputs)
    losses = [x.float().sin().sum() for x in tree_leaves(results) if getattr(x, "requires_grad", False)]
    if losses:
        sum(losses).backward()
    state = [*function.parameters(), *function.buffers()] if isinstance(function, nn.Module) else []
    return results, inputs, state, [getattr(x, "grad", None) for x in (*inputs, *state)]


def check_training(function, *cases, tolerance=1e-4, **options):
    ours = compiled(copy.deepcopy(function), **options)
    for inputs in cases:
        assert_close(step(ours, inputs), step(function, inputs), rtol=tolerance, atol=tolerance)


def test_inference_with_graph_breaks_mutation_and_changing_sizes():
    def function(x, total, scale):
        y = x.sin() * scale
        if y.sum() > 0:
            y = y * 2
        total.add_(y.sum())
        return y.softmax(1), x.t(), None, x.shape[0]

    cases = [(randn(rows, 3).detach(), randn().detach(), scale) for rows, scale in ((4, 0.5), (5, 1.5), (6, 2.5))]
    check_training(function, *cases, engine=ENGINES[-1])


def test_one_compilation_trains_at_every_size(caplog):
    model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.LogSoftmax(-1)).to(DEVICE)
    with caplog.at_level(logging.INFO, "stepwell"):
        cases = [(torch.randint(9, (rows, 5), device=DEVICE),) for rows in (3, 4, 17)]
        check_training(model, *cases, dynamic=True, engine=ENGINES[-1])
    assert [record.args[0].partition("-")[2] for record in caplog.records if record.name == "stepwell"] == [
        "forward",
        "backward",
    ]


def test_a_convolutional_block_updates_its_statistics():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).to(DEVICE)
    with torch.backends.cudnn.flags(enabled=False):  # it would round to TF32
        check_training(model, (randn(2, 2, 6, 6),), (randn(2, 2, 6, 6),), tolerance=1e-3)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(reduction):
    loss = nn.CrossEntropyLoss(torch.rand(5), ignore_index=2, reduction=reduction).to(DEVICE)
    targets = torch.tensor([0, 2, 4, 4, 1, 2], device=DEVICE)
    check_training(loss, (randn(6, 5), targets), (randn(5), targets[3]))


def test_cross_entropy_keeps_nothing_as_large_as_its_scores():
    scores, targets, kept = randn(6, 500, dtype=torch.bfloat16), torch.arange(6, device=DEVICE), []
    loss = compiled(lambda scores: nn.functional.cross_entropy(scores.float(), targets))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        loss(scores).backward()
    assert [x.data_ptr() for x in kept if x.numel() >= 3000] == [scores.data_ptr()]


def test_an_odd_vocabulary_is_padded_once_for_both_passes():
    x, weight, kept = randn(512, 512, dtype=torch.float16), randn(517, 512, dtype=torch.float16), []

    def loss(x, weight):
        scores = nn.functional.linear(x / 32, weight)
        return nn.functional.cross_entropy(scores.float(), torch.arange(512, device=DEVICE)), scores.detach().view(-1)

    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        compiled(lambda *inputs: loss(*inputs)[0])(x, weight)
    assert (512, 520) in kept and (512, 517) not in kept
    check_training(loss, (x, weight), tolerance=0.01)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.AvgPool2d(2), (2, 3, 7, 8)),
        (nn.AvgPool2d((3, 5), (2, 1), (1, 2), ceil_mode=True, count_include_pad=False), (3, 8, 9)),
        (nn.AvgPool2d(3, 2, 1, ceil_mode=True), (2, 3, 8, 6)),
        (nn.AvgPool3d(2, 3, divisor_override=5), (2, 8, 7, 6)),
        (nn.AvgPool1d(7, 3, 2), (2, 3, 20)),
        (nn.AdaptiveAvgPool2d((3, 7)), (2, 3, 8, 5)),
        (nn.AdaptiveAvgPool3d((2, 4, 1)), (2, 6, 2, 5)),
        (nn.ReplicationPad1d((3, -1)), (2, 3, 6)),
        (nn.ReplicationPad3d((1, 2, 0, 3, 2, 0)), (2, 3, 4, 5)),
        (nn.Unfold(3, 2, 1, 2), (2, 3, 8, 9)),
        (nn.utils.parametrizations.weight_norm(nn.Linear(5, 4)), (3, 5)),
        (nn.utils.parametrizations.weight_norm(nn.Linear(5, 4), dim=1), (3, 5)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_gradients_without_a_fallback(layer, shape):
    check_training(layer.to(DEVICE), (randn(*shape),), engine=ENGINES[-1])


@pytest.mark.parametrize("layer", [nn.AvgPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(3), nn.ReplicationPad2d(2)])
def test_gradients_of_windows_at_changing_sizes(layer):
    check_training(layer, (randn(2, 4, 8, 11),), (randn(2, 4, 13, 7),), dynamic=True, engine=ENGINES[-1])


def test_log_sigmoid():
    check_training(nn.functional.logsigmoid, ((randn(64).detach() * 40).requires_grad_(),))


@pytest.mark.parametrize(
    "kind", ["FLASH", *(pytest.param(kind, marks=pytest.mark.gpu) for kind in ("EFFICIENT", "CUDNN"))]
)
def test_attention_keeps_its_state_for_the_backward_pass(kind):
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x.sin(), x.cos(), x, is_causal=True)

    with sdpa_kernel(getattr(SDPBackend, f"{kind}_ATTENTION")):
        check_training(attend, *((randn(2, 2, n, 64, dtype=torch.float16),) for n in (40, 72)), tolerance=0.02)


def test_autocast():
    linear = nn.Linear(8, 8).to(DEVICE).requires_grad_(False)
    check_training(
        torch.autocast(DEVICE.type, torch.bfloat16)(lambda x: linear(x).tanh()), (randn(4, 8),), tolerance=0.03
    )


def test_the_gradient_of_a_long_scan_is_one_reversed_split_scan(tmp_path):
    check_training(lambda x: x.cumsum(0), (randn(100_000, dtype=torch.float64),), dump_ir=tmp_path)
    (file,) = Path(tmp_path).glob("*-backward.mlir")
    (kernel,) = stepwell.compile(file).report.kernels
    simplified = stepwell.run_passes(stepwell.import_program(file), "decompose,simplify")
    assert kernel.strategy == "split" and "reverse=true" in str(simplified)


def test_the_gradient_of_a_long_product():
    check_training(lambda x: (1 + x / 1000).cumprod(1).sum(), (randn(2, 8193, dtype=torch.float64),))


def test_the_gradient_of_a_product_with_zeros():
    x = torch.tensor([[2, 0, 3, 4], [0, 5, 0, 1], [1, 2, 3, 0.5]], device=DEVICE).requires_grad_()
    check_training(lambda x: (x.cumprod(-1), torch.cumprod(x + 1, dim=0, dtype=torch.float64), x[:1].cumprod(0)), (x,))


def linear(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def rotate(earlier, later):
    return earlier[0] * later[0] - earlier[1] * later[1], earlier[0] * later[1] + earlier[1] * later[0]


def segmented(earlier, later):
    return earlier[0] | later[0], torch.where(later[0], later[1], earlier[1] + later[1])


SCANS = {
    "recurrence": lambda a, b: stepwell.associative_scan(linear, (a.sigmoid(), b), 1)[1],
    "both results, reversed": lambda a, b: stepwell.associative_scan(linear, (a.sigmoid(), b), 1, reverse=True),
    "coupled": lambda a, b: stepwell.associative_scan(rotate, (a.cos(), b.sin()), 1)[0],
    "flags": lambda a, b: stepwell.associative_scan(segmented, (a > 0.5, b), 1)[1],
    "unrolled": lambda a, b: stepwell.associative_scan(
        torch.matmul, a.view(2, -1, 2, 2) / 2, 1, combine_mode="generic"
    ),
    "two shapes": lambda a, b: stepwell.associative_scan(linear, (a[..., :1].sigmoid(), b), 1)[1],
}


@pytest.mark.parametrize("name", SCANS)
def test_the_gradient_of_an_associative_scan(name, tmp_path):
    check_training(SCANS[name], (randn(2, 7, 4), randn(2, 7, 4)), dump_ir=tmp_path)
    (file,) = tmp_path.glob("*-backward.mlir")
    assert file.read_text().count("associative_scan(") == (name not in ("unrolled", "two shapes"))


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_inductors_modes_are_taken(mode):
    x = randn(5).detach()
    assert_close(torch.compile(lambda x: x.sin() + 1, backend="stepwell", mode=mode)(x), x.sin() + 1)


def test_a_bad_index_is_reported_by_any_later_graph_or_at_exit(monkeypatch, caplog):
    monkeypatch.setattr(faults, "pinned_words", lambda *shape: torch.zeros(shape, dtype=torch.int32))
    pick, other = compiled(lambda x, at: x[at]), compiled(lambda x: -x)
    pick(torch.ones(3), torch.tensor([1]))
    flags = torch_backend._indexing[-1]()._faults = faults.FaultFlags([("bad index", "model.py:3")])
    flags.flags[0][0] = 1
    with pytest.raises(stepwell.StepwellError, match="bad index"):
        other(torch.ones(3))
    flags.flags[0][0] = 1
    torch_backend._report_last_faults()
    assert "model.py:3: bad index" in caplog.text and other(torch.ones(1)).item() == -1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"max_autotune": True}}, "unknown option 'max_autotune'; choose from backend"),
        ({"mode": "fastest"}, "unknown mode 'fastest'; choose from default"),
        ({"options": {"strict": True}}, r"test_torch_backend.py:\d+: aten.median.default has no lowering"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x.median(), backend="stepwell", **settings)(torch.ones(3))


def test_cumprod_takes_an_axis_and_works_under_torch_func():
    def total(x):
        return torch.cumprod(x, axis=1).sum()

    x = torch.rand(2, 5, device=DEVICE)
    for function in (total, torch.func.grad(total)):
        torch.testing.assert_close(torch.compile(function, backend="stepwell")(x), function(x))


def test_a_graph_with_nested_tensors_runs_in_eager():
    rows = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged, device=DEVICE)
    with pytest.warns(UserWarning, match="runs in eager PyTorch: nested tensors are not supported"):
        assert torch.equal(torch.compile(lambda x: x * 2, backend="stepwell")(rows).values(), rows.values() * 2)
