"""A hold's spec and env file, and an agent that starts on what an earlier one left."""

import json
import os
import re
import shutil

from jsonschema import Draft7Validator
from referencing import Registry
from referencing.jsonschema import DRAFT7

from deviceplugin.simulation.kubelet import wait_for


def nodes(device):
    return {node["path"] for node in device["containerEdits"]["deviceNodes"]}


def test_spec_and_env_file(alone):
    """A hold of a MIG instance and a slot gets the annotations, devices and variables that name them."""
    instance, whole = alone.status().gpus[0].instances[1], alone.gpus[1]
    atoms = [instance.atom, f"{whole}/slot7"]
    alone.assign({"id": "train", "reservation": "rsv-17", "devices": atoms, "env": {"A": "b c=d"}}, generation=42)
    alone.assignment("train", "bound")

    visible = f"{instance.uuid},{whole}"
    (bind,) = json.loads(alone.paths.ledger.read_bytes())["allocations"]["train"]["binds"]
    assert alone.paths.env_file("train").read_text() == (
        "GPUPLUG_ALLOCATION_ID=train\nGPUPLUG_RESERVATION_ID=rsv-17\n"
        f"NVIDIA_VISIBLE_DEVICES={visible}\nCUDA_VISIBLE_DEVICES={visible}\nGPUPLUG_BIND_ID={bind}\nA=b c=d\n"
    )
    assert [path("train").stat().st_mode & 0o777 for path in (alone.paths.spec, alone.paths.env_file)] == [0o644] * 2
    spec = alone.spec("train")
    assert (spec["kind"], spec["cdiVersion"]) == ("gpuplug.dev/gpu", "0.6.0")
    keys = ("allocation-id", "reservation-id", "generation")
    assert [spec["annotations"][f"gpuplug.dev/{key}"] for key in keys] == ["train", "rsv-17", "42"]
    assert {"GPUPLUG_ALLOCATION_ID=train", f"NVIDIA_VISIBLE_DEVICES={visible}"} <= set(spec["containerEdits"]["env"])
    assert "NVIDIA_VISIBLE_DEVICES=void" not in spec["containerEdits"]["env"]
    devices = {device["name"]: device for device in spec["devices"]}
    real_ids = {name: device["annotations"]["gpuplug.dev/device-id"] for name, device in devices.items()}
    assert real_ids == {atom.replace("/", "-"): atom for atom in atoms} | {"train": ",".join(atoms)}
    mig, slot = (nodes(devices[atom.replace("/", "-")]) for atom in atoms)
    split, unsplit = (f"/dev/nvidia{gpu.minor}" for gpu in alone.host.state.read().gpus)
    assert (split in mig, unsplit in mig, split in slot, unsplit in slot) == (True, False, False, True)
    assert sum("nvidia-caps" in path for path in mig) == 2
    assert nodes(devices["train"]) == mig | slot

    alone.assign()
    alone.settle()
    assert not alone.paths.spec("train").exists() and not alone.paths.env_file("train").exists()
    assert alone.event_types("train") == ["AllocationBound", "AllocationReleased"]


def test_schema(samples, alone):
    """A hold's spec passes CDI's own JSON schema."""
    schema, definitions = (json.loads((samples / f"schema/{name}.json").read_text()) for name in ("schema", "defs"))
    registry = Registry().with_resource("defs.json", DRAFT7.create_resource(definitions))
    alone.cli("hold", "valid", "--gpu", "0:0,1")
    Draft7Validator(schema, registry=registry).validate(alone.spec("valid"))


def test_cdi_rules(make_rig):
    """A hold's spec follows CDI's rules, granting or withdrawn. Unlike the schema, these need no samples."""
    rig = make_rig("mig").start_alone()
    rig.cli("hold", "valid", "--gpu", "0:0,1/slot3")
    check_cdi_rules(rig.spec("valid"))
    rig.fault("unload")
    wait_for(lambda: "/dev/nvidia" not in rig.paths.spec("valid").read_text(), "the withdrawal")
    check_cdi_rules(rig.spec("valid"))


