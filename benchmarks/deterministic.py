"""Times scatter workloads under `deterministic=True`, beside eager with PyTorch's deterministic algorithms.

python benchmarks/deterministic.py
"""

import argparse
import sys
from functools import partial

import side_by_side

NAMES = ("scatter_4_hot_rows", "scatter_501_rows", "scatter_embedding_grad", "scatter_gnn", "scatter_uncontended")


def prepare(shrink, name):
    import torch
    from stepwell.compiler import Options, compile_program
    from stepwell.lowering.importer import read_program
    from stepwell.tools.devices import choose_device
    from stepwell.tools.measure import measure
    from stepwell.tools.timing import describe_machine, median_ms
    from workloads import WORKLOADS

    device = choose_device(None)
    torch.manual_seed(0)
    workload = WORKLOADS[name](device, shrink)
    program = read_program(workload.fn, workload.inputs)
    executable = compile_program(program, Options(deterministic=True), device=device)
    torch.testing.assert_close(executable(*workload.inputs), executable(*workload.inputs), rtol=0, atol=0)

    def time_both():
        result = measure(name, executable, program, (workload.inputs, {}), device)
        assert not result.problems, result.problems
        torch.use_deterministic_algorithms(True)  # only now, since it also fills each new tensor
        ours, eager = result.stepwell_ms, median_ms(partial(workload.fn, *workload.inputs), device)
        return (
            f"Stepwell {ours:.3f} ms, eager {eager:.3f} ms, {eager / ours:.2f}x on {describe_machine(device)['device']}"
        )

    return time_both


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="divide the long dimension by N")
    outcomes = dict(side_by_side.run(partial(prepare, parser.parse_args().shrink), NAMES, len(NAMES)))
    for name, outcome in outcomes.items():
        print(f"{name}: {'FAILED, ' * isinstance(outcome, Exception)}{outcome}")
    return int(any(isinstance(outcome, Exception) for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
