"""`gpuplug cordon`."""

import click

from deviceplugin.cli.naming import whole_gpus_in
from deviceplugin.cli.remote import open_store, remote_options
from deviceplugin.cli.request_flags import reason_option, timeout_option, whole_gpus_option
from deviceplugin.cli.wiring import Resolver, with_settings
from deviceplugin.holds.cordons import cordon_gpus


@click.command()
@remote_options
@whole_gpus_option
@reason_option
@timeout_option
@with_settings("files", "cluster")
def cordon(
    resolver: Resolver,
    *,
    node: str | None,
    context: str,
    gpus: tuple[str, ...],
    reason: str | None,
    timeout: float | None,
) -> None:
    """Keep new pods off a GPU, and leave its pods running.

    Exits 0 once no new pod can get it. `gpuplug uncordon` gives it back.

    \b
    Example:
      gpuplug cordon --node gpu-7 --gpu 3 --reason "fan noise"
    """
    store = open_store(resolver(), node, context)
    cordon_gpus(store, whole_gpus_in(store, gpus), reason, timeout)
