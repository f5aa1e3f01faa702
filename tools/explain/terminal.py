"""An explanation in the terminal."""

import sys

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .facts import Explanation
from .tables import headline, tables_of

_PIPED_WIDTH = 200


def print_explanation(found: Explanation) -> None:
    console = Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH, highlight=False)
    with console.capture() as captured:
        console.print(_plain(f"{found.program}: {headline(found)}"))
        for table in tables_of(found):
            if not table.rows:
                continue
            drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
            for column in table.columns:
                justify = "right" if column.startswith(">") else "left"
                drawn.add_column(column.lstrip(">"), justify=justify, no_wrap=justify == "right", overflow="fold")
            for row in table.rows:
                drawn.add_row(*map(_plain, row.cells))
            console.print(Text(f"\n{table.title}", style="bold"), drawn)
    text = "\n".join(line.rstrip() for line in captured.get().splitlines())
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))


def _plain(text: str) -> Text:
    """Names from the program are neither markup nor commands to the terminal."""
    return Text("".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text))
