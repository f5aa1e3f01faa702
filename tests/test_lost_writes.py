"""Writes that PyTorch gets wrong when it makes a graph functional, for `torch.compile` or to trace it again."""

import warnings

import pytest
import stepwell
import torch
import torch.nn.functional as F
from harness import DEVICE
from stepwell.lowering.importer import trace
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


@torch.library.custom_op("lost_writes::store", mutates_args=["target"])
def store(value: float, target: torch.Tensor) -> None:
    target.fill_(value)


LOST = {
    "all rows": lambda y: y.expand(3, -1).fill_(1),
    "one row": lambda y: y.expand(3, -1)[1].fill_(1),
    "an unbound row": lambda y: y.expand(3, -1).unbind()[1].view(2, -1).fill_(1),
    "expanded to its own shape": lambda y: y.expand_as(y).fill_(1),
    "a grid": lambda y: torch.meshgrid(y, y[:1], indexing="ij")[0].fill_(1),
    "windows with gaps": lambda y: y.unfold(0, 1, 2).fill_(1),
    "one of overlapping windows": lambda y: y.unfold(0, 3, 1)[1].add_(10),
    "a row with stride 0": lambda y: y.as_strided((2, 4), (0, 1))[1].add_(10),
    "by keyword": lambda y: torch.fill_(input=y.expand(3, -1), value=7),
    "inplace by position": lambda y: F.relu(y.expand(1, -1), True),
    "a custom op": lambda y: store(1.0, y.expand(1, -1)),
    "a result that vmap has expanded": lambda y: torch.vmap(lambda _: y)(y[:1]).fill_(1),
    "running statistics": lambda y: F.batch_norm(y[4:].view(2, 2) * 1, y.unfold(0, 2, 4)[1], y[6:] * 1, training=True),
    "rows that are normed": lambda y: F.embedding(y[:1].bool().long(), y.unfold(0, 4, 4), max_norm=1.0),
}
KEPT = {
    "a read": lambda y: y.expand(3, -1) * 2,
    "an operator whose name ends as if in place": lambda y: (y > 3).expand(3, -1) & (y < 8),
    "a reshape in place": lambda y: y.expand(3, -1).unsqueeze_(0) * 2,
    "a write to the base": lambda y: (y.expand(3, -1), y.add_(1))[0] * 2,
    "a clone": lambda y: y.expand(3, -1).clone()[1].fill_(1),
    "a contiguous copy": lambda y: y.expand(3, -1).contiguous().add_(1),
    "a reshape that copies": lambda y: y.expand(3, -1).reshape(-1).add_(1),
    "a result of vmap": lambda y: torch.vmap(torch.neg)(y[None]).fill_(1),
    "a result of two vmaps": lambda y: torch.vmap(torch.vmap(torch.neg))(y.view(2, -1)).add_(1),
    "an unsafe chunk": lambda y: y.unsafe_chunk(2)[1].fill_(1),
    "a diagonal": lambda y: y.view(2, 2, 2)[1].fill_diagonal_(0),
    "a view by einsum": lambda y: torch.einsum("ij->ji", y.view(2, 4)).add_(5),
    "a product of one vector": lambda y: torch.cartesian_prod(y).mul_(3),
    "dropout that drops nothing": lambda y: F.dropout(y, 0.5, training=False).add_(1),
    "statistics of instances": lambda y: F.instance_norm(y[4:].view(1, 2, 2) * 1, y[4:6], y[6:]),
    "a list with one tensor twice": lambda y: torch._foreach_mul_([y, y.view(2, 4), y[5:]], 2) and None,
    "a list that reads what it wrote": lambda y: torch._foreach_add_([y[4:6], y[6:]], [y[2:4], y[:6][4:]]) and None,
    "an expanded source": lambda y: y.view(2, -1).copy_(y[:4].clone().expand(2, -1)),
}


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def example():
    return torch.tensor([1e9, torch.inf, 3, -1e9, 5, 6, 7, 8], device=DEVICE)


def program_of(write, then=torch.neg):
    def program(x):
        y = x + 1
        result = write(y)
        return then(y), None if result is None else result + 0

    return program


def check_result(compiled, name):
    """On a GPU, eager works on the items of a list at once, so what they share has no defined value."""
    expected = program_of((LOST | KEPT)[name])(example().cpu() if "list" in name else example())
    assert_close(compiled(example()), expected, check_device=False)


def traced_again(write, monkeypatch):
    monkeypatch.setattr(trace, "is_mistyped", lambda _: True)
    return stepwell.compile(program_of(write), (example(),))


def with_vmap(write, is_saved, tmp_path):
    program = program_of(write, torch.vmap(torch.neg))
    if not is_saved:
        return stepwell.compile(program, (example(),))
    if torch.__version__ < "2.13":
        pytest.skip("this PyTorch cannot save a vmap")
    module = type("Program", (torch.nn.Module,), {"forward": lambda self, x: program(x)})()
    torch.export.save(torch.export.export(module, (example(),)), tmp_path / "program.pt2")
    return stepwell.compile(torch.export.load(tmp_path / "program.pt2"))


