"""Fits the rows of `top` to a terminal. Every text passes through `Canvas.safe`, and none is ever read as markup.

The lines are rich's segments. Its tables would take seconds over a fleet's thousands of rows.
"""

import textwrap
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace
from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style

from deviceplugin.cli.top_rows import Detail, Row, failure_lines, node_rows
from deviceplugin.model.top import Top
from deviceplugin.parsing.text import MAX_MESSAGE, escaped

Line = list[Segment]

# With their least widths, so that the table stands still while the figures change.
_COLUMNS = {"USE": 4, "MEMORY": 9, "TEMP": 4, "POWER": 5, "LIMIT": 5, "CLOCK": 7, "IDLE": 6}
_WITH_BARS = ("USE", "MEMORY")
_WHEN_WIDE = ("LIMIT", "CLOCK")
_WIDE = 110
_GIVEN_UP_WHEN_NARROW = ("POWER", "TEMP")
_GAP = 2
_INDENT = "  "
_SHORTEST_LABEL = 18
_SHORTEST_ASIDE = 8
_SHORTEST_BAR, _LONGEST_BAR = 6, 30
_CUT = ".."
_LEFT_OUT = {Detail.PROCESSES: "", Detail.HOLDERS: "processes", Detail.GPUS: "pods, holds and processes"}


class Canvas(Struct, frozen=True, kw_only=True):
    width: int
    encoding: str = "utf-8"
    is_pipe: bool = False  # Then the bars are ASCII and no name is cut, so a long one makes its own row longer.

    def safe(self, text: str) -> str:
        """With whatever could drive the terminal, or is not in its encoding, spelled as in Python."""
        return escaped(text[:MAX_MESSAGE]).encode(self.encoding, "backslashreplace").decode(self.encoding)

    @property
    def bar_glyphs(self) -> tuple[str, str]:
        return ("█", "░") if self.encoding == "utf-8" and not self.is_pipe else ("#", ".")


class _Layout(Struct, frozen=True, kw_only=True):
    label: int
    bar: int  # with the space after it; 0 for no bars
    columns: dict[str, int]

    def room_for(self, row: Row) -> int:
        return self.label if row.bars else self.label + self.bar


def whole_table(top: Top, canvas: Canvas) -> list[Line]:
    rows = [row for node in top.nodes for row in node_rows(node)]
    return [*_table(rows, canvas, cut_notes=False), *_notes(top.warnings, canvas, "yellow")]


