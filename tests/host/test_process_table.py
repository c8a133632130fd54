"""What is read of the host's processes, and what is not read again."""

from deviceplugin.agent.privileged.all_processes import AllProcesses
from deviceplugin.host import marks, process_table
from deviceplugin.model.evidence import ProcessQuery, Unknown
from deviceplugin.simulation.proc import SimulatedProc

BIND = "0123456789abcd"


def test_an_old_process_is_read_again_only_for_the_last_look(tmp_path, monkeypatch):
    """Which is what keeps a waiting release cheap among many processes, and still finds a late `exec`."""
    monkeypatch.setattr(process_table, "_YOUNG_SECONDS", 0)
    pid, table = SimulatedProc(tmp_path).spawn("bash"), AllProcesses(str(tmp_path))
    assert table.read(ProcessQuery(), {}) == ()
    (tmp_path / f"{pid}/environ").write_text(f"GPUPLUG_BIND_ID={BIND}\0")
    assert table.read(ProcessQuery(), {}) == ()
    assert [process.pid for process in table.read(ProcessQuery(afresh=True), {})] == [pid]
    (tmp_path / f"{pid}/environ").write_text("")
    assert [process.pid for process in table.read(ProcessQuery(afresh=True), {})] == [pid]


def test_marks_that_are_denied_are_unknown_only_where_they_count(tmp_path, monkeypatch):
    def denied(path):
        raise PermissionError(13, "Permission denied", path)

    monkeypatch.setattr(marks, "read", denied)
    SimulatedProc(tmp_path).spawn("cuda", "/kubepods/pod12345678-ab/0123")
    table = AllProcesses(str(tmp_path))
    assert isinstance(table.read(ProcessQuery(pods=True), {}), Unknown)
    assert [p.pod_uid for p in table.read(ProcessQuery(pods=True, without_marks=True), {})] == ["12345678-ab"]


def test_the_pod_that_the_whole_node_runs_in_is_none_of_its_pods(tmp_path):
    """As for kind in a CI pod, where the cgroup paths are the machine's."""
    proc, node = SimulatedProc(tmp_path), "/kubepods/pod11111111-ci/docker/0123"
    (tmp_path / str(proc.spawn("systemd", f"{node}/init.scope"))).rename(tmp_path / "1")
    proc.spawn("cuda", f"{node}/kubelet/kubepods/pod22222222-ab/4567")
    assert [process.pod_uid for process in process_table.read_processes(str(tmp_path))] == ["22222222-ab"]


def test_the_newest_processes_can_be_read_afresh(tmp_path, monkeypatch):
    monkeypatch.setattr(process_table, "_YOUNG_SECONDS", 0)
    pid, table = SimulatedProc(tmp_path).spawn("sh"), AllProcesses(str(tmp_path))
    table.read(ProcessQuery(), {})
    (tmp_path / f"{pid}/environ").write_text(f"GPUPLUG_BIND_ID={BIND}\0")
    assert [process.pid for process in table.read(ProcessQuery(newest=1), {})] == [pid]
