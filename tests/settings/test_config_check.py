import re
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest
from click.testing import CliRunner

from deviceplugin.cli import main

ROOT = Path(__file__).parents[2]
FILE = "version: v1\nflags:\n  plugin:\n    deviceIDStrategy: index\n"
ENDING = "Resources:\n  nvidia.com/gpu: 1\nThe file is valid.\n"
NBSP = "\N{NO-BREAK SPACE}"


def sliced(entry):
    return f"sharing: {{timeSlicing: {{resources: [{{name: gpu, {entry}}}]}}}}"


@pytest.fixture
def check(tmp_path, monkeypatch):
    def run(content, host="t4"):
        monkeypatch.setattr(pynvml, "nvmlLib", None)  # as in a new process
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        path = tmp_path / "c.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return CliRunner().invoke(main, ["config", "check", str(path), "--simulate", host], catch_exceptions=False)

    return run


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.encode("utf-16"),
        f"---\n{FILE}---\n",
        FILE.replace("deviceIDStrategy: index", "deviceIdStrategy: 'Index '"),
        FILE.replace("deviceIDStrategy: index", "<<: {deviceIDStrategy: index}"),
        FILE + "  gfd: {oneshot: false}\n  mpsRoot: null\nsharing: {timeSlicing: {}}\n",
        '{\n\t"flags": {\n\t\t"plugin": {"deviceIDStrategy": "index"}\n\t}\n}',
    ],
)
def test_ways_to_save_a_file(check, content):
    """Encodings, line ends, JSON, letter case, nulls and the labeller's keys do not change what a file sets."""
    result = check(content)
    assert result.exit_code == 0
    assert result.output == "device-id-strategy = index  # flags.plugin.deviceIDStrategy\n" + ENDING


def test_empty_file(check):
    """An empty file is valid, as for NVIDIA's plugin."""
    assert check("").output == ENDING


def test_ineffective_keys(check):
    """Resource renames, which NVIDIA's plugin drops too, pass with a note."""
    result = check("resources: {gpus: [{pattern: '*', name: x}]}")
    assert (result.exit_code, "resources.gpus is ignored" in result.stderr, result.stdout) == (0, True, ENDING)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("flags: {renameByDefault: true}", "flags.renameByDefault; it probably belongs at sharing.timeSlicing.rename"),
        ("flags: {passDeviceSpec: true}", "belongs at flags.plugin.passDeviceSpecs"),
        ("exclude-devices: [0]", "belongs at gpuplug.excludeDevices"),
        ("zebra: 1", "unknown key zebra; see docs/reference/settings.md"),
        ("version: v2", "is 'v2'; allowed: v1"),
        ("flags: [a]", "flags must be a mapping"),
        ("text", "the file must be a mapping"),
        ("gpuplug: {excludeDevices: [0]}\ngpuplug: {}", "c.yaml:2: the key 'gpuplug' appears twice"),
        ("gpuplug: {excludeDevices: [0], excludeDevices: [1]}", "the key 'excludeDevices' appears twice"),
        ("gpuplug: {excludeDevices: [0], ExcludeDevices: [1]}", "is set twice"),
        (f"{FILE}---\ngpuplug: {{excludeDevices: [0]}}", "c.yaml:5: a second document starts here"),
        (f"gpuplug:\n{NBSP * 2}excludeDevices: [0]", "c.yaml:2: indented with no-break spaces"),
        ("flags.migStrategy: mixed", "write each part of it on a level of its own"),
        (FILE.replace("  ", "\t"), "indent with spaces"),
        (f"flags:\n{NBSP * 2}migStrategy: mixed", "replace the no-break spaces"),
        (FILE.replace(": ", f":{NBSP}"), "replace the no-break spaces"),
        (f"```yaml\n{FILE}```", "remove the ``` lines"),
        ('{\n  // note\n  "version": "v1",\n  // more: x\n  "flags": {}\n}', "comments start with #"),
        (b"version: v1\n# \xe9", "c.yaml:2: not UTF-8"),
        ("flags: *all", "names no anchor"),
        (sliced("replicas: 1"), "resources[0].replicas in"),
        (sliced("replicas: 2.5"), "allowed: a whole number from 2"),
        (sliced("replica: 2"), "resources[0].replicas in"),
        (sliced("replicas: 2, renameByDefault: true"), "belongs at sharing.timeSlicing.renameByDefault"),
        (sliced("replicas: 2, devices: 0"), "all, a count above 0"),
        (sliced("replicas: 2, rename: amd.com/gpu"), "a lower-case DNS name"),
        (sliced("replicas: 49").replace("timeSlicing", "mps"), "GPU 0 allows 48"),
        (sliced("replicas: 2").replace("timeSlicing", "mps") + "\nflags: {migStrategy: mixed}", "cannot go with"),
        pytest.param("[" * 100, "nested deeper", id="deep"),
    ],
)
def test_wrong_file(check, content, message):
    """A wrong file exits 2 with one line that names the cause."""
    result = check(content)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_missing_file(tmp_path):
    """A file that cannot be read exits 2 and is named."""
    result = CliRunner().invoke(main, ["config", "check", str(tmp_path / "absent.yaml")])
    assert (result.exit_code, "absent.yaml: No such file" in result.stderr) == (2, True)


def test_resources(check):
    """Resources are counted on the host, and a file that does not suit the host exits 1."""
    output = check(sliced("replicas: 3") + "\nflags: {migStrategy: mixed}", "mig").stdout
    assert "  nvidia.com/mig-1g.5gb: 1\n  nvidia.com/gpu: 3 (1 x 3 by time-slicing)\n" in output
    result = check("flags: {migStrategy: single}", "mig")
    assert (result.exit_code, "only some GPUs have MIG on" in result.stderr) == (1, True)


def test_resources_without_a_gpu(tmp_path):
    """Where no GPU is found, the rules are printed in place of counts."""
    (tmp_path / "c.yaml").write_text(
        sliced("replicas: 3")
        + f"\nflags: {{deviceDiscoveryStrategy: tegra, nvidiaDriverRoot: {tmp_path}}}"
        + f"\ngpuplug: {{hostRoot: {tmp_path}, kernelRoot: {tmp_path}}}"
    )
    result = CliRunner().invoke(main, ["config", "check", str(tmp_path / "c.yaml")])
    assert (result.exit_code, "nvidia.com/gpu: 3 by time-slicing, in place of each" in result.stdout) == (0, True)


def test_documented_example(check):
    """The config file in docs/reference/settings.md is valid."""
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/reference/settings.md").read_text(), re.DOTALL)[1]
    assert "exclude-devices = 0,0000:3b:00.0" in check(example).stdout


def test_documented_sharing(check):
    """Each config file in docs/guides/sharing.md is valid, and gives the resources that are shown after it."""
    text = (ROOT / "docs/guides/sharing.md").read_text()
    examples = re.findall(r"```yaml\n([^`]*)```\s+```console\n[^\n]*--simulate (\S+)\n([^`]*)```", text)
    assert len(examples) == text.count("```yaml") > 0
    for content, host, shown in examples:
        assert check(content, host).stdout == shown


def test_reference_is_current():
    """The tables of docs/reference/settings.md are what scripts/settings_reference.py generates from the code."""
    command = [sys.executable, ROOT / "scripts/settings_reference.py", "--check"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
