"""Reading the assignment files, and the text that may go into paths and env files."""

import os

import pytest

from deviceplugin.agent import assignments
from deviceplugin.agent.assignments import parse_assignments, read_desired_state
from deviceplugin.errors import BadInputError
from deviceplugin.host.live import LiveFile, read_live
from deviceplugin.model.assignments import MAX_TEXT_BYTES, Assignment, text_problem
from deviceplugin.model.limits import Limits
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths
from tests.support.agent import settings_in

TEXT = """\
version: v1
generation: 042
unassigned: None
assignments:
  - id: train
    reservation: rsv-17
    devices: [GPU-5f1c, GPU-9a2e/gi1/ci0]
    ifbusy: Wait
    env: {CITY: Zürich, FLAG: no, EMPTY: }
  - {id: 7, binding: kubernetes, devices: "GPU-1, GPU-2", force: true, limits: {cpus: 0-7}}
"""


def asking_for(name):
    return f"assignments: [{{id: {name}, devices: [GPU-1]}}]".encode()


@pytest.fixture
def paths(tmp_path):
    paths = Paths(settings_in(tmp_path))
    for folder in paths.hold_folders:
        folder.mkdir(parents=True)
    return paths


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_values(encoding, newline):
    """Values stay as typed, words take any letter case, and the file may come from Windows."""
    (train, pods), unassigned = parse_assignments(TEXT.replace("\n", newline).encode(encoding), "f")
    assert unassigned == "none"
    env = {"CITY": "Zürich", "FLAG": "no", "EMPTY": ""}
    origin = {"generation": "042", "source": "f", "digest": train.digest}
    assert train == Assignment(
        id="train",
        devices=("GPU-5f1c", "GPU-9a2e/gi1/ci0"),
        binding="hold",
        reservation="rsv-17",
        if_busy="wait",
        env=env,
        **origin,
    )
    assert pods == Assignment(
        id="7", devices=("GPU-1", "GPU-2"), binding="kubernetes", force=True, limits=Limits(cpus="0-7"), **origin
    )


def test_any_change_is_a_generation():
    """Even a new comment gives the file's assignments another try."""
    assert parse_assignments(asking_for("a"), "f") != parse_assignments(asking_for("a") + b" # again", "f")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing", "is empty"),
        ("version: v1\nassignments:", "write `assignments: []`"),
        ("version: v2\nassignments: []", "allowed: v1"),
        ("unassigned: hold\nassignments: []", "allowed: kubernetes, dra, none"),
        ("assignments: [{devices: []}]", "assignments[0] has no id"),
        ("assignments: [{id: a}, {id: a}]", "used twice"),
        ("assignments: [{id: a, device: []}]", "did you mean devices?"),
        ("assignments: [{id: a, ifBusy: kill}]", "allowed: evict, wait, refuse"),
        ("assignments: [{id: a, ifBusy: wait, IfBusy: evict}]", "set twice"),
        ("assignments: [{id: a, env: [A=1]}]", "env must be a mapping"),
        ("assignments: [{id: a, force: maybe}]", "force is 'maybe'"),
        pytest.param(f"assignments: [{{id: a, devices: [{'x,' * 257}]}}]", "up to 256", id="devices"),
        pytest.param(f"assignments: [{'{},' * 1001}]", "more than 1000", id="assignments"),
    ],
)
def test_mistakes(text, cause):
    """A file that is not wholly understood is rejected with its cause."""
    with pytest.raises(BadInputError) as caught:
        parse_assignments(text.encode(), "f")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        *(({"id": text}, "must be 1 to 63") for text in ("../x", "a/b", ".a", "a\n", "a" * 64)),
        ({"id": "tegra"}, "a device's CDI name"),
        ({"env": {"A=B": ""}}, "no variable name"),
        ({"env": {"A" * 256: ""}}, "more than 255"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "set by gpuplug"),
        *(({"env": {"A": text}}, "leave its line") for text in ("a\nB=1", "a\r", "a\0", "a\u2028", "a\\", '"a')),
        ({"reservation": "a\nB=1"}, "leave its line"),
        ({"env": {"A": "é" * (MAX_TEXT_BYTES // 2)}}, "32 KiB"),
    ],
)
def test_text_that_could_escape(fields, cause):
    """An id or a value that could leave its path or its line is refused."""
    assert cause in text_problem(Assignment(**{"id": "a", "devices": ()} | fields))


def test_order_and_bad_neighbours(paths):
    """The main file comes first, then drop-ins by age, then live borrows, and a bad file silences only itself."""
    paths.assignments.write_bytes(asking_for("main"))
    names = {"z.yaml": "old", "a.yml": "new", "twin.yaml": "main", ".x.yaml": "hidden", "x.yaml~": "backup"}
    for age, (name, allocation_id) in enumerate(names.items()):
        (paths.holds / name).write_bytes(asking_for(allocation_id))
        os.utime(paths.holds / name, (age, age))
    os.mkfifo(paths.holds / "pipe.yaml")
    (paths.holds / "link.yaml").symlink_to("nowhere")
    live = LiveFile(paths.borrows / "live.yaml")
    live.write(asking_for("live"))
    (paths.borrows / "dead.yaml").write_bytes(asking_for("dead"))
    desired = read_desired_state(paths)
    live.remove()
    assert [assignment.id for assignment in desired.assignments] == ["main", "old", "new", "live"]
    assert set(desired.unreadable) == {str(paths.holds / name) for name in ("twin.yaml", "pipe.yaml", "link.yaml")}
    assert not desired.missing


def test_release_during_a_reconcile(paths, monkeypatch):
    """A drop-in that is removed between listing and reading raises no alarm."""
    monkeypatch.setattr(assignments, "drop_ins", lambda folder: [folder / "gone.yaml"])
    assert read_desired_state(paths).unreadable == {}


def test_link_to_a_missing_folder(paths):
    """A drop-in folder that links to nowhere is missing, not empty, so its holds stay."""
    paths.holds.rmdir()
    paths.holds.symlink_to("not-mounted")
    assert str(paths.holds) in read_desired_state(paths).missing


def test_live_file_replaced_by_a_copy(tmp_path):
    """A live file that lost its lock to an equal copy is live again after the next write."""
    live = LiveFile(tmp_path / "status.json")
    live.write(b"same")
    (tmp_path / "copy").write_bytes(b"same")
    (tmp_path / "copy").chmod(0o644)
    (tmp_path / "copy").replace(live.path)
    assert read_live(live.path) is None
    live.write(b"same")
    assert read_live(live.path) == b"same"
    live.remove()


def test_a_file_name_that_is_no_text_is_reported(tmp_path):
    paths = Paths(settings_in(tmp_path))
    paths.holds.mkdir(parents=True)
    (paths.holds / "a\udcff.yaml").write_text("assignments: [{id: a, devices: [GPU-a]}]")
    desired = read_desired_state(paths)
    assert not desired.assignments
    assert b"is not UTF-8; rename the file" in stored.encode(desired.unreadable)
