"""`gpuplug health`."""

import click

from deviceplugin.agent.status_file import read_status
from deviceplugin.cli.naming import find_gpu
from deviceplugin.cli.wiring import Resolver, with_settings
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.known import forget
from deviceplugin.health.files import faults_file, request_clear
from deviceplugin.host.backoff import wait_until
from deviceplugin.model.atoms import atom
from deviceplugin.model.health import HealthMemory
from deviceplugin.model.owners import KUBELET_PLUGINS, Owner
from deviceplugin.model.report import PluginReport
from deviceplugin.model.status import GpuStatus
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths
from deviceplugin.state.reports import live_reports

_TIMEOUT_SECONDS = 15
_SETTLE_SECONDS = 3  # The plugin stores its decision first, and reports it next.


@click.group()
def health() -> None:
    """Work with remembered faults.

    \b
    Example:
      sudo gpuplug health clear 3
    """


@health.command()
@click.argument("gpu")
@with_settings("files")
def clear(resolver: Resolver, gpu: str) -> None:
    """Forget the faults of GPU, an index or a UUID, so that it is offered again.

    A GPU that is missing is itself forgotten, and no longer listed.

    \b
    Example:
      sudo gpuplug health clear 3
    """
    settings = resolver().settings
    views = [{gpu.id: gpu.index for gpu in _agent_gpus(settings)}, *(report.gpus for report in _reports(settings))]
    if not any(views):
        raise GpuplugError(
            f"no plugin or agent with GPUs shares {settings.run_dir}", "run this on the node or in the plugin's pod"
        )
    gpu_id = find_gpu(gpu, *views)
    token = request_clear(settings, [gpu_id])
    for kubelet_plugin in KUBELET_PLUGINS:
        if any(gpu_id in report.gpus for report in live_reports(settings, kubelet_plugin)):
            _wait_until_applied(settings, kubelet_plugin, gpu_id, token)
    if _is_missing(settings, gpu_id):
        _forget(settings, gpu_id)
        click.echo(f"{gpu_id} was missing, and is forgotten; it is listed again if it returns")
        return
    wait_until(lambda: not _faults(settings, gpu_id), _SETTLE_SECONDS)
    if faults := _faults(settings, gpu_id):
        raise GpuplugError(f"{gpu_id} is still unhealthy: {faults[0]}")
    click.echo(f"{gpu_id} is healthy")


def _reports(settings: Settings) -> list[PluginReport]:
    return [report for kubelet_plugin in KUBELET_PLUGINS for report in live_reports(settings, kubelet_plugin)]


def _agent_gpus(settings: Settings) -> tuple[GpuStatus, ...]:
    status = read_status(Paths(settings).status)
    return status.gpus if status else ()


def _faults(settings: Settings, gpu_id: str) -> list[str]:
    if reports := _reports(settings):
        return [why for report in reports for where, why in report.faults.items() if atom(where).gpu == gpu_id]
    return [gpu.fault for gpu in _agent_gpus(settings) if gpu.id == gpu_id and gpu.fault]


def _is_missing(settings: Settings, gpu_id: str) -> bool:
    by_agent = any(gpu.id == gpu_id and gpu.missing for gpu in _agent_gpus(settings))
    return by_agent or any(gpu_id in report.missing for report in _reports(settings))


def _forget(settings: Settings, gpu_id: str) -> None:
    forget(settings, gpu_id)
    if not wait_until(lambda: not _is_missing(settings, gpu_id), _TIMEOUT_SECONDS):
        raise GpuplugError(
            f"{gpu_id} is still listed after {_TIMEOUT_SECONDS} s. Each process follows at its next scan, if it can "
            f"write {settings.state_dir}; a fabric's GPU stays until it is detached"
        )


def _wait_until_applied(settings: Settings, kubelet_plugin: Owner, gpu_id: str, token: str) -> None:
    def is_applied() -> bool:
        memory = stored.load(faults_file(settings, kubelet_plugin), HealthMemory)
        return memory is not None and gpu_id in memory.gpus and memory.gpus[gpu_id].cleared == token

    if not wait_until(is_applied, _TIMEOUT_SECONDS):
        who = "the plugin" if kubelet_plugin == Owner.KUBERNETES else "the DRA driver"
        problem = f"{who} has not applied it after {_TIMEOUT_SECONDS} s"
        raise GpuplugError(problem, f"check that it shares {settings.state_dir}")
