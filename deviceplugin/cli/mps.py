"""`gpuplug mps`."""

import click

from deviceplugin.cli.wiring import Resolver, discovery_for, run_daemon, with_settings
from deviceplugin.daemon.reconciler import Reconciler
from deviceplugin.daemon.reload import Reloader
from deviceplugin.daemon.wake import Waker


@click.command(short_help="Run an MPS control daemon for each shared GPU.")
@with_settings("driver", "plugin", "files", "mps")
def mps(resolver: Resolver) -> None:
    """Run an MPS control daemon for each GPU that `sharing.mps` shares.

    \b
    Example:
      sudo gpuplug mps --config-file config.yaml
    """
    run_daemon(resolver, _build)


def _build(config: Reloader, waker: Waker) -> Reconciler:
    from deviceplugin.mps.run import Supervisor

    return Supervisor(config.settings, waker, discovery_for(config.settings))
