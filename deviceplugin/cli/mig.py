"""`gpuplug mig`."""

import contextlib
import os

import click

from deviceplugin.agent.status_file import read_status
from deviceplugin.cli.request_flags import new_request, timeout_option
from deviceplugin.cli.wiring import Resolver, discovery_for, load, with_settings
from deviceplugin.errors import GpuplugError
from deviceplugin.holds import repartition
from deviceplugin.maintenance.mig.drawing import draw
from deviceplugin.model.assignments import IF_BUSY
from deviceplugin.model.maintenance import Failure, LayoutChange
from deviceplugin.model.mig import CONFIG_LABEL
from deviceplugin.parsing.text import printable
from deviceplugin.state.paths import Paths


@click.group()
def mig() -> None:
    """Work with MIG layouts.

    \b
    Example:
      gpuplug mig plan all-balanced
    """


@mig.command()
@click.argument("name")
@with_settings("driver", "files", "mig")
def plan(resolver: Resolver, name: str) -> None:
    """Draw each GPU before and after the MIG config NAME, and name the pods concerned. It changes nothing.

    \b
    Example:
      gpuplug mig plan all-1g.5gb
    """
    settings = load(resolver)
    _show(name, repartition.survey(name, settings, discovery_for(settings), read_status(Paths(settings).status)))


@mig.command()
@click.argument("name")
@click.option(
    "--if-busy", type=click.Choice(IF_BUSY), default="wait", show_default=True, help="If pods are in the way."
)
@timeout_option
@with_settings("driver", "files", "kubelet", "mig")
def apply(resolver: Resolver, name: str, if_busy: str, timeout: float | None) -> None:
    """Make the layouts of the MIG config NAME, once. Instances that already fit are left alone.

    \b
    Example:
      sudo gpuplug mig apply two-kinds --mig-config-file layouts.yaml
    """
    settings = load(resolver)
    discovery, status = discovery_for(settings), read_status(Paths(settings).status)
    if status and status.mig:
        problem = f"the agent keeps this node at the MIG config {status.mig.config}"
        raise GpuplugError(printable(problem), f"change the node's label {CONFIG_LABEL}")
    failures: dict[str, Failure] = {}
    with repartition.without_agent(settings) if status is None else contextlib.nullcontext():
        found = repartition.survey(name, settings, discovery, status)
        _show(name, found)
        repartition.check_unblocked(found, settings)
        if found.changes and status:
            request = new_request(f"mig-{os.urandom(4).hex()}", if_busy=if_busy, reason=f"MIG config {name:.80}")
            failures = repartition.apply_under_hold(found, request, settings, discovery, timeout)
        elif found.changes:
            failures = repartition.apply_alone(found, settings, discovery)
    for change in (change for change in found.changes if change.gpu.id not in failures):
        click.echo(f"GPU {change.gpu.index} now has {change.layout}")
    if failures:
        again = ["Reboot, and run this again."] if any(one.needs_reboot for one in failures.values()) else []
        raise GpuplugError("\n".join([*(failure.message for failure in failures.values()), *again]))


def _show(name: str, found: repartition.Survey) -> None:
    for step in found.steps:
        title = f"GPU {step.gpu.index} ({step.gpu.name or step.gpu.id})"
        if step.change is None:
            lines = [f"{title}: {step.obstacle or f'left alone, because {step.note}'}"]
        elif step.change.is_needed:
            lines = [f"{title}: {step.change.layout}", *(f"  {line}" for line in _details(step, step.change))]
        else:
            lines = [f"{title}: already has {step.change.layout}"]
        for line in lines:
            click.echo(printable(line))
    if found.warning:
        click.echo(found.warning)
    if not found.steps:
        click.echo(printable(f"the MIG config {name} names none of this node's GPUs that have MIG"))


def _details(step: repartition.Step, change: LayoutChange) -> list[str]:
    lines = draw(change.gpu, change.plan)
    if change.peers:
        lines.append(f"needs a reset, together with its NVLink peers: GPU {', '.join(p.index for p in change.peers)}")
    elif change.needs_reset:
        lines.append("needs a reset")
    elif change.plan.mode is not None and change.gpu.keeps_mig_mode:
        lines.append("needs a reboot, since this host is a virtual machine")
    lines += (f"takes it from {user}" for user in step.users)
    return [*lines, step.obstacle] if step.obstacle else lines
