"""Fills a node under the release, and goes on under the tree that is named."""

import json
import sys

from stage import BUSY, CLAIM_MPS, DAEMONS, FAULTY, FREE, HELD, LEAVING, PASSED, RELEASE, SLICED, SPLIT, UUIDS, staged

from deviceplugin.simulation.kubelet import wait_for

UNCLAIMED = 0, None, "nvidia", 0


def lasting(stage):
    """What an upgrade must leave as it is, as the release reads it."""
    status = stage.status()
    return {
        "owners": {unit: entry["owner"] for unit, entry in stage.read("state/owners.json")["units"].items()},
        "unhealthy": UUIDS[FAULTY] in [gpu.id for gpu in status.gpus if gpu.fault],
        "assignments": {
            a.id: (a.state, a.generation, a.atoms, a.env_file, a.cgroup_parent) for a in status.assignments
        },
        "releases": {r.atoms: (r.source, r.to, r.since, r.allocation) for r in status.releases},
        "fabric": {gpu.id: gpu.state for gpu in status.fabric},
        "records": stage.phases(),
        "fabric's moves": stage.moves(),
        "epoch": stage.read("state/owners.json")["epoch"],
        "claims": {uid: [device["atom"] for device in claim["devices"]] for uid, claim in stage.records().items()},
        "offered": {name: sorted(plugin.healthy) for name, plugin in list(stage.kubelet.connections.items())},
        "key": (stage.folder / "state/node.pub").read_text(),
        "choice": stage.read("state/config-choice.json")["name"],
        "MPS modes": {gpu: entry["earlierMode"] for gpu, entry in stage.read("state/mps.json")["gpus"].items()},
    }


def hardware(stage):
    """What the claims change."""
    cards = stage.read("host/simulation.json")["gpus"]
    return cards[SLICED]["timeSlice"], cards[SPLIT]["mig"], cards[PASSED]["boundTo"], cards[CLAIM_MPS]["computeMode"]


def wait_until_carried_over(stage, before):
    try:
        wait_for(lambda: lasting(stage) == before, "the state to carry over")
    except Exception as error:
        differences = {key: (before[key], now) for key, now in lasting(stage).items() if now != before[key]}
        raise AssertionError(differences) from error


today = sys.argv[1]
with staged(RELEASE) as stage:
    stage.fill()
    changed = hardware(stage)
    before, variables, journal = lasting(stage), stage.variables("train"), stage.journal()
    prepared = [stage.prepare(claim) for claim in stage.claims]
    assert len(before["releases"]) == 2 and len(before["claims"]) == 5 and before["assignments"]["train"][0] == "bound"

    stage.stop_daemons(*DAEMONS)
    stage.install(today)
    stage.start_daemons(*DAEMONS)

    # All is as it was.
    wait_until_carried_over(stage, before)
    assert not list(stage.folder.glob("state/*.unreadable*"))
    assert stage.variables("train").items() >= variables.items()
    assert stage.spec("train")["annotations"]["gpuplug.dev/reservation-id"] == "rsv-17"
    assert [stage.prepare(claim) for claim in stage.claims] == prepared
    assert hardware(stage) == changed != UNCLAIMED

    # What the release began, the new daemons end.
    stage.kubelet.delete_pod(stage.pod)
    stage.kubelet.proc.end(stage.workload)
    stage.assignment("next", "bound")
    wait_for(lambda: UUIDS[LEAVING] in stage.kubelet.plugin().healthy, "the released GPU to return")
    stage.unprepare(*stage.claims)
    for claim in stage.claims:
        stage.delete(claim)
    wait_for(lambda: not (stage.phases() or stage.status().fabric), "the detach")
    assert [move[:3] for move in stage.moves()] == [("attach", "gpu-0", "done"), ("detach", "gpu-0", "done")]
    assert not stage.records()
    assert hardware(stage) == UNCLAIMED

    # The release's commands drive them.
    stage.env["PYTHONPATH"] = RELEASE
    holds = {gpu["id"]: gpu["holds"] for gpu in json.loads(stage.do("status", "-o", "json"))["gpus"]}
    assert holds[UUIDS[BUSY]] == ["next"]
    stage.do("hold", "late", "--gpu", UUIDS[FREE], "--env=A=b", "--timeout=30")
    assert stage.variables("late")["A"] == "b"
    stage.do("release", "train", "--timeout=30")
    stage.do("health", "clear", UUIDS[FAULTY])
    wait_for(lambda: {UUIDS[HELD], UUIDS[FAULTY]} <= set(stage.kubelet.plugin().healthy), "both GPUs to return")

    # The journal goes on, and both trees verify it.
    stage.wait_until_delivered()
    events = stage.journal()
    assert events[: len(journal)] == journal
    assert [event["sequence"] for event in events] == list(range(1, len(events) + 1))
    signed = [(event["type"], event.get("allocation")) for event in events[len(journal) :] if "signature" in event]
    assert {("AllocationBound", "next"), ("AllocationBound", "late"), ("AllocationReleased", "train")} <= set(signed)
    assert ("AllocationBound", "train") not in signed
    assert [event["sequence"] for _, event in stage.receiver.received].count(1) == 1
    for tree in (RELEASE, today):
        stage.do("events", "verify", "--key", stage.folder / "state/node.pub", PYTHONPATH=tree)
