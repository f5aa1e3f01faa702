"""Runs PyTorch's OpInfo samples through Stepwell, and fails if an entry is wrong or crashes.

python tests/opinfo/run.py 'nn.functional.*_loss' sum --engine gpu --workers 16 --json results.jsonl
"""

import argparse
import json
import os
import signal
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import asdict
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # samples provoke warnings on purpose
sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from entries import DTYPES, VERDICTS, Outcome, Settings, all_entries, run_entry
from workers import Lost, Workers

ENTRY_SECONDS = 120  # after which a worker counts as hung
# The slowest entries go first, so that no worker is left with one at the end. On a GPU, eager compiles the first few.
SLOW = (
    "jiterator*",
    "*polygamma*",
    "special.zeta",
    "special.*",
    "*pool*",
    "*interpolate*",
    "*attention*",
    "*norm*",
    "*loss*",
)


def slowest_first(names):
    return sorted(names, key=lambda name: [not fnmatchcase(name, pattern) for pattern in SLOW])


def describe(outcome):
    detail = outcome.reason or " ".join(outcome.fallbacks or outcome.library_calls)
    return f"{outcome.verdict:12} {outcome.name} {detail}"


def summarise(outcomes, names):
    fallbacks = Counter(op.removeprefix("aten.") for outcome in outcomes for op in outcome.fallbacks)
    if fallbacks:
        print("\ncommonest fallbacks:", ", ".join(f"{op} ({count})" for op, count in fallbacks.most_common(20)))
    for verdict in ("strides", "crash", "wrong"):
        for outcome in sorted((each for each in outcomes if each.verdict == verdict), key=lambda each: each.name):
            print(describe(outcome))
    slowest = sorted(outcomes, key=lambda each: -each.seconds)[:10]
    print("slowest:", ", ".join(f"{each.name} ({each.seconds:.0f} s)" for each in slowest))
    finished = {outcome.name for outcome in outcomes}
    if unfinished := [name for name in names if name not in finished]:
        print("unfinished:", *unfinished)
    counts = Counter(outcome.verdict for outcome in outcomes)
    print(f"\n{len(outcomes)} of {len(names)} entries ran, on {sum(each.checked for each in outcomes)} samples", end="")
    print(f" ({sum(each.skipped for each in outcomes)} more were skipped: PyTorch cannot run or export them)")
    for verdict, meaning in VERDICTS.items():
        print(f"{counts[verdict]:5} {meaning}")
    return counts["crash"] + counts["wrong"] == 0 and len(outcomes) == len(names)


def main(arguments=None):
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of entries, with shell wildcards")
    parser.add_argument("--engine", choices=["kernel", "gpu"], default="gpu" if torch.cuda.is_available() else "kernel")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--samples", type=int, default=3, help="for each dtype")
    parser.add_argument("--dtypes", default=",".join(DTYPES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--assemble", action="store_true", help="also build the kernels for sm_90")
    parser.add_argument("--dynamic", action="store_true", help="leave every size symbolic that export can")
    parser.add_argument("--special", action="store_true", help="put infinities and NaNs among the inputs")
    parser.add_argument("--gradients", action="store_true", help="compare gradients, through torch.compile")
    parser.add_argument("--saved", action="store_true", help="save each export as a .pt2, and compile that file")
    parser.add_argument("--json", default=os.devnull, metavar="FILE", help="gets one line for each entry")
    parser.add_argument("--time-limit", type=float, default=float("inf"), metavar="SECONDS", help="start-up included")
    parser.add_argument("-v", "--verbose", action="store_true", help="print each entry as it ends")
    args = parser.parse_args(arguments)
    if args.engine == "gpu" and not torch.cuda.is_available():
        parser.error("--engine gpu needs a CUDA device")
    dtypes = tuple(args.dtypes.split(","))
    modes = args.assemble, args.dynamic, args.special, args.gradients, args.saved
    settings = Settings(args.engine, args.samples, args.seed, dtypes, *modes)
    if not torch.cuda.is_available():
        all_entries()  # forked workers inherit them
    workers = Workers(partial(run_entry, settings=settings), args.workers, ENTRY_SECONDS, prepare=all_entries)
    names = slowest_first(name for name in all_entries() if any(fnmatchcase(name, each) for each in args.patterns))
    if not names:
        parser.error("no entry matches")

    outcomes, arriving = [], workers.run(names, start + args.time_limit)
    with open(args.json, "w") as log, suppress(KeyboardInterrupt), closing(arriving):
        for name, outcome in arriving:
            outcome = Outcome(name, "crash", outcome.reason) if isinstance(outcome, Lost) else outcome
            outcomes.append(outcome)
            print(json.dumps(asdict(outcome)), file=log, flush=True)
            if args.verbose:
                print(f"{outcome.seconds:5.1f} s {describe(outcome)}", flush=True)
    return 0 if summarise(outcomes, names) else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a run that is stopped still prints its summary
    sys.exit(main())
