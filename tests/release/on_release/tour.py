"""Prints what the daemons and commands of a tree store, serve and answer. Each line begins with its topic."""

import json
import stat
import sys
import urllib.error
import urllib.request

import yaml
from prometheus_client.parser import text_string_to_metric_families
from shapes import plain, shape
from stage import DAEMONS, FREE, HELD, LEAVING, UUIDS, in_background, staged

from deviceplugin.simulation.kubelet import wait_for
from tests.explain.conftest import Cluster, Handler

# The values of these labels are names that queries use.
LABEL_WORDS = ("health", "method", "owner", "state", "from", "type", "resource", "le")


def tell(topic, facts):
    for fact in facts:
        print(f"{topic}: {fact}")


def file_facts(path, name):
    yield f"{name} has mode {stat.S_IMODE(path.stat().st_mode) & 0o777:04o}"
    if path.name == "owners.json":  # which events it still carries is a matter of timing
        yield from shape(json.loads(path.read_text()) | {"events": []}, f"{name} ")
    elif path.suffix == ".json":
        yield from shape(json.loads(path.read_text()), f"{name} ")
    elif path.suffix == ".yaml":
        yield from shape(yaml.safe_load(path.read_text()), f"{name} ")
    elif path.suffix == ".jsonl":
        yield from shape([json.loads(line) for line in path.read_text().splitlines()], f"{name} ")
    elif path.suffix == ".env":
        yield from (f"{name} sets {plain(line)}" for line in path.read_text().splitlines())
    elif path.suffix in (".key", ".pub"):
        yield f"{name} begins {path.read_text().splitlines()[0].strip('-').removeprefix('BEGIN ').lower()}"


def files(stage):
    for top in ("etc", "state", "run"):
        for path in (stage.folder / top).rglob("[!.]*"):
            name = plain(str(path.relative_to(stage.folder)))
            if path.is_file() and "libraries" not in path.parts and name != "etc/gpuplug/assignments.yaml":
                yield from file_facts(path, name)


def cluster(stage):
    yield from shape({part: stage.api.node[part] for part in ("labels", "annotations")}, "Node")
    for kind in ("configmaps", "leases", "resourceslices"):
        for item in stage.edit(kind, lambda objects: list(objects.items.values())):
            yield from shape(item, kind)
            if kind != "resourceslices":
                yield f"{kind} has {item['metadata']['namespace']}/{plain(item['metadata']['name'])}"
    yield from shape(stage.condition(stage.claims[0]), "a fabric claim's condition")
    for node, event in stage.receiver.received:
        yield from shape(event, f"an event posted by {node} ")


def get(port, route):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}{route}", timeout=30
        ) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


def http(name, port):
    wait_for(lambda: get(port, "/readyz")[0] == 200, f"{name} to be ready")
    for route in ("/healthz", "/readyz", "/absent"):
        code, body = get(port, route)
        yield f"{name} answers {route} with {code} {body}".strip()
    for family in text_string_to_metric_families(get(port, "/metrics")[1]):
        for sample in family.samples:
            if sample.name.startswith("gpuplug_") and not sample.name.endswith("_created"):
                yield f"{name} has the {family.type} {sample.name}{{{','.join(sorted(sample.labels))}}}"
                for label in sample.labels.keys() & LABEL_WORDS:
                    yield f"{name} has {sample.name} with {label}={sample.labels[label]}"


def json_output(stage):
    yield from shape(json.loads(stage.do("status", "-o", "json")), "status ")
    yield from shape(json.loads(stage.do("status", "--fabric", "-o", "json")), "status --fabric ")
    yield from shape([json.loads(line) for line in stage.do("events", "-o", "json").splitlines()], "events ")
    yield from shape(json.loads(stage.do("cdi", "generate", "--format=json")), "cdi generate ")

    # With the simulated root, the doctor does not find this machine's container runtime.
    diagnosis = json.loads(stage.run("doctor", "-o", "json", f"--host-root={stage.host.root}").stdout)
    yield from (f"doctor has {key}" for key in diagnosis)
    for step, findings in diagnosis["steps"].items():
        yield from shape(findings, f"doctor .steps.{step}")

    recording = in_background(Handler)
    recording.cluster = Cluster()
    kubeconfig = json.loads(stage.api.kubeconfig.read_text())
    kubeconfig["clusters"][0]["cluster"]["server"] = f"http://127.0.0.1:{recording.server_port}"
    stage.write("recording.conf", kubeconfig)
    for pod in ("holder", "no-cdi"):
        done = stage.run("explain", pod, "-o", "json", "--kubeconfig=recording.conf")
        explanation = json.loads(done.stdout)
        yield f"explain {pod} exits {done.returncode}"
        yield f"explain walks {[boundary['name'] for boundary in explanation['boundaries']]}"
        yield from shape(explanation, "explain ")

    done = stage.run("serve", "--log-format=json", "--simulate=absent")
    yield from shape(json.loads(done.stderr.splitlines()[-1]), "a log line ")


def wait_until_still(stage):
    """For what the daemons publish in their own time."""
    reasons = {"FabricGpuAttached", "GpuUnhealthy", "KubernetesReleaseStuck"}
    wait_for(lambda: reasons <= {event["reason"] for event in stage.api.events}, "the Events")
    wait_for(lambda: "gpuplug.dev/labels" in stage.api.node["annotations"], "the labels")
    wait_for(lambda: stage.read("state/dra-faults.json").get("gpus", {}).get(UUIDS[FREE]), "DRA to clear the GPU")
    wait_for(lambda: stage.gpu(LEAVING).processes and stage.status().problems, "the status")
    wait_for(lambda: any(b.pids for r in stage.status().releases for b in r.waiting_for), "the workload")


def exit_codes(stage, *commands):
    for command in commands:
        yield f"{command} exits {stage.run(*command.split()).returncode}"


with staged(sys.argv[1]) as stage:
    stage.fill()
    stage.kubelet.plugin().prefer([UUIDS[FREE]], 1)
    stage.do("health", "clear", UUIDS[FREE])
    wait_until_still(stage)
    tell("files", files(stage))
    tell("cluster", cluster(stage))
    for name in ("serve", "agent", "dra", "fabric"):
        tell("http", http(name, stage.ports[name]))
    tell("json", json_output(stage))

    borrows = stage.folder / "run/gpuplug/assignments.d"
    stage.do("borrow", "--gpu", UUIDS[FREE], "--", "cp", "-a", borrows, "borrows")
    tell("files", file_facts(next((stage.folder / "borrows").glob("*.yaml")), "run/gpuplug/assignments.d/*.yaml"))

    stage.write("wrong.yaml", {"flags": {"migStrategy": "wrong"}})
    refused = [f"hold twice --gpu {UUIDS[HELD]}", "release absent", f"status --check-free {UUIDS[HELD]}", "agent"]
    misused = ["absent", "status --absent", "hold x", "release ../x", "config check wrong.yaml"]
    tell("exits", exit_codes(stage, "--version", *refused, *misused))
    tell("exits", exit_codes(stage, f"borrow --gpu {UUIDS[FREE]} -- /absent"))
    codes = stage.stop_daemons(*DAEMONS)
    tell("exits", (f"{name} exits {code} on SIGTERM" for name, code in zip(DAEMONS, codes, strict=True)))
    tell("exits", exit_codes(stage, "status -o json"))

    stage.paths.releases.write_text("damaged")
    stage.start_daemons("agent")
    wait_for(stage.paths.marker.exists, "the marker")
    tell("files", (f"state/{plain(path.name)} follows damage" for path in stage.folder.glob("state/*.unreadable*")))
