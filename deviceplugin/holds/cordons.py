"""Cordons one GPU, drains it and gives it back. A cordon is a hold that waits for its pods, and a drain evicts them."""

import contextlib
import hashlib
import re
import time
from collections.abc import Iterator, Mapping, Sequence

import click
from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.agent import client
from deviceplugin.agent.forecast import foresee, keeps_pods_off
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.holds.messages import present_request, say_whose, show_forecast
from deviceplugin.holds.requests import attributed, check_request, check_source, request_behind
from deviceplugin.holds.store import HoldStore
from deviceplugin.holds.waiting import Deadline, cause_of, wait_until, wait_until_released
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.owners import Owner
from deviceplugin.model.status import AssignmentStatus, Status
from deviceplugin.parsing.text import printable

_NODE_CHARACTERS = 43  # so that the id has at most 63


class _Cordon(Struct, frozen=True):
    gpu_id: str
    name: str  # what to call the GPU in a message
    request: Assignment
    earlier: Assignment | None

    @property
    def is_changed(self) -> bool:
        return self.request != self.earlier


def cordon_gpus(store: HoldStore, gpus: Mapping[str, str], reason: str | None, timeout: float | None) -> None:
    """`gpus` maps each GPU's ID to its name in messages, as it does for a drain and an uncordon."""
    cordons = [_cordon_for(store, gpu_id, name, reason, drain=False) for gpu_id, name in gpus.items()]
    deadline = Deadline(timeout)
    with _requesting(store, cordons):
        for cordon in cordons:
            ahead = _wait_until_cordoned(store, cordon, deadline)
            line = f"{cordon.name} is {'cordoned' if cordon.is_changed else 'already cordoned'}"
            if ahead:
                line += f"; hold {ahead.id} keeps it for now, and the cordon takes over when that ends"
            click.echo(printable(line))


def drain_gpus(
    store: HoldStore, gpus: Mapping[str, str], reason: str | None, timeout: float | None, *, dry_run: bool
) -> None:
    cordons = [_cordon_for(store, gpu_id, name, reason, drain=True) for gpu_id, name in gpus.items()]
    if dry_run:
        for cordon in cordons:
            say_whose(store, cordon.earlier if cordon.is_changed else None, "would change")
            click.echo(printable(f"would drain {cordon.name}"))
            show_forecast(store, cordon.request, timeout)
        return
    deadline = Deadline(timeout)
    with _requesting(store, cordons):
        for cordon in cordons:
            click.echo(printable(f"draining {cordon.name}{_victims(store, cordon)}"))
        for cordon in cordons:
            wait_until(store, cordon.request, deadline)
            click.echo(printable(f"{cordon.name} is drained"))


def uncordon_gpus(store: HoldStore, gpus: Mapping[str, str], timeout: float | None) -> None:
    found = {gpu_id: _cordons_of(store.status, gpu_id) for gpu_id in gpus}
    for shown in (shown for cordons in found.values() for shown in cordons):
        _check_is_alone(shown.id, shown.atoms)
    ended = {}
    for gpu_id, cordons in found.items():
        # The agent may not have seen the GPU's own cordon yet.
        ids = dict.fromkeys((*(shown.id for shown in cordons), cordon_id(store.status.node, gpu_id)))
        ended[gpu_id] = [hold_id for hold_id in ids if store.end(hold_id)]
        for shown in cordons:
            say_whose(store, request_behind(shown), "ending")
    deadline = Deadline(timeout)
    for gpu_id, name in gpus.items():
        for hold_id in ended[gpu_id]:
            wait_until_released(store, hold_id, deadline)
        line = f"{name} is {'uncordoned' if ended[gpu_id] else 'already uncordoned'}"
        others = [hold.id for hold in _holds_on(store.status, gpu_id) if hold.id not in ended[gpu_id]]
        click.echo(printable(f"{line}; hold {others[0]} still has it" if others else line))


def cordon_id(node: str, gpu_id: str) -> str:
    """An object's name is cluster-wide, and a GPU's ID is not: every Jetson's is `tegra`."""
    digest = hashlib.sha256(f"{node}/{gpu_id}".encode()).hexdigest()[:12]
    readable = re.sub(r"[^a-z0-9]+", "-", node.lower())[:_NODE_CHARACTERS].strip("-")
    return "-".join(filter(None, ("cordon", readable, digest)))


