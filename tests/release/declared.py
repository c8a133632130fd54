"""What a tree offers without a running node, as sets of one-line facts."""

import json
import tempfile

import yaml

from tests.release.trees import RECORDED


def commands(tree):
    return tree.script("print_commands.py")


def settings(tree):
    with tempfile.TemporaryDirectory() as folder:
        return tree.script("print_settings.py", RECORDED / "settings.json", folder, env={"HOME": folder})


def names(tree):
    return tree.script("print_names.py")


def chart_values(tree):
    values = yaml.safe_load((tree.root / "manifests/helm/gpuplug/values.yaml").read_text())
    return set(_leaves(values, ""))


def _leaves(values, prefix):
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key} = {json.dumps(value)}"
