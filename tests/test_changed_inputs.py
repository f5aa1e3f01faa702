"""Under `torch.compile`, a graph changes an input whose memory another input may share, now or in a later call."""

import itertools
import random
import warnings

import pytest
import torch
from harness import DEVICE
from stepwell.tensor_memory import find_overlap
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

APART = {
    "in two storages": lambda memory: (memory[:4], memory[4:8].clone()),
    "side by side": lambda memory: (memory[:4], memory[4:8]),
    "further apart": lambda memory: (memory[8:], memory[1:5]),
}
OVERLAPPING = {
    "by half": lambda memory: (memory[:4], memory[2:6]),
    "further on": lambda memory: (memory[5:9], memory[4:8]),
    "twins": lambda memory: (memory[:4], memory[:4]),
}


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def program(changed, other):
    changed.add_(100)
    return changed * other


def check(compiled, pick):
    ours, theirs = (torch.arange(12.0, device=DEVICE) for _ in range(2))
    assert_close((compiled(*pick(ours)), ours), (program(*pick(theirs)), theirs))


@pytest.mark.parametrize("first", APART)
def test_only_the_calls_that_overlap_run_in_eager(first):
    compiled = torch.compile(program, backend="stepwell", options={"strict": True})
    for pick in OVERLAPPING.values():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*in eager PyTorch")
            for name in (first, *APART):
                check(compiled, APART[name])
        with pytest.warns(UserWarning, match="a call of graph .* shares memory with another"):
            check(compiled, pick)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first", OVERLAPPING)
def test_a_graph_whose_examples_overlap_runs_in_eager(first, dynamic):
    compiled = torch.compile(program, backend="stepwell", dynamic=dynamic)
    with pytest.warns(UserWarning, match="shares memory with another, which AOTAutograd can get wrong"):
        for pick in (OVERLAPPING[first], *APART.values(), *OVERLAPPING.values()):
            check(compiled, pick)


def test_so_does_one_whose_examples_are_not_plainly_apart():
    compiled = torch.compile(program, backend="stepwell")
    with pytest.warns(UserWarning, match="shares memory with another"):
        check(compiled, lambda memory: (memory[:4:2], memory[4:8:2]))
    check(compiled, lambda memory: (memory[8::2], memory[1:5:2]))


def test_the_tensors_inside_a_wrapper_count():
    def wrapped(pick):
        return [TwoTensor(*pair) for pair in zip(*(pick(torch.arange(12.0, device=DEVICE)) for _ in range(2)))]

    compiled = torch.compile(program, backend="stepwell")
    for pick in (APART["in two storages"], OVERLAPPING["by half"]):
        assert_close(compiled(*wrapped(pick)).a, program(*wrapped(pick)).a)


VIEWS = {
    "a chunk": lambda x: x.chunk(2)[-1],
    "a reshape": lambda x: x.reshape(x.shape),
    "the end": lambda x: x[x.shape[0] - 2 :],
    "a detached column": lambda x: x.detach()[:, None],
}


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("view", VIEWS)
def test_a_returned_view_of_a_changed_input_lies_where_eagers_does(view, step):
    view = VIEWS[view]
    compiled = torch.compile(lambda x: view(x.add_(1)), backend="stepwell", options={"strict": True})
    for length, start in ((9, 0), (19, 0), (15, 3), (17, 1)):  # of which the first is traced as static
        ours, theirs = (torch.arange(float(length), device=DEVICE)[start::step] for _ in range(2))
        actual, expected = compiled(ours), view(theirs.add_(1))
        assert_close((actual, actual.storage_offset()), (expected, expected.storage_offset()))


def test_such_a_view_has_eagers_gradient():
    def program(y):
        return y.relu_().chunk(2)[-1]

    compiled = torch.compile(program, backend="stepwell", dynamic=True, options={"strict": True})
    x = torch.randn(7, 3, device=DEVICE, requires_grad=True)
    assert_close(*(torch.autograd.grad(each(x * 2).square().sum(), x) for each in (compiled, program)))


def test_one_that_cannot_be_placed_leaves_its_graph_to_eager():
    compiled = torch.compile(lambda x: x.add_(1).chunk(2)[-1].view(torch.int32), backend="stepwell", dynamic=True)
    x = torch.arange(7.0, device=DEVICE)
    with pytest.warns(UserWarning, match="returns a view with dynamic sizes"):
        assert compiled(x).view(torch.float32).tolist() == [5, 6, 7]


def test_a_list_of_wrappers_is_changed():
    def square(x):
        torch._foreach_mul_([x], [x])
        return x * 2

    threes = TwoTensor(*(torch.full((2,), 3.0, device=DEVICE) for _ in range(2)))
    assert torch.compile(square, backend="stepwell")(threes).a.tolist() == [18, 18] and threes.b.tolist() == [9, 9]


def test_the_changed_input_itself_may_be_returned_at_any_size():
    compiled = torch.compile(lambda x: x.add_(1).relu_(), backend="stepwell", dynamic=True, options={"strict": True})
    x = torch.zeros(5, device=DEVICE)
    assert compiled(x) is x and x.tolist() == [1] * 5


def test_an_overlap_is_found_if_and_only_if_there_is_one():
    memory, chance = torch.zeros(24), random.Random(0)
    for _ in range(500):
        spans = [range(start := chance.randrange(20), start + chance.randrange(5)) for _ in range(4)]
        written = chance.sample(range(4), chance.randrange(3))
        meeting = [(a, b) for a, b in itertools.product(written, range(4)) if a != b and {*spans[a]} & {*spans[b]}]
        assert find_overlap([memory[span.start : span.stop] for span in spans], written) in (meeting or [None])