def _cordons_of(status: Status, gpu_id: str) -> list[AssignmentStatus]:
    """Also those that somebody wrote under another name. The one that has the GPU comes before those that queue."""
    found = (shown for shown in client.accepted(status) if shown.cordon and gpu_id in shown.atoms)
    return sorted(found, key=lambda shown: shown.queue_position or 0)


def _cordon_for(store: HoldStore, gpu_id: str, name: str, reason: str | None, *, drain: bool) -> _Cordon:
    """A present cordon stays a drain if it is one, and keeps its reason unless one is given."""
    shown = next(iter(_cordons_of(store.status, gpu_id)), None)
    hold_id = shown.id if shown else cordon_id(store.status.node, gpu_id)
    earlier = present_request(store, hold_id)
    request = replace(earlier or Assignment(id=hold_id, devices=(gpu_id,), if_busy="wait"), cordon=True)
    if drain:
        request = replace(request, if_busy="evict")
    if reason is not None:
        request = replace(request, reason=reason.strip())
    if shown is None or request != earlier:
        check_source(store, hold_id)
        _check_is_alone(hold_id, request.devices)
        request = attributed(store, replace(request, generation=str(time.time_ns())), earlier)
        check_request(store, request)
    return _Cordon(gpu_id, name, request, earlier)


def _check_is_alone(hold_id: str, devices: Sequence[str]) -> None:
    if len(devices) > 1:
        problem = f"the cordon {hold_id} has {len(devices)} GPUs, and the command could affect more than it names"
        raise GpuplugError(problem, f"use `gpuplug hold {hold_id}` or `gpuplug release {hold_id}`")


def _holds_on(status: Status, gpu_id: str) -> list[AssignmentStatus]:
    admitted = (a for a in client.accepted(status) if a.binding == Owner.HOLD and not a.queue_position)
    return [hold for hold in admitted if client.overlapping([gpu_id], hold.atoms)]


def _wait_until_cordoned(store: HoldStore, cordon: _Cordon, deadline: Deadline) -> AssignmentStatus | None:
    """Returns the hold that the cordon queues behind, if there is one."""
    answer = wait_until(store, cordon.request, deadline, keeps_pods_off)
    return next(iter(_holds_on(store.status, cordon.gpu_id)), None) if answer.queue_position else None


def _victims(store: HoldStore, cordon: _Cordon) -> str:
    """For the end of a line. The drain goes on even if the status cannot tell."""
    try:
        obstacles = {} if store.gone else foresee(cordon.request, store.status).obstacles
    except GpuplugError:
        return ""
    pods = [name for name, is_evicted in obstacles.items() if is_evicted]
    return f", which evicts {', '.join(pods)}" if pods else ""


@contextlib.contextmanager
def _requesting(store: HoldStore, cordons: Sequence[_Cordon]) -> Iterator[None]:
    """Stores the cordons. If the block fails they stay, but a drain that began here stops, as kubectl's does."""
    changed = [cordon for cordon in cordons if cordon.is_changed]
    with client.interruptible():
        try:
            for cordon in changed:
                store.write(cordon.request)
                say_whose(store, cordon.earlier, "changing")
            yield
        except (GpuplugError, OSError, client.Interrupt) as error:
            outcomes = dict.fromkeys(filter(None, (_settle(store, cordon) for cordon in changed)))
            if not outcomes:
                raise
            raise GpuplugError("\n".join([cause_of(error), *outcomes])) from error


def _settle(store: HoldStore, cordon: _Cordon) -> str:
    """Returns what has become of the request."""
    request = cordon.request
    is_new_drain = request.evicts and not (cordon.earlier and cordon.earlier.evicts)
    try:
        if not store.is_stored(request):
            return ""
        answer = store.answer(request)
        if isinstance(answer, AssignmentStatus) and answer.state == "refused":
            return "The request is taken back." if store.take_back(request) else ""
        if is_new_drain:
            store.write(replace(request, if_busy="wait", generation=str(time.time_ns()), changed_by=store.user))
    except (GpuplugError, OSError) as error:
        return f"The {'drain' if is_new_drain else 'cordon'} may go on: {describe(error)}"
    stopped = "The drain has stopped. " if is_new_drain else ""
    if isinstance(answer, AssignmentStatus) and keeps_pods_off(answer):
        return f"{stopped}{cordon.name} stays cordoned until `gpuplug uncordon`."
    return f"{stopped}The cordon stays requested until `gpuplug uncordon`, but new pods may still get {cordon.name}."
