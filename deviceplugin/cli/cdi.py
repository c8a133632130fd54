"""`gpuplug cdi`."""

from collections.abc import Iterable
from pathlib import Path

import click

from deviceplugin.cdi.folders import SUFFIXES
from deviceplugin.cdi.generate import check_target, clash_warnings, generate
from deviceplugin.cdi.spec import encode, is_kind
from deviceplugin.cdi.vendor import VENDOR_KIND
from deviceplugin.cli.wiring import Resolver, discovery_for, load, with_settings
from deviceplugin.errors import BadInputError
from deviceplugin.gpu.nodes import NodeMaker
from deviceplugin.host.files import write_if_changed
from deviceplugin.host.view import HostView


@click.group()
def cdi() -> None:
    """Work with CDI specs.

    \b
    Example:
      gpuplug cdi generate --format yaml
    """


@cdi.command("generate")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="Write here, not to standard output.")
@click.option(
    "--format", "form", type=click.Choice(["json", "yaml"]), help="[default: by the output's suffix, else json]"
)
@click.option("--kind", default=VENDOR_KIND, show_default=True, help="The spec's vendor/class.")
@with_settings("driver", "cdi", "files")
def generate_command(resolver: Resolver, output: Path | None, form: str | None, kind: str) -> None:
    """Write a CDI spec for this host's GPUs, for Docker or Podman.

    Devices are named by index, by UUID and `all`. The classes gds, mofed, gdrcopy and imex-channel
    give those devices instead of GPUs.

    \b
    Example:
      sudo gpuplug cdi generate --output /var/run/cdi/nvidia.json
      docker run --device nvidia.com/gpu=0 debian nvidia-smi
    """
    if not is_kind(kind):
        raise BadInputError(f"--kind is {kind!r}", f"allowed: vendor/class, such as {VENDOR_KIND}")
    settings = load(resolver)
    view, discovery = HostView(settings), discovery_for(settings)
    inventory = discovery.scan(view, settings)
    if settings.create_device_nodes and NodeMaker().make_missing(view, inventory):
        view = HostView(settings)
    rendered = generate(view, inventory, settings, kind)
    _warn(rendered.warnings)
    data = encode(rendered.spec, form or ("yaml" if output and output.suffix in (".yaml", ".yml") else "json"))
    if output is None or str(output) == "-":
        _warn(clash_warnings(rendered.spec, settings))
        click.echo(data, nl=False)
        return
    if output.is_symlink() or (output.exists() and not output.is_file()):
        raise BadInputError(f"--output {output} is a link or a device, which would be replaced", "name a plain file")
    check_target(rendered.spec, output, settings)
    _warn(clash_warnings(rendered.spec, settings))
    if output.suffix not in SUFFIXES:
        _warn([f"runtimes read only *.json and *.yaml, not {output.name}"])
    changed = write_if_changed(output, data)
    names = ", ".join(device.name for device in rendered.spec.devices)
    click.echo(f"{'wrote' if changed else 'unchanged:'} {output}, with {kind}={names}", err=True)


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"warning: {warning}", err=True)
