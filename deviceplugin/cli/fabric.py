"""`gpuplug fabric`."""

import contextlib

import click

from deviceplugin.cli.wiring import Resolver, load, starting, with_settings


@click.command(short_help="Attach fabric GPUs to the nodes whose claims ask for them.")
@with_settings("fabric", "service")
def fabric(resolver: Resolver) -> None:
    """Run the controller that attaches fabric GPUs to the nodes whose claims ask for them.

    Several may run: one leads. `gpuplug status --fabric` shows where each GPU is.

    \b
    Example:
      gpuplug fabric --fabric-file fabric.yaml --kubeconfig admin.conf
    """
    with starting():
        settings = load(resolver, announce=True)
        from deviceplugin.fabric.backends.command import Command
        from deviceplugin.fabric.backends.redfish import Redfish
        from deviceplugin.fabric.config import read_config
        from deviceplugin.fabric.run import Controller

        config = read_config(settings.fabric_file)
        backend: Command | Redfish = (
            Command(config.backend) if isinstance(config.backend, tuple) else Redfish(config.backend)
        )
        controller = Controller(settings, config, backend)
        if settings.metrics_address:
            from deviceplugin.daemon.probes import serve_http
            from deviceplugin.fabric.metrics import fabric_registry

            registry = fabric_registry(lambda: controller.report)
            serve_http(
                settings.metrics_address,
                registry,
                lambda: controller.heartbeat,
                lambda: "; ".join(controller.report.problems) or None,
            )
    with contextlib.closing(backend):
        controller.run()
