"""The lines in which `run` and `compile` say what they made."""

from collections import Counter

from ..runtime.report import Report


def show(label: str, text: str) -> None:
    print(f"{label + ':':<11}{text}", flush=True)


def show_report(report: Report, architecture: int) -> None:
    counts = Counter(kernel.strategy for kernel in report.kernels)
    strategies = ", ".join(f"{count} {strategy}" for strategy, count in counts.items())
    show("kernels", f"{len(report.kernels)} ({strategies}), built for sm_{architecture}" if counts else "0")
    show("fallbacks", ", ".join(report.fallbacks) or "none")
