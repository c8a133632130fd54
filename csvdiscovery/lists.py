"""Parsing the text of a list, which has one `<type>, <path>` a line."""

import codecs
import posixpath
import re
from typing import NamedTuple

KINDS = ("dev", "lib", "sym", "dir")
MAX_BYTES = 4 << 20
_MAX_PROBLEMS = 100
_MAX_PATH = 4096  # as the kernel
_MAX_WILDCARD_PARTS = 4  # each multiplies the paths to try, without end where a folder links to itself
# These are compiled on first use, since most hosts have no lists.
_SEPARATOR = r"[,;\t]"
_COMMENT = r"(^|\s)#.*"
_WILDCARD_PART = r"[*?[][^/]*"
_UNPRINTABLE = r"[\x00-\x1f\x7f\ufffd]"


class Entry(NamedTuple):
    """One line of a list. `pattern` is an absolute path, which may have wildcards."""

    kind: str
    pattern: str


class Problem(NamedTuple):
    """A line or a file that cannot be used."""

    file: str
    line: int  # 0: the file as a whole
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}" if self.line else f"{self.file}: {self.message}"


def parse(data: bytes, file: str = "<list>") -> tuple[list[Entry], list[Problem]]:
    """The distinct entries, in order, and a problem for each line that cannot be understood."""
    if len(data) > MAX_BYTES:
        return [], [Problem(file, 0, f"larger than {MAX_BYTES >> 20} MiB, so it is not a Tegra list")]
    # Bytes that are no text cost only their own line, and files that were joined have a byte order mark inside.
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if utf16 else "utf-8", errors="replace").replace("\ufeff", "")
    entries: dict[Entry, None] = {}
    problems = []
    separator, comment = re.compile(_SEPARATOR), re.compile(_COMMENT)
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        cells = [cell.strip().strip("\"'").strip() for cell in separator.split(comment.sub("", line))]
        if cells := [cell for cell in cells if cell]:
            try:
                entries[_entry(cells)] = None
            except ValueError as error:
                problems.append(Problem(file, number, f"{error}: {line.strip()[:120]!r}"))
                if len(problems) > _MAX_PROBLEMS:
                    why = f"more than {_MAX_PROBLEMS} lines are wrong, so it is not a Tegra list"
                    return [], [problems[0], Problem(file, 0, why)]
    return list(entries), problems


def _entry(cells: list[str]) -> Entry:
    if len(cells) != 2:
        raise ValueError("expected a type, a comma and one path")
    kind, path = cells[0].lower(), cells[1]
    if kind not in KINDS:
        raise ValueError(f"the type must be one of {', '.join(KINDS)}")
    if re.search(_UNPRINTABLE, path):
        raise ValueError("the path has a control character or is not UTF-8")
    if len(path) > _MAX_PATH:
        raise ValueError(f"the path has more than {_MAX_PATH} characters")
    if len(re.findall(_WILDCARD_PART, path)) > _MAX_WILDCARD_PARTS:
        raise ValueError(f"more than {_MAX_WILDCARD_PARTS} parts of the path have wildcards")
    if kind == "dev" and not path.startswith(("/", "dev/")):
        path = f"dev/{path}"
    pattern = posixpath.normpath("/" + path.lstrip("/"))
    if pattern == "/":
        raise ValueError("the whole root cannot be given to a container")
    return Entry(kind, pattern)
