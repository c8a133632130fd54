"""Per-node config: which of several files counts. The agent stores the node's label where the plugin reads it."""

import os
from typing import Literal

import msgspec

from deviceplugin.errors import BadInputError, describe
from deviceplugin.parsing.files import MAX_SMALL_BYTES, read_file
from deviceplugin.settings.table import Settings


class Choice(msgspec.Struct, frozen=True):
    """`config-choice.json`: the value of the node's label."""

    version: Literal[1]
    name: str = ""  # empty: the node has no label


def choice_file(settings: Settings) -> str:
    return os.path.join(settings.state_dir, "config-choice.json")


def stored_choice(settings: Settings) -> str:
    try:
        return msgspec.json.decode(read_file(choice_file(settings), MAX_SMALL_BYTES), type=Choice).name
    except FileNotFoundError:
        return ""
    except (OSError, ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise BadInputError(f"cannot read {choice_file(settings)} ({describe(error)})", "remove it") from None


def chosen_file(settings: Settings, label: str) -> str:
    """The path of the config for a node with this label; empty for no file at all."""
    folder = settings.config_choices
    try:
        names = sorted(n for n in os.listdir(folder) if not n.startswith("..") and os.path.isfile(f"{folder}/{n}"))
    except OSError as error:
        raise BadInputError(f"cannot read the configs in {describe(error)}") from None
    available = f"{folder} has {', '.join(names) or 'none'}"
    if name := label or settings.default_config:
        if name not in names:
            origin = f"the node label {settings.config_label}" if label else "default-config"
            raise BadInputError(f"{origin} names the config {name!r}, but {available}")
        return os.path.join(folder, name)
    for strategy in settings.fallback_strategies:
        if strategy == "empty":
            return ""
        if (strategy == "named" and "default" in names) or (strategy == "single" and len(names) == 1):
            return os.path.join(folder, "default" if strategy == "named" else names[0])
    remedy = f"label the node {settings.config_label}, or set a default"
    raise BadInputError(f"no config is chosen, and {available}", remedy)