def check_cdi_rules(spec):
    """Written from CDI 0.6.0's text, and apart from the validator that the writer uses."""
    assert spec.keys() <= {"cdiVersion", "kind", "annotations", "devices", "containerEdits"}
    assert spec["cdiVersion"] == "0.6.0" and re.fullmatch(r"[a-z][a-z0-9.-]*/[A-Za-z][\w.-]*", spec["kind"])
    names = [device["name"] for device in spec["devices"]]
    assert names and len(set(names)) == len(names)
    for device in spec["devices"]:
        assert re.fullmatch(r"[A-Za-z0-9]([\w.:-]*[A-Za-z0-9])?", device["name"], re.ASCII)
        assert device.keys() <= {"name", "annotations", "containerEdits"} and any(device["containerEdits"].values())
    for part in (spec, *spec["devices"]):
        for key, value in part.get("annotations", {}).items():
            assert re.fullmatch(r"[a-z0-9.-]+/[A-Za-z0-9][\w.-]{0,62}", key) and isinstance(value, str)
        edits = part["containerEdits"]
        assert edits.keys() <= {"env", "deviceNodes", "mounts", "hooks"}
        assert all(re.match(r"[^=]+=", pair) for pair in edits.get("env", ()))
        for node in edits.get("deviceNodes", ()):
            assert node["path"].startswith("/") and set(node.get("permissions", "")) <= set("rwm")
        for mount in edits.get("mounts", ()):
            assert mount.keys() <= {"hostPath", "containerPath", "type", "options"}
            assert mount["hostPath"].startswith("/") and mount["containerPath"].startswith("/")
        for hook in edits.get("hooks", ()):
            assert hook["hookName"] == "createContainer" and hook["path"].startswith("/")


def test_failed_write(alone):
    """Somebody else's spec is left alone, and no event is sent until the hold's own can be written."""
    foreign = {"cdiVersion": "0.5.0", "kind": "example.com/x", "devices": [{"name": "x", "containerEdits": {}}]}
    alone.paths.specs.mkdir(parents=True, exist_ok=True)
    alone.paths.spec("clash").write_text(json.dumps(foreign))
    alone.cli("hold", "clash", "--gpu", "1", "--no-wait")
    alone.problem("is another spec")
    assert alone.spec("clash") == foreign and alone.events("clash") == []
    assert not alone.paths.env_file("clash").exists()
    alone.paths.spec("clash").unlink()
    alone.assignment("clash", "bound")
    assert alone.event_types("clash") == ["AllocationBound"]


def test_silent_files_change_nothing(alone):
    """A broken, empty or missing assignments file is reported and keeps its hold, and `assignments: []` ends it."""
    alone.assign({"id": "kept", "devices": [alone.gpus[1]]})
    alone.assignment("kept", "bound")
    for text, problem in (("assignments: [", "not valid YAML"), ("", "is empty"), (None, "is missing")):
        if text is None:
            alone.paths.assignments.unlink()
        else:
            alone.paths.assignments.write_text(text)
        alone.problem(problem)
        assert alone.paths.env_file("kept").exists()
        assert problem in alone.events()[-1]["message"]
    assert alone.event_types("kept") == ["AllocationBound"]
    alone.paths.assignments.write_text("assignments: []")
    alone.settle()
    assert alone.event_types("kept") == ["AllocationBound", "AllocationReleased"]


def test_second_agent(alone):
    """A second agent exits, and the first keeps its status."""
    result = alone.run("agent", "--no-kubernetes")
    assert result.returncode == 1 and "another agent is running" in result.stderr
    assert alone.status().gpus


def test_repairs(make_rig):
    """A hold outlives a reboot that tore the journal and lost the ledger, a damaged spec and a driver upgrade."""
    rig = make_rig("t4").start_alone()
    rig.cli("hold", "train", "--gpu", "0", "--env", "A=1")
    spec, variables = rig.spec("train"), rig.variables("train")
    rig.kill_agent()
    shutil.rmtree(rig.folder / "run")
    rig.paths.ledger.write_text('{"version": 1, "ep')
    with rig.paths.journal.open("a") as journal:
        journal.write('{"version":1,"sequence":2,"ti')
    drop_in = rig.paths.holds / "train.yaml"
    text = drop_in.read_bytes()
    drop_in.write_bytes(b"")  # so that only the spec can tell of the hold

    rig.start_alone().assignment("train", "bound")
    assert (rig.spec("train"), rig.variables("train")) == (spec, variables)
    assert json.loads(rig.paths.ledger.read_bytes())["units"][rig.gpus[0]]["owner"] == "hold"
    assert len(list(rig.paths.ledger.parent.glob("owners.json.unreadable-*"))) == 1
    assert [(e["sequence"], e["type"]) for e in rig.events()] == [(1, "AllocationBound"), (2, "AssignmentsUnreadable")]

    drop_in.write_bytes(text)
    rig.paths.spec("train").write_text("{")
    wait_for(lambda: rig.paths.spec("train").read_text() != "{", "the repair")
    assert rig.spec("train") == spec

    rig.fault("upgrade", "580.1.2")
    rig.fault("load")
    wait_for(lambda: "libcuda.so.580.1.2" in rig.paths.spec("train").read_text(), "the new driver")
    assert "570.124.06" not in rig.paths.spec("train").read_text()
    assert rig.event_types("train") == ["AllocationBound"]


