"""An assignment is read as it was meant, or else its writer is told."""

import pytest

from deviceplugin.agent.assignments import parse_assignments, read_desired_state
from deviceplugin.errors import BadInputError
from deviceplugin.state.paths import Paths
from tests.support.agent import settings_in

WISH = '{"assignments": [{"id": "job", "devices": ["GPU-1"]}]}'


def parse(fields):
    text = f"# Zürich 🙂\nassignments:\n  - id: job\n    devices: [GPU-1, GPU-2]\n    {fields}\n"
    return parse_assignments(text.encode(), "f")[0][0]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("env: {NCCL_IB_HCA: mlx5_0,mlx5_1}", "a comma ends the value, so 'mlx5_1' is cut off"),
        ("env: {A: x, y, B: z}", "so 'y' is cut off"),
        ("env: {HOSTS: a:1,b:2}", "so 'b:2' is cut off"),
        ("env: {A: ,y}", "so 'y' is cut off"),
        ("reservation: !urgent one", "drops a word that starts with `!`"),
    ],
)
def test_a_value_that_yaml_would_cut_is_refused(fields, cause):
    with pytest.raises(BadInputError, match=r"^f:5: .*put the whole value in quotes") as caught:
        parse(fields)
    assert cause in str(caught.value)


def test_a_cut_list_of_devices_is_refused_with_its_cause():
    with pytest.raises(BadInputError, match=r"unknown key 'GPU-2'.*a comma inside"):
        parse_assignments(b"assignments: [{id: job, devices: GPU-1,GPU-2}]", "f")


@pytest.mark.parametrize(
    ("fields", "env"),
    [
        ('env: {A: "x,y", EMPTY: }', {"A": "x,y", "EMPTY": ""}),
        ("env: {EMPTY: ,A: x,}", {"A": "x", "EMPTY": ""}),
        ("env:\n      A: x,y", {"A": "x,y"}),
        ("env: {A: !!str 1, B: ~}", {"A": "1", "B": ""}),
    ],
)
def test_whole_values_are_read(fields, env):
    assert parse(fields).env == env


@pytest.mark.parametrize(
    ("name", "is_reported"),
    [
        *((f"assignments.d/{name}", True) for name in ("x.json", "x.YAML", "x.yaml.txt", "x.yaml ", "x")),
        *((f"assignments.d/{name}", False) for name in ("x.yaml~", "x.yaml.bak", ".x.json", "README", "README.md")),
        *((name, True) for name in ("assignments.yml", "assignments.json")),
        *((name, False) for name in ("config.yaml", "assignments.yaml.bak")),
    ],
)
def test_a_file_that_was_meant_to_be_read_is_reported(tmp_path, name, is_reported):
    paths = Paths(settings_in(tmp_path))
    paths.holds.mkdir(parents=True)
    (path := paths.assignments.parent / name).write_text(WISH)
    wanted = read_desired_state(paths)
    assert not wanted.assignments
    assert [reason.startswith(f"{path} is not read; ") for reason in wanted.unreadable.values()] == [True] * is_reported


@pytest.mark.parametrize("name", ["lost+found", "old"])
def test_a_subfolder_raises_no_alarm(tmp_path, name):
    paths = Paths(settings_in(tmp_path))
    (paths.holds / name).mkdir(parents=True)
    assert not read_desired_state(paths).unreadable
