"""The policy for Nodes lists gpuplug's labels by name, so a new label in the code must be added there."""

import ast
import re
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from deviceplugin.daemon.label_writer import LabelWriter
from deviceplugin.gpu.queries import _MIG_ATTRIBUTES
from deviceplugin.kube.api import Node
from deviceplugin.model.attach import STATUS_ANNOTATION
from deviceplugin.model.mig import STATE_ANNOTATION, STATE_LABEL
from deviceplugin.plugin.policy import labels as labels_module
from deviceplugin.settings.table import Settings
from tests.deploy.test_policies import POLICY, pytestmark, render  # noqa: F401
from tests.plugin.labels.test_label_values import A100, labelled, split


@pytest.fixture(scope="module")
def allowed():
    """The quoted texts in each of the policy's variables, by its name."""
    variables = render(gfd={"enabled": True})[POLICY, "r-gpuplug-nodes"]["spec"]["variables"]
    return {variable["name"]: re.findall(r'"(.*?)"', variable["expression"]) for variable in variables}


def every_label():
    """Of machines that between them reach each line that makes a label."""
    gpu = split("1g.5gb+me", "1c.3g.20gb")
    attributes = tuple(dict.fromkeys(_MIG_ATTRIBUTES, 1).items())
    gpu = replace(gpu, instances=tuple(replace(one, attributes=attributes) for one in gpu.instances))
    found = labelled(replace(A100, clique="cluster.1"))
    found |= labelled(gpu, mig_strategy="mixed")
    found |= labelled(replace(gpu, instances=gpu.instances[:1]), mig_strategy="single")
    found |= labelled(gpu, mig_strategy="single", fits=False)
    return {key if "/" in key else f"nvidia.com/{key}": value for key, value in found.items()}


def test_the_machines_reach_every_label_of_the_code():
    """A label that needs other hardware, or whose value is None on these machines, would escape the next test."""
    lines, keys = set(), set()

    def trace(frame, event, value):
        if frame.f_code.co_filename != labels_module.__file__:
            return None
        lines.add(frame.f_lineno)
        if event == "return" and isinstance(value, tuple) and isinstance(value[0], str):  # A yield is traced so too.
            keys.add(f"nvidia.com/{value[0]}")
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        made = every_label()
    finally:
        sys.settrace(previous)
    source = ast.parse(Path(labels_module.__file__).read_text())
    assert {node.lineno for node in ast.walk(source) if isinstance(node, ast.Yield | ast.YieldFrom)} <= lines
    assert keys == made.keys()


def test_the_policy_allows_every_label_and_annotation_that_the_agent_writes(allowed):
    patches = []
    LabelWriter(Settings()).to_node(every_label(), Node("uid", {}, {}), patches.append)
    (patch,) = patches
    written = [*patch["labels"], STATE_LABEL]
    assert [key for key in written if not any(re.search(own, key) for own in allowed["foreignLabels"])] == []
    assert {*patch["annotations"], STATUS_ANNOTATION, STATE_ANNOTATION} == set(allowed["foreignAnnotations"])


@pytest.mark.parametrize(
    "key",
    [
        Settings().config_label,
        "nvidia.com/gpu.present",
        "nvidia.com/gpu.deploy.device-plugin",
        "nvidia.com/gpu.workload.config",
        "nvidia.com/mig.config",
        "nvidia.com/mig.config.state.more",
        "nvidia.com/vgpu.config",
        "nvidia.com/gpu-driver-upgrade-state",
    ],
)
def test_the_policy_allows_none_of_the_admins_labels(allowed, key):
    assert not any(re.search(own, key) for own in allowed["foreignLabels"])
