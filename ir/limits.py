"""How large a program from a file may be: far more than real models need, and little enough to refuse at once."""

from .errors import StepwellError

TEXT_BYTES = 2**26  # of IR
GRAPH_BYTES = 2**29  # of each JSON file in a .pt2, which spends some kilobytes on an op
OPS = 200_000
TEXT_ITEMS, GRAPH_ITEMS = 2**23, 2**25  # commas and opening brackets, each of which costs far more memory than a byte
NESTING = 64  # brackets in IR, scopes in asm, and containers among a program's inputs and outputs
SIZE_GROWTH = 2**14  # the symbols and numbers that a product gains by being multiplied out
OPERANDS = 64  # of one product, or of one `Min` or `Max` in a .pt2
INTEGER_BITS = 128
EXPONENT = 100  # of a size in a .pt2; those of nested powers are multiplied
ZEROS = 2**24  # elements of the weights that a .pt2 holds no data for
REGISTERS = 2**16  # that an asm declares
EXPANSION, FREE_EXPANSION_BYTES = 100, 2**26  # how many times its size an archive may unpack to, beyond the second


def within(limit: int, found: int, what: str, source: str | None = None) -> None:
    if found > limit:
        raise StepwellError(f"{what}: {found:,} is over the limit of {limit:,}", source)
