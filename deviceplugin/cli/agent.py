"""`gpuplug agent`."""

import click
from msgspec.structs import replace

from deviceplugin.cli.wiring import Resolver, discovery_for, run_daemon, slices_for, with_settings
from deviceplugin.daemon.reconciler import Reconciler
from deviceplugin.daemon.reload import Reloader
from deviceplugin.daemon.singleton import Singleton
from deviceplugin.daemon.wake import Waker
from deviceplugin.settings.resolve import Resolved
from deviceplugin.settings.table import Settings


@click.command()
@with_settings("driver", "cdi", "kubelet", "files", "agent", "helper", "service")
def agent(resolver: Resolver) -> None:
    """Run the side process that turns assignments into holds.

    \b
    Example:
      sudo gpuplug agent --kubeconfig admin.conf --node-name gpu-1
    """
    run_daemon(lambda: _checked(resolver()), _build, _singleton)


def _checked(resolved: Resolved) -> Resolved:
    """A reload has to refuse what the re-executed agent would exit on."""
    from deviceplugin.agent.events.webhook import check_endpoint

    if resolved.settings.events_url:
        check_endpoint(resolved.settings)
    return resolved


def _singleton(settings: Settings) -> Singleton:
    from deviceplugin.agent.run import singleton

    return singleton(settings)


def _build(config: Reloader, waker: Waker) -> Reconciler:
    from deviceplugin.agent.run import Agent
    from deviceplugin.host.processes import widest_proc
    from deviceplugin.host.view import host_root

    settings = config.settings
    settings = replace(settings, proc_root=widest_proc(settings.proc_root, host_root(settings)))
    return Agent(settings, waker, discovery_for(settings), slices_for(settings))
