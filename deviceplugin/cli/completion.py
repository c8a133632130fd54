"""Shell completion for the values of flags. The imports are late, because every command loads this module."""

from typing import Any

import click

from deviceplugin.settings.kinds import Kind


def complete_file(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    return [CompletionItem(typed, type="file")]


def complete_host(context: click.Context, parameter: click.Parameter, typed: str) -> list[Any]:
    from deviceplugin.simulation.machine import host_names

    return [name for name in host_names() if name.startswith(typed)] or complete_file(context, parameter, typed)


def complete_value(kind: Kind, context: click.Context, parameter: click.Parameter, typed: str) -> list[Any]:
    if kind.metavar == "PATH":
        return complete_file(context, parameter, typed)
    earlier, comma, last = typed.rpartition(",")
    return [earlier + comma + word for word in kind.words if word.startswith(last)]
