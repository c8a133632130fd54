"""Who gets the name nvidia.com/gpu. tests/e2e/test_dra_extended.py has the chart beside another DeviceClass."""

import json
import shutil

import pytest
import yaml

from tests.deploy.test_chart import CHART, TOP, helm, pytestmark, settings_of, warnings_of  # noqa: F401
from tests.deploy.test_kubernetes_versions import DRA_API, on_cluster

GPU, RENAMED = "nvidia.com/gpu", "nvidia.com/gpu-plugin"


def on(version, **dra):
    return on_cluster({"dra": {"enabled": True, **dra}}, version, DRA_API)


def names_in(text):
    """The resource of the class of whole GPUs, and that of the plugin."""
    objects = [one for one in yaml.load_all(text, yaml.CSafeLoader) if one]
    classes = {one["metadata"]["name"]: one for one in objects if one["kind"] == "DeviceClass"}
    names = {name: one["spec"].get("extendedResourceName") for name, one in classes.items()}
    for name, one in classes.items():
        assert one["metadata"].get("annotations", {}).get("gpuplug.dev/extended-resource-name") == names[name]
    whole = names.pop("gpu.nvidia.com")
    assert names == {"mig.nvidia.com": None, "vfio.gpu.nvidia.com": None}
    (daemon_set,) = (one for one in objects if one["kind"] == "DaemonSet")
    return whole, settings_of(daemon_set["spec"]["template"]["spec"]["containers"][0]).resource_name


@pytest.mark.parametrize("manifest", ["dra.yaml", "fabric.yaml"])
def test_plain_manifests_give_the_name_to_the_class_and_rename_nothing(manifest):
    text = (TOP / "manifests" / manifest).read_text()
    assert names_in(text) == (GPU, GPU)
    assert "# Warning" not in text


@pytest.mark.parametrize("version", ["1.34.3", "1.36.0"])
def test_by_default_the_class_has_the_name_and_the_plugin_keeps_it(version):
    assert names_in(on(version).stdout) == (GPU, GPU)


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ({"extendedResourceName": GPU}, (GPU, RENAMED)),
        ({"extendedResourceName": "example.com/gpu"}, ("example.com/gpu", GPU)),
        ({"extendedResourceName": ""}, (None, GPU)),
        ({"extendedResourceName": False}, (None, GPU)),
        ({"unassigned": "kubernetes"}, (None, GPU)),
        ({"unassigned": "none"}, (None, GPU)),
    ],
)
def test_values_of_the_first_release_keep_their_meaning(values, names):
    """`helm upgrade --reuse-values` from that release also gives no renamePlugin."""
    assert names_in(on("1.36.0", renamePlugin=None, **values).stdout) == names


def test_plugins_resource_keeps_its_other_name_until_the_user_gives_it_up():
    assert names_in(on("1.35.0", extendedResourceName=GPU).stdout) == (GPU, RENAMED)
    shared = {"extendedResourceName": GPU, "renamePlugin": False, "unassigned": "kubernetes"}
    assert names_in(on("1.35.0", **shared).stdout) == (GPU, GPU)
    assert "dra.renamePlugin=false needs Kubernetes 1.35" in on("1.34.3", **shared).stderr


@pytest.mark.parametrize(
    ("version", "values", "warned"),
    [
        ("1.34.3", {}, True),
        ("1.34.3", {"extendedResourceName": ""}, False),
        ("1.34.3", {"extendedResourceName": GPU}, False),
        ("1.34.3", {"unassigned": "kubernetes"}, False),
        ("1.36.0", {}, False),
    ],
)
def test_pods_that_would_stay_pending_are_warned_of(version, values, warned):
    assert ["stay Pending" in line for line in warnings_of(on(version, **values))] == ([True] if warned else [])


def test_notes_say_what_each_version_needs(tmp_path):
    """`helm template` prints no notes, so a copy of the chart has them in an object."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    notes = json.dumps((chart / "templates/NOTES.txt").read_text())
    (chart / "templates/notes.yaml").write_text(f"notes: {{{{ tpl {notes} . | quote }}}}")

    def notes_on(version, **dra):
        flags = f"--kube-version={version}", "--api-versions=apps/v1/DaemonSet", f"--api-versions={DRA_API}"
        done = helm({"dra": {"enabled": True, **dra}}, flags=[*flags, "-s", "templates/notes.yaml"], chart=chart)
        assert done.returncode == 0, done.stderr
        return yaml.safe_load(done.stdout)["notes"]

    assert "must forget it first" in notes_on("1.34.3", extendedResourceName=GPU)
    assert "off by default on 1.35" in notes_on("1.35.0")
    assert GPU not in notes_on("1.36.0")
