import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec.structs import replace

from deviceplugin.errors import BadInputError
from deviceplugin.fabric.backends.redfish import transport
from deviceplugin.fabric.backends.redfish.backend import Redfish
from deviceplugin.fabric.backends.redfish.transport import retry_after
from deviceplugin.fabric.types import FabricError, FabricGpu, FabricRefusedError, RedfishConfig
from deviceplugin.simulation.fabric.resources import BLOCKS, SESSIONS, SYSTEMS, link
from deviceplugin.simulation.fabric.service import Reply
from deviceplugin.simulation.kubelet import wait_for

both_ways = pytest.mark.parametrize("actions", [True, False], ids=["action", "patch"])


def moves(fabric):
    return [(move.action, move.gpu, move.node, move.outcome) for move in fabric.log()]


def states(client):
    return {gpu.id: gpu.state for gpu in client.list()}


def intercept(fabric, handler):
    """`handler(request, answer)` stands before the service."""
    answer = fabric.service.answer
    fabric.service.answer = lambda request: handler(request, answer)


def amend(fabric, path, properties):
    def handler(request, answer):
        reply = answer(request)
        return replace(reply, body=reply.body | properties) if request.target == path and reply.body else reply

    intercept(fabric, handler)


def is_change(request):
    return request.method in ("POST", "PATCH") and request.target != SESSIONS


def try_again(call, *arguments, match):
    with pytest.raises(FabricError, match=match) as caught:
        call(*arguments)
    assert not isinstance(caught.value, FabricRefusedError)
    return str(caught.value)


@pytest.mark.parametrize("expand", [True, False])
def test_list(make_fabric, connect, expand):
    """Every page is read, only GPUs are listed, and what cannot change is read once."""
    fabric = make_fabric(gpus=5, page_size=2, zones={"left": ["a"], "right": ["b"]}, expand=expand)
    connect(fabric).attach("gpu-1", "b")
    fabric.inject("break", "gpu-2")
    fabric.inject("reserve", "gpu-3")
    client = connect(fabric)
    gpus = client.list()
    assert gpus[1] == FabricGpu(
        id="gpu-1",
        uuid=fabric.uuids["gpu-1"],
        model="NVIDIA L40S",
        memory=46068 << 20,
        zones=("right",),
        state="attached",
        node="b",
    )
    assert [gpu.state for gpu in gpus] == ["free", "attached", "failed", "busy", "free"]
    fabric.requests.clear()
    assert client.list() == gpus
    paths = [path for _, path, _ in fabric.requests]
    assert [path for path in paths if "Processors" in path or "Zones" in path] == [f"{BLOCKS}/gpu-2/Processors/GPU"]
    assert (f"{BLOCKS}/gpu-0" in paths) != expand


def test_unreadable_block(make_fabric, connect):
    """It is busy, whether it was seen before or not, and hides no other."""
    fabric = make_fabric(gpus=2)
    client = connect(fabric)
    first, second = client.list()
    fabric.inject("unavailable", "gpu-0")
    assert client.list() == (replace(first, state="busy"), second)
    assert states(connect(fabric)) == {"gpu-0": "busy", "gpu-1": "free"}
    try_again(client.attach, "gpu-0", "a", match="503: gpu-0 does not answer")


def test_unusable_blocks(make_fabric, connect):
    """Blocks with two GPUs or a drive are neither listed nor attached, and a malformed one is not free."""
    fabric = make_fabric(expand=False)
    amend(fabric, f"{BLOCKS}/gpu-0", {"Processors": [link(f"{BLOCKS}/gpu-{n}/Processors/GPU") for n in (0, 1)]})
    amend(fabric, f"{BLOCKS}/gpu-1", {"Drives": [link("/drive")]})
    amend(fabric, f"{BLOCKS}/gpu-2", {"CompositionStatus": "fine"})
    client = connect(fabric)
    assert states(client) == {"gpu-2": "busy", "gpu-3": "free"}
    with pytest.raises(FabricRefusedError, match="not a single GPU"):
        client.attach("gpu-0", "a")


