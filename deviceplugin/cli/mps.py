"""`gpuplug mps`."""

import click

from deviceplugin.cli.wiring import Resolver, discovery_for, load, reexec, starting, with_settings
from deviceplugin.daemon.reload import Reloader


@click.command(short_help="Run an MPS control daemon for each shared GPU.")
@with_settings("driver", "plugin", "files")
def mps(resolver: Resolver) -> None:
    """Run an MPS control daemon for each GPU that `sharing.mps` shares.

    \b
    Example:
      sudo gpuplug mps --config-file config.yaml
    """
    with starting():
        config = Reloader(lambda: load(resolver, announce=True))
        settings = config.settings
        from deviceplugin.gpu.nvml import DriverReplacedError
        from deviceplugin.mps.run import Supervisor

        supervisor = Supervisor(config, discovery_for(settings))
    try:
        supervisor.run()
    except DriverReplacedError as error:
        reexec(error)
