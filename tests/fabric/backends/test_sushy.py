"""The simulated fabric, seen through a client that we did not write."""

from pathlib import Path

import pytest

from deviceplugin.simulation.kubelet import wait_for


def test_sushy_composes(make_fabric, monkeypatch):
    """sushy logs in over TLS, parses every kind of resource, follows tasks, and is held to ETags and sessions."""
    import sushy
    from sushy.resources.compositionservice import resourceblock, resourcezone
    from sushy.resources.system.processor import Processor
    from sushy.taskmonitor import TaskMonitor

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for variable in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):  # they would win over `verify`
        monkeypatch.delenv(variable, raising=False)
    fabric = make_fabric(gpus=2, tls=True, retry_after=3)
    config = fabric.config
    login = [Path(config.credentials, name).read_text() for name in ("username", "password")]
    root = sushy.Sushy(config.url, auth=sushy.auth.SessionAuth(*login), verify=config.ca_file)
    connection, composition = root._conn, root.get_composition_service().json
    blocks = resourceblock.ResourceBlockCollection(connection, composition["ResourceBlocks"]["@odata.id"])
    (zone,) = resourcezone.ResourceZoneCollection(connection, composition["ResourceZones"]["@odata.id"]).get_members()
    assert {member["@odata.id"] for member in zone.links.resource_blocks} == set(blocks.members_identities)
    block = blocks.get_member(blocks.members_identities[0])
    gpu = Processor(connection, block.json["Processors"][0]["@odata.id"])
    assert (gpu.processor_type, gpu.model) == (sushy.ProcessorType.GPU, "NVIDIA L40S")
    system = root.get_system_collection().get_members()[1]
    assert system.hostname == "b"

    def act(verb, **parameters):
        target = system.json["Actions"][f"#ComputerSystem.{verb}ResourceBlock"]["target"]
        reply = connection.post(target, data={"ResourceBlock": {"@odata.id": block.path}, **parameters})
        return TaskMonitor.from_response(connection, reply, target)

    def status_of(call):
        with pytest.raises(sushy.exceptions.HTTPError) as refusal:
            call()
        return refusal.value.status_code

    def state():
        block.refresh()
        return block.composition_status.composition_state.value

    first_etag = block.json["@odata.etag"]
    fabric.inject("hang", "gpu-0")
    task = act("Add", ResourceBlockETag=first_etag, ComputerSystemETag=system.json["@odata.etag"])
    assert (task.is_processing, task.sleep_for, task.task.task_state) == (True, "3", sushy.TaskState.RUNNING)
    assert (state(), status_of(lambda: act("Add"))) == ("Composing", 409)
    fabric.inject("mend", "gpu-0")
    wait_for(lambda: task.get_task().task_state == sushy.TaskState.COMPLETED, "the task")
    assert (state(), fabric.attached()) == ("Composed", {"gpu-0": "b"})

    assert status_of(lambda: act("Remove", ResourceBlockETag=first_etag)) == 428
    removal = {"Links": {"ResourceBlocks": [{}, None]}}
    assert status_of(lambda: connection.patch(system.path, data=removal)) == 428
    assert status_of(lambda: connection.patch(system.path, data=removal, headers={"If-Match": '"old"'})) == 412
    fabric.expire_sessions()
    system.refresh()
    connection.patch(system.path, data=removal, etag=system._get_etag())
    wait_for(lambda: state() == "Unused", "the detach")
    assert [status for _, path, status in fabric.requests if path.endswith("/Sessions")] == [201, 201]
    root._auth.close()  # or its finaliser would log out in some later test, and retry for 20 s
