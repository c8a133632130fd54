"""`gpuplug explain`: its arguments, and the explanation as text."""

import json
import re
import sys
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import TYPE_CHECKING

import click
import msgspec

from deviceplugin.cli.remote import connect, context_option
from deviceplugin.cli.wiring import Resolver, output_option, with_settings
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.parsing.text import printable

if TYPE_CHECKING:
    from deviceplugin.explain.report import Explanation

_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")
_KINDS = {
    "pod": ("pod", "pods", "po"),
    "claim": ("claim", "claims", "resourceclaim", "resourceclaims"),
    "job": ("job", "jobs"),
    "deployment": ("deployment", "deployments", "deploy"),
}
_OUTLOOKS = {
    "never": "It can never fit as things are: waiting will not help.",
    "wait": "It must wait: what it asks for exists, but is not available now.",
}
_COLOURS = {"ok": "green", "broken": "red", "waiting": "yellow", "unknown": "blue"}


@click.command(short_help="Find out why a pod gets no GPU, from any machine.")
@click.argument("target")
@click.option("-n", "--namespace", metavar="NAME", help="Its namespace. Unset: that of the kubeconfig's context.")
@context_option
@output_option
@with_settings("cluster")
def explain(resolver: Resolver, target: str, namespace: str | None, context: str, output: str) -> None:
    """Follow a pod's GPUs from publication to release, and name the first broken boundary. Changes nothing.

    TARGET is a pod's name, or claim/NAME, job/NAME or deployment/NAME. Works for DRA claims and for nvidia.com/gpu.
    Exits 1 if a boundary is broken.

    \b
    Examples:
      gpuplug explain trainer-0 -n research
      gpuplug explain job/finetune
    """
    from deviceplugin.explain.checks import explain_target

    kind, name = _kind_and_name(target)
    if namespace is not None and not _NAME.fullmatch(namespace):
        raise BadInputError(f"{namespace!r:.80} is not a namespace's name", "see `kubectl get namespaces`")
    client = connect(resolver().settings, context)
    try:
        explanation = explain_target(client, namespace or client.namespace, kind, name, datetime.now(timezone.utc))
    except GpuplugError as error:
        raise GpuplugError(printable(error.problem), printable(error.remedy)) from error
    if output == "json":
        click.echo(json.dumps(msgspec.to_builtins(explanation), indent=2))  # ASCII, so it cannot drive a terminal
    else:
        click.echo("\n".join(_lines(explanation, "" if kind == "pod" else f"{kind} {name}")))
    sys.exit(1 if explanation.first_broken else 0)


def _kind_and_name(target: str) -> tuple[str, str]:
    prefix, slash, name = target.rpartition("/")
    word = prefix.partition(".")[0].lower() if slash else "pod"  # `kubectl get -o name` adds the API group.
    kind = next((kind for kind, words in _KINDS.items() if word in words), None)
    if kind is None or not _NAME.fullmatch(name):
        remedy = "give a pod's name, or claim/NAME, job/NAME or deployment/NAME, and use -n NAMESPACE"
        raise BadInputError(f"{target!r:.80} is not a name that can be explained", remedy)
    return kind, name


def _lines(explanation: "Explanation", owner: str) -> Iterator[str]:
    subject = ", ".join(filter(None, (owner, explanation.pod and f"pod {explanation.pod}")))
    yield printable(f"{subject}: {explanation.status}")
    if explanation.evicted:
        yield printable(explanation.evicted)
    yield ""
    for boundary in explanation.boundaries:
        word = "BROKEN" if boundary.state == "broken" else boundary.state
        first, *rest = [*boundary.evidence.split("\n"), *(f"next: {step}" for step in boundary.next.splitlines())]
        state = click.style(f"{word:<13}" if first else word, fg=_COLOURS.get(boundary.state))
        yield f"{boundary.name:<13}{state}{printable(first)}"
        yield from (" " * 26 + printable(line) for line in rest)
    for device in explanation.devices:
        labelled = {
            "device name": f"{device.name} (pool {device.pool}, driver {device.driver})",
            "claim": f"{device.claim} (request {device.request})",
            "claim UID": device.claim_uid,
            "CDI id": device.cdi_id,
            "PCI address": device.pci_address,
            "UUID": device.uuid,
            "parent UUID": device.parent_uuid,
            "containers": ", ".join(device.containers) or "none",
        }
        yield ""
        yield from (f"{label:<13}{printable(value)}" for label, value in labelled.items() if value)
    yield ""
    yield from (printable(f"warning: {warning}") for warning in explanation.warnings)
    yield from (printable(reason) for reason in explanation.unread)
    if explanation.first_broken:
        outlooks = {boundary.outlook for boundary in explanation.boundaries}
        yield from [text for outlook, text in _OUTLOOKS.items() if outlook in outlooks][:1]
        yield f"The first broken boundary is: {explanation.first_broken}"
    else:
        unknown = any(boundary.state == "unknown" for boundary in explanation.boundaries)
        waits = "".join(f"; the pod waits at {b.name}" for b in explanation.boundaries if b.state == "waiting")
        yield f"No boundary is {'known to be ' if unknown else ''}broken{waits}."
