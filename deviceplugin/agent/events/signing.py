"""Signs events with the node's key, and checks a run of events against that key."""

import base64
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec.structs import replace

from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.host.files import write_if_changed
from deviceplugin.model.ledger import Event, EventType
from deviceplugin.parsing.files import MAX_SMALL_BYTES, read_file

PURPOSE = "attested-report"
SIGNED = (
    EventType.ALLOCATION_BOUND,
    EventType.ALLOCATION_RELEASED,
    EventType.KUBERNETES_RELEASED,
    EventType.RELEASE_FORCED,
)


def canonical_body(event: dict[str, Any]) -> bytes:
    """Every field but the signature, with sorted keys, no spaces, and ASCII escapes."""
    body = {key: value for key, value in event.items() if key != "signature"}
    return json.dumps(body, sort_keys=True, separators=(",", ":")).encode()


class Signer:
    """Signs events with the node's key, which it creates on first use."""

    def __init__(self, key_file: Path, node: str, boot_id: str) -> None:
        self._key_file, self._node, self._boot_id = key_file, node, boot_id

    def sign(self, event: Event, previous: int) -> Event:
        """`previous` is the number of the last signed event, so that none can be swapped for a plain one."""
        body = replace(event, node=self._node, boot_id=self._boot_id, purpose=PURPOSE, previous_signed=previous)
        signature = self.key().sign(canonical_body(msgspec.to_builtins(body)))
        return replace(body, signature=base64.b64encode(signature).decode())

    def key(self) -> Ed25519PrivateKey:
        path = self._key_file
        if not path.exists():
            new = Ed25519PrivateKey.generate()
            data = new.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
            write_if_changed(path, data, 0o600)
        try:
            key = pem.load_pem_private_key(read_file(path, MAX_SMALL_BYTES), None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):  # It is never replaced, because others trust its public half.
            raise GpuplugError(f"{path} is no Ed25519 key", "restore it, or remove it to get a new one")
        public = key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
        write_if_changed(path.with_suffix(".pub"), public)
        return key


def read_public_key(path: Path) -> Ed25519PublicKey:
    try:
        key = pem.load_pem_public_key(read_file(path, MAX_SMALL_BYTES))
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise BadInputError(f"{path} is no Ed25519 public key in PEM", "use the node's node.pub")
    return key


def numbered_events(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """The events as they were written, with unknown fields too. A torn line is skipped, and may show as a gap."""
    for line in lines:
        try:
            event = json.loads(line, object_pairs_hook=_without_duplicates)
        except (ValueError, RecursionError):
            continue
        if isinstance(event, dict) and type(event.get("sequence")) is int:
            yield event


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers disagree on which of two equal keys counts, so a reader could see what was never signed."""
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return found


def violations(events: list[dict[str, Any]], key: Ed25519PublicKey, first: int) -> Iterator[str]:
    """Each sign that the events were tampered with. `first` is the number with which they should begin."""
    unique: dict[int, dict[str, Any]] = {}
    highest = 0
    for event in events:
        number = event["sequence"]
        if unique.get(number) == event:
            continue  # It was sent again, after an acknowledgement was lost.
        if number in unique:
            yield f"event {number} is forged: it appears twice, with other content"
        elif number < highest:
            yield f"event {number} is reordered: it comes after {highest}"
        if (event.get("type") in SIGNED or "signature" in event) and not _is_genuine(event, key):
            yield f"event {number} is changed or forged: its signature does not match this key"
        unique.setdefault(number, event)
        highest = max(highest, number)
    expected = first
    for number, event in sorted(unique.items()):
        if number == expected + 1:
            yield f"event {expected} is missing"
        elif number > expected:
            yield f"events {expected} to {number - 1} are missing"
        expected = max(expected, number + 1)
        previous = event.get("previousSigned")
        if isinstance(previous, int) and previous in unique and "signature" not in unique[previous]:
            yield f"event {previous} is forged: event {number} says that it was a signed one"


def _is_genuine(event: dict[str, Any], key: Ed25519PublicKey) -> bool:
    try:
        key.verify(base64.b64decode(event["signature"], validate=True), canonical_body(event))
    except (InvalidSignature, KeyError, TypeError, ValueError):
        return False
    return bool(event.get("purpose") == PURPOSE)
