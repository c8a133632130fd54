"""Ends the rest of a GPU that failed, by removing its record as the controller would when the time is over.

A resting GPU is detached and no node expects it, so its record guards nothing. The delete names the version that was
read, so it cannot hit the record of a later attach.
"""

import time
from collections.abc import Collection, Iterable
from http import HTTPStatus

from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.fabric.policy.pools import device_name
from deviceplugin.fabric.records import Attachments
from deviceplugin.fabric.status import load_records, offered_devices
from deviceplugin.fabric.types import nvml_uuid
from deviceplugin.kube.client import ApiError, Client

_TRIES = 3
_POLL_SECONDS = 0.25
_LIST = "`gpuplug status --fabric` lists the UUIDs"


def end_rests(client: Client, namespace: str, words: Iterable[str]) -> dict[str, bool]:
    """Returns, by UUID, whether the GPU was resting. If one of them cannot be uncordoned, none is."""
    uuids = dict.fromkeys(map(_uuid, words))
    try:
        store, offered = load_records(client, namespace), offered_devices(client)
        for uuid in uuids:
            _check(uuid, store, offered)
        return {uuid: _end_rest(uuid, store) for uuid in uuids}
    except ApiError as error:
        if error.code != HTTPStatus.FORBIDDEN:
            raise
        remedy = f"run this through `kubectl -n {namespace} exec deployment/gpuplug-fabric --`"
        raise ApiError(error.problem, remedy, code=error.code) from error


def wait_until_offered(client: Client, uuids: Collection[str], seconds: float) -> None:
    end = time.monotonic() + seconds
    while True:
        offered = offered_devices(client)
        if not (missing := [uuid for uuid in uuids if device_name(uuid) not in offered]):
            return
        if time.monotonic() >= end:
            problem = f"{missing[0]} no longer rests, but is not offered after {seconds:g} s"
            raise GpuplugError(problem, "check that `gpuplug fabric` runs, and that the fabric lists the GPU as free")
        time.sleep(_POLL_SECONDS)


def _uuid(word: str) -> str:
    if (uuid := nvml_uuid(word)) is None:
        raise BadInputError(f"--gpu is {word!r:.80}, but a fabric GPU is named by its UUID", _LIST)
    return uuid


def _check(uuid: str, store: Attachments, offered: Collection[str]) -> None:
    device = device_name(uuid)
    if device in store.unreadable:
        raise GpuplugError(store.unreadable[device], "use the same release of gpuplug as the controller")
    record = store.records.get(device)
    if record is None and device not in offered:
        raise BadInputError(f"{uuid} does not rest, and the fabric does not offer it", _LIST)
    if record and record.phase != "resting" and (record.failure or device not in offered):
        problem = f"{uuid} is withdrawn, but does not rest: it is {record.state} on {record.node}"
        raise GpuplugError(problem, "wait until it is detached; `gpuplug status --fabric` shows what it waits for")


def _end_rest(uuid: str, store: Attachments) -> bool:
    device = device_name(uuid)
    for tries_left in reversed(range(_TRIES)):
        if (record := store.records.get(device)) is None or record.phase != "resting":
            break
        try:
            store.save(device, None)
            return True
        except ApiError as error:
            if error.code not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT) or not tries_left:
                raise
        store.load()  # The controller was quicker.
    return False
