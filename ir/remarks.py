"""Remarks: what a pass did or refused to do, why, and for which source line."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

Kind = Literal["note", "unfused", "fallback"]


@dataclass(frozen=True)
class Remark:
    origin: str  # the name of the pass
    message: str
    source: str | None = None
    kind: Kind = "note"

    def __str__(self) -> str:
        return f"{self.source + ': ' if self.source else ''}[{self.origin}] {self.message}"


_collected: ContextVar[list[Remark] | None] = ContextVar("remarks", default=None)


def remark(origin: str, message: str, source: str | None = None, kind: Kind = "note") -> None:
    if (collected := _collected.get()) is not None:
        collected.append(Remark(origin, message, source, kind))


@contextmanager
def collect_remarks(into: list[Remark]) -> Iterator[None]:
    token = _collected.set(into)
    try:
        yield
    finally:
        _collected.reset(token)
