import json
from typing import get_args

import click
import pytest
from click.testing import CliRunner

from deviceplugin.cli.wiring import with_settings
from deviceplugin.errors import BadInputError
from deviceplugin.parsing.documents import parse_document
from deviceplugin.settings.resolve import resolve
from deviceplugin.settings.table import SETTINGS, Group

UUID = "GPU-6513270e-269e-4d37-b2a7-4de452e6b438"


@pytest.fixture
def settle(tmp_path):
    """The settings that a command line, variables and a config file give."""

    @click.command()
    @with_settings(*get_args(Group))
    def command(resolver):
        results.append(resolver().settings)

    def run(flags="", file=None, **env):
        if file is not None:
            (tmp_path / "c.yaml").write_text(file)
            env["CONFIG_FILE"] = str(tmp_path / "c.yaml")
        unset = {variable: None for setting in SETTINGS.values() for variable in setting.variables}
        result = CliRunner().invoke(command, flags, env=unset | env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return results.pop()

    results = []
    return run


def test_precedence(settle):
    """Each setting on its own comes from the flag, else the variable, else the file, else its default."""
    file = "flags: {nvidiaDriverRoot: /file, nvidiaDevRoot: /file, mpsRoot: /file}"
    settings = settle("--nvidia-driver-root /flag", file, NVIDIA_DRIVER_ROOT="/env", NVIDIA_DEV_ROOT="/env")
    assert (settings.driver_root, settings.dev_root, settings.mps_root) == ("/flag", "/env", "/file")
    assert settings.container_driver_root == "/driver-root"


def test_variables(settle):
    """An empty variable counts as set, and of two names the first wins."""
    assert settle(file="flags: {failOnInitError: true}", FAIL_ON_INIT_ERROR="").fail_on_init_error is False
    assert settle(CONTAINER_DRIVER_ROOT="/2").container_driver_root == "/2"
    assert settle(CONTAINER_DRIVER_ROOT="/2", DRIVER_ROOT_CTR_PATH="/1").container_driver_root == "/1"


def test_boolean_flags(settle):
    """As in Go, a boolean flag stands alone or takes a value."""
    settings = settle("--gds-enabled --fail-on-init-error=F --mofed-enabled=1 --pass-device-specs")
    assert (settings.gds_enabled, settings.mofed_enabled, settings.pass_device_specs) == (True, True, True)
    assert settings.fail_on_init_error is False


def test_lists(settle):
    """A list is commas, a repeated flag or a YAML list, and a stronger source replaces it whole."""
    file = "flags: {plugin: {deviceListStrategy: [volume-mounts, cdi-cri]}}"
    assert settle(file=file).device_list_strategy == ("volume-mounts", "cdi-cri")
    assert settle(file=file, DEVICE_LIST_STRATEGY="envvar, cdi-cri,").device_list_strategy == ("envvar", "cdi-cri")
    flags = "--device-list-strategy cdi-cri --device-list-strategy envvar,cdi-cri"
    assert settle(flags, file).device_list_strategy == ("cdi-cri", "envvar")


def test_device_spellings(settle):
    """Exclusions are taken as nvidia-smi and lspci print them, and YAML's number guessing never reaches them."""
    file = f"gpuplug:\n  excludeDevices: [010, 00000000:3B:00.0, 17:00.0, {UUID.upper()}, tegra]"
    assert settle(file=file).exclude_devices == ("10", "0000:3b:00.0", "0000:17:00.0", UUID, "tegra")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"flags": "--device-id-strategy minor"}, r"\(from --device-id-strategy\) is 'minor'; allowed: uuid, index"),
        ({"GDS_ENABLED": "maybe"}, r"gds-enabled \(from \$GDS_ENABLED\) is 'maybe'; allowed: true, false"),
        ({"file": "imex: {channelIDs: [0, 1]}"}, r"\(from imex.channelIDs in .*c.yaml\) has '1'; allowed: .* 0"),
        ({"file": "flags: {gdsEnabled: [true]}"}, "allowed: true, false"),
        ({"DEVICE_LIST_STRATEGY": ""}, "is ''; allowed: a list of: envvar"),
        ({"NVIDIA_DRIVER_ROOT": "run/nvidia"}, "an absolute path"),
        ({"GPUPLUG_EXCLUDE_DEVICES": f"{UUID},GPU-6513"}, "has 'GPU-6513'; allowed: .* whole UUID"),
        ({"GPUPLUG_SCAN_INTERVAL": "0"}, "above 0"),
        ({"GPUPLUG_SCAN_INTERVAL": "nan"}, "above 0"),
        ({"MIG_STRATEGY": "double"}, "allowed: none, single, mixed"),
        ({"file": "sharing: {timeSlicing: {renameByDefault: true}}"}, "sharing.timeSlicing.resources in .* is missing"),
    ],
)
def test_wrong_value(settle, source, message):
    """A wrong value is refused with the setting, its source and what is allowed."""
    with pytest.raises(BadInputError, match=message):
        settle(**source)


def test_other_groups_are_not_read():
    """A command is not stopped by a wrong value of a setting that it does not use."""
    assert resolve(["driver"], {}, {"MIG_STRATEGY": "double", "GDS_ENABLED": "maybe"}).origins == {}


def test_names_are_unique():
    """No two settings share a flag, a variable or a file key."""
    names = [name for s in SETTINGS.values() for name in (*s.flags, *s.variables, s.key) if name]
    assert len(names) == len(set(names))


def test_json_with_an_emoji():
    """The pair of escapes that JSON writers use is one character, and an escaped backslash stays text."""
    text = {"a": "\N{ROCKET}", "b": "\\ud83d\\ude80"}
    assert parse_document(json.dumps(text).encode(), "f") == text
