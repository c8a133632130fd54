"""Finding what lists name under a root."""

import pytest

from csvdiscovery import Entry, Found, Hop, Root, discover, list_files
from deviceplugin.simulation.tree import Regular, Special, Symlink, lay_out

FILE = Regular(b"x")


@pytest.fixture
def root(tmp_path):
    links = {"/lib": "usr/lib", "/usr/lib/abs": "/lib/rel", "/usr/lib/rel": "real", "/up": "../../../usr/lib/real"}
    links |= {"/outside": "/etc/passwd", "/loop": "loop"}
    lay_out(tmp_path, {"/usr/lib/real": FILE} | {path: Symlink(target) for path, target in links.items()})
    return Root(tmp_path)


def test_links_stay_inside(root):
    """Absolute links and `..` resolve inside the root; dangling and looping ones resolve to nothing."""
    assert root.resolve("/lib/abs") == root.resolve("/up") == "/usr/lib/real"
    assert [root.resolve(path) for path in ("/outside", "/loop", "/usr/lib/real/x")] == [None] * 3


def test_hops(root):
    """Each link of a chain is given so that it works without the links to folders on the way."""
    assert root.hops("/lib/abs") == [Hop("/usr/lib/abs", "/usr/lib/rel"), Hop("/usr/lib/rel", "real")]
    assert root.hops("/loop") == []


def test_discover(root, tmp_path):
    """Wildcards are filled in, nodes come from their own root, and an entry of the wrong type is missing."""
    lines = b"dev, card*\ndev, plain\nlib, /lib/re[a]?\ndir, /usr/lib/real\nsym, /loop\n"
    lay_out(tmp_path, {"/l/drivers.csv": Regular(lines), "/l/l4t.csv/x": FILE, "/l/devices.csv": Regular(b"")})
    lay_out(tmp_path / "other", {"/dev/card0": Special(1), "/dev/plain": FILE})
    result = discover(root, "/l", Root(tmp_path / "other"))
    assert result.found == (Found("dev", "/dev/card0", "/dev/card0"), Found("lib", "/lib/real", "/usr/lib/real"))
    assert result.missing == (Entry("dev", "/dev/plain"), Entry("dir", "/usr/lib/real"), Entry("sym", "/loop"))
    assert [problem.file for problem in result.problems] == ["/l/devices.csv", "/l/l4t.csv"]


def test_which_lists(tmp_path):
    """The driver's lists hide all others, which count only when they are alone."""
    lay_out(tmp_path, dict.fromkeys(["/a/cudnn.csv", "/a/l4t.csv", "/b/board.CSV", "/b/board.csv.bak"], FILE))
    assert [list_files(Root(tmp_path), folder) for folder in ("/a", "/b")] == [["/a/l4t.csv"], ["/b/board.CSV"]]


@pytest.mark.parametrize(
    ("path", "matters"),
    [("/wanted", True), ("/usr/lib/new", True), ("/usr/lib/real", True), ("/unrelated", False), ("/usr/other", False)],
)
def test_changed(root, tmp_path, path, matters):
    """A root is outdated by a change to what it was asked, and not by traffic in the same folders."""

    def tick():  # file times are coarse
        probe = tmp_path.parent / f"{tmp_path.name}.tick"
        probe.touch()
        return probe.stat().st_ctime_ns

    root.resolve("/wanted"), root.glob("/usr/lib/*"), root.read("/usr/lib/real")
    start = tick()
    while tick() == start:
        pass
    assert not root.changed()
    (tmp_path / path[1:]).write_text("new")
    assert root.changed() == matters
