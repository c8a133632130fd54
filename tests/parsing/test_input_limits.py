"""Past a limit, an input is refused with its cause; at the limit it is read."""

import json
import os

import pytest

from csvdiscovery import Entry, Root, discover, parse
from deviceplugin.agent import assignments
from deviceplugin.agent.client import check_file_can_be_written
from deviceplugin.agent.events import signing
from deviceplugin.cdi.folders import read_spec
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.explain import cel
from deviceplugin.explain.resource import Device
from deviceplugin.fabric.config import read_config
from deviceplugin.host.files import write_if_changed
from deviceplugin.host.live import read_live
from deviceplugin.kubelet.checkpoint import FILE_NAME, read_checkpoint
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.ledger import Ledger
from deviceplugin.model.status import Status
from deviceplugin.parsing.documents import parse_document
from deviceplugin.parsing.files import read_file
from deviceplugin.settings.configfile import read_config_file
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths
from tests.support.agent import settings_in


@pytest.fixture(params=["pipe", "device", "huge"])
def unreadable(request):
    """Puts something that has no end, or is far too large, at a path. Returns the words of its refusal."""

    def place(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if request.param == "pipe":
            os.mkfifo(path, 0o644)
        elif request.param == "device":
            path.symlink_to("/dev/zero")
        else:
            path.touch()
            os.truncate(path, (128 << 20) + 1)
        return "is larger than" if request.param == "huge" else "is a pipe, socket or device"

    return place


@pytest.mark.parametrize(
    "read",
    [
        lambda path: read_config_file(str(path)),
        lambda path: read_config(str(path)),
        lambda path: read_checkpoint(str(path.parent)),
        lambda path: stored.load(path, Ledger),
        signing.read_public_key,
    ],
    ids=["config", "fabric", "checkpoint", "stored", "key"],
)
def test_readers_refuse(tmp_path, unreadable, read):
    """No reader waits for a pipe, or reads a device or a huge file."""
    words = unreadable(tmp_path / FILE_NAME)
    with pytest.raises((GpuplugError, OSError), match=words):
        read(tmp_path / FILE_NAME)


def test_readers_report(tmp_path, unreadable):
    """Such a spec or assignments file is reported by its name, and one in the place of an output is replaced."""
    paths = Paths(settings_in(tmp_path))
    words = unreadable(paths.assignments)
    assert f"{paths.assignments}: {words}" in assignments.read_desired_state(paths).unreadable[str(paths.assignments)]
    assert f"{paths.assignments}: {words}" in read_spec(paths.assignments).problem
    assert read_live(paths.assignments) is None
    assert write_if_changed(paths.assignments, b"new")
    assert paths.assignments.read_bytes() == b"new"


@pytest.mark.parametrize("size", [1024, 1025])
def test_the_last_byte(tmp_path, size):
    """A file and a shell's pipe are read up to the limit exactly."""
    (tmp_path / "file").write_bytes(bytes(size))
    reader, writer = os.pipe()
    os.write(writer, bytes(size))
    os.close(writer)
    for path in (tmp_path / "file", f"/dev/fd/{reader}"):
        if size == 1024:
            assert read_file(path, 1024) == bytes(size)
        else:
            with pytest.raises(OSError, match="larger than 1 KiB"):
                read_file(path, 1024)
    os.close(reader)


def test_nothing_unreadable_is_stored(monkeypatch):
    """A ledger that could not be read back is never written."""
    monkeypatch.setattr(stored, "MAX_STORED_BYTES", 1024)
    with pytest.raises(OSError, match="would be larger than 1 KiB"):
        stored.encode(Ledger(version=1, epoch="e" * 1024, sequence=1, units={}))


def chain(length):
    return "a0: &a0 x\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, length + 1))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (chain(32), "f:33: nested deeper than 32"),
        (f"a: &a {'x' * 4096}\nb: [{'*a,' * 2048}]", "aliases make it larger than 8 MiB"),
        (f"a: &a [{'x,' * 1000}]\nb: [{'*a,' * 1000}]", "more than 1000000 keys and values"),
    ],
    ids=["depth", "text", "values"],
)
def test_aliases_count_in_full(text, cause):
    """An alias is no way around a limit."""
    with pytest.raises(BadInputError, match=cause):
        parse_document(text.encode(), "f")


