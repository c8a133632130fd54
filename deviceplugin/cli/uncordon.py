"""`gpuplug uncordon`."""

import click

from deviceplugin.cli.naming import whole_gpus_in
from deviceplugin.cli.remote import connect, open_store, refuse_together, remote_options
from deviceplugin.cli.request_flags import timeout_option, whole_gpus_option
from deviceplugin.cli.wiring import Resolver, with_settings
from deviceplugin.holds.cordons import uncordon_gpus
from deviceplugin.settings.table import Settings

_FABRIC_TIMEOUT_SECONDS = 30


@click.command()
@remote_options
@whole_gpus_option
@timeout_option
@click.option("--fabric", is_flag=True, help="End the rest of a fabric GPU that failed. Name it by its UUID.")
@with_settings("files", "cluster", "records")
def uncordon(
    resolver: Resolver, *, node: str | None, context: str, gpus: tuple[str, ...], timeout: float | None, fabric: bool
) -> None:
    """Give a cordoned or drained GPU back.

    \b
    Examples:
      gpuplug uncordon --node gpu-7 --gpu 3
      gpuplug uncordon --fabric --gpu GPU-0fd630f1-f29d-4da9-953f-48f1a09f76b5
    """
    refuse_together({"--node": node is not None, "--fabric": fabric})
    if fabric:
        _uncordon_fabric(resolver().settings, context, gpus, timeout)
        return
    store = open_store(resolver(), node, context)
    uncordon_gpus(store, whole_gpus_in(store, gpus), timeout)


def _uncordon_fabric(settings: Settings, context: str, gpus: tuple[str, ...], timeout: float | None) -> None:
    from deviceplugin.fabric.uncordon import end_rests, wait_until_offered

    client = connect(settings, context)
    rested = end_rests(client, settings.fabric_namespace, gpus)
    wait_until_offered(client, rested, _FABRIC_TIMEOUT_SECONDS if timeout is None else timeout)
    for uuid, was_resting in rested.items():
        click.echo(f"{uuid} is offered again" if was_resting else f"{uuid} is offered already")
