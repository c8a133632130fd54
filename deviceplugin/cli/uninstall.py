"""`gpuplug uninstall`."""

import sys

import click

from deviceplugin.agent.client import interruptible
from deviceplugin.cli.remote import connect, context_option
from deviceplugin.cli.request_flags import timeout_option
from deviceplugin.cli.wiring import Resolver, with_settings
from deviceplugin.errors import BadInputError
from deviceplugin.parsing.text import printable
from deviceplugin.settings.table import Settings

_WAIT_SECONDS = 300


@click.command(short_help="Remove gpuplug's labels, specs and state from every node.")
@click.option("--dry-run", is_flag=True, help="Only check whether gpuplug could be removed.")
@click.option(
    "--skip-node", "skipped", multiple=True, metavar="NODE", help="Neither check nor clear this node's files."
)
@click.option("--this-node", is_flag=True, help="Clear only this host, on which gpuplug must have stopped.")
@context_option
@timeout_option
@with_settings("files", "cluster", "driver", "cdi", "kubelet", "dra")
def uninstall(
    resolver: Resolver, dry_run: bool, skipped: tuple[str, ...], this_node: bool, context: str, timeout: float | None
) -> None:
    """Stop gpuplug, remove its labels, CDI specs and state from every node, and delete its CRDs and DaemonSets.

    Removes nothing while any node has a hold, a prepared claim or a pod that needs gpuplug, or cannot be checked.

    \b
    Example:
      gpuplug uninstall --kubeconfig admin.conf
    """
    settings = resolver().settings
    if this_node:
        if skipped or context:
            flag = "--skip-node" if skipped else "--context"
            raise BadInputError(f"{flag} is for a whole cluster", "leave out --this-node")
        _clear_this_node(settings, dry_run=dry_run)
        return
    from deviceplugin.uninstall.cluster import Uninstaller

    uninstaller = Uninstaller(connect(settings, context), skipped, timeout or _WAIT_SECONDS, click.echo)
    with interruptible():
        if dry_run:
            uninstaller.check()
            click.echo("gpuplug can be removed")
        else:
            uninstaller.uninstall()
            click.echo("gpuplug is removed from the nodes; `helm uninstall` or `kubectl delete` removes its roles")


def _clear_this_node(settings: Settings, *, dry_run: bool) -> None:
    """The reasons of a refusal are plain lines, because the cluster's command repeats them."""
    from deviceplugin.uninstall.leftovers import leftovers, remove_leftovers, through_host_root
    from deviceplugin.uninstall.obstacles import obstacles, running_daemons
    from deviceplugin.uninstall.pods import STILL_RUNNING

    settings = through_host_root(settings)
    running = running_daemons(settings)  # First, because a daemon can still bind a hold while it stops.
    if found := obstacles(settings):
        click.echo("\n".join(map(printable, found)), err=True)
        sys.exit(1)
    if running:
        click.echo(f"still running: {', '.join(running)}; stop gpuplug on this host first", err=True)
        sys.exit(STILL_RUNNING)
    paths = leftovers(settings)
    if not dry_run:
        remove_leftovers(settings)
    for path in paths:
        click.echo(printable(f"{'would remove' if dry_run else 'removed'} {path}"))
