"""Downloads pretrained GPT-2, compiles it once for every length, and continues a text as eager PyTorch does.

python examples/gpt2_generate.py "The best way to learn how a compiler works is"
"""

import sys

import stepwell
import torch
import transformers

NAME = "openai-community/gpt2"


class NextToken(torch.nn.Module):
    """The score of each token that could follow."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False, logits_to_keep=1).logits[:, -1]


@torch.no_grad()
def generate(scores_after, tokens, count):
    for _ in range(count):
        tokens = torch.cat([tokens, scores_after(tokens).argmax(-1, keepdim=True)], dim=1)
    return tokens


def main(prompt="The best way to learn how a compiler works is", count=20):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = NextToken(transformers.AutoModelForCausalLM.from_pretrained(NAME)).to(device).eval()
    tokens = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(prompt)]], device=device)

    compiled = stepwell.compile(model, (tokens,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},), strict=True)
    text = generate(compiled, tokens, count)
    print(tokenizer.decode(text[0, 1:]))
    assert torch.equal(text, generate(model, tokens, count))
    print(f"matches eager; {len(compiled.report.kernels)} kernels")


if __name__ == "__main__":
    main(*sys.argv[1:2])
