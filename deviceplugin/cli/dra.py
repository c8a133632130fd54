"""`gpuplug dra`."""

import logging

import click

from deviceplugin.cli.wiring import Resolver, discovery_for, run_daemon, with_settings
from deviceplugin.daemon.reconciler import Reconciler
from deviceplugin.daemon.reload import Reloader
from deviceplugin.daemon.singleton import Singleton
from deviceplugin.daemon.wake import Waker
from deviceplugin.errors import BadInputError
from deviceplugin.settings.gates import HEALTH_TAINTS, enabled_gates, gates_without_effect
from deviceplugin.settings.resolve import Resolved
from deviceplugin.settings.table import Settings

log = logging.getLogger(__name__)


@click.command(short_help="Run the DRA driver gpu.nvidia.com.")
@with_settings("driver", "cdi", "kubelet", "files", "dra", "service")
def dra(resolver: Resolver) -> None:
    """Run the DRA driver gpu.nvidia.com, for the GPUs that the agent gives it.

    \b
    Example:
      sudo gpuplug dra --kubeconfig admin.conf --feature-gates DynamicMIG=true
    """
    run_daemon(lambda: _checked(resolver()), _build, _singleton)


def _checked(resolved: Resolved) -> Resolved:
    """A reload has to refuse what the re-executed driver would exit on."""
    gates = enabled_gates(resolved.settings.feature_gates, resolved.settings.consumable_shares)
    if resolved.settings.lost_gpu_taint == "NoExecute" and HEALTH_TAINTS not in gates:
        raise BadInputError(
            "lost-gpu-taint is NoExecute, but taints are off", f"add --feature-gates {HEALTH_TAINTS}=true"
        )
    return resolved


def _singleton(settings: Settings) -> Singleton:
    from deviceplugin.dra.run import singleton

    return singleton(settings)


def _build(config: Reloader, waker: Waker) -> Reconciler:
    from deviceplugin.dra.run import Driver

    for line in gates_without_effect(config.settings.feature_gates):
        log.warning("%s", line)
    return Driver(config.settings, waker, discovery_for(config.settings))
