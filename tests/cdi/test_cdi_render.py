"""Hooks, versions and validation."""

import pytest
from msgspec.structs import replace

from deviceplugin.cdi.render import Style, render
from deviceplugin.cdi.requirements import Node, Requirements
from deviceplugin.cdi.spec import Device, DeviceNode, Edits, Hook, Mount, Spec, SpecError, encode
from deviceplugin.model.inventory import Toolkit
from deviceplugin.settings.table import Settings
from tests.cdi.rig import DRIVER, FILE, LIB, Container, items

LINKS, COMPAT, CACHE = "create-symlinks", "enable-cuda-compat", "update-ldcache"
NO_NODES = "disable-device-node-modification"


def with_toolkit(rig, version, path="/usr/bin/nvidia-cdi-hook"):
    return replace(rig.inventory(), toolkit=Toolkit(path, version))


@pytest.mark.parametrize(
    ("host", "version", "hooks"),
    [
        ("t4", None, [LINKS, CACHE]),
        ("t4", (1, 17, 4), [LINKS, CACHE]),
        ("t4", (1, 17, 5), [LINKS, COMPAT, CACHE]),
        ("t4", (1, 18, 0), [LINKS, COMPAT, CACHE, NO_NODES]),
        ("t4", (1, 20, 0), [LINKS, COMPAT, CACHE, NO_NODES]),
        ("orin", (1, 18, 2), [LINKS, CACHE]),
        ("orin", (1, 19, 0), [LINKS, COMPAT, CACHE]),
    ],
)
def test_hooks_by_version(make_rig, host, version, hooks):
    """A spec names, in order, only the hooks that the installed toolkit has."""
    rig = make_rig(host)
    container = Container(rig.generate(with_toolkit(rig, version))[0], "0")
    assert list(container.hooks) == hooks
    if COMPAT in hooks:
        orin = ["--host-cuda-version=12.6", "--cuda-compat-container-root=/usr/local/cuda/compat_orin"]
        assert container.hooks[COMPAT] == (orin if host == "orin" else [f"--host-driver-version={DRIVER}"])


@pytest.mark.parametrize("command", [["nvidia-ctk", "hook"], ["nvidia-cdi-hook"]])
def test_hook_command(make_rig, command):
    """The toolkit's own hook program is preferred, and each program is called as it expects."""
    rig = make_rig("t4")
    rig.add({"/usr/bin/nvidia-ctk": FILE, f"/usr/bin/{command[0]}": FILE})
    hook = items(rig.generate()[0], "hooks")[0]
    assert (hook["hookName"], hook["path"]) == ("createContainer", f"/usr/bin/{command[0]}")
    assert hook["args"][: len(command) + 1] == [*command, LINKS]


@pytest.mark.parametrize("disabled", [(LINKS,), (CACHE,), (LINKS, CACHE), (COMPAT, NO_NODES), ("all",)])
def test_disabled_hooks(make_rig, disabled):
    """A disabled hook is not named, and libraries load all the same."""
    rig = make_rig("t4")
    container = Container(rig.generate(with_toolkit(rig, (1, 20, 0)), cdi_disable_hooks=disabled)[0], "0")
    assert set(container.hooks) == (set() if "all" in disabled else {LINKS, COMPAT, CACHE, NO_NODES} - set(disabled))
    assert container.load("libcuda.so") == container.load("libcuda.so.1") == {f"{LIB}/libcuda.so.{DRIVER}"}


def test_no_toolkit(make_rig):
    """Without the toolkit, `auto` uses mounts and `toolkit` is refused."""
    rig = make_rig("t4")
    assert items(rig.generate()[0], "hooks") == []
    with pytest.raises(SpecError, match="--cdi-hooks none"):
        rig.generate(cdi_hooks="toolkit")


def rendered(names=("a",), host_path="/dev/n", gid=0, mode=0o660, kind="v.com/gpu", **settings):
    requirements = Requirements(
        nodes=frozenset({Node(path="/dev/n", host_path=host_path, type="c", major=60, minor=1, mode=mode, gid=gid)})
    )
    return render(
        kind, Requirements(), dict.fromkeys(names, requirements), Style.choose(Settings(**settings), None), ()
    )


@pytest.mark.parametrize(
    ("content", "version"),
    [
        ({}, "0.3.0"),
        ({"names": ["0"]}, "0.5.0"),
        ({"host_path": "/d/dev/n"}, "0.5.0"),
        ({"kind": "v.com/a.b"}, "0.6.0"),
        ({"gid": 44}, "0.7.0"),
        ({"gid": 44, "mode": 0o666}, "0.3.0"),
        ({"gid": 44, "mode": 0o444}, "0.3.0"),
        ({"gid": 44, "mode": 0o664}, "0.7.0"),
        ({"gid": 44, "cdi_feature_flags": ("no-additional-gids-for-device-nodes",)}, "0.3.0"),
    ],
)
def test_lowest_version(content, version):
    """However high the cap, a spec declares the lowest version that its content needs."""
    result = rendered(cdi_max_version="1.1.0", **content)
    assert (result.spec.cdi_version, result.warnings) == (version, ())
    assert result.spec.devices[0].container_edits.additional_gids == ((44,) if version == "0.7.0" else ())


def test_default_cap():
    """By default a node keeps its group but the container is not added to it, and the warning says what to set."""
    result = rendered(["0"], gid=44)
    edits = result.spec.devices[0].container_edits
    assert (result.spec.cdi_version, edits.additional_gids, edits.device_nodes[0].gid) == ("0.5.0", (), 44)
    assert "supplementalGroups: [44]" in result.warnings[0]


def test_old_cap():
    """Below 0.5.0, numbered names go with a warning, and a moved node is given by its numbers."""
    result = rendered(["0", "a"], "/d/dev/n", cdi_max_version="0.4.0")
    node = DeviceNode(path="/dev/n", type="c", major=60, minor=1, file_mode=0o660)
    assert result.spec.devices == (Device("a", Edits(device_nodes=(node,))),)
    assert "'0'" in result.warnings[0]


@pytest.mark.parametrize("content", [{"names": ["0"]}, {"kind": "v.com/a.b"}])
def test_impossible_cap(content):
    """A cap that leaves nothing to write is an error that names the setting."""
    with pytest.raises(SpecError, match="raise --cdi-max-version"):
        rendered(cdi_max_version="0.4.0", **content)


GOOD = Device("a", Edits(env=("A=1",)))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"kind": "gpu"}, "vendor/class"),
        ({"devices": ()}, "no device"),
        ({"devices": (GOOD, GOOD)}, "twice"),
        ({"devices": (replace(GOOD, name="a/b"),)}, "no device name"),
        ({"devices": (Device("a", Edits()),)}, "no edits"),
        ({"annotations": {"a": "b"}}, "needs CDI 0.6.0"),
        ({"container_edits": Edits(env=("=1",))}, "KEY=VALUE"),
        ({"container_edits": Edits(mounts=(Mount("/a", "b"),))}, "not absolute"),
        ({"container_edits": Edits(hooks=(Hook("later", "/a"),))}, "no hook"),
        ({"container_edits": Edits(mounts=(Mount("/\udcff", "/b"),))}, "not UTF-8"),
    ],
)
def test_bad_specs(change, reason):
    """What a runtime would reject is never encoded."""
    with pytest.raises(SpecError, match=reason):
        encode(replace(Spec("0.5.0", "v.com/gpu", (GOOD,)), **change))
