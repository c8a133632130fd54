"""Labels, per-node config and health Events on a running node. Never regenerate `formats/`."""

import shutil
import tempfile
import time
from pathlib import Path

import pytest

from deviceplugin.errors import BadInputError
from deviceplugin.settings.choice import choice_file, chosen_file, stored_choice
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.kubelet import wait_for
from tests.support.agent import Rig

CHOICE = "nvidia.com/device-plugin.config"
FOREIGN = {"nvidia.com/gpu.present": "true", "team": "ml"}
CONFIGS = {"default": "", "mixed": "flags: {migStrategy: mixed}", "bad": "flags: {migStrategy: sideways}"}


def sliced(replicas):
    return f"sharing: {{timeSlicing: {{resources: [{{name: gpu, replicas: {replicas}}}]}}}}"


def mount(folder, configs):
    """Lays a ConfigMap out, or updates it, in the kubelet's order."""
    folder.mkdir(exist_ok=True)
    old, new = list(folder.glob("..2*")), Path(tempfile.mkdtemp(prefix="..2", dir=folder))
    for key, text in configs.items():
        (new / key).write_text(text)
    (folder / "..data_tmp").symlink_to(new.name)
    (folder / "..data_tmp").rename(folder / "..data")
    for key in configs.keys() - {path.name for path in folder.iterdir()}:
        (folder / key).symlink_to(f"..data/{key}")
    for link in (path for path in folder.iterdir() if not path.exists()):
        link.unlink()
    for path in old:
        shutil.rmtree(path)


class LabelRig(Rig):
    def choose(self, name):
        self.kubelet.api.patch_node({"labels": {CHOICE: name}})

    def labels(self):
        return self.kubelet.api.node["labels"]

    def shows(self, key, value):
        wait_for(lambda: self.labels().get(f"nvidia.com/{key}") == value, f"{key} to be {value}")

    def offers_ids(self, count):
        wait_for(lambda: len(self.kubelet.plugin().healthy) == count, f"{count} devices")


@pytest.fixture(scope="module")
def _node():
    with LabelRig.temporary("mig") as rig:
        rig.configs = rig.folder / "configs"
        rig.env["CONFIG_FILE_SRCDIR"] = str(rig.configs)
        mount(rig.configs, CONFIGS)
        rig.kubelet.api.patch_node({"labels": FOREIGN})
        rig.kubelet.start()
        rig.start("serve")
        rig.agent = rig.start_agent()
        yield rig


@pytest.fixture
def node(_node):
    """A shared node under the config `default`: GPU 0 has three MIG instances, GPU 1 is whole."""
    _node.choose(None)
    mount(_node.configs, CONFIGS)
    _node.shows("mig.strategy", None)
    _node.shows("gpu.replicas", "1")
    _node.offers_ids(2)
    return _node


def test_version_1_opens(tmp_path):
    """`config-choice.json` as version 1 wrote it still opens; none is no label, and a damaged one is named."""
    settings = Settings(state_dir=str(tmp_path))
    assert stored_choice(settings) == ""
    shutil.copy(Path(__file__).with_name("formats") / "config-choice.json", tmp_path)
    assert stored_choice(settings) == "mps-4"
    Path(choice_file(settings)).write_text("{")
    with pytest.raises(BadInputError, match="remove it"):
        stored_choice(settings)


@pytest.mark.parametrize(
    ("keys", "label", "settings", "expected"),
    [
        ("a b default", "a", {"default_config": "b"}, "a"),
        ("a b default", "", {"default_config": "b"}, "b"),
        ("a default", "", {}, "default"),
        ("a", "", {}, "a"),
        ("a", "", {"fallback_strategies": ("named", "empty", "single")}, ""),
        ("a b", "", {}, BadInputError("no config is chosen")),
        ("default", "a", {}, BadInputError("node label .* 'a', but .* has default$")),
        ("default", "", {"default_config": "a"}, BadInputError("default-config names")),
        ("default", "..data/default", {}, BadInputError("node label")),
    ],
)
def test_choice(tmp_path, keys, label, settings, expected):
    """The label beats the default, which beats the fallbacks in their order; a key that is missing is an error."""
    mount(tmp_path, dict.fromkeys(keys.split(), ""))
    settings = Settings(config_choices=str(tmp_path), **settings)
    if isinstance(expected, str):
        assert chosen_file(settings, label) == (expected and str(tmp_path / expected))
    else:
        with pytest.raises(BadInputError, match=str(expected)):
            chosen_file(settings, label)


