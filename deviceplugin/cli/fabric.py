"""`gpuplug fabric`."""

import click

from deviceplugin.cli.wiring import Resolver, run_daemon, with_settings
from deviceplugin.daemon.reconciler import Reconciler
from deviceplugin.daemon.reload import Reloader
from deviceplugin.daemon.wake import Waker


@click.command(short_help="Attach fabric GPUs to the nodes whose claims ask for them.")
@with_settings("fabric", "service")
def fabric(resolver: Resolver) -> None:
    """Run the controller that attaches fabric GPUs to the nodes whose claims ask for them.

    Several may run: one leads. `gpuplug status --fabric` shows where each GPU is.

    \b
    Example:
      gpuplug fabric --fabric-file fabric.yaml --kubeconfig admin.conf
    """
    run_daemon(resolver, _build)


def _build(config: Reloader, waker: Waker) -> Reconciler:
    from deviceplugin.fabric.backends.command import Command
    from deviceplugin.fabric.backends.redfish.backend import Redfish
    from deviceplugin.fabric.config import read_config
    from deviceplugin.fabric.run import Controller

    fabric = read_config(config.settings.fabric_file)
    backend = Command(fabric.backend) if isinstance(fabric.backend, tuple) else Redfish(fabric.backend)
    return Controller(config.settings, waker, fabric, backend)
