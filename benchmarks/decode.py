"""Token-by-token decoding of a Llama in plain PyTorch, with int4 weights and a static cache of keys and values.

python benchmarks/decode.py
"""

import argparse
import time
from functools import partial

import side_by_side
import stepwell
import torch
import torch.nn.functional as F
from stepwell.tools.devices import choose_device
from stepwell.tools.errors import first_line
from torch import nn

BF16 = torch.bfloat16
GROUP = 128  # weights that share a scale
HEAD = 128


class Int4Linear(nn.Module):
    """Two weights a byte, each from -8 to 7 times its group's scale."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.register_buffer("packed", torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8))
        self.register_buffer("scales", (torch.randn(outputs, inputs // GROUP, 1) / (5 * inputs**0.5)).to(BF16))

    def forward(self, x):
        values = torch.stack([self.packed & 15, self.packed >> 4], dim=-1).view(len(self.packed), -1, GROUP)
        return F.linear(x, ((values.to(BF16) - 8) * self.scales).flatten(1))


def rotate(x, cos, sin):
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, width, inner, key_heads, length):
        super().__init__()
        self.sizes = [width, key_heads * HEAD, key_heads * HEAD]
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5, dtype=BF16) for _ in range(2))
        self.project, self.mix = Int4Linear(width, sum(self.sizes)), Int4Linear(width, width)
        self.up, self.down = Int4Linear(width, 2 * inner), Int4Linear(inner, width)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, key_heads, length, HEAD, dtype=BF16))

    def forward(self, x, position, cos, sin, seen):
        query, key, value = (part.view(1, -1, 1, HEAD) for part in self.project(self.norms[0](x)).split(self.sizes, -1))
        self.keys.index_copy_(2, position, rotate(key, cos, sin))
        self.values.index_copy_(2, position, value)
        mixed = F.scaled_dot_product_attention(rotate(query, cos, sin), self.keys, self.values, seen, enable_gqa=True)
        x = x + self.mix(mixed.reshape(1, -1))
        gate, up = self.up(self.norms[1](x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, layers, width, inner, key_heads, vocabulary, length):
        super().__init__()
        self.length = length
        self.embed = nn.Embedding(vocabulary, width, dtype=BF16)
        self.layers = nn.ModuleList(Layer(width, inner, key_heads, length) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width, 1e-5, dtype=BF16), Int4Linear(width, vocabulary)

    def forward(self, token, position):
        angles = position * 500_000 ** (-torch.arange(0, HEAD, 2, device=token.device) / HEAD)
        seen = (torch.arange(self.length, device=token.device) <= position)[None]
        x = self.embed(token)
        for layer in self.layers:
            x = layer(x, position, angles.cos(), angles.sin(), seen)
        return self.head(self.norm(x))


def decode(step, tokens):
    """Milliseconds for each token, and the scores after each. All are fed the same tokens, so the scores compare."""
    positions, scores, times = torch.arange(len(tokens), device=tokens.device), [], []
    for at in range(len(tokens)):
        start = time.perf_counter()
        scores.append(step(tokens[at : at + 1].clone(), positions[at : at + 1].clone()).float())
        scores[-1].argmax().item()  # as a sampler would
        times.append(1000 * (time.perf_counter() - start))
    return sorted(times)[len(times) // 2], torch.cat(scores).cpu().numpy()


def prepare(arguments, way):
    device = choose_device(None)
    sizes = (256, 256, 1, 64, 32) if arguments.small else (4096, 14336, 8, 128256, 1024)
    torch.manual_seed(0)
    with device:
        step, tokens = Llama(arguments.layers, *sizes).requires_grad_(False), torch.randint(64, (32,))
    examples = tokens[:1].clone(), torch.zeros_like(tokens[:1])
    if way == "Stepwell":
        step = stepwell.compile(step, examples, freeze=True, strict=True)
        step(*examples)
    elif way == "torch.compile":
        step = side_by_side.compiled_peer(step, {"triton.cudagraphs": True}, *examples)
    return partial(decode, step, tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32, help="of the sizes of Llama 3 8B (default: 32, as it has)")
    parser.add_argument("--no-peers", action="store_true", help="leave out torch.compile")
    parser.add_argument("--small", action="store_true", help="a narrow model, to try this on a CPU")
    arguments, expected = parser.parse_args(), None
    ways = ["eager", "Stepwell", "torch.compile"][: 2 if arguments.no_peers else 3]
    for way, outcome in side_by_side.run(partial(prepare, arguments), ways, len(ways)):
        if isinstance(outcome, Exception):
            print(f"{way:15}FAILED: {first_line(outcome)}", flush=True)
            continue
        ms, scores = outcome[0], torch.from_numpy(outcome[1])
        expected = scores if expected is None else expected
        gap = (scores - expected).norm() / expected.norm()
        print(f"{way:15}{ms:8.3f} ms a token; scores {gap:.2%} from eager's", flush=True)


if __name__ == "__main__":
    main()
