"""Prints the Python names that the docs offer, with their arguments."""

import contextlib
import importlib.metadata
import inspect
import json
import tempfile
from pathlib import Path

import csvdiscovery
from deviceplugin.simulation.fabric.server import SimulatedFabric, System


def arguments(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        yield f"{name} takes {parameter.name}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at {place}"
        if parameter.default is not parameter.empty:
            yield f"{name} defaults {parameter.name} to {parameter.default!r}"


def facts(name, value):
    yield name
    if not callable(value):
        yield f"{name} = {value!r}"
    elif inspect.isfunction(value):
        yield from arguments(name, value)
    elif not issubclass(value, Exception):
        yield from arguments(name, value)
        for member, method in inspect.getmembers(value, inspect.isfunction):
            if not member.startswith("_"):
                yield from arguments(f"{name}.{member}", method)


for name in csvdiscovery.__all__:
    print("\n".join(facts(f"csvdiscovery.{name}", getattr(csvdiscovery, name))))

print("\n".join([*arguments("SimulatedFabric", SimulatedFabric), *arguments("System", System)]))
with tempfile.TemporaryDirectory() as folder:
    with contextlib.closing(SimulatedFabric(Path(folder), [System("node", None)], gpus=4)):
        description = json.loads(Path(folder, "fabric.json").read_text())
    print("\n".join(f"SimulatedFabric writes {key} to fabric.json" for key in description))
    print("\n".join(f"SimulatedFabric has {gpu} as {uuid}" for gpu, uuid in description["uuids"].items()))

if callable(importlib.metadata.EntryPoint("gpuplug", "deviceplugin.cli:main", "console_scripts").load()):
    print("deviceplugin.cli:main is callable")
