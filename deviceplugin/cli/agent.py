"""`gpuplug agent`."""

from collections.abc import Callable

import click
from msgspec.structs import replace

from deviceplugin.cli.wiring import Resolver, discovery_for, load, reexec, slices_for, starting, with_settings
from deviceplugin.settings.table import Settings


@click.command()
@with_settings("driver", "cdi", "kubelet", "files", "agent", "helper", "service")
def agent(resolver: Resolver) -> None:
    """Run the side process that turns assignments into holds.

    \b
    Example:
      sudo gpuplug agent --kubeconfig admin.conf --node-name gpu-1
    """
    with starting():
        settings = load(resolver, announce=True)
        from deviceplugin.agent.run import Agent
        from deviceplugin.gpu.nvml import DriverReplacedError
        from deviceplugin.host.processes import widest_proc
        from deviceplugin.host.view import host_root

        settings = replace(settings, proc_root=widest_proc(settings.proc_root, host_root(settings)))
        running = Agent(settings, discovery_for(settings), slices_for(settings))
        if settings.metrics_address:
            _serve_metrics(settings, lambda: running.heartbeat)
    try:
        running.run()
    except DriverReplacedError as error:
        reexec(error)


def _serve_metrics(settings: Settings, heartbeat: Callable[[], float]) -> None:
    from deviceplugin.agent.client import agent_status
    from deviceplugin.agent.metrics import agent_registry
    from deviceplugin.daemon.probes import serve_http
    from deviceplugin.model.status import Status
    from deviceplugin.state.paths import Paths

    paths = Paths(settings)
    registry = agent_registry(lambda: agent_status(paths) or Status(version=1))
    serve_http(settings.metrics_address, registry, heartbeat, lambda: None if agent_status(paths) else "starting")