@both_ways
@pytest.mark.parametrize("tasks", [True, False])
def test_moves(make_fabric, connect, actions, tasks):
    """Calls are idempotent, take nothing from another host, leave the neighbour alone, and list no blocks."""
    fabric = make_fabric(actions=actions, tasks=tasks)
    client = connect(fabric)
    for gpu in ("gpu-1", "gpu-1", "gpu-0"):
        client.attach(gpu, "a")
    with pytest.raises(FabricRefusedError, match="gpu-0 is taken by"):
        client.attach("gpu-0", "b")
    client.detach("gpu-1", "b")
    client.detach("gpu-0", "a")
    client.detach("gpu-0", "a")
    assert (fabric.attached(), len(fabric.log())) == ({"gpu-1": "a"}, 3)
    assert BLOCKS not in [path.partition("?")[0] for _, path, _ in fabric.requests]


@both_ways
def test_at_once(make_fabric, connect, actions):
    """Threads share one login, and no attach to a node undoes another."""
    fabric = make_fabric(actions=actions)
    client = connect(fabric)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(client.attach, fabric.uuids, "aaaa"))
    assert (fabric.attached(), len(fabric.service.sessions)) == (dict.fromkeys(fabric.uuids, "a"), 1)


@pytest.mark.parametrize(("verb", "count"), [("attach", 1), ("detach", 2)])
def test_task_of_a_killed_controller(make_fabric, connect, verb, count):
    """Its successor waits for the task, so it neither attaches twice nor leaves the GPU behind."""
    fabric = make_fabric()
    fabric.inject("hang", "gpu-0")
    with ThreadPoolExecutor(1) as threads:
        first = connect(fabric)
        given_up = threads.submit(first.attach, "gpu-0", "a")
        wait_for(lambda: fabric.switch.tasks, "the task")
        first.close()
        assert isinstance(given_up.exception(), FabricError)
        fabric.requests.clear()
        call = threads.submit(getattr(connect(fabric), verb), "gpu-0", "a")
        wait_for(lambda: list(fabric.requests).count(("GET", f"{BLOCKS}/gpu-0", 200)) > 1, "a second read")
        fabric.inject("mend", "gpu-0")
        call.result()
    assert moves(fabric) == [("attach", "gpu-0", "a", "done"), ("detach", "gpu-0", "a", "done")][:count]


def test_endless_task(make_fabric, connect):
    fabric = make_fabric()
    fabric.inject("hang", "gpu-0")
    try_again(connect(fabric, move_seconds=1).attach, "gpu-0", "a", match="has not ended in 1 s")


def test_time_ends_during_a_poll(make_fabric, connect):
    """The error names the task that did not end, and not the request that happened to be under way."""
    fabric = make_fabric()
    fabric.inject("hang", "gpu-0")
    over = threading.Event()

    def stall(request, answer):
        if "TaskMonitors" in request.target:
            over.wait(30)
        return answer(request)

    intercept(fabric, stall)
    try_again(connect(fabric, move_seconds=1).attach, "gpu-0", "a", match="has not ended in 1 s")
    over.set()


@pytest.mark.parametrize(("actions", "status"), [(True, 428), (False, 412)])
def test_stale_etag(make_fabric, connect, actions, status):
    """Another client that comes between the read and the write is noticed, and the decision is made again."""
    fabric = make_fabric(actions=actions)
    others = [connect(fabric)]

    def overtake(request, answer):
        if is_change(request) and others:
            others.pop().attach("gpu-0", "a")
        return answer(request)

    intercept(fabric, overtake)
    connect(fabric).attach("gpu-0", "a")
    assert status in [code for _, _, code in fabric.requests]
    assert moves(fabric) == [("attach", "gpu-0", "a", "done")]


def unused(**more):
    return {"CompositionStatus": {"CompositionState": "Unused", **more}}


