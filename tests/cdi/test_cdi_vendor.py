"""Specs that NVIDIA's toolkit wrote."""

import json

import pytest
import yaml
from msgspec.structs import replace

from deviceplugin.cdi.folders import read_spec
from deviceplugin.cdi.sources import find_requirements
from deviceplugin.cdi.spec import SpecError
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import WSL, Gpu, Inventory, MigInstance, Toolkit
from deviceplugin.simulation.tree import Special, Symlink
from tests.cdi.rig import DRIVER, FILE, JETSON, LIB, Container, host_paths, items, names

HOOK = "/usr/bin/nvidia-cdi-hook"
CUDA = f"{LIB}/libcuda.so.{DRIVER}"
CAPS = "/dev/nvidia-caps/nvidia-cap"
INSTANCE = MigInstance(uuid="MIG-a", index="0:0", gi=0, ci=0, capability_nodes=(f"{CAPS}3", f"{CAPS}4"))
SAMPLES = {
    "jp5-jetson-orin-nano.yaml": JETSON,
    "jp5-jetson-xavier-nx.yaml": JETSON,
    "jp6-jetson-orin.yaml": JETSON,
    "jp7-jetson-thor.yaml": JETSON,
    "wsl2.yaml": Inventory(platform="wsl", gpus=(Gpu(id=WSL, index=WSL),)),
    "dgpu-mig-2022.yaml": Inventory(
        platform="nvml",
        gpus=(
            Gpu(id="GPU-a", index="0", minor=0, mig_enabled=True, instances=(INSTANCE,)),
            Gpu(id="GPU-b", index="1", minor=1),
        ),
        driver_version="460.91.03",
    ),
}


def mount(path):
    return {"hostPath": path, "containerPath": path, "options": ["ro", "bind"]}


def hook(*words):
    return {"hookName": "createContainer", "path": HOOK, "args": ["nvidia-cdi-hook", *words]}


def device(name, *nodes):
    return {"name": name, "containerEdits": {"deviceNodes": [{"path": path} for path in nodes]}}


def vendor_spec(*devices, **edits):
    return {
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": list(devices) or [device("0", "/dev/nvidia0", "/dev/dri/card1")],
        "containerEdits": {"env": ["FROM=vendor"], "mounts": [mount(CUDA)]} | edits,
    }


def install(rig, spec):
    path = rig.static / "nvidia.yaml"
    path.write_bytes(spec if isinstance(spec, bytes) else yaml.safe_dump(spec).encode())
    return path


def from_vendor(spec):
    return "FROM=vendor" in items(spec, "env")


def test_every_sample_is_covered(samples):
    """The table above names every real spec that we have."""
    assert {path.name for path in (samples / "cdi").iterdir()} == set(SAMPLES)


@pytest.mark.parametrize("name", SAMPLES)
def test_real_specs(make_rig, samples, check_schema, name):
    """A real spec gives a container all its files and a loadable libcuda, with hooks or without."""
    data = (samples / "cdi" / name).read_bytes()
    assert read_spec(samples / "cdi" / name).problem is None
    check_serves(make_rig(), check_schema, data, SAMPLES[name])


OWN_SPECS = {
    "jetson": (
        JETSON,
        vendor_spec(
            device("all", "/dev/nvhost-gpu", "/dev/nvmap"),
            mounts=[mount("/opt/board/libcuda.so.1.1")],
            hooks=[hook("create-symlinks", "--link", f"/opt/board/libcuda.so.1.1::{LIB}/libcuda.so")],
        ),
    ),
    "wsl": (
        SAMPLES["wsl2.yaml"],
        vendor_spec(device("all", "/dev/dxg"), mounts=[mount("/usr/lib/wsl/drivers/store/libcuda.so.1.1")]),
    ),
    "early MIG names": (
        SAMPLES["dgpu-mig-2022.yaml"],
        vendor_spec(
            device("mig-gpu0-gi0-ci0", "/dev/nvidia0", f"{CAPS}3", f"{CAPS}4"),
            device("gpu1", "/dev/nvidia1"),
            mounts=[mount(f"{LIB}/libcuda.so.460.91.03")],
            deviceNodes=[{"path": path} for path in ("/dev/nvidiactl", "/dev/nvidia-uvm", f"{CAPS}1")],
        ),
    ),
}


