"""Compile time by pass, for generated graphs that mix pointwise ops, reductions, scans and products. Needs no GPU.

python benchmarks/compile_time.py 1000 10000

The graph is built as FX nodes, so torch.export's own time is left out, and so is Triton's.
"""

import argparse
import os
import random
import tempfile
import time
from unittest.mock import patch

import stepwell
import torch

aten = torch.ops.aten
SIDE = 256


def generate(nodes, seed=0):
    """Ops in random order, so that few kernels are alike. Each reads the latest value, and may read an older one."""
    choose, graph = random.Random(seed), torch.fx.Graph()
    square, column = torch.empty(SIDE, SIDE), torch.empty(SIDE, 1)

    def call(op, *arguments, like=square):
        node = graph.call_function(op, arguments)
        node.meta["val"] = like
        return node

    def pointwise(latest, older):
        if choose.random() < 0.4:
            return call(choose.choice([aten.tanh.default, aten.relu.default, aten.sigmoid.default]), latest)
        return call(choose.choice([aten.add.Tensor, aten.mul.Tensor, aten.maximum.default]), latest, older)

    def reduction(latest, older):
        op = choose.choice([aten.amax.default, aten.mean.dim])
        return call(aten.sub.Tensor, older, call(op, latest, [1], True, like=column))

    def scan(latest, older):
        return call(aten.cumsum.default, latest, choose.randrange(2))

    def product(latest, older):
        return call(aten.mm.default, latest, older)

    values = [graph.placeholder("x")]
    values[0].meta["val"] = square
    while len(graph.nodes) <= nodes:
        (step,) = choose.choices([pointwise, reduction, scan, product], weights=[14, 3, 1, 2])
        values.append(step(values[-1], choose.choice(values[-8:])))
    graph.output(values[-1])
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def measure(nodes):
    """Seconds by step, and the number of distinct kernels. The cache is empty, since a cached program runs no pass."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, STEPWELL_CACHE_DIR=folder):
        graph, start = generate(nodes), time.perf_counter()
        report = stepwell.compile(graph, strict=True).report
        total = time.perf_counter() - start
    return report.timings | {"other": total - sum(report.timings.values()), "total": total}, len(report.kernels)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", type=int, default=[1000, 10_000], help="numbers of nodes")
    sizes = parser.parse_args().sizes
    if min(sizes) < 1:
        parser.error("a graph needs at least one node")
    measure(100)  # imports and caches are paid for once, whatever the graph
    timings, kernels = zip(*map(measure, sizes))
    print(f"{'nodes':18}" + "".join(f"{size:>10}" for size in sizes) + "   growth per node (1 is linear)")
    print(f"{'kernels':18}" + "".join(f"{count:>10}" for count in kernels))
    for step in timings[0]:
        growth = timings[-1][step] / sizes[-1] / (timings[0][step] / sizes[0])
        print(f"{step:18}" + "".join(f"{seconds[step]:>9.2f}s" for seconds in timings) + f"{growth:>7.2f}")


if __name__ == "__main__":
    main()
