"""An explanation as tables of text, which the terminal and the page both show."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from .facts import Explanation, KernelFacts

_MOST_OPS = 12
_VIEWS = ("view", "reshape", "expand", "unsqueeze", "squeeze", "contiguous", "alias", "detach")


@dataclass
class Row:
    cells: list[str]
    kernel: str | None = None
    source: str | None = None


@dataclass
class Table:
    title: str
    columns: list[str]  # those that start with `>` hold numbers
    rows: list[Row] = field(default_factory=list)


def headline(found: Explanation) -> str:
    steps = Counter(step.kind for step in found.steps)
    branches = " (counting each branch and loop body once)" if steps["control"] else ""
    counts = [
        _counted(len(found.kernels), "kernel") + " in " + _counted(steps["kernel"], "launch", "es") + branches,
        _counted(steps["library"], "library call"),
        _counted(steps["fallback"], "fallback"),
    ]
    timed = f"timed on {found.timed_on}" if found.timed_on else "not timed, for want of a GPU"
    return f"{', '.join(counts)}; for sm_{found.arch}, {timed}"


def tables_of(found: Explanation) -> list[Table]:
    """Those with no rows too."""
    timing = [">time", ">floor", ">share"] if found.timed_on else []
    columns = ["kernel", "schedule", ">launches", ">bytes", ">operations", *timing, "fused ops", "source"]
    total = sum(found.timings.values()) or 1
    return [
        Table("Kernels", columns, [_kernel_row(kernel, bool(timing)) for kernel in found.kernels]),
        _by_source("Not fused", found.grouped("unfused"), "reason"),
        _by_source("Fallbacks", found.fallbacks(), "op", "reason"),
        _by_source("Library calls", found.calls("library"), "op"),
        Table(
            "Time by pass",
            ["pass", ">ms", ">share"],
            [Row([name, f"{seconds * 1000:.1f}", f"{seconds / total:.0%}"]) for name, seconds in found.timings.items()],
        ),
    ]


def remarks_table(found: Explanation) -> Table:
    counts = Counter((remark.source, remark.origin, remark.message) for remark in found.remarks)
    items = [dict(zip(("source", "pass", "remark"), key), count=count) for key, count in counts.items()]
    return _by_source("All remarks", items, "pass", "remark")


def _by_source(title: str, items: list[dict], *keys: str) -> Table:
    rows = [
        Row([_short([item["source"]]), str(item["count"]), *(item[key] for key in keys)], source=item["source"])
        for item in items
    ]
    return Table(title, ["source", ">times", *keys], rows)


def _kernel_row(kernel: KernelFacts, is_timed: bool) -> Row:
    tile = "×".join(map(str, kernel.schedule.get("tile", ())))
    schedule = f"{kernel.backend} {kernel.strategy} {tile}".strip()
    amounts = [scaled(kernel.bytes_read + kernel.bytes_written, "B"), scaled(kernel.operations)]
    times = ["-"] * 3 * is_timed
    if kernel.time_ms and kernel.floor_ms is not None:
        times = [f"{ms * 1000:,.1f} µs" for ms in (kernel.time_ms, kernel.floor_ms)]
        times.append(f"{kernel.floor_ms / kernel.time_ms:.0%}")
    cells = [kernel.name, schedule, str(kernel.launches), *amounts, *times, _ops(kernel.ops), _short(kernel.sources)]
    return Row(cells, kernel=kernel.name)


def _ops(names: list[str]) -> str:
    counts = Counter(name.split(".")[1] for name in names)
    shown = [name for name in counts if name not in _VIEWS] or list(counts)
    texts = [f"{name} ×{counts[name]}" if counts[name] > 1 else name for name in shown]
    return ", ".join(texts[:_MOST_OPS] + ["..."] * (len(texts) > _MOST_OPS))


def _short(sources: Iterable[str | None]) -> str:
    """`model.py:3, 7`"""
    lines: dict[str, list[str]] = {}
    for source in filter(None, sources):
        file, _, line = source.rpartition(":")
        lines.setdefault(os.path.basename(file), []).append(line)
    return "; ".join(f"{file}:{', '.join(sorted(found, key=int))}" for file, found in lines.items()) or "-"


def scaled(count: int | None, unit: str = "") -> str:
    if count is None:
        return "-"
    power = next(power for power in range(5) if count < 999.5 * 1000**power or power == 4)
    return f"{count / 1000**power:.3g} {['', 'k', 'M', 'G', 'T'][power]}{unit}".strip()


def _counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{'' if count == 1 else plural}"
