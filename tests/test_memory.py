import re

import pytest
import stepwell
import torch
from harness import DEVICE, check


def allocates(compiled):
    return "host.alloc" in compiled.compiled.final.text


def test_an_in_place_op_on_an_input_needs_no_temporary():
    def update(x, y):
        x[2:].mul_(y[2:]).add_(1)
        return x

    assert not allocates(check(update, torch.randn(300), torch.randn(300), kernels=1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.add_(x.t().clone()),
        lambda x: x.copy_(x.roll(1, 0)),
        lambda x: x.sub_(x.amax(1, keepdim=True)),
        lambda x: ((old := x.clone()), x.mul_(2), (old @ x).t() + old)[2],
    ],
    ids=["transposed", "rolled", "reduced", "read later"],
)
def test_old_values_that_are_still_needed_are_not_overwritten(function):
    assert allocates(check(function, torch.randint(9, (70, 70)).float()))


def residual(x, weight):
    first = torch.conv1d(x, weight)
    return first, (torch.conv1d(first, weight) + first).relu()


@pytest.mark.parametrize(
    ("ending", "buffers"),
    [
        (lambda first, second, weight: torch.conv1d(second, weight), 0),
        (lambda first, second, weight: (first, torch.conv1d(second, weight)), 0),
        (lambda first, second, weight: second, 1),
        (lambda first, second, weight: (first, torch.conv1d(first.flip(2) * 2, weight), second[0]), 2),
    ],
    ids=["either operand", "one that is not returned", "a result is new", "a flipped read"],
)
def test_a_pointwise_result_takes_the_memory_of_a_temporary_that_is_done_with(ending, buffers):
    inputs = torch.randint(-2, 3, (2, 8, 300)).float(), torch.randint(-2, 3, (8, 8, 1)).float()
    compiled = check(lambda x, weight: ending(*residual(x, weight), weight), *inputs)
    assert compiled.compiled.final.text.count("host.alloc") == buffers


@pytest.mark.parametrize(
    "function",
    [
        lambda y, w: torch.conv1d(y.flip(2), w),
        lambda y, w: torch.conv1d(y + y[:1], w),
        lambda y, w: torch.conv1d(y * 2, y[:, :, :1]),
        lambda y, w: torch.conv1d(y.gather(2, y.long() % 300), w),
    ],
    ids=["flipped", "broadcast", "read later", "gathered"],
)
def test_a_temporary_that_is_still_needed_is_not_overwritten(function):
    inputs = torch.randint(-2, 3, (2, 8, 300)).float(), torch.randint(-2, 3, (8, 8, 1)).float()
    text = check(lambda x, w: function(torch.conv1d(x, w), w), *inputs).compiled.final.text
    assert re.search(r"host\.alloc.*\[2, 8, 300\]", text)


@pytest.mark.parametrize("dimensions", [1, 2])
def test_ir_that_overwrites_temporaries_can_be_compiled_again(tmp_path, dimensions):
    def branches(x, weight):
        convolve = getattr(torch, f"conv{dimensions}d")
        y = convolve(x, weight, padding=1)
        return convolve(y, weight, padding=1), convolve(y.relu(), weight, padding=1)

    shapes = (2, 8, *[16] * dimensions), (8, 8, *[3] * dimensions)
    inputs = [torch.randint(-2, 3, shape).float() for shape in shapes]
    first = stepwell.compile(branches, inputs, pipeline="decompose,simplify,write-in-place")
    (tmp_path / "final.mlir").write_text(first.compiled.final.text)
    again = stepwell.compile(tmp_path / "final.mlir", engine="kernel")
    torch.testing.assert_close(again(*inputs), branches(*inputs), rtol=0, atol=0)


def test_each_temporary_is_freed_after_its_last_use():
    def layers(x, weight):
        for _ in range(6):
            x = (x @ weight).tanh()
        return x

    ops = stepwell.compile(layers, (torch.randn(4, 4), torch.randn(4, 4))).compiled.final.module.walk()
    live = most = 0
    for op in ops:
        live += (op.name in ("host.alloc", "prim.call")) - len(op.operands) * (op.name == "host.free")
        most = max(most, live)
    assert (most, live) == (2, 1)


def peak_bytes(function, *inputs):
    with torch.no_grad():
        function(*inputs)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function(*inputs)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_peak_memory_is_no_higher_than_eagers(model):
    import transformers

    sizes = {"num_hidden_layers": 3, "hidden_size": 256, "num_attention_heads": 4, "vocab_size": 1000}
    network = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model, use_cache=False, **sizes))
    network, tokens = network.to(DEVICE).eval(), torch.randint(1000, (8, 256), device=DEVICE)
    compiled = stepwell.compile(network, (tokens,), cuda_graphs=False)  # a graph's memory would not be counted
    assert peak_bytes(compiled, tokens) <= peak_bytes(network, tokens)