def test_the_deepest_document():
    """32 levels are read, with aliases or without."""
    assert str(parse_document(chain(31).encode(), "f")["a31"]).count("[") == 31
    assert str(parse_document(b"[" * 32 + b"x" + b"]" * 32, "f")).count("[") == 32


def test_long_config(tmp_path):
    """Another program's large file is one error, and a smaller one gets only a few hints."""
    (tmp_path / "c.json").write_text(json.dumps(dict.fromkeys(map(str, range(21)))))
    assert [";" in line for line in read_config_file(str(tmp_path / "c.json")).mistakes] == [True] * 20 + [False]
    (tmp_path / "c.json").write_text(json.dumps(dict.fromkeys(map(str, range(5000)))))
    with pytest.raises(BadInputError, match="more than 10000 keys and values"):
        read_config_file(str(tmp_path / "c.json"))


def test_long_generation():
    """Text that each assignment would be stored with is refused for the whole file."""
    with pytest.raises(BadInputError, match="generation is larger than 32 KiB"):
        assignments.parse_assignments(b"{assignments: [], generation: %s}" % (b"x" * 32769), "f")


def test_many_drop_ins(tmp_path, monkeypatch):
    """One file too many silences its folder, so that its holds stay; `hold` does not write that file."""
    monkeypatch.setattr(assignments, "MAX_DROP_INS", 2)
    monkeypatch.setattr("deviceplugin.agent.client.MAX_DROP_INS", 2)
    paths = Paths(settings_in(tmp_path))
    for name in "ab":
        write_if_changed(paths.holds / f"{name}.yaml", b"assignments: [{id: %s}]" % name.encode())
    assert len(assignments.read_desired_state(paths).assignments) == 2
    check_file_can_be_written(Assignment(id="b", devices=()), Status(version=1), paths.holds / "b.yaml")
    with pytest.raises(GpuplugError, match="has 2 files"):
        check_file_can_be_written(Assignment(id="c", devices=()), Status(version=1), paths.holds / "c.yaml")
    (paths.holds / "c.yaml").touch()
    wanted = assignments.read_desired_state(paths)
    assert not wanted.assignments
    assert "more than 2 files" in wanted.unreadable[str(paths.holds)]


def test_many_lists(tmp_path):
    """A folder of other CSV files is one problem."""
    for number in range(101):
        (tmp_path / f"{number}.csv").write_text("lib, /0.csv")
    result = discover(Root(tmp_path), "/")
    assert (result.found, [problem.message[:23] for problem in result.problems]) == ((), ["has more than 100 lists"])
    (tmp_path / "100.csv").unlink()
    assert len(discover(Root(tmp_path), "/").found) == 1


@pytest.mark.parametrize(
    ("text", "entries", "cause"),
    [
        ("x\n" * 100, 1, "expected a type"),
        ("x\n" * 101, 0, "more than 100 lines are wrong"),
        ("lib, " + "/a" * 2049, 1, "more than 4096 characters"),
        ("lib, " + "/*" * 5, 1, "more than 4 parts"),
    ],
    ids=["wrong lines", "no list", "path", "wildcards"],
)
def test_list_limits(text, entries, cause):
    """A line past a limit costs only itself, and a file of wrong lines is no list."""
    found, problems = parse(f"lib, /*a*/?/[b]/*\n{text}".encode())
    assert found == [Entry("lib", "/*a*/?/[b]/*")] * entries
    assert cause in problems[-1].message


def test_slow_pattern():
    """A backtracking matcher would take hours over this."""
    assert not cel.selects(f"'{'a' * 5000}'.matches('(a*)*a*a*a*b')", "d", Device(name="gpu-0"))
