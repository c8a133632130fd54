"""Keeps help to one screen: `--help` has the options and settings that most need, and `--help-all` the rest."""

import click

_ALL = "gpuplug.help-all"
_ALWAYS = ("kubeconfig", "simulate")
# By command, the further settings that most of its users need.
_COMMON = {
    "serve": (
        "config_file",
        "driver_root",
        "device_list_strategy",
        "mig_strategy",
        "exclude_devices",
        "fail_on_init_error",
        "metrics_address",
    ),
    "agent": ("config_file", "node_name", "no_kubernetes", "no_eviction", "unassigned", "labels", "metrics_address"),
    "dra": ("config_file", "driver_root", "node_name", "feature_gates", "exclude_devices", "metrics_address"),
    "fabric": ("fabric_file", "fabric_namespace", "fabric_idle", "metrics_address"),
    "mps": ("config_file", "driver_root", "mps_root"),
    "labels": ("config_file", "node_name", "labels", "labels_file"),
    "helper": ("helper_socket",),
    "doctor": ("config_file",),
    "generate": ("driver_root", "cdi_hooks", "cdi_max_version"),
    "plan": ("mig_config_file",),
    "apply": ("mig_config_file",),
    "verify": ("state_dir",),
}


class RareOption(click.Option):
    """It is not `hidden`, since click would then not complete it either."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        is_common = self.name in (*_ALWAYS, *_COMMON.get(ctx.command.name or "", ()))
        return super().get_help_record(ctx) if is_common or shows_all(ctx) else None


def shows_all(context: click.Context) -> bool:
    return bool(context.meta.get(_ALL))


def _show_all(context: click.Context, _parameter: click.Parameter, asked: bool) -> None:
    if asked and not context.resilient_parsing:
        context.meta[_ALL] = True
        click.echo(context.get_help(), color=context.color)
        context.exit()


help_all_option = click.option(
    "--help-all",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_all,
    help="Show every option and setting, and exit.",
)
