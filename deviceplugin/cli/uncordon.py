"""`gpuplug uncordon`."""

import click

from deviceplugin.cli.naming import whole_gpus_in
from deviceplugin.cli.remote import open_store, remote_options
from deviceplugin.cli.request_flags import timeout_option, whole_gpus_option
from deviceplugin.cli.wiring import Resolver, with_settings
from deviceplugin.holds.cordons import uncordon_gpus


@click.command()
@remote_options
@whole_gpus_option
@timeout_option
@with_settings("files", "cluster")
def uncordon(
    resolver: Resolver, *, node: str | None, context: str, gpus: tuple[str, ...], timeout: float | None
) -> None:
    """Give a cordoned or drained GPU back.

    \b
    Example:
      gpuplug uncordon --node gpu-7 --gpu 3
    """
    store = open_store(resolver(), node, context)
    uncordon_gpus(store, whole_gpus_in(store, gpus), timeout)
