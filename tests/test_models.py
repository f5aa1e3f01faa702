"""Models from Hugging Face, with few layers and random weights: no fallback, at fixed and at dynamic sizes."""

import pytest
import stepwell
import torch
import transformers
from harness import DEVICE, check
from torch.export import Dim
from torch.testing import assert_close

SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 128, "vocab_size": 64, "use_cache": False}
CONFIGS = {
    "gpt2": SIZES | {"bos_token_id": 0, "eos_token_id": 0},
    "bert": SIZES | {"intermediate_size": 128},
    "llama": SIZES | {"intermediate_size": 128, "num_key_value_heads": 1},
    "resnet": {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 2]},
}


class Features(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **CONFIGS[name]))

    def forward(self, x):
        return self.model(x).last_hidden_state


def example(name, batch, length):
    if name == "resnet":
        return torch.randn(batch, 3, 32, 32, device=DEVICE)
    return torch.randint(64, (batch, length), device=DEVICE)


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_a_model_matches_eager(name, is_dynamic):
    model = Features(name).to(DEVICE).eval()
    shapes = (dict.fromkeys([0] if name == "resnet" else [0, 1], Dim.DYNAMIC),) if is_dynamic else None
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compiled = stepwell.compile(model, (example(name, 2, 12),), dynamic_shapes=shapes, strict=True)
        for batch, length in [(2, 12), (3, 21) if is_dynamic else (2, 12)] * 3:
            x = example(name, batch, length)
            assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4, check_stride=True)
    origins = [remark.origin for remark in compiled.report.remarks]
    assert "channels-last" in origins if name == "resnet" else origins.count("fold-masks") == 2
    assert sum("cos(" in kernel.source for kernel in compiled.report.kernels) == (name == "llama")
    assert "cannot be replayed" not in str(compiled.report.remarks)


def test_a_cache_that_attention_reads_is_updated_in_place():
    def step(cache, x, position):
        cache.index_copy_(2, position, x)
        seen = torch.arange(cache.shape[2], device=x.device) <= position
        return torch.nn.functional.scaled_dot_product_attention(x, cache, cache, seen[None])

    compiled = check(step, torch.randn(1, 2, 16, 32), torch.randn(1, 2, 1, 32), torch.tensor([5]))
    assert "host.write" not in compiled.compiled.final.text
