"""What the commands say about a hold: whose it is, when it ends, and what a dry run finds."""

import datetime
import time
from collections.abc import Iterator

import click

from deviceplugin.agent.forecast import foresee
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.holds.requests import request_behind, shown_hold
from deviceplugin.holds.store import HoldStore
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.limits import slice_name
from deviceplugin.model.status import AssignmentStatus
from deviceplugin.parsing.text import printable
from deviceplugin.parsing.times import duration_text
from deviceplugin.state.paths import HOLD_KIND

_DRY_RUN_SECONDS = 20


def present_request(store: HoldStore, hold_id: str) -> Assignment | None:
    """From the store, or from the status if the hold has another source."""
    shown = shown_hold(store.status, hold_id)
    return request_behind(shown) if shown and shown.source != store.source(hold_id) else store.read(hold_id)


def say_whose(store: HoldStore, earlier: Assignment | None, doing: str) -> None:
    """Nobody is stopped from changing or ending another's hold, but nobody should do it unawares."""
    if earlier and earlier.requested_by and earlier.requested_by != store.user:
        why = f" ({earlier.reason})" if earlier.reason else ""
        whose = f"{earlier.id}, which belongs to {earlier.requested_by}{why}"
        click.echo(printable(f"{doing} {whose}; the journal records that"), err=True)


def end_text(expires_at: float) -> str:
    local = datetime.datetime.fromtimestamp(expires_at).astimezone()
    left = expires_at - time.time()
    rounded = round(left / 60) * 60 if left > 600 else left  # A hold for 2h should not read "in 1h59m".
    return f"{local:%Y-%m-%d %H:%M:%S %Z}, in {duration_text(rounded, units=2)}"


def bound_lines(request: Assignment, bound: AssignmentStatus) -> Iterator[str]:
    yield f"{request.id} holds {', '.join(bound.atoms)}"
    if bound.expires_at is not None:
        yield f"  ends:       {end_text(bound.expires_at)}"
    yield f"  env file:   {bound.env_file}"
    yield f"  CDI device: {HOLD_KIND}={request.id}"
    if request.limits:
        yield f"  slice:      {slice_name(request.id)}"


def show_forecast(store: HoldStore, request: Assignment, timeout: float | None) -> None:
    if store.gone:
        raise GpuplugError(f"{store.gone}, so nothing can be foreseen", "start it")
    forecast = foresee(request, store.status)
    refusals = {}
    if pods := [name for name, is_evicted in forecast.obstacles.items() if is_evicted]:
        try:
            refusals = store.try_evictions(pods, timeout or _DRY_RUN_SECONDS)
        except (GpuplugError, OSError) as error:
            click.echo(printable(f"whether a disruption budget blocks is not checked: {describe(error)}"), err=True)
    for step in forecast.steps:
        click.echo(printable(f"would {step}"))
    otherwise = "take it by force from" if request.force else "wait for"
    for name, is_evicted in forecast.obstacles.items():
        line = f"would {'evict' if is_evicted else otherwise} {name}"
        if refusal := refusals.get(name):
            why = "a disruption budget blocks its eviction" if refusal.by_budget else "its eviction fails"
            line = f"would {otherwise} {name}: {why} ({refusal.message})"
        click.echo(printable(line))
    if not forecast.obstacles:
        click.echo("no pod would be evicted" + (" now" if forecast.queued and request.evicts else ""))
    if request.expires_after:
        shown = shown_hold(store.status, request.id)
        if shown and shown.bound_at is not None:
            click.echo(f"would end at {end_text(shown.bound_at + request.expires_after)}")
        else:
            click.echo(f"would end {duration_text(request.expires_after)} after it is bound")
    if request.limits:
        click.echo("whether the host has room for the limits is not checked; the agent does so before it evicts")