def screen(top: Top, trouble: str, canvas: Canvas, height: int) -> list[Line]:
    """At most `height` lines. `trouble` is why there is no reading at all."""
    failures = [trouble] if trouble else failure_lines(top)
    notes = [*_notes(failures, canvas, "red"), *_notes(top.warnings, canvas, "yellow")]
    rows = [row for node in top.nodes for row in node_rows(node)]
    shown_notes = notes[: max(height // 2 if rows else height - 1, 1)]
    room = max(height - len(shown_notes) - 2, 0)  # The header and the last line take two.
    for detail in sorted(Detail, reverse=True):
        if len(kept := [row for row in rows if row.detail <= detail]) <= room:
            break
    left_out = _LEFT_OUT[detail] if len(kept) < len(rows) else ""
    if cut := len(kept[room:]) + len(notes) - len(shown_notes):
        left_out = f"{cut:,} more lines"
    last = f"q quits; no room for {left_out} (see --once)" if left_out else "q quits"
    lines = [*_table(kept[:room], canvas, cut_notes=True), *shown_notes, [_segment(last, "dim")]]
    return [Segment.adjust_line_length(line, canvas.width, pad=False) for line in lines[:height]]


def _table(rows: Sequence[Row], canvas: Canvas, *, cut_notes: bool) -> Iterator[Line]:
    layout = _layout(rows, canvas)
    if layout.columns:
        header = Row(label="GPU", style="bold", cells={name: name for name in layout.columns})
        yield [_segment(part.text, "bold") for part in _line(header, layout, canvas)]
    for row in rows:
        if row.cells and canvas.is_pipe:
            yield from _uncut_lines(row, layout, canvas)
        elif row.cells:
            yield Segment.adjust_line_length(_line(row, layout, canvas), canvas.width, pad=False)
        else:
            text = _INDENT * row.indent + canvas.safe(row.label)
            yield [_segment(_cut_end(text, canvas.width) if cut_notes else text, row.style)]


def _uncut_lines(row: Row, layout: _Layout, canvas: Canvas) -> Iterator[Line]:
    """The text after a name, such as its claim, gets its own line if it would push the figures out of line."""
    if row.aside and _label_size(row, canvas) > layout.room_for(row):
        yield _line(replace(row, aside=""), layout, canvas)
        yield [_segment(_INDENT * (row.indent + 1) + canvas.safe(row.aside), "dim")]
    else:
        yield _line(row, layout, canvas)


def _notes(notes: Sequence[str], canvas: Canvas, style: str) -> Iterator[Line]:
    for note in notes:
        for text in textwrap.wrap(canvas.safe(note), max(canvas.width, 1), break_on_hyphens=False):
            yield [_segment(text, style)]


def _layout(rows: Sequence[Row], canvas: Canvas) -> _Layout:
    """Names get spare room before the bars do. A narrow terminal loses the bars, and then the lesser columns."""
    columns = {}
    for name, least in _COLUMNS.items():
        longest = max((len(row.cells.get(name, "")) for row in rows), default=0)
        if longest and (canvas.width >= _WIDE or name not in _WHEN_WIDE):
            columns[name] = max(longest, least)

    def spare() -> int:
        return canvas.width - sum(size + _GAP for size in columns.values())

    for name in _GIVEN_UP_WHEN_NARROW:
        if spare() < _SHORTEST_LABEL:
            columns.pop(name, None)
    shortest_bar = _SHORTEST_BAR + 1
    # The label of a row without bars runs on into the place of the first.
    wanted = max((_label_size(row, canvas) - (0 if row.bars else shortest_bar) for row in rows if row.cells), default=0)
    wanted = max(wanted, _SHORTEST_LABEL)
    bar = min(max((spare() - wanted) // len(_WITH_BARS), shortest_bar), _LONGEST_BAR + 1)
    if spare() - bar * len(_WITH_BARS) < _SHORTEST_LABEL:
        bar, wanted = 0, wanted + shortest_bar
    room = max(spare() - bar * len(_WITH_BARS), len("GPU"))
    return _Layout(label=min(room, wanted), bar=bar, columns=columns)


def _label_size(row: Row, canvas: Canvas) -> int:
    return len(_INDENT) * row.indent + cell_len(canvas.safe(f"{row.label} {row.aside}".rstrip()))


def _line(row: Row, layout: _Layout, canvas: Canvas) -> Line:
    line = _label(row, layout.room_for(row), canvas)
    for name, size in layout.columns.items():
        line.append(Segment(" " * _GAP))
        if layout.bar and name in row.bars:
            line += _bar(row.bars[name], layout.bar - 1, canvas)
        elif name in _WITH_BARS[1:]:
            line.append(Segment(" " * layout.bar))
        line.append(_segment(row.cells.get(name, "").rjust(size), row.cell_styles.get(name, "")))
    while not line[-1].text.strip():
        line.pop()
    return line


def _label(row: Row, size: int, canvas: Canvas) -> Line:
    if canvas.is_pipe:
        size = max(size, _label_size(row, canvas))
    indent = (_INDENT * row.indent)[:size]
    label = indent + _cut_middle(canvas.safe(row.label), size - len(indent))
    room = size - cell_len(label)
    aside = f" {canvas.safe(row.aside)}" if row.aside else ""
    if cell_len(aside) > room:
        aside = _cut_end(aside, room) if room >= _SHORTEST_ASIDE else ""
    return [_segment(label, row.style), _segment(aside, "dim"), Segment(" " * (room - cell_len(aside)))]


def _bar(share: float | None, size: int, canvas: Canvas) -> Line:
    """An unknown figure has no bar, since an empty one would say 0."""
    if share is None:
        return [Segment(" " * (size + 1))]
    filled = round(share * size)
    full, empty = canvas.bar_glyphs
    return [_segment(full * filled, "green"), _segment(empty * (size - filled), "dim"), Segment(" ")]


def _cut_end(text: str, size: int) -> str:
    if cell_len(text) <= size:
        return text
    return set_cell_size(text, size - len(_CUT)) + _CUT if size > len(_CUT) else _CUT[:size]


def _cut_middle(text: str, size: int) -> str:
    """The pods of one job differ only at the end of their names."""
    if cell_len(text) <= size:
        return text
    end = text[len(text) - size // 3 :]
    return _cut_end(text, size - cell_len(end)) + end


def _segment(text: str, style: str) -> Segment:
    return Segment(text, Style.parse(style) if style else None)
