"""Gives each setting of the recorded table a wrong value and its right ones, by each of its names."""

import json
import logging
import sys
from pathlib import Path

import click
from click.testing import CliRunner

from deviceplugin.cli import main

WRONG = "wr\x01ng"
# The command that ends soonest comes first.
COMMANDS = (["simulate", "create"], ["serve"], ["agent"], ["dra"], ["fabric"])
table, folder = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
config = folder / "config.json"
logging.disable(logging.WARNING)  # a command logs the settings that it was given, which would read as a refusal


def flags_of(words):
    command = main
    for word in words:
        command = command.get_command(click.Context(command), word)
    return {flag for parameter in command.params for flag in parameter.opts}


def write_config(values):
    document = {}
    for key, value in values.items():
        *sections, leaf = key.split(".")
        inner = document
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[leaf] = value
    config.write_text(json.dumps(document))


def is_refused(flag, name, value):
    """Whether a command blames `name` for the value. Absent files stop it from starting if it does not."""
    command = next(words for words in COMMANDS if flag in flags_of(words))
    stops = flags_of(command) & {"--simulate", "--fabric-file", "--kubeconfig"} - {flag}
    arguments = [*command, *(f"{stop}={folder / 'absent'}" for stop in stops)]
    env = {}
    if name.startswith("--"):
        arguments.append(f"{name}={value}")
        name = flag[2:]
    elif name.isupper():
        env[name] = value
    else:
        write_config({name: value})
        arguments.append(f"--config-file={config}")
    result = CliRunner().invoke(main, arguments, env=env)
    return result.exit_code == 2 and name in result.output and flag[2:] in result.output


def passes_check(values):
    write_config(values)
    return CliRunner().invoke(main, ["config", "check", str(config), "--simulate=t4"]).exit_code == 0


for setting in table:
    flag = setting["names"][0]
    for name in setting["names"]:
        if is_refused(flag, name, WRONG):
            print(f"{name} sets {flag}")
    for word in setting["words"]:
        if not is_refused(flag, flag, word):
            print(f"{flag} accepts {word}")

SHARED = [{"name": "nvidia.com/gpu", "replicas": 2, "rename": "shared", "devices": "all"}]
FILES = [
    {"version": "v1", "flags.useNodeFeatureAPI": True, "flags.gfd.oneshot": True, "flags.gfd.sleepInterval": "60s"},
    {"gpuplug.disableHealthchecks": [13], "gpuplug.enableHealthchecks": "all"},
    {
        "gpuplug.perDeviceConfig": True,
        "resources.gpus": [{"pattern": "*T4*", "name": "t4"}],
        "resources.mig": [{"pattern": "1g.*", "name": "small"}],
    },
    *(
        {
            "gpuplug.perDeviceConfig": True,
            f"sharing.{mode}.renameByDefault": True,
            f"sharing.{mode}.failRequestsGreaterThanOne": True,
            f"sharing.{mode}.resources": SHARED,
        }
        for mode in ("timeSlicing", "mps")
    ),
]
for values in FILES:
    if passes_check(values):
        print(f"config check passes {json.dumps(values)}")
if not passes_check({"gpuplug.noSuchKey": 1}):
    print("config check refuses an unknown key")
