"""Runs benchmarks in rounds of worker processes, which compile side by side and then take turns to time alone."""

import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from threading import BrokenBarrierError

_LONGEST_WAIT = 1800  # seconds, for a worker that may have died
turn = None  # in a worker, the lock on the GPU


def run(prepare, jobs, workers):
    """Yields each job with its result or its exception. `prepare(job)` compiles, and gives the function that times."""
    context = get_context("spawn")
    for start in range(0, len(jobs), workers):  # in new processes, since a faulty kernel spoils the GPU for its own
        batch = jobs[start : start + workers]
        shared = context.RLock(), context.Barrier(len(batch))
        with ProcessPoolExecutor(len(batch), context, _start_worker, shared) as pool:
            for job, future in [(job, pool.submit(_run_job, prepare, job)) for job in batch]:
                yield job, future.exception() or future.result()


def _start_worker(lock, barrier):
    global turn, _barrier
    turn, _barrier = lock, barrier


def _run_job(prepare, job):
    import torch

    try:
        with torch.no_grad():
            measure = prepare(job)
        torch.cuda.empty_cache()
    finally:
        with suppress(BrokenBarrierError):
            _barrier.wait(_LONGEST_WAIT)
    with turn, torch.no_grad():
        try:
            return measure()
        finally:
            torch.cuda.empty_cache()


def rested_ms(call, device):
    """Tensor cores take a GPU to its power limit, so whatever is timed next would start at a lower clock rate."""
    from stepwell.tools.timing import median_ms

    time.sleep(0.3)
    return median_ms(call, device)


def in_turns(calls, timer, rounds):
    """The median time of each call over several rounds, so that a drift in the GPU's clock rate meets all alike."""
    times = [{name: timer(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in calls}


def interleaved_ms(calls, device, rounds=40):
    """For calls that hold a GPU at its power limit: single calls in shuffled order meet the same clock rates."""
    import torch

    cache_filler, shuffler = torch.empty(2**28, dtype=torch.uint8, device=device), random.Random(0)
    spans = {name: [] for name in calls}
    with torch.cuda.device(device):
        for _ in range(rounds):
            for name in shuffler.sample(list(calls), len(calls)):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                cache_filler.zero_()
                start.record()
                calls[name]()
                end.record()
                spans[name].append((start, end))
        torch.cuda.synchronize()
    return {name: statistics.median(start.elapsed_time(end) for start, end in spans[name]) for name in calls}


def compiled_peer(function, options, *inputs, **keywords):
    """`torch.compile`, called once. It times its own candidates only in a turn, or others would disturb its choice."""
    import torch
    from torch._inductor.runtime.benchmarking import benchmarker

    def in_turn(*args, **kwargs):
        with turn:
            return type(benchmarker).benchmark_gpu(benchmarker, *args, **kwargs)

    benchmarker.benchmark_gpu = in_turn
    runner = torch.compile(function, options=options, dynamic=False)
    runner(*inputs, **keywords)
    return runner
