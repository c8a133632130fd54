"""Prints every command, argument and flag, one fact a line."""

import re

import click

from deviceplugin.cli import main


def commands(command, context, path):
    yield path, command, context
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            child = command.get_command(context, name)
            yield from commands(child, click.Context(child, context, name), f"{path} {name}")


def traits(parameter):
    """What a caller can rely on. A parameter may become optional or repeatable, and gain choices."""
    info = parameter.to_info_dict()
    if not parameter.required:
        yield "is optional"
    if parameter.multiple or parameter.nargs == -1:
        yield "repeats"
    for choice in info["type"].get("choices", ()):
        yield f"allows {choice}"
    if isinstance(info["default"], str | int | float):
        yield f"defaults to {info['default']}"
    if isinstance(parameter, click.Option):
        yield "takes no value" if parameter.is_flag else "takes a value"
        if info["flag_value"] == "true":
            yield "may stand alone"
        if setting := re.search(r"\[\$(\w+)(?:; default: (.*))?\]$", parameter.help or ""):
            yield f"is also ${setting[1]}"
            yield f"defaults to {setting[2] or 'nothing'}"


def facts(path, parameters):
    yield path
    arguments = [parameter for parameter in parameters if isinstance(parameter, click.Argument)]
    for place, argument in enumerate(arguments, 1):
        yield f"{path}: argument {place}"
        yield from (f"{path}: argument {place} {trait}" for trait in traits(argument))
    for option in parameters:
        if isinstance(option, click.Option):
            # A setting is the same for every command that has it.
            scope = "setting" if "[$" in (option.help or "") else f"{path}:"
            for flag in (*option.opts, *option.secondary_opts):
                yield f"{path}: {flag}"
                if flag not in ("-h", "--help"):
                    yield from (f"{scope} {flag} {trait}" for trait in traits(option))


for path, command, context in commands(main, click.Context(main, **main.context_settings), "gpuplug"):
    print("\n".join(facts(path, command.get_params(context))))