BUSY_STATES = "Updating InTest Quiesced Deferring Starting StandbyOffline StandbySpare Degraded FromALaterSchema"
NOT_FREE = [
    *(({"Status": {"State": state, "Health": "OK"}}, "busy", state) for state in BUSY_STATES.split()),
    ({"Client": "tenant-b", "Pool": "Free"}, "busy", "assigned to the client 'tenant-b'"),
    ({"Pool": "Active"}, "busy", "another composition"),
    (unused(NumberOfCompositions=1), "busy", "another composition"),
    ({"Links": {"ConsumingResourceBlocks": [link("/other")]}}, "busy", "another composition"),
    ({"Status": {"Health": "OK", "HealthRollup": "Critical"}}, "failed", "critical health"),
]
FREE = [
    {"Client": None, "Pool": "Unassigned", "Status": None},
    {"Client": "", "Status": {"State": "Qualified", "Health": "Warning"}},
    {"Client": "ours", "Pool": "Free", **unused(NumberOfCompositions=0)},
]


def test_an_unused_block_is_free_only_if_it_is_ready_and_no_other_clients(make_fabric, connect, caplog):
    fabric, properties = make_fabric(gpus=1, expand=False), {}
    amend(fabric, f"{BLOCKS}/gpu-0", properties)
    client = connect(fabric, client="ours")
    for changed, state, reason in NOT_FREE:
        properties.clear()
        properties |= changed
        assert states(client) == {"gpu-0": state}, changed
        with pytest.raises(FabricRefusedError, match=reason):
            client.attach("gpu-0", "a")
    assert not fabric.log()
    assert "1 block(s) are not offered; the first, gpu-0, is assigned to the client 'tenant-b'" in caplog.text
    for changed in FREE:
        properties.clear()
        properties |= changed
        assert states(client) == {"gpu-0": "free"}, changed
    properties["Client"] = Path(fabric.config.credentials, "username").read_text().strip()
    assert (states(client), states(connect(fabric))) == ({"gpu-0": "busy"}, {"gpu-0": "free"})


def test_a_card_that_is_being_updated_is_refused_though_it_was_cached(make_fabric, connect):
    fabric, card = make_fabric(gpus=1), {"Status": {"State": "StandbyOffline"}}
    amend(fabric, f"{BLOCKS}/gpu-0/Processors/GPU", card)
    client = connect(fabric)
    assert states(client) == {"gpu-0": "free"}
    card["Status"] = {"State": "Updating"}
    with pytest.raises(FabricRefusedError, match="a card in the state 'Updating'"):
        client.attach("gpu-0", "a")
    assert states(client) == {"gpu-0": "busy"}
    card.clear()
    assert states(client) == {"gpu-0": "free"}


def test_an_update_does_not_hide_where_a_block_is_or_keep_it_there(make_fabric, connect):
    fabric = make_fabric(gpus=1, expand=False)
    (client := connect(fabric)).attach("gpu-0", "a")
    amend(fabric, f"{BLOCKS}/gpu-0", {"Status": {"State": "Updating"}})
    assert [(gpu.state, gpu.node, gpu.restriction) for gpu in client.list()] == [
        ("attached", "a", "in the state 'Updating'")
    ]
    client.attach("gpu-0", "a")
    client.detach("gpu-0", "a")
    assert (fabric.attached(), states(client)) == ({}, {"gpu-0": "busy"})


def test_a_block_that_our_own_request_makes_busy_is_waited_for(make_fabric, connect):
    fabric, lagging = make_fabric(gpus=1), [unused() | {"Status": {"State": "Starting"}}]

    def handler(request, answer):
        reply = answer(request)
        is_late = request.target == f"{BLOCKS}/gpu-0" and fabric.log() and lagging
        return replace(reply, body=reply.body | lagging.pop()) if is_late else reply

    intercept(fabric, handler)
    connect(fabric).attach("gpu-0", "a")
    assert (fabric.attached(), lagging) == ({"gpu-0": "a"}, [])


