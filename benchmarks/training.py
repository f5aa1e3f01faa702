"""Twenty training steps through each back end of torch.compile. The losses must follow eager's; then a step is timed.

python benchmarks/training.py gpt2 gcn min_gru

A step is the forward pass, the backward pass and a fused AdamW.
"""

import argparse
import statistics
from functools import partial
from itertools import product

import side_by_side
import torch
import torch.nn.functional as F
from stepwell.tools.devices import choose_device
from stepwell.tools.errors import first_line
from stepwell.tools.timing import median_ms
from workloads import zipf

STEPS = 20
ROUNDS = 25  # on a GPU, where one timing holds only two or three long steps


def gpt2(device, shrink):
    import transformers

    sizes = {} if shrink == 1 else dict(n_layer=1, n_embd=64, n_head=1, vocab_size=99, bos_token_id=0, eos_token_id=0)
    config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False, **sizes)
    tokens = torch.randint(config.vocab_size, (8, max(1024 // shrink, 8) + 1), device=device)

    def loss(model, given, wanted):
        with torch.autocast(device.type, torch.bfloat16):
            return F.cross_entropy(model(input_ids=given).logits.flatten(0, 1), wanted.flatten())

    with device:
        return transformers.GPT2LMHeadModel(config), loss, (tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())


def gcn(device, shrink):
    """Both ends of the edges follow Zipf's law, as in a social graph."""
    from torch_geometric.nn import GCNConv

    nodes, width, classes = max(200_000 // shrink, 16), 64, 16
    edges = torch.stack([zipf(20 * nodes, nodes, device) for _ in range(2)])
    edges = torch.cat([edges, torch.arange(nodes, device=device).expand(2, -1)], dim=1)
    layers = torch.nn.ModuleList(GCNConv(width, out, add_self_loops=False) for out in (width, classes)).to(device)

    def loss(layers, x, edges, labels):
        return F.cross_entropy(layers[1](layers[0](x, edges).relu(), edges), labels)

    x = torch.randn(nodes, width, device=device)
    return layers, loss, (x, edges, x[:, :classes].argmax(1))


def min_gru(device, shrink):
    """The parallel form of its paper, in logarithms, which needs only cumsum and logcumsumexp."""
    width = 128
    layers = torch.nn.ModuleList(torch.nn.Linear(width, 2 * width) for _ in range(2)).to(device)

    def loss(layers, x, target):
        for layer in layers:
            gate, candidate = layer(x).chunk(2, dim=-1)
            log_candidate = torch.where(candidate >= 0, (candidate.relu() + 0.5).log(), F.logsigmoid(candidate))
            kept = F.logsigmoid(-gate).cumsum(1)
            x = (kept + (F.logsigmoid(gate) + log_candidate - kept).logcumsumexp(1)).exp()
        return F.mse_loss(x, target)

    x = torch.randn(4, max(16384 // shrink, 8), width, device=device)
    return layers, loss, (x, x.roll(1, 1).sigmoid())


PROGRAMS = {program.__name__: program for program in (gpt2, gcn, min_gru)}


def train(model, loss_of, inputs):
    """The losses of the first steps, and a function that takes another."""
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)

    @torch.enable_grad()
    def step():
        loss = loss_of(model, *inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return torch.stack([step() for _ in range(STEPS)]), step


@torch.enable_grad()
def prepare(shrink, job):
    (name, backend), device = job, choose_device(None)
    torch.manual_seed(0)
    model, loss_of, inputs = PROGRAMS[name](device, shrink)
    if backend == "inductor":
        loss_of = side_by_side.compiled_peer(loss_of, {}, model, *inputs)
    elif backend == "stepwell":
        loss_of = torch.compile(loss_of, backend=backend)
    losses, step = train(model, loss_of, inputs)
    rounds = range(ROUNDS if device.type == "cuda" else 1)
    return lambda: (losses.tolist(), statistics.median(median_ms(step, device) for _ in rounds))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS), help=f"of {', '.join(PROGRAMS)} (default: all)")
    parser.add_argument("--no-peers", action="store_true", help="leave out Inductor")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="divide the long dimension by N")
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="compile N programs side by side")
    arguments, expected = parser.parse_args(), {}
    jobs = list(product(arguments.names, ["eager", "stepwell", "inductor"][: 2 if arguments.no_peers else 3]))
    for (name, backend), outcome in side_by_side.run(partial(prepare, arguments.shrink), jobs, arguments.workers):
        if isinstance(outcome, Exception):
            print(f"{name:10}{backend:10}FAILED: {first_line(outcome)}", flush=True)
            continue
        losses, ms = outcome
        gap = max(abs(loss / wanted - 1) for loss, wanted in zip(losses, expected.setdefault(name, losses)))
        ending = f"loss from {losses[0]:.4f} to {losses[-1]:.4f}, at most {gap:.3%} from eager's"
        print(f"{name:10}{backend:10}{ms:9.3f} ms a step; {ending}", flush=True)


if __name__ == "__main__":
    main()
