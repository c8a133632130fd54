"""`gpuplug hold`."""

import itertools
import stat
from collections.abc import Iterator

import click

from deviceplugin.agent import client
from deviceplugin.agent.dry_run_files import EvictionRefusal, try_evictions
from deviceplugin.cli.naming import find_atoms
from deviceplugin.cli.wiring import Resolver, with_settings
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host import files
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.atoms import atom
from deviceplugin.model.limits import Limits, slice_name
from deviceplugin.model.status import Status
from deviceplugin.parsing.documents import MAX_BYTES
from deviceplugin.parsing.files import read_file
from deviceplugin.state.paths import HOLD_KIND, Paths

_EVICT = "evict"
_DRY_RUN_SECONDS = 20


@click.command()
@click.argument("allocation_id", metavar="ID")
@client.request_options
@click.option("--dry-run", is_flag=True, help="Say who would be evicted, and change nothing.")
@click.option("--no-wait", is_flag=True, help="Leave the request with the agent and return.")
@click.option("--force", is_flag=True, help="Bind although the GPU is not known to be free. Journaled.")
@with_settings("files")
def hold(
    resolver: Resolver,
    allocation_id: str,
    gpus: tuple[str, ...],
    if_busy: str,
    env: tuple[str, ...],
    reservation: str,
    limits: Limits | None,
    timeout: float | None,
    dry_run: bool,
    no_wait: bool,
    force: bool,
) -> None:
    """Take GPUs from Kubernetes until `gpuplug release ID`.

    Exits 0 once no pod can be using them. A timeout or Ctrl-C takes the request back.

    \b
    Example:
      sudo gpuplug hold train --gpu 3 --if-busy wait
    """
    paths = Paths(resolver().settings)
    status = client.require_agent(paths)
    request = client.new_request(allocation_id, find_atoms(gpus, status), if_busy, env, reservation, force, limits)
    path = paths.holds / f"{request.id}.yaml"
    client.check_id_is_free(request, status, path)
    if dry_run:
        obstacles = _forecast(request, status)
        refusals = _try_evictions(paths, [name for name, action in obstacles.items() if action == _EVICT], timeout)
        for line in list(_forecast_lines(request, obstacles, refusals)) or ["no pod would be evicted"]:
            click.echo(client.printable(line))
        if limits:
            click.echo("whether the host has room for the limits is not checked; the agent does so before it evicts")
        return
    earlier, text = read_file(path, MAX_BYTES) if path.exists() else None, client.file_text(request)
    was_private = earlier is not None and not path.stat().st_mode & stat.S_IROTH
    with client.interruptible():
        try:
            client.write_hold_file(paths, path, text, private=bool(request.env))
            if no_wait:
                click.echo(f"{request.id} is requested; `gpuplug status` shows its progress")
                return
            client.wait_until_bound(paths, path, request, timeout)
        except (GpuplugError, OSError) as error:
            if not files.has_content(path, text, 0o600 if request.env else 0o644):
                raise
            if earlier is None:
                files.remove(path)
            else:
                client.write_hold_file(paths, path, earlier, private=was_private)
            raise GpuplugError(f"{describe(error)}\nThe request is taken back.") from error
    click.echo(f"{request.id} holds {', '.join(request.devices)}")
    click.echo(f"  env file:   {paths.env_file(request.id)}\n  CDI device: {HOLD_KIND}={request.id}")
    if limits:
        click.echo(f"  slice:      {slice_name(request.id)}")


def _try_evictions(paths: Paths, pods: list[str], timeout: float | None) -> dict[str, EvictionRefusal]:
    if not pods:
        return {}
    try:
        return try_evictions(paths, pods, timeout or _DRY_RUN_SECONDS)
    except PermissionError:
        why = "only root may ask the agent; use sudo"
    except (GpuplugError, OSError) as error:
        why = describe(error)
    click.echo(f"whether a disruption budget blocks is not checked: {why}", err=True)
    return {}


def _forecast_lines(
    request: Assignment, obstacles: dict[str, str], refusals: dict[str, EvictionRefusal]
) -> Iterator[str]:
    for name, action in obstacles.items():
        refusal = refusals.get(name)
        if refusal is None:
            yield f"would {action} {name}"
        elif refusal.by_budget:
            yield f"would {_patience(request)} {name}: a disruption budget blocks its eviction ({refusal.message})"
        else:
            yield f"would {_patience(request)} {name}: its eviction fails ({refusal.message})"


def _patience(request: Assignment) -> str:
    return "take it by force from" if request.force else "wait for"


def _forecast(request: Assignment, status: Status) -> dict[str, str]:
    """Only the agent decides. This tells from its last status what it would do about each obstacle."""
    if request.limits and "devices.limits" not in status.capabilities:
        raise GpuplugError("would be refused: limits need systemd on cgroup v2, and an agent with root or a helper")
    existing = {name for gpu in status.gpus for name in (gpu.id, *(i.atom for i in gpu.instances))}
    atoms = [atom(name) for name in request.devices]
    for held in atoms:
        if not any(held.overlaps(a) and (a.gi is None) == (held.gi is None) for a in map(atom, existing)):
            raise GpuplugError(f"would be refused (device-missing): this node has no {held}")
    for held, twin in itertools.combinations(atoms, 2):
        if held.overlaps(twin):
            raise GpuplugError(f"would be refused (overlap): {held} overlaps {twin} of the same assignment")
    units = [str(held.unit) for held in atoms]
    for other in (a for a in status.assignments if a.id != request.id and a.state != "refused"):
        if client.overlapping(request.devices if other.binding == request.binding else units, other.atoms):
            raise GpuplugError(f"would be refused (overlap): {other.binding} {other.id} has {', '.join(other.atoms)}")
    obstacles, patience = {}, _patience(request)
    for gpu in (gpu for gpu in status.gpus if client.overlapping(units, [gpu.id])):
        if gpu.pods is None:
            raise GpuplugError("\n".join([f"the agent cannot tell which pods hold {gpu.id}", *status.problems]))
        for pod in (pod for pod in gpu.pods if client.overlapping(units, pod.atoms)):
            obstacles[pod.name] = _EVICT if request.if_busy == "evict" and not pod.static else patience
        if not (gpu.pods or gpu.holds or gpu.instances):  # else a context may be a pod's, or a neighbour's
            computing = (pid for pid in gpu.processes or () if pid not in gpu.graphics_only)
            obstacles |= {f"the host's process {pid or 'that is hidden'}": patience for pid in computing}
        obstacles |= {f"the host, where {blocker.message}": patience for blocker in gpu.late_processes}
    for release in (r for r in status.releases if client.overlapping(request.devices, r.atoms)):
        obstacles[f"the pending release of {', '.join(release.atoms)}"] = patience
    if obstacles and request.if_busy == "refuse" and not request.force:
        raise GpuplugError(f"would be refused (overlap) because of {', '.join(obstacles)}")
    return obstacles
