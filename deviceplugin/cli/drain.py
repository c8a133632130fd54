"""`gpuplug drain`."""

import click

from deviceplugin.cli.naming import whole_gpus_in
from deviceplugin.cli.remote import open_store, remote_options
from deviceplugin.cli.request_flags import reason_option, timeout_option, whole_gpus_option
from deviceplugin.cli.wiring import Resolver, with_settings
from deviceplugin.holds.cordons import drain_gpus


@click.command()
@remote_options
@whole_gpus_option
@reason_option
@timeout_option
@click.option("--dry-run", is_flag=True, help="Say who would be evicted, and change nothing.")
@with_settings("files", "cluster")
def drain(
    resolver: Resolver,
    *,
    node: str | None,
    context: str,
    gpus: tuple[str, ...],
    reason: str | None,
    timeout: float | None,
    dry_run: bool,
) -> None:
    """Cordon a GPU, and evict its pods as their disruption budgets allow.

    Exits 0 once nothing uses it. A timeout or Ctrl-C stops the evictions, and leaves it cordoned.

    \b
    Example:
      gpuplug drain --node gpu-7 --gpu 3 --timeout 10m
    """
    store = open_store(resolver(), node, context)
    drain_gpus(store, whole_gpus_in(store, gpus), reason, timeout, dry_run=dry_run)
