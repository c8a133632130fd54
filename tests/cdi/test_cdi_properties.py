"""No host tree, however odd, leads to a bad spec."""

import json
import os
import stat
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from csvdiscovery import DEFAULT_FOLDER
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import Gpu, Inventory, Toolkit
from deviceplugin.model.owners import EVERYTHING
from deviceplugin.plugin.specs import PluginSpecs
from deviceplugin.settings.table import CDI_VERSIONS
from deviceplugin.simulation.tree import Regular, Special, Symlink, lay_out
from tests.cdi.rig import FILE, JETSON, LIB, Rig, host_paths, items, names
from tests.support import effort

CUDA = f"{LIB}/libcuda.so.570.1"
HOOK = "/usr/bin/nvidia-cdi-hook"
DISCRETE = Inventory(
    platform="nvml",
    gpus=(Gpu(id="GPU-a", index="0", minor=0), Gpu(id="GPU-b", index="1", minor=1)),
    driver_version="570.1",
)
BASE = dict.fromkeys(["/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-uvm"], Special(1)) | {CUDA: FILE, HOOK: FILE}
PATHS = [
    *(f"{LIB}/{name}" for name in ("libcuda.so", "libcuda.so.1", "libcuda.so.570.1", "libx.so.570.1", "libx.so")),
    *("/usr/lib64/libcuda.so.570.1", "/usr/bin/nvidia-smi", "/opt/a b/liby.so.1", "/opt/é", "/tmp/nvidia-mps"),
    *("/dev/nvidia1", "/dev/nvidia-uvm", "/dev/nvmap", "/dev/dri/card0", "/lib"),
]
TARGETS = [*PATHS, LIB, "/opt/a b", "/", "..", "libcuda.so.1", "libx.so.570.1", "nvidia0", "/etc/passwd"]
entries = st.one_of(
    st.just(FILE),
    st.builds(Special, st.just(2), st.sampled_from([0o600, 0o660, 0o666]), st.sampled_from([0, 44])),
    st.builds(Symlink, st.sampled_from(TARGETS)),
)
trees = st.dictionaries(st.sampled_from(PATHS), entries, max_size=10)
lines = st.tuples(st.sampled_from(["dev", "lib", "sym", "dir"]), st.sampled_from([*TARGETS, "/dev/*", f"{LIB}/*"]))
choices = st.fixed_dictionaries(
    {
        "cdi_max_version": st.sampled_from(["auto", *CDI_VERSIONS]),
        "cdi_disable_hooks": st.sampled_from([(), ("create-symlinks",), ("update-ldcache",), ("all",)]),
        "driver_root": st.sampled_from(["/", "/run/driver"]),
        "device_id_strategy": st.sampled_from(["uuid", "index"]),
    }
)


def needed_version(spec):
    if items(spec, "additionalGids"):
        return "0.7.0"
    moved = any("hostPath" in node for node in items(spec, "deviceNodes"))
    return "0.5.0" if moved or any(name[0].isdigit() for name in names(spec)) else "0.3.0"


def check(spec, rig, options):
    cap = options.cdi_max_version.replace("auto", "0.5.0")
    assert spec["cdiVersion"] == needed_version(spec) <= cap
    assert len(set(names(spec))) == len(names(spec)) > 0
    assert all(device["containerEdits"] for device in spec["devices"])
    assert "NVIDIA_VISIBLE_DEVICES=void" in spec["containerEdits"]["env"]
    prefix = options.driver_root.rstrip("/")
    nodes = {node.get("hostPath") for node in items(spec, "deviceNodes")} - {None}
    for path in host_paths(spec):
        assert path.startswith(f"{prefix}/")
        local = rig.path(path.removeprefix(prefix))
        assert local.exists()
        assert str(local) == os.path.realpath(local)  # runtimes refuse a link as a node
        assert local != rig.root
        assert path not in nodes or stat.S_IFMT(local.stat().st_mode) in (stat.S_IFCHR, stat.S_IFIFO)
    mounted = [mount["containerPath"] for mount in spec["containerEdits"].get("mounts", ())]
    assert len(set(mounted)) == len(mounted)


def keep_true(validate, inventory, history, listed, options):
    with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync"):
        rig = Rig(Path(folder).resolve())
        text = "dev, nvidia0\n" + "".join(f"{kind}, {path}\n" for kind, path in listed)
        base = BASE | {f"{DEFAULT_FOLDER}/l4t.csv": Regular(text.encode())}
        options = replace(rig.settings, device_list_strategy=("cdi-cri",), **options)
        inventory = replace(inventory, toolkit=Toolkit(options.driver_root.rstrip("/") + HOOK, (1, 20, 0)))
        other = rig.dynamic / "other.json"
        other.write_text("{}")
        path = rig.dynamic / "k8s.device-plugin.nvidia.com-gpu.json"
        specs, before = PluginSpecs(), {}
        for tree in ({}, *history):
            lay_out(rig.root, base | tree, before)
            before = base | tree
            defined = specs.sync(HostView(options), inventory, options, EVERYTHING)
            assert set(rig.dynamic.iterdir()) - {path} == {other}
            if path.exists():
                spec, inode = json.loads(path.read_bytes()), path.stat().st_ino
                check(spec, rig, options)
                validate(spec)
                assert defined in (set(), {f"gpu={name}" for name in names(spec)})
                assert PluginSpecs().sync(HostView(options), inventory, options, EVERYTHING) == defined
                assert path.stat().st_ino == inode
            else:
                assert not defined
                assert tree or (options.device_id_strategy == "index" and options.cdi_max_version < "0.5.0")


def for_many_hosts(validate, examples):
    hosts = st.sampled_from([DISCRETE, JETSON]), st.lists(trees, min_size=1, max_size=2), st.lists(lines, max_size=12)

    # Shrinking lays out a tree for each attempt, and takes minutes.
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(*hosts, choices)
    def run(inventory, history, listed, options):
        keep_true(validate, inventory, history, listed, options)

    run()


def test_invariants():
    """As a host changes, the spec on disk has only real paths and the lowest version, and is not written twice."""
    for_many_hosts(lambda _spec: None, int(os.environ.get("CDI_EXAMPLES") or effort.examples(25)))


def test_schema(check_schema):
    """The specs of odd hosts pass CDI's schema too."""
    for_many_hosts(check_schema, 15)
