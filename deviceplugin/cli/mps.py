"""`gpuplug mps`."""

import click

from deviceplugin.cli.wiring import Resolver, discovery_for, run_daemon, with_settings
from deviceplugin.daemon.reconciler import Reconciler
from deviceplugin.daemon.reload import Reloader
from deviceplugin.daemon.singleton import Singleton
from deviceplugin.daemon.wake import Waker
from deviceplugin.settings.table import Settings


@click.command(short_help="Run an MPS control daemon for each shared GPU.")
@with_settings("driver", "plugin", "files", "mps")
def mps(resolver: Resolver) -> None:
    """Run an MPS control daemon for each GPU that `sharing.mps` shares.

    \b
    Example:
      sudo gpuplug mps --config-file config.yaml
    """
    run_daemon(resolver, _build, _singleton)


def _singleton(settings: Settings) -> Singleton:
    from deviceplugin.mps.run import singleton

    return singleton(settings)


def _build(config: Reloader, waker: Waker) -> Reconciler:
    from deviceplugin.mps.run import Supervisor

    return Supervisor(config.settings, waker, discovery_for(config.settings))
