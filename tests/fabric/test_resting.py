"""How long a GPU that failed rests, and how an operator ends that."""

import json
import time

import msgspec
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from deviceplugin.cli import main
from deviceplugin.errors import GpuplugError
from deviceplugin.fabric import leader as leader_module
from deviceplugin.fabric.records import FABRIC_LABELS, LEASE, Attachments
from deviceplugin.fabric.status import offered_devices
from deviceplugin.fabric.uncordon import end_rests, wait_until_offered
from tests.fabric.test_leader import ATTACHING, UUID, lead

NAMESPACE, DEVICE = "gpuplug-fabric", UUID.lower()
OTHER = UUID[:-1] + "b"


def store(api, **changes):
    """As the first release stored it, with no time for the retry and no label but its own."""
    record = replace(ATTACHING, **{"phase": "resting", "since": time.time() - 90, "failure": "no link"} | changes)
    fields = {key: value for key, value in msgspec.to_builtins(record).items() if key != "retryAt"}
    metadata = {"namespace": NAMESPACE, "name": f"gpuplug-fabric-{DEVICE}", "labels": FABRIC_LABELS}
    maps = api.objects["configmaps"]
    maps.put({"metadata": metadata, "data": {"attachment.json": json.dumps(fields)}}, create=not maps.items)
    api.objects["leases"].put({"metadata": {"namespace": NAMESPACE, "name": LEASE}}, create=True)
    return record


def run(api, *words):
    result = CliRunner().invoke(main, [*words, "--fabric", "--kubeconfig", str(api.kubeconfig)])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_status_tells_when_the_controller_ends_a_rest_that_an_earlier_release_began(api):
    record = store(api)
    assert json.loads(run(api, "status", "-o", "json"))["gpus"][0]["retryAt"] is None
    lead(api)
    assert json.loads(run(api, "status", "-o", "json"))["gpus"][0]["retryAt"] == record.since + 600
    text = run(api, "status")
    assert "rests for another 8m" in text and "gpuplug uncordon --fabric --gpu" in text


def test_the_running_controller_offers_an_uncordoned_gpu_at_its_next_poll(api, monkeypatch):
    monkeypatch.setattr(leader_module, "_REST_POLL_SECONDS", 0)
    store(api)
    leader = lead(api)
    api.requests.clear()
    assert leader.reconcile() == 0 and not offered_devices(api.client)
    assert ["resting" in target for _, target in api.requests if "configmaps" in target] == [True]

    assert end_rests(api.client, NAMESPACE, [DEVICE]) == {UUID: True}
    with pytest.raises(GpuplugError, match="no longer rests, but is not offered after 0 s"):
        wait_until_offered(api.client, [UUID], 0)
    assert leader.reconcile() > 2 and not leader.report.problems
    assert run(api, "uncordon", "--gpu", UUID) == f"{UUID} is offered already\n"


@pytest.mark.parametrize(
    ("phase", "words", "message"),
    [
        ("detaching", [UUID], "does not rest: it is detaching on node"),
        ("resting", [UUID, OTHER], f"{OTHER} does not rest, and the fabric does not offer it"),
        ("resting", [UUID, "3"], "named by its UUID"),
    ],
)
def test_a_refused_uncordon_changes_nothing(api, phase, words, message):
    store(api, phase=phase)
    with pytest.raises(GpuplugError, match=message):
        end_rests(api.client, NAMESPACE, words)
    assert api.objects["configmaps"].items


def test_the_record_of_an_attach_that_began_meanwhile_is_spared(api, monkeypatch):
    store(api)
    save = Attachments.save
    monkeypatch.setattr(Attachments, "save", lambda *given: (store(api, phase="attaching", failure=""), save(*given)))
    assert end_rests(api.client, NAMESPACE, [UUID]) == {UUID: False}
    assert api.objects["configmaps"].items


def test_without_the_right_it_says_where_to_run(api):
    store(api)
    api.refuse = lambda method, _target: 403 if method == "DELETE" else None
    with pytest.raises(GpuplugError, match="kubectl -n gpuplug-fabric exec"):
        end_rests(api.client, NAMESPACE, [UUID])
