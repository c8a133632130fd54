"""Reading mig-parted's file."""

import json

import pytest
import yaml

from deviceplugin.errors import BadInputError
from deviceplugin.maintenance.mig.config import parse_mig_configs
from deviceplugin.model.mig import ConfigEntry, Layout

FILE = """version: v1
mig-configs:
  mixed:
    - devices: [0, 1]
      mig-enabled: false
    - &split
      device-filter: ["0x20B010DE", "0x233010de:0x16C110DE"]
      devices: all
      mig-enabled: true
      mig-devices:
        "3g.20gb": 1
        1g.5gb+me: 1
        2g.10gb: 0
  bare:
    - <<: *split
      device-filter: 0x20B710DE
      mig-devices: {}
"""
EXPECTED = {
    "mixed": (
        ConfigEntry(layout=Layout(False), indexes=(0, 1)),
        ConfigEntry(
            layout=Layout(True, (("1g.5gb+me", 1), ("3g.20gb", 1))),
            filters=((0x20B010DE, None), (0x233010DE, 0x16C110DE)),
        ),
    ),
    "bare": (ConfigEntry(layout=Layout(True), filters=((0x20B710DE, None),)),),
}


def parse(text):
    return parse_mig_configs(text.encode(), "f")


def with_entry(fields):
    return f"version: v1\nmig-configs:\n  a:\n    - {{{fields}}}\n"


def with_devices(devices):
    return with_entry(f"devices: all, mig-enabled: true, mig-devices: {devices}")


@pytest.mark.parametrize("text", [FILE, "\ufeff" + FILE.replace("\n", "\r\n"), json.dumps(yaml.safe_load(FILE))])
def test_yaml_with_anchors_and_json_read_alike(text):
    assert parse(text) == EXPECTED


def test_a_file_may_name_no_config():
    assert parse("version: v1") == {}


def test_each_profile_has_one_spelling():
    text = with_devices("{3c.3g.20gb: 1, 3G.20GB: '1', 1c.3g.20gb: 2, 1g.24gb-me: 1, 1g.24gb+me.all: 1, 1g.0gb: 1}")
    expected = (("1c.3g.20gb", 2), ("1g.0gb", 1), ("1g.24gb+me.all", 1), ("1g.24gb-me", 1), ("3g.20gb", 2))
    assert parse(text)["a"][0].layout.devices == expected


def test_empty_values_mean_what_they_do_to_mig_parted():
    """No index is no GPU, while no filter is every model."""
    text = with_entry("devices: [], device-filter: [], mig-enabled: n, mig-devices: {}")
    assert parse(text) == {"a": (ConfigEntry(layout=Layout(False), indexes=()),)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "f is empty; write the configs"),
        ("mig-configs: {}", "f has no version; add `version: v1`"),
        ("version: v2", "version is 'v2'; allowed: v1"),
        ("version: v1\nmig-config: {}", "unknown key 'mig-config'; did you mean mig-configs"),
        ("version: v1\nmig-configs:", "mig-configs must be a mapping of names"),
        ("apiVersion: v1\nkind: ConfigMap\ndata: {}", "is a ConfigMap; give the file that it holds"),
        ("version: v1\nmig-configs: {a: []}", "f: a must be a list of at least one entry"),
        ("version: v1\nmig-configs: {a: {devices: all}}", "start each with `- devices:`"),
        (FILE.replace("bare", "'mixed '"), "is there twice"),
        (FILE + "      colour: red", r"f: bare\[0\]: unknown key 'colour'"),
        (with_entry("mig-enabled: false"), r"f: a\[0\]: devices is missing; allowed: all, or a list"),
        (with_entry("devices: 0, mig-enabled: false"), "devices is '0'"),
        (with_entry("devices: [-1], mig-enabled: false"), "devices has '-1'"),
        (with_entry("devices: all"), "mig-enabled is missing; allowed: true or false"),
        (with_entry("devices: all, mig-enabled: maybe"), "mig-enabled is 'maybe'"),
        (with_entry("devices: all, mig-enabled: true"), "mig-devices is missing; .* or {} for no instance"),
        (with_entry("devices: all, mig-enabled: false, mig-devices: {1g.5gb: 1}"), "but mig-enabled is false"),
        (with_devices("[1g.5gb]"), "write a count for each profile"),
        (with_devices("{1g5gb: 1}"), "'1g5gb' is not a profile; write it as"),
        (with_devices("{1g.5gb: 1.5}"), "the count of 1g.5gb is '1.5'"),
        (with_devices("{1g.5gb: -1}"), "the count of 1g.5gb is '-1'"),
        (with_devices("{1g.5gb: 0}"), "every count is 0"),
    ],
)
def test_a_mistake_refuses_the_file_and_names_its_place(text, message):
    with pytest.raises(BadInputError, match=message):
        parse(text)


@pytest.mark.parametrize("text", ["A100", "0x20B0", "20B010DE", "0x10DE20B0", "0x20B010DE:", "0x120B010DE", "1:2:3"])
def test_a_filter_that_could_match_no_gpu_is_refused(text):
    with pytest.raises(BadInputError, match=r"device-filter has .* such as \"0x20B010DE\""):
        parse(with_entry(f"devices: all, mig-enabled: false, device-filter: '{text}'"))
