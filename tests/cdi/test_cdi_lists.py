"""From CSV lists to specs."""

import pytest

from csvdiscovery import DEFAULT_FOLDER
from deviceplugin.cdi.spec import SpecError
from deviceplugin.simulation.tree import Regular, Symlink
from tests.cdi.rig import JETSON, Container, host_paths, tree_from_lists

DEVICES = "dev, /dev/nvhost-gpu\ndev, /dev/nvidia0\ndev, /dev/dri/card*\n"
DRIVERS = """\
lib, /opt/board/libcuda.so.1.1
sym, /opt/board/libcuda.so
sym, /opt/board/links/libcuda.so.1
lib, /opt/board/settings.json
dir, /opt/board/firmware
"""


@pytest.mark.parametrize(
    ("lists", "has_cuda"),
    [
        ({"devices.csv": DEVICES, "drivers.csv": DRIVERS}, True),
        ({"l4t.csv": DEVICES + DRIVERS}, True),
        ({"l4t.csv": DEVICES + "dir, /opt/board/firmware\n"}, False),
    ],
)
def test_own_lists(make_rig, tmp_path, check_schema, lists, has_cuda):
    """Each kind of entry reaches the container, from one list or from several."""
    for name, text in lists.items():
        (tmp_path / name).write_text(text)
    rig = make_rig()
    rig.add(tree_from_lists([tmp_path / name for name in lists]))
    spec, warnings = rig.generate(JETSON)
    check_schema(spec)
    assert all(rig.path(path).exists() for path in host_paths(spec))
    container = Container(spec, "tegra")
    assert set(container.nodes) == {"/dev/nvhost-gpu", "/dev/nvidia0", "/dev/dri/card0"}
    assert "/opt/board/firmware" in container.mounts
    if has_cuda:
        assert container.load("libcuda.so.1") | container.load("libcuda.so") == {"/opt/board/libcuda.so.1.1"}
        assert ("/opt/board/settings.json" in container.mounts, warnings) == (True, "")
    else:
        assert "no libcuda" in warnings


@pytest.mark.parametrize("name", ["orin", "thor-dgpu", "l4t-r32.7", "l4t-r36.5", "l4t-r38.4"])
def test_real_lists(make_rig, samples, check_schema, name):
    """A board laid out from real lists gets a valid spec with libcuda, or a warning that the lists have none."""
    rig = make_rig()
    rig.add(tree_from_lists(sorted((samples / "csv" / name).iterdir())))
    spec, warnings = rig.generate(JETSON)
    check_schema(spec)
    assert all(rig.path(path).exists() for path in host_paths(spec))
    if name == "l4t-r32.7":
        assert "no libcuda" in warnings
    else:
        container = Container(spec, "tegra")
        (source,) = container.load("libcuda.so.1") | container.load("libcuda.so")
        assert (source.rpartition("/")[2], warnings) == ("libcuda.so.1.1", "")


def test_edited_lists(make_rig):
    """Untidy lists give the spec of clean ones, and a bad line is reported by file and number."""
    rig = make_rig("orin")
    clean, _ = rig.generate()
    rig.add({"/usr/lib/dangling": Symlink("gone"), "/usr/lib/loop": Symlink("loop")})
    for path in rig.path(DEFAULT_FOLDER).iterdir():
        lines = [f" {line[:3].upper()} {line[3:]}  # why" for line in path.read_text().splitlines()]
        lines = ["# mine", "nonsense", "", *reversed(lines), *lines, "sym, /usr/lib/dangling", "lib, /usr/lib/loop"]
        path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    spec, warnings = rig.generate()
    assert spec == clean
    assert f"{DEFAULT_FOLDER}/drivers.csv:2: expected a type" in warnings
    assert warnings.count("missing on this board") == 1


def test_no_gpu_node(make_rig):
    """Lists that name no GPU node give no spec, and the error shows the lines that were not understood."""
    rig = make_rig("orin")
    rig.add({f"{DEFAULT_FOLDER}/devices.csv": Regular(b"device, /dev/nvhost-gpu\n")})
    with pytest.raises(SpecError, match=r"(?s)names a GPU node.*devices\.csv:1: the type must be"):
        rig.generate()
