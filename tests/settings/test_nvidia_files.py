"""Doubtful input that NVIDIA's plugin v0.20.0 serves. The resources expected here are those that its code gives."""

from collections import Counter

import pytest

from deviceplugin.agent.assignments import parse_assignments
from deviceplugin.cli.serve import serve
from deviceplugin.errors import BadInputError
from deviceplugin.model.inventory import Gpu, Inventory
from deviceplugin.settings.resolve import resolve
from deviceplugin.settings.table import DEFAULTS
from deviceplugin.sharing.shapes import wanted_shapes

THREE_GPUS = Inventory(platform="nvml", gpus=tuple(Gpu(id=f"GPU-{n}", index=str(n)) for n in range(3)))


def shared(*entries, options="", mode="timeSlicing"):
    listed = ", ".join(f"{{name: gpu, {entry}}}" for entry in entries)
    return f"sharing: {{{mode}: {{resources: [{listed}], {options}}}}}\n"


TWO, FIVE = shared("replicas: 2"), shared("replicas: 5")


@pytest.fixture
def read(tmp_path):
    def run(text, **environ):
        (tmp_path / "c.yaml").write_text(text)
        return resolve(["driver", "cdi", "plugin", "agent"], {"config_file": [str(tmp_path / "c.yaml")]}, environ)

    return run


def capacity(settings):
    shapes, _ = wanted_shapes(THREE_GPUS, settings)
    return Counter(share.resource.removeprefix("nvidia.com/") for (share,) in shapes.values() for _ in share.ids)


def warnings(resolved):
    return "\n".join([*resolved.file.mistakes, *resolved.file.notes])


@pytest.mark.parametrize(
    ("text", "expected", "warning"),
    [
        (
            shared("replicas: 3, devices: [0]", "replicas: 7, devices: [2]"),
            {"gpu": 21},
            "largest number of replicas, 7",
        ),
        (shared("replicas: 7", "replicas: 3", options="renameByDefault: y"), {"gpu.shared": 21}, "has 2 entries"),
        (shared("replicas: 2", "replicas: 4, rename: big", mode="mps"), {"gpu": 12}, "has 2 entries"),
        (FIVE + TWO, {"gpu": 6}, "c.yaml:2: the key 'sharing' appears twice"),
        (FIVE + "sharing:\n", {"gpu": 3}, "only the last counts"),
        (shared("replicas: 5, replicas: 2"), {"gpu": 6}, "the key 'replicas' appears twice"),
        (shared("replicas: 5, <<: {replicas: 2}"), {"gpu": 6}, "the merged value counts"),
        (TWO + FIVE.replace("sharing", "Sharing"), {"gpu": 6}, "resources is set twice"),
        (f"{TWO}---\n{FIVE}", {"gpu": 6}, "c.yaml:2: a second document"),
        (f"{TWO}---\n{{{{ not: [YAML", {"gpu": 6}, "only the first document counts"),
        (f"---\n---\n{FIVE}", {"gpu": 3}, "only the first document counts"),
        (f"  version: v1\n{FIVE}", {"gpu": 3}, "indented less than the first"),
        (shared("replicas: 010"), {"gpu": 24}, "is 8, because a number that starts with 0 is octal"),
        (shared("replicas: 2, devices: []"), {"gpu": 6}, "resources[0].devices"),
        (TWO + "resources: {gpus: [{pattern: '', name: a}]}", {"gpu": 6}, "gpus[0].pattern"),
        ("sharing.timeSlicing: {resources: [{name: gpu, replicas: 2}]}", {"gpu": 3}, "with no dot"),
        (FIVE.replace("sharing: ", "sharing:\n\N{NO-BREAK SPACE}x: "), {"gpu": 3}, "no-break spaces"),
        (TWO + "flags: {plugin: {nvidiaCTKPath: nvidia-ctk}}", {"gpu": 6}, "is 'nvidia-ctk', and is ignored"),
        (TWO + "flags: {plugin: {deviceListStrategy: []}}", {"gpu": 6}, "no pod would get a GPU"),
    ],
)
def test_doubtful_file(read, text, expected, warning):
    """It gives NVIDIA's resources, with a warning that names the doubt."""
    resolved = read(text)
    assert capacity(resolved.settings) == expected
    assert warning in warnings(resolved)


@pytest.mark.parametrize(
    "text",
    [
        *(shared(f"replicas: {four}") for four in ("4.0", "4.", "+4", "0x4", "04", "0o4", "0b100", "0_4", "40e-1")),
        shared("replicas: 4, Replicas: 9"),
        shared("<<: {replicas: 9}, replicas: 4", options="renameByDefault: N"),
        "# a comment\n---\n" + shared("replicas: 4") + "---\n# another\n",
        shared("replicas: 4") + "flags: {mpsRoot: '', gfd: {outputFile: ''}}\nimex: {channelIDs: [0.0]}",
    ],
)
def test_other_spellings(read, text):
    """What has only one meaning gets no warning."""
    resolved = read(text)
    assert (capacity(resolved.settings), warnings(resolved)) == ({"gpu": 12}, "")


@pytest.mark.parametrize("replicas", ["4.5", "1.0", "1e999", ".nan", "0x", "_4", "\N{ARABIC-INDIC DIGIT FOUR}", "[4]"])
def test_no_number_of_replicas(read, replicas):
    with pytest.raises(BadInputError, match="allowed: a whole number"):
        read(shared(f"replicas: {replicas}"))


def test_letter_case_in_a_sharing_block(read):
    """The first release promised any letter case, so that stays, and the warning tells of the difference."""
    resolved = read(shared("replicas: 2", options="renamebydefault: true"))
    assert capacity(resolved.settings) == {"gpu.shared": 6}
    assert "NVIDIA's plugin would ignore that spelling" in warnings(resolved)
    both = read(shared("replicas: 2", options="renameByDefault: false, renamebydefault: true"))
    assert capacity(both.settings) == {"gpu": 6}


def test_empty_values(read):
    """An empty variable still overrules the file, and a setting that may be empty stays so."""
    settings = read("flags: {mpsRoot: /mps, gfd: {machineTypeFile: ''}}", MPS_ROOT="").settings
    assert (settings.mps_root, settings.machine_type_file) == (DEFAULTS["mps_root"], "")


def test_flags_with_one_dash():
    arguments = ["-fail-on-init-error=false", "-mig-strategy", "mixed", "-gds-enabled", "--config-file=-mps-root"]
    given = {name: value for name, value in serve.make_context("serve", arguments).params.items() if value}
    assert given == {
        "fail_on_init_error": ("false",),
        "mig_strategy": ("mixed",),
        "gds_enabled": ("true",),
        "config_file": ("-mps-root",),
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [("assignments: []\nassignments: []", "appears twice"), ("assignments: []\n---\nassignments: []", "2 documents")],
)
def test_assignments_stay_strict(text, cause):
    with pytest.raises(BadInputError, match=cause):
        parse_assignments(text.encode(), "f")
