"""Seconds to the first result of each whole model, and its peak memory. Each row is a new process with empty caches.

python benchmarks/first_result.py model_gpt2 model_bert_latency

The clock starts once torch, CUDA and the model are ready, and stops after the third call, so it covers CUDA graphs.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

MODELS = ["model_gpt2", "model_bert_latency", "model_llama_1b", "model_resnet50"]


def clock(torch):
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def measure(name, way, folder, shrink):
    """Seconds, and the most megabytes that tensors took, the weights included."""
    for variable in ("STEPWELL_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[variable] = tempfile.mkdtemp(dir=folder)
    import torch

    device = torch.zeros(1, device="cuda" if torch.cuda.is_available() else "cpu").device
    torch.set_grad_enabled(False)
    if way == "artifact":
        start = clock(torch)
        from stepwell import load

        imported = clock(torch)
        function = load(f"{folder}/saved")
        inputs = [value.to(device) for value in function.example_inputs[0]]
        function.weights.on(device)
        reading = clock(torch) - imported
    else:
        from workloads import WORKLOADS

        workload = WORKLOADS[name](device, shrink)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        inputs, start, reading = workload.inputs, clock(torch), None
        if way == "Stepwell":
            import stepwell

            function = stepwell.compile(workload.fn, inputs)
        else:
            function = torch.compile(workload.fn, options={"triton.cudagraphs": True})
    for _ in range(3):
        function(*inputs)
    seconds = clock(torch) - start
    megabytes = torch.cuda.max_memory_allocated() / 2**20 if device.type == "cuda" else 0
    if way == "Stepwell":
        function.save(f"{folder}/saved")
    loading = f", of which loading and reading the weights {reading:.2f} s" if reading else ""
    return f"{seconds:6.2f} s{loading}; peak {megabytes:.0f} MiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=MODELS, help="workloads (default: the four models)")
    parser.add_argument("--no-peers", action="store_true", help="leave out torch.compile")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="small models, to try this on a CPU")
    arguments = parser.parse_args()
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            for way in ["Stepwell", "artifact", "torch.compile"][: 2 if arguments.no_peers else 3]:
                with ProcessPoolExecutor(1, get_context("spawn")) as worker:
                    result = worker.submit(measure, name, way, folder, arguments.shrink).result()
                print(f"{name:20}{way:15}{result}", flush=True)


if __name__ == "__main__":
    main()
