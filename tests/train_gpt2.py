"""Trains a small GPT-2 through `torch.compile(backend="stepwell")`, and checks that the loss follows eager's.

python tests/train_gpt2.py             # twenty steps, on the GPU if there is one
python tests/train_gpt2.py ddp fsdp    # the same in two processes on the CPU, under each wrapper
"""

import copy
import os
import sys
import tempfile

import torch
import transformers
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

STEPS = 20


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPPERS = {"ddp": lambda model: torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), "fsdp": sharded}


def losses_of(model, batch):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
    for _ in range(STEPS):
        logits = model(input_ids=batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def compare(label, wrap, device, rank=0):
    torch.manual_seed(0)
    sizes = dict(vocab_size=128, n_layer=2, n_embd=128, n_head=2, bos_token_id=0, eos_token_id=0, use_cache=False)
    config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model, batch = transformers.GPT2LMHeadModel(config).to(device), torch.randint(128, (2, 4, 33), device=device)[rank]
    eager = losses_of(wrap(copy.deepcopy(model)), batch)
    graphs, backend = [], torch._dynamo.lookup_backend("stepwell")
    counting = lambda graph, inputs: graphs.append(graph) or backend(graph, inputs)  # noqa: E731
    ours = losses_of(torch.compile(wrap(model), backend=counting), batch)
    assert graphs and ours[-1] < ours[0] - 0.5
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=0)
    print(f"{label}: {len(graphs)} graphs; loss from {ours[0]:.4f} to {ours[-1]:.4f}, eager's to {eager[-1]:.4f}")


def work(rank, names, folder):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for name in names:
        torch.compiler.reset()
        compare(f"{name}, rank {rank}", WRAPPERS[name], "cpu", rank)
    distributed.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1:]:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(work, (sys.argv[1:], folder), nprocs=2)
    else:
        compare("one process", lambda model: model, "cuda" if torch.cuda.is_available() else "cpu")
