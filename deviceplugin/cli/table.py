"""Lays out tables as kubectl does. `rich` would take seconds over a fleet's thousands of rows."""

from collections.abc import Collection, Sequence

import click
from rich.cells import cell_len, set_cell_size

from deviceplugin.parsing.text import printable

NONE = "-"
_GAP = "  "
_SHORTEST_CUT = 20
_ALARMING = ("unhealthy", "gone", "garbled", "refused", "unanswered")


def table(
    header: Sequence[str], rows: Sequence[Sequence[str]], *, optional: Collection[str] = (), width: int | None = None
) -> list[str]:
    """A column in `optional` is left out if it has nothing. With a `width`, the last column is cut to fit in it."""
    kept = [n for n, name in enumerate(header) if name not in optional or any(row[n] not in ("", NONE) for row in rows)]
    cells = [[printable(row[n]) for n in kept] for row in (header, *rows)]
    sizes = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    if width is not None:
        room = max(width - sum(sizes[:-1]) - len(_GAP) * (len(sizes) - 1), _SHORTEST_CUT)
        for row in cells:
            if cell_len(row[-1]) > room:
                row[-1] = set_cell_size(row[-1], room - 3).rstrip() + "..."
    lines = [_GAP.join(map(_padded, row, sizes)).rstrip() for row in cells]
    return [click.style(lines[0], bold=True), *lines[1:]]


def show(*paragraphs: Sequence[str]) -> None:
    """Leaves out the empty ones. click drops the colours unless the output is a terminal."""
    click.echo("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def _padded(cell: str, size: int) -> str:
    return (click.style(cell, fg="red") if cell in _ALARMING else cell) + " " * (size - cell_len(cell))
