"""`gpuplug serve`."""

import click

from deviceplugin.cli.wiring import Resolver, discovery_for, load, reexec, starting, with_settings
from deviceplugin.daemon.reload import Reloader


@click.command()
@with_settings("driver", "cdi", "kubelet", "plugin", "files", "service")
def serve(resolver: Resolver) -> None:
    """Run the device plugin.

    Takes the flags, variables and config file of NVIDIA's plugin. SIGHUP reloads.

    \b
    Example:
      gpuplug serve --device-list-strategy cdi-cri --exclude-devices 0
    """
    with starting():
        config = Reloader(lambda: load(resolver, announce=True))
        settings = config.settings
        from deviceplugin.gpu.nvml import DriverReplacedError
        from deviceplugin.plugin.run import Plugin

        plugin = Plugin(config, discovery_for(settings))
        if settings.metrics_address:
            from deviceplugin.daemon.metrics import PluginMetrics
            from deviceplugin.daemon.probes import serve_http

            plugin.endpoints.meter = metrics = PluginMetrics(lambda: plugin.report)
            address = settings.metrics_address
            serve_http(address, metrics.registry, lambda: plugin.heartbeat, lambda: plugin.report.not_ready)
    try:
        plugin.run()
    except DriverReplacedError as error:
        reexec(error)