def test_labels_come_and_go(node):
    """The Node follows the chosen config, loses what no longer holds, keeps others' labels, and is then left alone."""
    before = node.labels()
    assert before.items() >= (FOREIGN | {"nvidia.com/gpu.product": "NVIDIA-A100-PCIE-40GB"}).items()
    assert before["nvidia.com/gfd.timestamp"].isdecimal()
    node.choose("mixed")
    node.shows("mig-3g.20gb.count", "1")
    names = {key.removeprefix("nvidia.com/mig-3g.20gb.") for key in node.labels() if "3g.20gb" in key}
    assert names == {
        *("product", "count", "replicas", "sharing-strategy", "memory", "multiprocessors", "slices.gi", "slices.ci"),
        *(f"engines.{name}" for name in ("copy", "decoder", "encoder", "jpeg", "ofa")),
    }
    node.choose(None)
    wait_for(lambda: node.labels() == before, "the first labels")
    api = node.kubelet.api
    patches = len(api.node_changes)
    api.patch_node({"annotations": {"someone": "else"}})
    time.sleep(0.5)
    assert len(api.node_changes) == patches + 1
    api.patch_node({"labels": {"nvidia.com/gpu.count": None}})
    node.shows("gpu.count", "2")


def test_late_bad_and_edited_keys(node):
    """A missing or bad key is reported and changes nothing; one that arrives, or is edited, takes effect."""
    node.choose("late")
    node.problem("keeping the last good config: the node label nvidia.com/device-plugin.config names the config 'late'")
    assert len(node.kubelet.plugin().healthy) == 2
    mount(node.configs, CONFIGS | {"late": sliced(2)})
    node.offers_ids(4)
    wait_for(lambda: not node.status().problems)
    node.choose("bad")
    node.problem("sideways")
    assert stored_choice(Settings(state_dir=node.env["GPUPLUG_STATE_DIR"])) == "late"
    mount(node.configs, CONFIGS | {"late": sliced(3)})
    node.offers_ids(6)
    node.shows("gpu.replicas", "3")


def test_health_events(node):
    """A fault is a Warning on the Node and a line in `status`, and its end a Normal Event."""
    events, gpu = node.kubelet.api.events, node.gpus[1]
    node.fault("fail-remap", "1")
    wait_for(lambda: events and node.status().gpus[1].fault)
    assert "GPU 1 is unhealthy: " in node.cli("status").stdout
    node.fault("mend", "1")
    wait_for(lambda: len(events) > 1 and not node.status().gpus[1].fault)
    assert [(e["type"], e["reason"], e["message"].partition(":")[0], e["involvedObject"]["kind"]) for e in events] == [
        ("Warning", "GpuUnhealthy", f"{gpu} is unhealthy", "Node"),
        ("Normal", "GpuHealthy", f"{gpu} is healthy again", "Node"),
    ]


def test_feature_file(node):
    """With `--labels file` the same labels go into the file and follow the config, and the Node is not patched."""
    file, before = node.folder / "features.d/gfd", node.labels()
    node.kill_agent()
    node.agent = node.start_agent(GPUPLUG_LABELS="file", GFD_OUTPUT_FILE=str(file), GFD_NO_TIMESTAMP="true")
    wait_for(file.exists)
    written = dict(line.split("=") for line in file.read_text().splitlines())
    assert written | FOREIGN | {"nvidia.com/gfd.timestamp": before["nvidia.com/gfd.timestamp"]} == before
    assert "nvidia.com/gfd.timestamp" not in written
    node.choose("mixed")
    wait_for(lambda: "nvidia.com/mig.strategy=mixed\n" in file.read_text())
    assert node.labels() == before | {CHOICE: "mixed"}
    node.kill_agent()
    node.agent = node.start_agent()


def test_agent_starts_before_any_config_can_be_chosen(make_node):
    """With no default, only the agent can store the label's choice, so it must not need one to start."""
    node = make_node("t4")
    mount(node.folder / "configs", {"a": "", "b": sliced(2)})
    node.env["CONFIG_FILE_SRCDIR"] = str(node.folder / "configs")
    node.kubelet.api.patch_node({"labels": {CHOICE: "b"}})
    node.kubelet.start()
    node.start_agent()
    wait_for(lambda: stored_choice(Settings(state_dir=node.env["GPUPLUG_STATE_DIR"])) == "b", "the choice")
    node.start("serve")
    assert len(node.kubelet.plugin().healthy) == 2
