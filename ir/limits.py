"""How large a program from a file may be: far more than real models need, and little enough to refuse at once."""

from .errors import StepwellError

TEXT_BYTES = 2**26  # of IR
GRAPH_BYTES = 2**29  # of each JSON file in a .pt2, which spends some kilobytes on an op
OPS = 200_000
NESTING = 64  # brackets in IR, and containers among a program's inputs and outputs
TERMS = 1024  # of a size, once it is multiplied out
EXPANSION, FREE_EXPANSION_BYTES = 100, 2**26  # how many times its size an archive may unpack to, beyond the second


def within(limit: int, found: int, what: str, source: str | None = None) -> None:
    if found > limit:
        raise StepwellError(f"{what}: {found:,} is over the limit of {limit:,}", source)