@pytest.mark.parametrize("name", OWN_SPECS)
def test_own_specs(make_rig, check_schema, name):
    """The same holds for a small spec of each platform, which needs no samples."""
    inventory, spec = OWN_SPECS[name]
    check_serves(make_rig(), check_schema, yaml.safe_dump(spec).encode(), inventory)


def check_serves(rig, check_schema, data, inventory):
    theirs = yaml.load(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    theirs["devices"] = theirs["devices"][:125]  # the old MIG spec has 968
    mounts = items(theirs, "mounts")
    folders = {m["hostPath"].rpartition("/")[0] for m in mounts}
    rig.add({m["hostPath"]: FILE for m in mounts if m["hostPath"] not in folders})
    rig.add({node["path"]: Special(1) for node in items(theirs, "deviceNodes")} | {HOOK: FILE})
    install(rig, data.replace(b"nvidia.com/xavier-gpu", b"nvidia.com/gpu"))
    for toolkit in (None, Toolkit(HOOK, (1, 20, 0))):
        spec, _ = rig.generate(replace(inventory, toolkit=toolkit), cdi_source="vendor")
        container = Container(spec, "all")
        assert {m["containerPath"] for m in mounts} <= set(container.mounts)
        (source,) = container.load("libcuda.so.1") | container.load("libcuda.so")
        assert "libcuda.so" in source
        assert all(rig.path(path).exists() for path in host_paths(spec))
        assert f"{CAPS}1" not in container.nodes  # the right to reconfigure MIG
    check_schema(spec)


@pytest.mark.parametrize(("source", "taken"), [("auto", True), ("vendor", True), ("discover", False)])
def test_sources(make_rig, source, taken):
    """A current vendor spec is used unless discovery is asked for, and gains the nodes that came after it."""
    rig = make_rig("t4")
    install(rig, vendor_spec())
    spec, warnings = rig.generate(cdi_source=source)
    assert (from_vendor(spec), warnings) == (taken, "")
    assert "/dev/nvidia-uvm" in Container(spec, "0").nodes


def test_later_folder_wins(make_rig):
    """As in a runtime, the spec in /var/run/cdi goes before the one in /etc/cdi."""
    rig = make_rig("t4")
    install(rig, vendor_spec(env=["FROM=etc"]))
    (rig.dynamic / "nvidia.json").write_text(json.dumps(vendor_spec()))
    assert from_vendor(rig.generate()[0])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
def test_saved_on_windows(make_rig, dump, encoding):
    """A byte-order mark and CRLF do not stop a spec from being used."""
    rig = make_rig("t4")
    install(rig, dump(vendor_spec(), indent=2).replace("\n", "\r\n").encode(encoding))
    assert from_vendor(rig.generate()[0])


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (vendor_spec(mounts=[mount(f"{LIB}/libcuda.so.535.1.2")]), "for driver 535.1.2"),
        (vendor_spec(mounts=[mount(CUDA), mount("/opt/gone")]), "/opt/gone does not exist"),
        (vendor_spec(mounts=[]), "no libcuda"),
        (vendor_spec(mounts=[mount(CUDA) | {"containerPath": "lib"}]), "not absolute"),
        (vendor_spec(env=["FROM"]), "KEY=VALUE"),
        (vendor_spec(device("0", "/dev/nvidia1")), "/dev/nvidia1 in place of /dev/nvidia0"),
        (vendor_spec(device("0", "/dev/nvidia0", "/dev/dri/card7")), "/dev/dri/card7"),
        (vendor_spec(device("5", "/dev/nvidia0")), "does not define GPU-"),
        (b"devices: [", "not valid YAML"),
        (b"", "not a CDI spec"),
        (b"\xff\xd8\xff", "not UTF-8"),
    ],
)
def test_passed_over(make_rig, spec, reason):
    """A stale or damaged spec is reported and left as it is; `auto` then discovers, and `vendor` stops."""
    rig = make_rig("t4")
    rig.add({"/dev/nvidia1": Special(1), "/dev/dri/card7": Special(2), f"{LIB}/libcuda.so.535.1.2": FILE})
    path = install(rig, spec)
    before = path.read_bytes()
    ours, warnings = rig.generate()
    assert ours == rig.generate(cdi_source="discover")[0]
    assert str(path) in warnings
    assert reason in warnings
    with pytest.raises(SpecError, match=reason):
        rig.generate(cdi_source="vendor")
    assert path.read_bytes() == before


