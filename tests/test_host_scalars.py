"""CPU tensors without dimensions in a program on a GPU. With no GPU, it is traced on fake tensors and interpreted."""

import stepwell
import torch
from harness import DEVICE, ENGINES
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close


def compiled_for_gpu(program, x, *scalars):
    with FakeTensorMode():
        fake = torch.empty(x.shape, dtype=x.dtype, device="cuda")
    module = stepwell.import_program(program, (x if x.is_cuda else fake, *scalars))
    return [stepwell.compile(module, engine=engine, strict=True) for engine in ENGINES]


def test_literals_are_compiled_in():
    def program(x):
        x.select(0, 1).fill_(torch.tensor(7))  # what `x[1] = 7` does
        return x * torch.tensor(0.1, dtype=torch.float64) + torch.full((), 2)

    x = torch.randn(3, 4, device=DEVICE)
    for compiled in compiled_for_gpu(program, x):
        assert_close(compiled(x.clone()), program(x.clone()))
        assert "aten." not in compiled.compiled.host_source


def test_other_values_are_sent_on_each_call_and_after_each_change():
    def program(x, step):
        before = x * step.sqrt()
        step.add_(1)
        return before, torch.where(x > 0, x, step), step.to(x.device, copy=True), step * 2

    x = torch.randn(5, device=DEVICE)
    for compiled in compiled_for_gpu(program, x, torch.tensor(1.0)):
        ours, theirs = torch.tensor(4.0), torch.tensor(4.0)
        for _ in range(2):
            assert_close(compiled(x, ours), program(x, theirs))
        assert ours == 6


def test_arithmetic_does_not_round_one_to_16_bits():
    x, scale = torch.full((4,), 2.0**-10, dtype=torch.float16, device=DEVICE), torch.tensor(2.0**20)
    for compiled in compiled_for_gpu(lambda x, scale: (x * scale, scale * x), x, scale):
        assert_close(compiled(x, scale), (torch.full_like(x, 1024),) * 2)


def test_a_float_that_dynamo_made_a_tensor_is_converted_on_the_host():
    def program(x, scale):
        return x * torch.ops.prims.convert_element_type.default(scale, torch.float32)

    x, scale = torch.randn(4, device=DEVICE), torch.tensor(1.5, dtype=torch.float64)
    for compiled in compiled_for_gpu(program, x, scale):
        assert_close(compiled(x, scale), x * 1.5)
