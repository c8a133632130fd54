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
    assert set(result["boundaries"][0]) == {"name", "state", "evidence", "next", "outlook"}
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


def own(cluster, kind, *pods, **selector):
    for name in pods:
        cluster.get("pods", name)["metadata"]["labels"] = {"app": "train", "pod": name}
    spec = {"selector": {"matchLabels": {"app": "train"}, **selector}}
    cluster.objects[kind].append({"metadata": {"name": "train"}, "spec": spec})


@pytest.mark.parametrize(("kind", "target"), [("jobs", "job.batch/train"), ("deployments", "deploy/train")])
def test_a_workload_is_explained_by_the_pod_that_has_come_least_far(cluster, run, kind, target):
    others = [{"key": "pod", "operator": "NotIn", "values": ["no-class"]}]
    own(cluster, kind, "completed", "healthy", "no-class", "taken", matchExpressions=others)
    lines = run(target).stdout.splitlines()
    assert lines[0] == f"{kind[:-1]} train, pod default/taken: Pending"
    assert lines[-2].startswith("It must wait")


def test_a_workload_without_a_pod_is_an_error_with_its_conditions(cluster, run):
    assert "there is no deployment train in the namespace default" in run("deployment/train").stderr
    own(cluster, "deployments")
    cluster.objects["deployments"][0]["status"] = {"conditions": [{"message": "exceeded quota: gpus"}, {}]}
    done = run("deployment/train")
    assert (done.exit_code, "has no pod; exceeded quota: gpus" in done.stderr) == (1, True)
    cluster.objects["deployments"][0]["spec"]["replicas"] = 0
    assert "has no pod; it is scaled to 0; see why" in run("deployment/train").stderr
    cluster.forbidden.add("deployments")
    assert "the right to get deployments and list pods" in run("deployment/train").stderr


def test_a_claim_is_explained_by_its_pod_or_else_alone(cluster, run):
    assert json.loads(run("claim/no-match", "-o", "json").stdout)["pod"] == "default/no-match"
    for pod in ("no-match", "no-cpu"):
        cluster.remove("pods", pod)
    lines = run("resourceclaim/no-match").stdout.splitlines()
    assert (lines[0], lines[-2][:16]) == ("claim no-match: no pod uses it", "It can never fit")
    done = run("claim/no-cpu", "-o", "json")
    told = json.loads(done.stdout)
    assert (done.exit_code, told["pod"], told["boundaries"][2]["next"]) == (
        0,
        None,
        "create a pod that names the claim",
    )
    assert "ResourceClaim default/typo does not exist" in run("claim/typo").stdout
