"""What a benchmark found, as a table and as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..whole_files import write_whole

EAGER, COMPILED = "eager", "torch.compile"
_ROW = "{:<25} {:>9} {:>9} {:>13} {:>26} {:>8} {:>6} {:>8} {:>7}  {}"


@dataclass
class Result:
    """Times are in milliseconds. A program that fails or gives wrong results has `problems`, and no times."""

    name: str
    problems: list[str] = field(default_factory=list)
    engine: str | None = None
    kernels: int | None = None
    fallbacks: list[str] = field(default_factory=list)
    stepwell_ms: float | None = None
    floor_ms: float | None = None
    peers_ms: dict[str, float] = field(default_factory=dict)
    failed_peers: dict[str, str] = field(default_factory=dict)
    target_speedup: float | None = None
    target_floor_share: float | None = None

    @property
    def floor_share(self) -> float | None:
        return self.floor_ms / self.stepwell_ms if self.floor_ms and self.stepwell_ms else None

    @property
    def speedup(self) -> float | None:
        """The best peer's time over Stepwell's."""
        return min(self.peers_ms.values()) / self.stepwell_ms if self.peers_ms and self.stepwell_ms else None

    @property
    def target_met(self) -> bool | None:
        """None where there is no target, or where a peer that might have been the best did not run."""
        if self.target_floor_share:
            return (self.floor_share or 0) >= self.target_floor_share
        if self.target_speedup is None or self.speedup is None:
            return None
        met = self.speedup >= self.target_speedup
        return None if met and self.failed_peers else met


def format_header(machine: dict[str, Any]) -> str:
    title = "{device}, torch {torch}, triton {triton}; a copy moves {copy_gb_per_s:,.0f} GB/s; median times in ms"
    columns = ("program", "Stepwell", EAGER, COMPILED, "other mode", "floor", "share", "speedup", "kernels", "target")
    return f"{title.format(**machine)}\n{_ROW.format(*columns)}"


def format_row(result: Result) -> str:
    if result.problems:
        return "\n".join([f"{result.name:<25} FAILED", *(f"    {problem}" for problem in result.problems)])
    others = [f"{name} {ms:.3f}" for name, ms in result.peers_ms.items() if name not in (EAGER, COMPILED)]
    row = _ROW.format(
        result.name,
        *(_cell("{:.3f}", ms) for ms in (result.stepwell_ms, *map(result.peers_ms.get, (EAGER, COMPILED)))),
        ", ".join(others) or "-",
        _cell("{:.3f}", result.floor_ms),
        _cell("{:.1%}", result.floor_share),
        _cell("{:.2f}x", result.speedup),
        result.kernels,
        _target_cell(result),
    )
    notes = [] if result.engine == "gpu" else [f"Stepwell ran on its {result.engine} interpreter"]
    notes += [f"fallbacks: {', '.join(sorted(set(result.fallbacks)))}"] if result.fallbacks else []
    notes += [f"{name} did not run: {reason}" for name, reason in result.failed_peers.items()]
    return "\n".join([row, *(f"    {note}" for note in notes)])


def _cell(template: str, value: float | None) -> str:
    return "-" if value is None else template.format(value)


def _target_cell(result: Result) -> str:
    verdict = {True: "met", False: "MISSED", None: "not judged"}[result.target_met]
    if result.target_floor_share:
        return f"{result.target_floor_share:.0%} {verdict}"
    return f"{result.target_speedup:g}x {verdict}" if result.target_speedup else "-"


def write_json(path: Path, machine: dict[str, Any], results: Sequence[Result]) -> None:
    derived = ("floor_share", "speedup", "target_met")
    rows = [asdict(result) | {name: getattr(result, name) for name in derived} for result in results]
    write_whole(path, json.dumps({"machine": machine, "results": rows}, indent=2) + "\n")
