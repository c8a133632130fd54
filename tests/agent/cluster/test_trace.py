"""The journal and the evictions as Kubernetes Events."""

import time

import msgspec
import pytest
from msgspec.structs import replace

from deviceplugin.agent.act import Actor
from deviceplugin.agent.cluster.trace import EventPoster, node_event
from deviceplugin.agent.planner.actions import Evict, Plan
from deviceplugin.kube.events import JOURNAL_LINE
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.evidence import Pod
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.state.paths import Paths
from tests.agent.events.parts import made, writer
from tests.support.agent import settings_in

POD = Pod("uid", "ml/train", "Running")
CAUSE = Assignment(id="debug", devices=("GPU-a",), requested_by="ops@example.com", reason="fan noise")


@pytest.fixture
def paths(tmp_path):
    return Paths(settings_in(tmp_path))


def poster(api, paths):
    """That of an agent which has just started."""
    return EventPoster(api.client, "node", writer(paths), dict, lambda: None)


def append(paths, *numbers, age=0):
    writer(paths).append(replace(event, time=time.time() - age) for event in made(*numbers))


def lines(server):
    return [event["metadata"]["annotations"][JOURNAL_LINE] for event in server.events]


def test_each_event_is_posted_once_through_an_outage_and_a_restart(server, api, paths):
    append(paths, 1, 2)
    server.refuse = lambda _method, _target: 503 if server.events else None
    first = poster(api, paths)
    first.run_once()
    assert len(server.events) == 1 and "cannot post Events" in first.problems[0].message

    server.refuse = lambda _method, _target: None
    server.requests.clear()
    for _ in range(2):
        poster(api, paths).run_once()
    assert lines(server) == paths.journal.read_text().splitlines() and len(server.requests) == 1


def test_an_upgrade_posts_no_history_and_a_backlog_comes_in_bursts(server, api, paths):
    append(paths, 1, 2, age=7200)
    append(paths, *range(3, 30))
    assert poster(api, paths).run_once() <= 2
    assert lines(server) == paths.journal.read_text().splitlines()[2:22]


def test_a_journal_that_starts_again_is_posted(server, api, paths):
    append(paths, 7, age=60)
    poster(api, paths).run_once()
    paths.journal.unlink()
    append(paths, 1)
    poster(api, paths).run_once()
    assert len(server.events) == 2


def test_an_event_that_can_never_be_posted_holds_up_no_other(server, api, paths):
    append(paths, 1, 2)
    server.refuse = lambda _method, _target: None if server.requests else 422
    poster(api, paths).run_once()
    assert lines(server) == paths.journal.read_text().splitlines()[1:]


def test_a_refusal_is_a_warning_that_names_its_hold_and_quotes_no_private_file():
    (refusal,) = made(1, kind="AllocationFailed", message="env 'TOKEN=secret' is no variable name")
    posted = node_event("node", replace(refusal, reason="invalid-assignment"))
    assert posted.warning and posted.message.startswith("job: invalid-assignment: env ")
    assert b"secret" not in msgspec.json.encode(posted)
    assert not node_event("node", made(1)[0]).warning


@pytest.mark.parametrize(
    ("pod", "code", "told"),
    [(POD, 201, 1), (POD, 404, 0), (POD, 429, 0), (replace(POD, grace_ends=1), 201, 0)],
    ids=["evicted", "gone", "budget", "deleted by another"],
)
def test_a_pod_is_told_once_and_only_of_a_real_eviction(server, api, paths, pod, code, told):
    server.evict = lambda _options: (code, {"message": "an answer"})
    events = poster(api, paths)
    actor = Actor(paths, None, None, None, None, api, events.evicted)
    for _ in range(2):
        actor.act(Plan(best_effort=(Evict(pod, CAUSE, "GPU-a"),)), None)
        events.run_once()
    why = "evicted, because the hold debug takes GPU-a on node (requested by ops@example.com; reason: fan noise)"
    assert [(e["reason"], e["message"], e["involvedObject"]["uid"]) for e in server.events] == [
        ("EvictedForHold", why, "uid")
    ][:told]


def test_a_pod_s_event_outlasts_an_outage_but_not_a_refusal(server, api, paths):
    events = poster(api, paths)
    events.evicted(Evict(replace(POD, name="closed/job"), CAUSE))
    events.evicted(Evict(POD))
    server.refuse = lambda _method, _target: 503
    events.run_once()
    server.refuse = lambda _method, target: 403 if "/closed/" in target else None
    wait_for(lambda: events.run_once() and not events.problems)
    assert [event["reason"] for event in server.events] == ["EvictedForGpuMove"]
