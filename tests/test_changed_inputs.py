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


@pytest.mark.parametrize(
    "view", [lambda x: x.chunk(2)[-1], lambda x: x.reshape(x.shape), lambda x: x[x.shape[0] - 2 :]]
)
def test_a_returned_view_of_a_changed_input_lies_where_eagers_does(view):
    compiled = torch.compile(lambda x: view(x.add_(1)), backend="stepwell")
    with pytest.warns(UserWarning, match="returns a view with dynamic sizes"):
        for length in (9, 19, 15):  # of which the first is traced as static
            ours, theirs = (torch.arange(float(length), device=DEVICE)[1::2] for _ in range(2))
            assert_close(compiled(ours), view(theirs.add_(1)))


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
