"""`gpuplug dra`."""

import click

from deviceplugin.cli.wiring import Resolver, discovery_for, load, reexec, starting, with_settings


@click.command(short_help="Run the DRA driver gpu.nvidia.com.")
@with_settings("driver", "cdi", "kubelet", "files", "dra", "service")
def dra(resolver: Resolver) -> None:
    """Run the DRA driver gpu.nvidia.com, for the GPUs that the agent gives it.

    \b
    Example:
      sudo gpuplug dra --kubeconfig admin.conf --feature-gates DynamicMIG=true
    """
    with starting():
        settings = load(resolver, announce=True)
        from deviceplugin.dra.run import Driver
        from deviceplugin.gpu.nvml import DriverReplacedError

        driver = Driver(settings, discovery_for(settings))
        if settings.metrics_address:
            from deviceplugin.daemon.metrics import PluginMetrics
            from deviceplugin.daemon.probes import serve_http

            driver.sockets.meter = metrics = PluginMetrics(lambda: driver.report)
            serve_http(
                settings.metrics_address, metrics.registry, lambda: driver.heartbeat, lambda: driver.report.not_ready
            )
    try:
        driver.run()
    except DriverReplacedError as error:
        reexec(error)