def without_etags(reply):
    body = reply.body and {key: value for key, value in reply.body.items() if key != "@odata.etag"}
    return Reply(reply.status, body, {key: value for key, value in reply.headers.items() if key != "ETag"})


def test_without_etags_a_reservation_during_our_other_reads_is_honoured(make_fabric, connect):
    fabric = make_fabric(gpus=1)

    def handler(request, answer):
        if "Processors" in request.target:
            fabric.inject("reserve", "gpu-0")
        return without_etags(answer(request))

    intercept(fabric, handler)
    with pytest.raises(FabricRefusedError, match="taken by another client"):
        connect(fabric).attach("gpu-0", "a")
    assert not fabric.log()


def test_without_etags_a_block_that_two_clients_got_is_refused_and_given_back(make_fabric, connect):
    fabric, shared = make_fabric(gpus=1), {}
    amend(fabric, f"{BLOCKS}/gpu-0", shared)

    def handler(request, answer):
        if is_change(request):
            both = {"Links": {"ComputerSystems": [link(f"{SYSTEMS}/system-{n}") for n in (0, 1)]}}
            shared.update(both) if "AddResourceBlock" in request.target else shared.clear()
        return without_etags(answer(request))

    intercept(fabric, handler)
    client = connect(fabric)
    with pytest.raises(FabricRefusedError, match=f"taken by {SYSTEMS}/system-1"):
        client.attach("gpu-0", "a")
    client.detach("gpu-0", "a")
    assert moves(fabric) == [("attach", "gpu-0", "a", "done"), ("detach", "gpu-0", "a", "done")]


def test_refusals(make_fabric, connect):
    fabric = make_fabric(gpus=6, zones={"near": ["a"]})
    client = connect(fabric)
    client.attach("gpu-3", "a")
    for gpu, fault in enumerate(("fail-attach", "break", "reserve", "fail-detach")):
        fabric.inject(fault, f"gpu-{gpu}")
    for call, gpu, node, reason in [
        (client.attach, "gpu-0", "a", "could not attach gpu-0"),
        (client.attach, "gpu-1", "a", "critical health"),
        (client.attach, "gpu-2", "a", "another client"),
        (client.detach, "gpu-3", "a", "could not detach gpu-3"),
        (client.attach, "gpu-4", "b", "409: gpu-4 is in another zone"),
        (client.attach, "gpu-5", "c", "add `c: ID` to redfish.systems"),
        (client.attach, "../gpu-5", "a", "no block"),
    ]:
        with pytest.raises(FabricRefusedError, match=reason):
            call(gpu, node)
    assert fabric.attached() == {"gpu-3": "a"}


@pytest.mark.parametrize("status", [404, 500, 504])
def test_the_block_has_the_last_word(make_fabric, connect, status):
    """An overloaded service is asked again, and a monitor's error does not hide a success."""
    fabric = make_fabric()
    overloaded = [Reply(503, None, {"Retry-After": "0"})]

    def handler(request, answer):
        if is_change(request) and overloaded:
            return overloaded.pop()
        return Reply(status) if "TaskMonitors" in request.target else answer(request)

    intercept(fabric, handler)
    connect(fabric).attach("gpu-0", "a")
    assert moves(fabric) == [("attach", "gpu-0", "a", "done")]


def test_names(make_fabric, connect):
    """The configuration beats host names, both ways, and a block is found where its path is not its Id."""
    fabric = make_fabric(expand=False)
    amend(fabric, f"{BLOCKS}/gpu-0", {"Id": "slot 7"})
    connect(fabric).attach("gpu-1", "a")
    client = connect(fabric, systems={"a": "system-1"})
    client.attach("slot 7", "a")
    assert fabric.attached() == {"gpu-0": "b", "gpu-1": "a"}
    assert [gpu.node for gpu in client.list()[:2]] == ["a", f"{SYSTEMS}/system-0"]
    amend(fabric, f"{SYSTEMS}/system-1", {"HostName": "A"})
    with pytest.raises(FabricRefusedError, match="are both a"):
        connect(fabric).attach("gpu-2", "a")


