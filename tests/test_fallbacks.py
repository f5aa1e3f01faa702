"""Ops that are left to PyTorch must see, and leave behind, what they would in eager."""

import pytest
import stepwell
import torch
from harness import DEVICE, check, on_device

CALLS = []


@torch.library.custom_op("fallback_tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(1)
    total.add_(x)


@torch.library.custom_op("fallback_tests::record", mutates_args=[])
def record(x: torch.Tensor, label: int) -> torch.Tensor:
    CALLS.append(label)
    return x.clone()


record.register_fake(lambda x, label: torch.empty_like(x))


def runs(program, *inputs, **options):
    """`check`, for programs whose exact list of fallbacks is beside the point."""
    fallbacks = stepwell.compile(program, tuple(on_device(inputs))).report.fallbacks
    assert fallbacks
    return check(program, *inputs, fallbacks=fallbacks, **options)


def test_a_custom_op_mutates_views_and_sees_its_own_writes():
    def program(x):
        y = x * 2
        before = y + 0
        accumulate(y[1], x[0])
        accumulate(x, x)
        return before, y

    runs(program, torch.randn(3, 4))


def test_custom_ops_are_neither_merged_nor_dropped_nor_reordered():
    def program(x):
        late = record(x.cumsum(0), 1)
        return record(x, 2) + record(x, 2) + late

    compiled = runs(program, torch.randn(4))
    CALLS.clear()
    compiled(torch.randn(4, device=DEVICE))
    assert CALLS == [1, 2, 2]


def test_random_ops_draw_what_eager_draws():
    def program(x):
        first = torch.rand_like(x.cumsum(0))
        torch.rand(7, device=x.device)
        x[1].normal_()
        return first, torch.rand_like(x) - torch.rand_like(x), torch.dropout(x, 0.5, True)

    x = torch.randn(3, 4)
    compiled = stepwell.compile(program, tuple(on_device([x])))
    results = []
    for function in (compiled, program):
        torch.manual_seed(0)
        results.append(function(*on_device([x])))
    torch.testing.assert_close(*results)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a failed assertion on a GPU spoils the process")
def test_an_assertion_sees_the_value_of_its_moment():
    def program(x):
        y = x.sum()
        y.neg_()
        torch._assert_async(y > 0, "not positive")
        return y.neg_()

    compiled = runs(program, -torch.ones(3))
    with pytest.raises(stepwell.StepwellError, match="not positive"):
        compiled(torch.ones(3))


def test_writes_through_views_of_another_dtype():
    def program(x):
        y = x * 2
        pairs = torch.view_as_complex(y[1:])
        pairs[1].mul_(1j)
        y[0] = y[2]
        y[1].add_(1)
        pairs.imag[0].zero_()
        return y, pairs, pairs.abs()

    runs(program, torch.randn(3, 4, 2))


def test_a_complex_input_is_mutated_in_part():
    def program(z):
        z[1:, ::2].mul_(2)
        torch.view_as_real(z)[0, :, 1] += 1
        return z.real, z.conj() * 2, z.t().reshape(-1)

    runs(program, torch.randn(5, 4, dtype=torch.complex64)[2:])


def test_views_of_another_width():
    def program(x):
        y = x + 1
        y.view(torch.uint8)[:, ::4] = 0
        return y, y.view(torch.int64)

    runs(program, torch.randint(1 << 20, (3, 4), dtype=torch.int32))


def test_fp8_is_left_to_pytorch():
    def program(x):
        small = (x * 2).to(torch.float8_e4m3fn)
        small[0] = small[1]
        return small.t()[1:].float() + 1

    runs(program, torch.randn(3, 4))


def test_as_strided_counts_from_the_start_of_the_callers_memory():
    def program(x):
        x[1:].as_strided((2,), (1,), 4).add_(1)
        return x * 2

    runs(program, torch.randn(12)[4:10])


def test_as_strided_around_a_changed_input_is_refused():
    with pytest.raises(stepwell.StepwellError, match="memory around an input"):
        stepwell.compile(lambda x: x.add_(1).as_strided((2,), (1,), 0) * 2, (torch.randn(12)[4:10],))


@pytest.mark.gpu
def test_mixed_devices():
    def program(x):
        on_host = (x * 2).cpu()
        on_host[0].add_(1)
        x[1].copy_(on_host[0])
        return on_host, x * on_host.sum() + on_host.to(x.device)

    runs(program, torch.randn(3, 4))


def test_an_unused_result_may_have_another_shape_than_was_traced():
    inputs = torch.randn(5, 5).bfloat16(), torch.tensor([0, 1, 2, 3]), torch.tensor([0, 2])
    bags = lambda table, rows, starts: torch.nn.functional.embedding_bag(rows, table, starts, mode="sum")  # noqa: E731
    check(bags, *inputs, fallbacks=["aten.embedding_bag.padding_idx"])
