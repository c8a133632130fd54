"""`gpuplug labels`, reconciled in this process."""

import contextlib
import time

import pynvml
import pytest

from deviceplugin.cli.wiring import discovery_for
from deviceplugin.daemon.label_writer import LabelWriter
from deviceplugin.daemon.reload import Reloader
from deviceplugin.daemon.wake import Waker
from deviceplugin.errors import GpuplugError
from deviceplugin.kube.api import Node
from deviceplugin.labels.run import Labeller
from deviceplugin.settings.resolve import resolve
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.kubelet import wait_for
from tests.plugin.labels.test_label_node import CHOICE, mount, sliced

TIMESTAMP = "nvidia.com/gfd.timestamp"


@pytest.fixture
def start(monkeypatch, start_scanner):
    """Builds a labeller on a node, and returns one turn of the runner's loop."""
    monkeypatch.setattr("deviceplugin.labels.run.Scanner", start_scanner)
    monkeypatch.setattr(pynvml, "nvmlLib", None)  # as in a new process

    def build(node, **env):
        def load():
            return node.host.apply(resolve(["driver", "plugin", "files", "labels"], {}, node.env | env).settings)

        def turn():
            if config.reload_if_due(forced=False):
                assert labeller.reload(config.settings)
            return labeller.reconcile()

        config = Reloader(load)
        labeller = Labeller(config.settings, Waker(), discovery_for(config.settings))
        return turn

    return build


@pytest.mark.parametrize("others", [{"default": ""}, {"default": "flags: {migStrategy: sideways}"}, {"other": ""}])
def test_only_the_chosen_config_is_published(make_node, start, others):
    """Whether the default is good, bad or absent, the labels wait for the config that the node's label names."""
    node = make_node("t4")
    api, configs = node.kubelet.api, node.folder / "configs"
    mount(configs, others | {"sliced": sliced(3)})
    api.patch_node({"labels": {CHOICE: "absent"}})
    api.start()
    turn = start(node, CONFIG_FILE_SRCDIR=str(configs))
    wait_for(lambda: "names the config 'absent'" in str(turn().not_ready), "the reason")
    assert api.node_patches == []
    api.patch_node({"labels": {CHOICE: "sliced"}})
    wait_for(lambda: not turn().not_ready, "the labels")
    assert api.node_patches[0]["metadata"]["labels"]["nvidia.com/gpu.replicas"] == "3"
    api.patch_node({"labels": {CHOICE: "absent"}})
    result = wait_for(lambda: (now := turn()).warnings and now, "a warning")
    assert (result.not_ready, api.node["labels"]["nvidia.com/gpu.replicas"]) == (None, "3")


def test_file_needs_no_api_server(make_node, start):
    """GPUs that do not fit the MIG strategy are labelled so, as by NVIDIA's feature discovery."""
    node = make_node("mig")
    file = node.folder / "features.d/gfd"
    turn = start(node, GPUPLUG_LABELS="file", GFD_OUTPUT_FILE=str(file), MIG_STRATEGY="single")
    wait_for(lambda: not turn().not_ready, "the labels")
    assert "nvidia.com/gpu.product=NVIDIA-A100-PCIE-40GB-MIG-INVALID\n" in file.read_text()


@pytest.mark.parametrize("fatal", [True, False])
def test_node_without_gpus(make_node, start, fatal):
    """As for `serve`, failOnInitError decides. A labeller that goes on is ready, and removes stale labels."""
    node = make_node("empty")
    for library in node.host.root.rglob("libnvidia-ml.so*"):
        library.unlink()
    (file := node.folder / "gfd").write_text("nvidia.com/gpu.count=1\n")
    turn = start(node, GPUPLUG_LABELS="file", GFD_OUTPUT_FILE=str(file), FAIL_ON_INIT_ERROR=str(fatal))
    with pytest.raises(GpuplugError, match="no GPU") if fatal else contextlib.nullcontext():
        wait_for(lambda: not turn().not_ready, "readiness")
    assert file.exists() == fatal


@pytest.mark.parametrize(("theirs", "patched"), [(900, True), (1500, False), (9000, True)])
def test_two_writers_agree_on_the_timestamp(monkeypatch, theirs, patched):
    """A later start is left alone, so that the old pod does not undo the new one. One in the future is not."""
    monkeypatch.setattr(time, "time", lambda: 1000)
    writer, patches = LabelWriter(Settings()), []
    monkeypatch.setattr(time, "time", lambda: 2000)
    node = Node("", {"a": "1", TIMESTAMP: str(theirs)}, {"gpuplug.dev/labels": f"a,{TIMESTAMP}"})
    writer.to_node({"a": "1"}, node, patches.append)
    assert [patch["labels"] for patch in patches] == ([{TIMESTAMP: "1000"}] if patched else [])
