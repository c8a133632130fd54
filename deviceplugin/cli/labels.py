"""`gpuplug labels`."""

import click

from deviceplugin.cli.wiring import Resolver, discovery_for, run_daemon, with_settings
from deviceplugin.daemon.reconciler import Reconciler
from deviceplugin.daemon.reload import Reloader
from deviceplugin.daemon.wake import Waker


@click.command(short_help="Label the node with its GPUs, and serve none.")
@with_settings("driver", "plugin", "files", "labels", "service")
def labels(resolver: Resolver) -> None:
    """Label the node with its GPUs, where another device plugin serves them.

    Give it that plugin's MIG strategy and config file. Beside `gpuplug serve`, the agent writes these labels.

    \b
    Example:
      gpuplug labels --kubeconfig admin.conf --node-name gpu-1
    """
    run_daemon(resolver, _build)


def _build(config: Reloader, waker: Waker) -> Reconciler:
    from deviceplugin.labels.run import Labeller

    return Labeller(config.settings, waker, discovery_for(config.settings))
