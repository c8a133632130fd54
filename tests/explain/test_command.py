"""The command line: output, exit codes and bad input."""

import json

import pytest
from click.testing import CliRunner

from deviceplugin.cli import main


@pytest.fixture
def run(cluster, write_kubeconfig):
    def run(*arguments, kubeconfig=None, **context):
        flags = ["--kubeconfig", kubeconfig or write_kubeconfig(**context)]
        return CliRunner().invoke(main, ["explain", *arguments, *flags], catch_exceptions=False, color=True)

    return run


def test_json_has_the_boundaries_in_order_and_each_name_of_a_device(cluster, run):
    done = run("holder", "-o", "json")
    result, uid = json.loads(done.stdout), cluster.get("resourceclaims", "holder")["metadata"]["uid"]
    assert (done.exit_code, result["version"], result["pod"], result["firstBroken"]) == (0, 1, "default/holder", None)
    names = "publication", "class", "allocation", "prepare", "injection", "reference", "unprepare"
    assert tuple(boundary["name"] for boundary in result["boundaries"]) == names
    assert set(result["boundaries"][0]) == {"name", "state", "evidence", "next"}
    assert result["devices"] == [
        {
            "name": "gpu-20",
            "pool": "node",
            "driver": "gpu.nvidia.com",
            "claim": "default/holder",
            "claimUID": uid,
            "request": "gpu",
            "cdiID": f"k8s.gpu.nvidia.com/claim={uid}-gpu-20",
            "pciAddress": "0000:65:00.0",
            "uuid": "GPU-5f1c0000-gpu-20",
            "parentUUID": None,
            "containers": ["main"],
        }
    ]


def test_text_labels_the_names_and_ends_with_the_first_broken_boundary(run):
    done = run("pod/no-cdi")
    assert done.exit_code == 1
    labels = {line[:13].strip() for line in done.stdout.splitlines()}
    assert {"device name", "claim UID", "CDI id", "PCI address", "UUID"} <= labels
    assert done.stdout.endswith("The first broken boundary is: injection\n")


@pytest.mark.parametrize("output", ["text", "json"])
def test_text_from_the_cluster_cannot_drive_the_terminal_or_start_a_line(cluster, run, output):
    hostile = "[red]\x1b]0;title\x07\x9b2J\nforged"
    for event in cluster.events("prepare-fails"):
        event["message"] = hostile
    for device in cluster.get("resourceslices", "node")["spec"]["devices"]:
        device["attributes"]["uuid"] = {"string": hostile}
    printed = run("prepare-fails", "-o", output).stdout
    assert printed.count("[red]") == 2
    assert not any(piece in printed for piece in ("\x1b]", "\x07", "\x9b"))
    assert not any(line.strip().startswith("forged") for line in printed.splitlines())


def test_the_namespace_is_the_flag_or_else_the_contexts(run):
    lost = run("holder", namespace="research")
    assert (lost.exit_code, lost.stdout) == (1, "")
    assert "no pod holder in the namespace research" in lost.stderr
    assert run("holder", "-n", "default", namespace="research").exit_code == 0


def test_a_forbidden_pod_is_an_error_with_the_fix(cluster, run):
    cluster.forbidden.add("pods")
    done = run("holder")
    assert done.exit_code == 1
    assert "ask for the right to get pods" in done.stderr


@pytest.mark.parametrize("arguments", [["default/holder"], [".."], [""], ["holder", "-n", "a,b"]])
def test_a_bad_name_is_refused_before_any_request(cluster, run, arguments):
    done = run(*arguments)
    assert (done.exit_code, cluster.paths) == (2, [])
    assert "is not a" in done.stderr


def test_a_missing_kubeconfig_is_bad_usage(run, tmp_path):
    done = run("holder", kubeconfig=str(tmp_path / "absent"))
    assert done.exit_code == 2
    assert "--kubeconfig" in done.stderr