def test_sessions(make_fabric, connect, caplog):
    """A login is renewed with the files as they are now, a wrong one is sent once, and no secret is shown."""
    caplog.set_level(logging.DEBUG)
    fabric = make_fabric()
    client, file = connect(fabric), Path(fabric.config.credentials, "password")
    password = file.read_text()
    client.list()
    fabric.expire_sessions()
    file.write_text("mistaken")
    errors = [try_again(client.list, match="rejects the login") for _ in range(2)]
    file.unlink()
    try_again(client.list, match="No such file")
    file.write_text(f"\ufeff{password}\r\n")
    client.list()
    assert [status for _, path, status in fabric.requests if path == SESSIONS] == [201, 401, 201]
    (token,) = fabric.service.sessions
    quoting = Reply(500, {"error": {"message": f"bad {token} {password}"}})
    intercept(fabric, lambda request, answer: quoting if request.method == "GET" else answer(request))
    errors.append(try_again(client.list, match="500: bad"))
    client.close()
    assert fabric.service.sessions == {}
    assert [secret for secret in (password, token, "mistaken") if secret in f"{errors}{caplog.text}"] == []


@pytest.mark.parametrize("way", ["link", "monitor", "redirect", "login"])
def test_other_origin(make_fabric, connect, way):
    """Nothing is sent to another origin, whatever points there."""
    fabric, other = make_fabric(), make_fabric()
    away = {"Location": f"{other.config.url}/away"}
    if way == "link":
        amend(fabric, "/redfish/v1/", {"Systems": link(away["Location"].removeprefix("http:"))})
    else:
        applies = (lambda request: request.target == SESSIONS) if way == "login" else is_change
        reply = Reply(202 if way == "monitor" else 307, None, away)
        intercept(fabric, lambda request, answer: reply if applies(request) else answer(request))
    try_again(connect(fabric).attach, "gpu-0", "a", match="gets no credentials")
    assert not other.requests


def test_bounded_replies(make_fabric, connect, monkeypatch):
    fabric = make_fabric(expand=False)
    amend(fabric, BLOCKS, {"Members@odata.nextLink": BLOCKS})
    try_again(connect(fabric).list, match="never end")
    monkeypatch.setattr(transport, "MAX_REPLY_BYTES", 100)
    try_again(connect(fabric).list, match="answers with more than")


def test_tls(make_fabric, connect):
    fabric = make_fabric(gpus=1, tls=True)
    try_again(connect(fabric, ca_file="").list, match="set redfish.caFile")
    assert not fabric.requests
    assert states(connect(fabric)) == states(connect(fabric, ca_file="", insecure=True)) == {"gpu-0": "free"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": "http://fabric.invalid"}, "use https"),
        ({"url": "fabric.invalid"}, "write it as"),
        ({"url": "https://fabric.invalid:port"}, "write it as"),
        ({"url": "https://fabric..invalid"}, "write it as"),
        ({"url": "https://admin:hunter2@fabric.invalid"}, "^(?!.*hunter2).*user name"),
        ({"ca_file": __file__}, "PEM certificate"),
        ({"ca_file": __file__, "insecure": True}, "remove one"),
        ({"insecure": True, "systems": {"a": "1", "b": "1"}}, "keep one"),
    ],
)
def test_bad_config(settings, message):
    with pytest.raises(BadInputError, match=message):
        Redfish(RedfishConfig(**{"url": "https://fabric.invalid", "credentials": "absent", **settings}))


def test_retry_after():
    """Dates count from the service's own clock, and no wait is longer than 30 s."""
    asked = ("2", "9" * 400, "Mon, 01 Jan 2001 00:00:07 GMT", "Sun, 31 Dec 2000 00:00:00 GMT", "soon", "-1")
    now = "Mon, 01 Jan 2001 00:00:00 GMT"
    assert [retry_after({"retry-after": text, "date": now}) for text in asked] == [2, 30, 7, 0, None, None]
