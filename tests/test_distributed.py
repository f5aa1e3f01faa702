"""`torch.compile(backend="stepwell")` under DistributedDataParallel and FSDP, in two gloo processes on the CPU."""

import copy
import os
import subprocess
import sys

import torch
from torch import distributed, nn


class Block(nn.Linear):
    def forward(self, x):
        return x + nn.functional.gelu(x @ self.weight + self.bias)


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
    return loss, [getattr(weight, "full_tensor", weight.detach)() for weight in model.parameters()]


def work(rank, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(Block(8, 8))
    x, backend, mesh = (
        torch.randn(2, 4, 8)[rank],
        torch._dynamo.lookup_backend("stepwell"),
        init_device_mesh("cpu", (2,)),
    )
    expected, graphs = train(nn.parallel.DistributedDataParallel(copy.deepcopy(model)), x), []

    def compiled(module):
        return torch.compile(module, backend=lambda *given: graphs.append(given) or backend(*given))

    torch.testing.assert_close(train(compiled(nn.parallel.DistributedDataParallel(copy.deepcopy(model))), x), expected)
    assert len(graphs) == 1
    torch.compiler.reset()
    model[0] = compiled(model[0])
    torch.testing.assert_close(train(fully_shard(model, mesh=mesh), x), expected)
    assert len(graphs) == 2
    distributed.destroy_process_group()


def test_both_wrappers_train_as_eager_does(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    commands = [[sys.executable, __file__, str(rank), tmp_path / "store"] for rank in range(2)]
    workers = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