def test_stale_numbers(make_rig):
    """The numbers that a vendor's spec has from before a module reload are not passed on."""
    rig = make_rig("t4")
    install(rig, vendor_spec(deviceNodes=[{"path": "/dev/nvidia-uvm", "type": "c", "major": 234, "minor": 0}]))
    spec, _ = rig.generate()
    assert from_vendor(spec) and "major" not in Container(spec, "0").nodes["/dev/nvidia-uvm"]


def test_writable_mounts(make_rig):
    """A library stays read-only and executable even if its `ro` was lost; a socket is writable, or left out."""
    rig, socket = make_rig("t4"), "/run/nvidia-persistenced/socket"
    rig.add({socket: FILE})
    install(rig, vendor_spec(mounts=[mount(CUDA) | {"options": ["bind"]}, mount(socket)]))
    mounts = Container(rig.generate(cdi_source="vendor")[0], "0").mounts
    assert [{"ro", "noexec"} & set(mounts[path]["options"]) for path in (CUDA, socket)] == [{"ro"}, {"noexec"}]
    spec, _ = rig.generate(cdi_source="vendor", cdi_feature_flags=("disable-ipc-discoverer",))
    assert socket not in host_paths(spec)
    rig.add({socket: Symlink("/usr")})
    assert socket not in Container(rig.generate(cdi_source="vendor")[0], "0").mounts


def mig_spec(*slots):
    numbers = {0: 156, 1: 165, 2: 219}
    instances = (device(f"0:{n}", "/dev/nvidia1", f"{CAPS}{numbers[n]}", f"{CAPS}{numbers[n] + 1}") for n in slots)
    return vendor_spec(*instances, device("1", "/dev/nvidia0"))


def test_mig_parent(make_rig):
    """A MIG-enabled GPU, which the toolkit never defines, neither spoils the spec nor goes without nodes."""
    rig = make_rig("mig")
    path, inventory = install(rig, mig_spec(0, 1, 2)), rig.inventory()
    host = find_requirements(HostView(rig.settings), inventory, rig.settings)
    assert (host.source, host.unavailable) == (str(path), {})
    assert "/dev/nvidia1" in {node.path for node in host.devices[inventory.gpus[0].id].nodes}


def test_new_mig_instance(make_rig):
    """An instance newer than the spec makes `auto` discover, and costs `vendor` that instance alone."""
    rig = make_rig("mig")
    install(rig, mig_spec(0, 1))
    spec, warnings = rig.generate()
    assert "0:2" in names(spec)
    assert "does not define MIG-ec66" in warnings
    spec, warnings = rig.generate(cdi_source="vendor")
    assert [name for name in names(spec) if ":" in name] == ["0:0", "0:1"]
    assert "does not define MIG-ec66" in warnings


def test_lost_gpu(make_rig):
    """A GPU that falls off the bus does not change where the others' edits come from."""
    rig = make_rig("t4")
    install(rig, vendor_spec(device("0", "/dev/nvidia0"), device("1", "/dev/nvidia1")))
    inventory = rig.inventory()
    spec, _ = rig.generate(
        replace(inventory, gpus=(*inventory.gpus, Gpu(id="GPU-b", index="1", minor=1, fault="lost")))
    )
    assert from_vendor(spec)
    assert "1" not in names(spec)


@pytest.mark.parametrize(("version", "extra"), [((1, 17, 0), []), ((1, 20, 0), ["new-hook"])])
def test_vendor_hooks(make_rig, version, extra):
    """The vendor's hooks keep their ldconfig, and pass the same filter as our own."""
    rig = make_rig("t4")
    cache = hook("update-ldcache", "--ldconfig-path", "/opt/ldconfig", "--folder", "/old")
    install(rig, vendor_spec(hooks=[cache, hook("update-application-profile"), hook("new-hook")]))
    container = Container(rig.generate(replace(rig.inventory(), toolkit=Toolkit(HOOK, version)))[0], "0")
    assert list(container.hooks) == ["create-symlinks", "update-ldcache", *extra]
    assert container.hooks["update-ldcache"] == ["--ldconfig-path", "/opt/ldconfig", "--folder", LIB]
