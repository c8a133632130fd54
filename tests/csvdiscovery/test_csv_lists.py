"""The text of a list."""

import posixpath

import pytest

from csvdiscovery import Entry, parse

CLEAN = "dev, /dev/nvmap\nlib, /usr/lib/a b.so\nsym, /usr/lib/c#.so\ndir, /opt/d\n"
ENTRIES = [Entry(*line.split(", ")) for line in CLEAN.splitlines()]
EDITS = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "two files joined": CLEAN.encode("utf-8-sig") * 2,
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "comments": b"# caf\xe9, x\n" + CLEAN.replace("\n", " # a, b\n").encode(),
    "padding": CLEAN.replace(", ", "\xa0 ,\t").replace("\n", "  \n\n \n").encode(),
    "letter case": CLEAN.replace("dev,", "DEV,").replace("lib,", "Lib,").encode(),
    "semicolons": CLEAN.replace(",", ";").encode(),
    "spreadsheet": "".join(f'"{kind}","{path}",,\n,,,\n' for kind, path in ENTRIES).encode(),
    "bare node, loose slashes": CLEAN.replace("/dev/", "").replace("/opt/d", "//opt/./d/").encode(),
}


@pytest.mark.parametrize("name", EDITS)
def test_edits(name):
    """A list means the same however an editor saved it."""
    assert parse(EDITS[name]) == (ENTRIES, [])


@pytest.mark.parametrize("line", [b"dir", b"lib /a", b"file, /a", b"lib, /a, /b", b"lib, /\xff", b"dir, /a/.."])
def test_bad_line(line):
    """A bad line is reported with its file and number, and the rest is used."""
    entries, (problem,) = parse(b"\r\n# x\n" + line + b"\n" + CLEAN.encode(), "my.csv")
    assert entries == ENTRIES
    assert str(problem).startswith("my.csv:3: ")


def test_huge_file():
    """A file far too large to be a list is one problem."""
    entries, (problem,) = parse(b"x\n" * (3 << 20), "my.csv")
    assert (entries, problem.line) == ([], 0)


def test_list_in_the_style_of_jetpack():
    """Wildcards, folders with a final slash, repeats, blank lines and a last line without its end are all read."""
    text = (
        "dev, /dev/dri/card*\ndev, /dev/nvgpu/igpu0/ctrl\ndev, /dev/video[0-9]\n\n"
        "dir, /lib/firmware/example/\nlib, /usr/lib/example/libone.so.1.0\nlib,  /usr/lib/example//libone.so.1.0 \n"
        "lib, /etc/example/icd.json\nsym, /usr/lib/example/libone++.so"
    )
    entries = [
        *(Entry("dev", path) for path in ("/dev/dri/card*", "/dev/nvgpu/igpu0/ctrl", "/dev/video[0-9]")),
        Entry("dir", "/lib/firmware/example"),
        Entry("lib", "/usr/lib/example/libone.so.1.0"),
        Entry("lib", "/etc/example/icd.json"),
        Entry("sym", "/usr/lib/example/libone++.so"),
    ]
    assert parse(text.encode()) == (entries, [])


def test_real_lists(samples):
    """Every real list loads whole; only the one that is wrong on purpose has a problem."""
    files = sorted((samples / "csv").glob("*/*.csv"))
    assert files
    for file in files:
        entries, problems = parse(file.read_bytes())
        lines = {posixpath.normpath("".join(line.split()) or ".") for line in file.read_text().splitlines()} - {"."}
        assert (len(entries), len(problems)) == ((0, 1) if file.name == "simple_wrong.csv" else (len(lines), 0)), file
