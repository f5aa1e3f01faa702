"""`freeze=True`: weights as constants."""

import pytest
import stepwell
import torch
from harness import DEVICE, Counter
from stepwell import StepwellError
from torch import nn
from torch.export import Dim
from torch.testing import assert_close


def module_of(forward, **weights):
    module = type("Model", (nn.Module,), {"forward": forward})()
    for name, weight in weights.items():
        module.register_buffer(name, weight.to(DEVICE))
    return module


def weight_bytes(compiled):
    return sum(tensor.nbytes for tensor in compiled.weights.tensors)


@torch.no_grad()
def test_weights_are_repacked_once_and_belong_to_the_program(tmp_path):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3)).to(DEVICE).eval()
    model[1].running_var.uniform_(0.5, 2)
    x, shapes = torch.randn(2, 4, 8, 8, device=DEVICE), ({0: Dim.DYNAMIC},)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        live, frozen = (stepwell.compile(model, (x,), dynamic_shapes=shapes, freeze=on) for on in (False, True))
        expected = model(x)
        for tensor in model.state_dict().values():
            tensor.zero_()
        frozen.save(tmp_path / "saved")
        assert_close([frozen(x), stepwell.load(tmp_path / "saved")(x)], [expected] * 2, check_stride=True)
    assert len(frozen.report.kernels) == len(live.report.kernels) - 2
    assert "rsqrt" not in "".join(kernel.source for kernel in frozen.report.kernels)


def test_a_product_of_weights_is_folded_and_quantised_weights_stay_packed():
    def forward(self, x, *, gain):
        values = torch.stack([self.packed & 15, self.packed >> 4], dim=-1).flatten(1)
        return x @ (self.up @ self.down).t() * gain + x @ (values * self.scale.exp()).t()

    packed, scale = torch.randint(-8, 8, (2048, 512), dtype=torch.int8), torch.randn(2048, 1) / 8 - 6
    model = module_of(
        forward, up=torch.randn(1, 600) / 30, down=torch.randn(600, 1024) / 30, packed=packed, scale=scale
    )
    inputs = {"x": torch.randn(3, 1024, device=DEVICE), "gain": torch.randn(3, 1, device=DEVICE)}
    frozen = stepwell.compile(model, inputs, freeze=True)
    assert_close(frozen(**inputs), model(**inputs), rtol=1e-4, atol=1e-4)
    assert weight_bytes(frozen) == packed.nbytes + scale.nbytes + 4 * 1024


def test_a_constant_result_is_fresh_and_random_ops_stay_random():
    model = module_of(lambda self, x: (self.w.exp().t(), self.w @ self.w, torch.rand_like(self.w) + x), w=torch.eye(3))
    x = torch.zeros(3, device=DEVICE)
    frozen = stepwell.compile(model, (x,), freeze=True)
    first = frozen(x)
    first[0].zero_(), first[1].zero_()
    second = frozen(x)
    assert_close(second[:2], model(x)[:2], check_stride=True)
    assert not torch.equal(first[2], second[2])


def test_state_that_the_program_changes_stays_live():
    model, twin, x = Counter().to(DEVICE), Counter().to(DEVICE), torch.ones(4, device=DEVICE)
    frozen = stepwell.compile(model, (x,), freeze=True)
    assert_close([frozen(x), frozen(x), model.total], [twin(x), twin(x), twin.total])
    model.scale.data = model.total
    with pytest.raises(StepwellError, match="cannot freeze 'scale', which shares memory with 'total'"):
        stepwell.compile(model, (x,), freeze=True)


@torch.no_grad()
@pytest.mark.parametrize("ending", [lambda y: y.flatten(1).relu_(), lambda y: y.as_strided((3, 3), (2, 1))])
def test_weights_are_frozen_where_the_program_depends_on_strides(ending):
    model = module_of(lambda self, x: ending(x * self.scale.exp()), scale=torch.randn(3, 4))
    x = torch.randn(2, 3, 4, device=DEVICE)
    frozen, expected = stepwell.compile(model, (x,), freeze=True), model(x)
    model.scale.zero_()
    assert_close(frozen(x), expected)
    assert "exp(" not in "".join(kernel.source for kernel in frozen.report.kernels)


def test_the_callers_autocast_does_not_reach_what_is_folded():
    model = module_of(lambda self, x: x * (self.a @ self.a).cos(), a=torch.randn(8, 8) * 9)
    x = torch.ones(8, 8, device=DEVICE)
    exported = torch.export.export(model, (x,))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        frozen = stepwell.compile(exported, freeze=True)
    assert_close(frozen(x), model(x), atol=1e-3, rtol=0)


def test_a_long_chain_of_constants_is_folded():
    def forward(self, x):
        value = self.start
        for _ in range(1100):
            value = value + 1
        return x + value

    x = torch.zeros(2, device=DEVICE)
    assert stepwell.compile(module_of(forward, start=torch.zeros(2)), (x,), freeze=True)(x).tolist() == [1100] * 2