@pytest.mark.parametrize("write", LOST)
def test_torch_compile_leaves_the_graph_to_eager(write):
    program = program_of(LOST[write])
    with pytest.warns(UserWarning, match=r"runs in eager PyTorch: .*test_lost_writes.py:\d+: \w+ writes through"):
        assert_close(torch.compile(program, backend="stepwell", dynamic=True)(example()), program(example()))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_that_is_left_to_eager_changes_its_input(dynamic):
    def program(x):
        x[:4].expand(3, 4).fill_(-1)
        return x * 2

    ours, theirs = example(), example()
    with pytest.warns(UserWarning, match="runs in eager PyTorch: .*fill_ writes through expand"):
        result = torch.compile(program, backend="stepwell", dynamic=dynamic)(ours)
    assert_close((result, ours), (program(theirs), theirs))


def test_strict_makes_that_an_error():
    with pytest.raises(Exception, match="fill_ writes through expand, which AOTAutograd can get wrong"):
        torch.compile(program_of(LOST["all rows"]), backend="stepwell", options={"strict": True})(example())


def test_a_write_inside_a_transform_leaves_it_switched_off():
    program = torch.vmap(lambda row: (row * 2).unfold(0, 1, 2).fill_(1).sum())
    with pytest.warns(UserWarning, match="writes through unfold"):
        assert torch.compile(program, backend="stepwell")(example().view(2, 4)).tolist() == [2, 2]
    assert not torch._C._are_functorch_transforms_active()


def pooled_head():
    layers = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.ReLU(inplace=True)
    return torch.nn.Sequential(*layers), torch.randn(2, 4, 3, 3).to(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "make",
    [
        pooled_head,
        lambda: (torch.nn.GRUCell(3, 4), torch.randn(2, 3)),
        lambda: (torch.nn.LSTMCell(3, 4), torch.randn(2, 3)),
    ],
    ids=["pooling", "GRU", "LSTM"],
)
def test_the_writes_inside_pytorchs_own_layers_are_compiled(make):
    layer, x = (each.to(DEVICE) for each in make())

    def loss(x):
        return sum(result.square().sum() for result in layer(x))

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs in eager PyTorch")
        losses = [each(x.requires_grad_()) for each in (torch.compile(loss, backend="stepwell"), loss)]
    assert_close(*((each, torch.autograd.grad(each, [x, *layer.parameters()])) for each in losses))


def test_a_write_in_a_checkpoint_is_seen():
    program = program_of(lambda y: checkpoint(lambda part: part.fill_(7) * 2, y.unfold(0, 2, 4), use_reentrant=False))
    with pytest.warns(UserWarning, match="writes through unfold"):
        assert_close(torch.compile(program, backend="stepwell")(example()), program(example()))


@pytest.mark.parametrize("write", LOST)
def test_a_program_that_is_traced_again_is_refused(write, monkeypatch):
    with pytest.raises(stepwell.StepwellError, match=r"types that it exported, since \w+ writes through"):
        traced_again(LOST[write], monkeypatch)


@pytest.mark.parametrize("write", KEPT)
def test_other_programs_are_traced_again(write, monkeypatch):
    check_result(traced_again(KEPT[write], monkeypatch), write)


@pytest.mark.parametrize("write", KEPT)
def test_torch_compile_takes_other_programs(write):
    program, options = program_of(KEPT[write]), {"strict": "list" not in write}  # those are fallbacks
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs in eager PyTorch")
        check_result(torch.compile(program, backend="stepwell", options=options), write)


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("write", LOST | KEPT)
def test_a_vmap_leaves_the_writes_beside_it_alone(write, is_saved, tmp_path):
    check_result(with_vmap((LOST | KEPT)[write], is_saved, tmp_path), write)


def test_a_diagonal_is_filled_wherever_its_input_lies():
    compiled, batch = torch.compile(lambda m: m.fill_diagonal_(0).sum(), backend="stepwell"), torch.ones(3, 2, 2)
    assert [compiled(matrix).item() for matrix in batch.to(DEVICE)] == [2, 2, 2]


def test_a_slice_with_dynamic_strides_is_changed_by_a_kernel():
    def step(keys, new, position):
        return keys.index_copy_(1, position, new).sum(1)

    compiled = torch.compile(step, backend="stepwell", dynamic=True, options={"strict": True})
    ours, theirs = torch.zeros(2, 2, 32, 6, device=DEVICE)
    for length in (8, 9):
        given = torch.full((2, 1, 6), float(length), device=DEVICE), torch.tensor([length - 1], device=DEVICE)
        assert_close((compiled(ours[:, :length], *given), ours), (step(theirs[:, :length], *given), theirs))


def test_an_input_whose_strides_stop_nesting_is_traced_again():
    def program(x):
        x[0].add_(100)
        return x * 2

    def check(shape, strides):
        ours, theirs = (torch.arange(200.0, device=DEVICE) for _ in range(2))
        result = compiled(ours.as_strided(shape, strides))
        assert_close((result, ours), (program(theirs.as_strided(shape, strides)), theirs))

    compiled = torch.compile(program, backend="stepwell", dynamic=True)
    check((3, 4), (20, 2))
    check((3, 4), (2, 20))
    with pytest.warns(UserWarning, match="changes an input whose elements may share memory"):
        check((3, 7), (6, 2))
