"""`gpuplug support-bundle`."""

import os
import sys
import time

import click
from msgspec.structs import replace

from deviceplugin.cli.doctor import DOCTOR_GROUPS, check_place, diagnose_here
from deviceplugin.cli.remote import connect, remote_options
from deviceplugin.cli.wiring import Resolver, load, with_settings
from deviceplugin.errors import BadInputError
from deviceplugin.model.gpu_report import MAX_DATA_BYTES
from deviceplugin.parsing.quantities import parse_size
from deviceplugin.parsing.text import one_line
from deviceplugin.settings.resolve import Resolved, resolve

_STANDARD_OUTPUT = "-"
_DEFAULT_SIZE = "20Mi"


@click.command("support-bundle", short_help="Pack what a bug report needs, without secrets.")
@click.option("--file", metavar="PATH", help="A new file, or - for standard output. Unset: gpuplug-NODE-TIME.tar.gz.")
@click.option(
    "--max-size",
    metavar="SIZE",
    help=f"Cut the oldest logs to stay below this. Unset: {_DEFAULT_SIZE}. With --node, {MAX_DATA_BYTES >> 10}Ki.",
)
@remote_options
@with_settings(*DOCTOR_GROUPS)
def support_bundle(resolver: Resolver, file: str | None, max_size: str | None, node: str | None, context: str) -> None:
    """Write one archive with the doctor's result, status, settings, specs, ledger, journal and logs.

    It has no key, token or hold variable. Its omitted.txt lists what is missing, and why.

    \b
    Example:
      gpuplug support-bundle --node gpu-7
    """
    check_place(node, context)
    _check_target(file)
    if node and max_size is not None:
        raise BadInputError("--max-size cannot go with --node, since an object's size sets the limit", "drop it")
    now = time.time()
    if node:
        from deviceplugin.kube.gpu_reports import ask_agent

        archive = ask_agent(connect(resolver().settings, context), node, "SupportBundle")
    else:
        node, archive = _pack_here(resolver, now, _size(_DEFAULT_SIZE if max_size is None else max_size))
    if file == _STANDARD_OUTPUT:
        click.echo(archive, nl=False)
        return
    path = file or f"{_name(node, now)}.tar.gz"
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as output:
        output.write(archive)
    click.echo(f"Wrote {one_line(path)} ({len(archive) / 1024:.0f} KiB). Its omitted.txt lists what is missing.")
    click.echo("It names nodes, pods, users and their reasons, so look through it before you share it.")


def _check_target(file: str | None) -> None:
    """Before the work, which can take a minute."""
    if file == _STANDARD_OUTPUT:
        if sys.stdout.isatty():
            raise BadInputError("an archive is not written to a terminal", "redirect it, and drop kubectl's -t")
    elif file == "":
        raise BadInputError("--file is empty", "name a new file")
    elif file and os.path.lexists(file):
        raise BadInputError(f"{file} exists", "remove it, or name a new file")
    elif file and not os.path.isdir(folder := os.path.dirname(file) or "."):
        raise BadInputError(f"there is no folder {folder}", "make it, or choose another --file")


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError:
        raise BadInputError(f"--max-size is {text!r:.80}", "allowed: bytes, or a size like 5Mi") from None


def _name(node: str, now: float) -> str:
    return f"gpuplug-{node}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(now))}"


def _pack_here(resolver: Resolver, now: float, max_bytes: int) -> tuple[str, bytes]:
    """The node's name, and the archive."""
    from deviceplugin.bundle.archive import pack
    from deviceplugin.bundle.collect import collect

    resolved = _resolved(resolver)
    settings = load(lambda: resolved)
    contents = collect(settings, resolved, lambda: diagnose_here(settings))
    return settings.own_node, pack(contents, _name(settings.own_node, now), now, max_bytes)


def _resolved(resolver: Resolver) -> Resolved:
    """A config file on which every other command exits is a reason to want a bundle, so this goes on without it."""
    try:
        return resolver()
    except BadInputError as error:
        flags = click.get_current_context().params | {"config_file": [""], "config_choices": [""]}
        resolved = resolve(DOCTOR_GROUPS, flags, os.environ)
        return replace(resolved, file=replace(resolved.file, mistakes=(f"the config file is ignored: {error}",)))