def test_jetson(make_rig):
    """A Jetson's GPU is the atom `tegra`, which CUDA knows as 0."""
    rig = make_rig("orin").start_alone()
    assert "cam holds tegra" in rig.cli("hold", "cam", "--gpu", "0").stdout
    assert rig.variables("cam")["CUDA_VISIBLE_DEVICES"] == rig.variables("cam")["NVIDIA_VISIBLE_DEVICES"] == "0"
    assert {device["name"] for device in rig.spec("cam")["devices"]} == {"tegra", "cam"}


def test_cdi_cap_and_a_late_kubelet(make_rig):
    """Under a CDI cap a hold is refused, and --no-kubernetes ends when a kubelet's checkpoint appears."""
    rig = make_rig("t4").start_alone(GPUPLUG_CDI_MAX_VERSION="0.5.0")
    output = rig.cli("hold", "train", "--gpu", "0", code=1).stderr
    assert "unsupported-binding" in output and "needs CDI 0.6.0" in output
    assert not rig.paths.spec("train").exists()

    rig.kubelet.on_list()
    assert rig.agent.wait(20) == 1
    assert "--no-kubernetes is refused" in rig.log("agent")


def granted(rig, allocation_id):
    """The GPU nodes that a runtime would give to a container of the hold now."""
    spec = rig.spec(allocation_id)
    mounts = [m["hostPath"] for m in spec["containerEdits"].get("mounts", ()) if m["hostPath"].endswith(".grant")]
    paths = {node["path"] for d in spec["devices"] for node in d["containerEdits"].get("deviceNodes", ())}
    return {path for path in paths if re.fullmatch(r"/dev/nvidia\d+", path) and all(map(os.path.exists, mounts))}


def test_a_spec_follows_its_gpu_or_grants_nothing(make_rig):
    """Through a reboot that renumbers the GPUs, a driver that is away, and another GPU in the slot."""
    rig = make_rig("pcie").start_alone()

    def node():
        return {f"/dev/nvidia{gpu.minor}" for gpu in rig.host.state.read().gpus if gpu.uuid == rig.gpus[1]}

    rig.cli("hold", "train", "--gpu", "1")
    before = node()
    assert granted(rig, "train") == before
    (grant,) = rig.paths.env_files.glob("*.grant")
    grant.unlink()
    wait_for(grant.exists, "the grant file's return")
    rig.kill_agent()
    rig.fault("renumber")
    shutil.rmtree(rig.folder / "run")
    assert granted(rig, "train") == set()
    rig.start_alone()
    wait_for(lambda: granted(rig, "train") == node() != before, "the new node")

    rig.fault("unload")
    wait_for(lambda: "/dev/nvidia" not in rig.paths.spec("train").read_text(), "the withdrawal")
    rig.fault("load")
    wait_for(lambda: granted(rig, "train") == node(), "the driver's return")

    rig.kill_agent()
    rig.fault("replace", rig.gpus[1])
    rig.start_alone().problem("the spec of train grants nothing")
    assert "/dev/nvidia" not in rig.paths.spec("train").read_text()
    assert rig.event_types("train") == ["AllocationBound"]
    rig.cli("release", "train")
    assert not list(rig.paths.env_files.iterdir())


def test_variables_are_only_in_the_env_file(make_rig):
    """No other file that others can read has a value, also of a refused hold, or of an earlier release's ledger."""
    rig = make_rig("t4").start_alone()

    def readable():
        files = [path for top in ("state", "run", "etc") for path in (rig.folder / top).rglob("*") if path.is_file()]
        return [path for path in files if path.stat().st_mode & 0o044 and b"hunter2" in path.read_bytes()]

    rig.cli("hold", "train", "--gpu", "0", "--env", "TOKEN=hunter2")
    rig.cli("hold", "refused", "--gpu", "0", "--env", "TOKEN=hunter2", "--no-wait")
    rig.assignment("refused", "refused")
    assert readable() == [rig.paths.env_file("train")]

    rig.kill_agent()
    ledger = json.loads(rig.paths.ledger.read_bytes())
    ledger["allocations"]["train"]["assignment"]["env"] = {"TOKEN": "hunter2"}
    rig.paths.ledger.write_text(json.dumps(ledger))
    rig.paths.ledger.with_name("hold-env.json").unlink()
    (rig.paths.holds / "train.yaml").write_text("")
    shutil.rmtree(rig.folder / "run")
    rig.start_alone()
    wait_for(lambda: readable() == [rig.paths.env_file("train")], "the migration")
