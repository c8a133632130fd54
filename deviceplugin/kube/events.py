"""Posts Kubernetes Events."""

from urllib.parse import quote

from msgspec import Struct

from deviceplugin.kube.client import Client, timestamp
from deviceplugin.model.claims import Json
from deviceplugin.model.ledger import Event
from deviceplugin.model.objects import GROUP
from deviceplugin.parsing.text import one_line

# An Event that stands for a line of the journal has the line in this annotation, and this label set to `true`.
JOURNAL_LINE = f"{GROUP}/event"
JOURNAL_LABEL = f"{GROUP}/journal"


class ClusterEvent(Struct, frozen=True, kw_only=True):
    name: str
    about: dict[str, str]  # the involved object
    node: str
    time: float
    warning: bool
    reason: str
    message: str
    journal_line: str = ""


def on_node(node: str, event: Event, *, warning: bool) -> ClusterEvent:
    return ClusterEvent(
        # The name follows from the event, so sending it again after a restart adds nothing.
        name=f"{node[:200]}.gpuplug-{event.time * 1000:.0f}-{event.sequence}",
        # The kubelet puts the name in place of the UID, and `kubectl describe node` looks for that.
        about={"apiVersion": "v1", "kind": "Node", "name": node, "uid": node},
        node=node,
        time=event.time,
        warning=warning,
        reason=event.type,
        message=": ".join(filter(None, [event.reason, event.message])),
    )


def post(client: Client, event: ClusterEvent) -> None:
    """An Event of that name that is there already counts as posted."""
    metadata: Json = {"name": event.name}
    if event.journal_line:
        metadata |= {"labels": {JOURNAL_LABEL: "true"}, "annotations": {JOURNAL_LINE: event.journal_line}}
    when = timestamp(event.time)
    body = {
        "metadata": metadata,
        "involvedObject": event.about,
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": one_line(" ".join(event.message.split())),
        "source": {"component": "gpuplug", "host": event.node},
        "firstTimestamp": when,
        "lastTimestamp": when,
        "count": 1,
    }
    namespace = event.about.get("namespace", "default")  # where the Events of objects without a namespace go
    client.create(f"api/v1/namespaces/{quote(namespace)}/events", body, done=(409,))
