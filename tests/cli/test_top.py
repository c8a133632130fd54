"""`top`: its table, its JSON, and its ways to this node and to others."""

import contextlib
import fcntl
import json
import os
import queue
import select
import signal
import socketserver
import struct
import sys
import tempfile
import termios
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from rich.cells import cell_len

from deviceplugin.agent.status_file import StatusFile
from deviceplugin.cli import main, top_screen
from deviceplugin.cli.top_layout import Canvas, screen, whole_table
from deviceplugin.cli.top_local import ThisNode
from deviceplugin.cli.top_nodes import OtherNodes
from deviceplugin.errors import GpuplugError
from deviceplugin.kube import agent_stats, gpu_nodes
from deviceplugin.model.fleet import NodeView
from deviceplugin.model.gpu_node import AgentInfo, node_status
from deviceplugin.model.stats import Figures, GpuStats, HolderStats, InstanceStats, NodeStats, ProcessStats
from deviceplugin.model.status import AssignmentStatus, Status
from deviceplugin.model.top import MAX_ANSWER_BYTES, Failure, Top, for_display
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.apiserver import SimulatedApi
from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.host import SimulatedHost

GIB = 1 << 30
PODS = "/api/v1/namespaces/system/pods"
HOSTILE = "\x1b]0;x\x07\x9b2J\r\n\u202e[red]a[/]:smile:漢字" * 3
REQUEST = {"binding": "hold", "generation": "1", "source": "a", "atoms": (), "state": "bound"}
STATUS = Status(version=1, assignments=(AssignmentStatus(id="debug", requested_by="ops@example.com", **REQUEST),))


def pod(name, **fields):
    return HolderStats(kind="pod", namespace="ml", name=name, **fields)


def gpu(index, *holders, **fields):
    known = {"name": "NVIDIA L4", "other_processes": ()}
    return GpuStats(id=f"GPU-{index}", index=str(index), holders=holders, **known | fields)


def node(*gpus, **fields):
    return NodeStats(version=1, time=1, gpus=gpus, **{"node": "a", "tracks_idle": True} | fields)


def in_use():
    """The pod `train` works on GPU 0, and has left GPU 1 idle."""
    figures = Figures(
        utilization=50,
        memory_used_bytes=8 * GIB,
        memory_total_bytes=24 * GIB,
        temperature_celsius=61,
        power_watts=70,
        power_limit_watts=72,
        sm_clock_mhz=2040,
        throttled_by=("power-cap",),
    )
    work = {"utilization": 50, "memory_bytes": 8 * GIB}
    return node(
        gpu(
            0,
            pod("train", idle_seconds=0, processes=(ProcessStats(pid=7, command="python", **work),), **work),
            figures=figures,
        ),
        gpu(1, pod("train", idle_seconds=3700, utilization=0, memory_bytes=0)),
        gpu(2, HolderStats(kind="hold", name="debug", idle_seconds=90_000)),
    )


def hostile():
    process = ProcessStats(pid=1, command=HOSTILE, pod=HOSTILE)
    holder = pod(HOSTILE, claims=(HOSTILE,), processes=(process,), idle_seconds=9)
    figures = Figures(throttled_by=(HOSTILE,), rail_watts={HOSTILE: 1})
    fields = {"name": HOSTILE, "error": HOSTILE, "figures": figures, "other_processes": (process,)}
    card = gpu(HOSTILE, holder, instances=(InstanceStats(id=1, profile=HOSTILE),), **fields)
    return node(card, driver_version=HOSTILE, problem=HOSTILE)


def texts(lines):
    return ["".join(part.text for part in line) for line in lines]


def drawn(stats, width=80, **canvas):
    return texts(whole_table(Top(nodes=(for_display(stats, STATUS),)), Canvas(width=width, **canvas)))


# The table


def test_each_holder_is_under_its_gpu_and_what_is_unknown_has_no_bar_and_no_zero():
    assert [line.split() for line in drawn(in_use(), encoding="ascii")] == [
        ["GPU", "USE", "MEMORY", "TEMP", "POWER", "IDLE"],
        ["node", "a"],
        ["0", "L4", "####....", "50%", "###.....", "8.0/24Gi", "61C", "70W"],
        ["throttled:", "power-cap"],
        ["pod", "ml/train", "50%", "8.0Gi", "-"],
        ["7", "python", "50%", "8.0Gi"],
        ["1", "L4", "?", "?", "?", "?"],
        ["pod", "ml/train", "0%", "0Mi", "1h1m"],
        ["2", "L4", "?", "?", "?", "?"],
        ["hold", "debug", "by", "ops@example.com", "?", "?", "1d1h"],
    ]


def test_a_holder_of_an_instance_is_under_it_and_a_jetson_has_its_rails():
    instances = tuple(InstanceStats(id=n, profile="1g.5gb", figures=Figures(engine_active=n / 10)) for n in (1, 2))
    split = gpu(0, pod("small", instance=1), pod("lost", instance=9), instances=instances)
    lines = drawn(node(split, gpu(1, figures=Figures(rail_watts={"VDD_IN": 5.25}), other_processes=None)))
    assert [line.split()[1] for line in lines[3:7]] == ["ml/lost", "1g.5gb", "ml/small", "1g.5gb"]
    assert "20%" in lines[6]
    assert lines[-2:] == ["  rails: VDD_IN 5.2W", "the processes of GPU 1 are unknown"]


def test_a_wide_terminal_gets_more_and_a_narrow_one_keeps_the_figures():
    assert drawn(in_use(), 140)[2].split()[-2:] == ["72W", "2040MHz"]
    assert drawn(in_use(), 140)[2].count("█") > drawn(in_use())[2].count("█") > 0
    assert drawn(in_use(), 44)[2].split() == ["0", "L4", "50%", "8.0/24Gi"]


def test_a_long_name_keeps_its_end_in_a_terminal_and_is_whole_in_a_pipe():
    name = "a-very-long-name-" * 5 + "x2x9z"
    assert "x2x9z" in drawn(node(gpu(0, pod(name))))[3] and name not in drawn(node(gpu(0, pod(name))))[3]
    *others, own = drawn(node(gpu(0, pod(name))), is_pipe=True)
    assert name in own and max(map(len, others)) <= 80


def test_a_claim_that_does_not_fit_beside_its_pod_gets_its_own_line_in_a_pipe():
    claim = "own-gpu-1-with-a-long-name-gpu-njvpf"
    *_, plain, claimed, below = drawn(node(gpu(0, pod("a"), pod("own-gpu-1", claims=(claim,)))), is_pipe=True)
    assert len(claimed) == len(plain) <= 80 and below == f"    claim {claim}"


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_hostile_names_stay_text_and_the_screen_keeps_its_size(encoding):
    top = Top(nodes=(in_use(), hostile()), failures=(Failure(node=HOSTILE, message=HOSTILE),))
    for width, height in ((1, 1), (9, 3), (33, 40), (80, 24), (81, 24), (200, 50)):
        lines = texts(screen(top, "", Canvas(width=width, encoding=encoding), height))
        assert 0 < len(lines) <= height
        assert all(line.isprintable() and cell_len(line) <= width and line.encode(encoding) for line in lines)
    assert r"\x1b]0;x\x07\x9b2J\r\n\u202e[red]a[/]:smile:" in "".join(lines)


def test_wide_characters_leave_the_columns_in_line():
    for width in (80, 81):
        lines = drawn(node(gpu(0, pod("漢" * 40), pod("é" * 70), pod("a"))), width)
        assert len({cell_len(line) for line in lines[3:]}) == 1


def test_a_short_screen_gives_up_processes_then_holders_and_says_so():
    def shown(height):
        return "\n".join(texts(screen(Top(nodes=(in_use(),)), "", Canvas(width=80), height)))

    assert "python" in shown(11) and shown(11).endswith("q quits")
    assert "python" not in shown(10) and "debug" in shown(10) and "no room for processes" in shown(10)
    assert "debug" not in shown(9) and "2 L4" in shown(9) and "no room for pods, holds" in shown(9)
    assert "no room for 2 more lines" in shown(5)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -300, 10**400], ids=["nan", "inf", "negative", "huge"])
def test_an_impossible_figure_is_unknown(value):
    names = ("utilization", "engine_active", "memory_used_bytes", "temperature_celsius", "power_watts", "sm_clock_mhz")
    figures = Figures(rail_watts={"VDD_IN": value}, memory_total_bytes=value, **dict.fromkeys(names, value))
    holder = pod("p", idle_seconds=value, utilization=value, processes=(ProcessStats(pid=1, memory_bytes=value),))
    shown = for_display(node(gpu(0, holder, figures=figures)), None)
    assert shown == node(gpu(0, pod("p", processes=(ProcessStats(pid=1),))))


# Other nodes


def run(*words, code=0):
    result = CliRunner().invoke(main, ["top", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


class Cluster(SimulatedApi):
    def reset(self):
        self.served, self.gpu_nodes = {}, {}

    def report(self, name, answer, port=9411, pod=None, runs_on=None):
        status = node_status(STATUS, AgentInfo(pod=f"system/{name}" if pod is None else pod))
        self.gpu_nodes[name] = {"metadata": {"name": name}, "status": msgspec.to_builtins(status)}
        ports = {"plugin-metrics": 9410, "agent-metrics": port}
        containers = [{"ports": [{"name": name, "containerPort": number}]} for name, number in ports.items()]
        running = {"phase": "Running", "containerStatuses": [{"name": "agent", "state": {"running": {}}}]}
        spec = {"nodeName": runs_on or name, "containers": containers}
        ready = {"conditions": [{"type": "Ready", "status": "True"}]}
        self.served |= {
            f"/{gpu_nodes.PATH}": (200, {"metadata": {}, "items": list(self.gpu_nodes.values())}),
            f"/{gpu_nodes.PATH}/{name}": (200, self.gpu_nodes[name]),
            f"/api/v1/nodes/{name}": (200, {"metadata": {}, "status": ready}),
            f"{PODS}/{name}": (200, {"metadata": {}, "spec": spec, "status": running}),
            f"{PODS}/{name}:{port}/proxy/stats": answer
            if isinstance(answer, tuple)
            else (200, msgspec.to_builtins(answer)),
        }

    def answer(self, _method, target, _body):
        return self.served.get(target.partition("?")[0], (404, {"message": "not found", "details": {"name": "it"}}))

    def top(self, *words, code=0):
        return run(*words, "--kubeconfig", self.kubeconfig, code=code)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    started = Cluster(tmp_path_factory.mktemp("top") / "kubeconfig", dict, None)
    started.start()
    yield started
    started.stop()


@pytest.fixture
def cluster(server):
    server.reset()
    server.report("a", in_use())
    return server


def test_one_node_and_many_have_the_same_json_and_a_node_cannot_pose_as_another(cluster):
    cluster.report("b", hostile(), port=1234)
    one, printed = json.loads(cluster.top("--node", "a", "-o", "json").stdout), cluster.top("-A", "-o", "json").stdout
    many = json.loads(printed)
    assert one == {"version": 1, "nodes": many["nodes"][:1], "failures": [], "warnings": []}
    assert one["nodes"][0]["gpus"][2]["holders"][0]["requestedBy"] == "ops@example.com"
    assert [found["node"] for found in many["nodes"]] == ["a", "b"]
    assert printed.isascii() and many["nodes"][1]["problem"] == HOSTILE


def test_a_pipe_gets_plain_text_once(cluster, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    lines = cluster.top("--node", "a").stdout.splitlines()
    assert len(lines) == 10 and all(line.isascii() and line.isprintable() and len(line) <= 80 for line in lines)


def test_idle_for_lists_the_longest_first_and_a_pod_only_where_it_is_idle(cluster):
    assert [line.split() for line in cluster.top("-A", "--idle-for", "1h").stdout.splitlines()] == [
        ["IDLE", "NODE", "GPU", "MEMORY", "HOLDER"],
        ["1d1h", "a", "2", "?", "hold", "debug", "by", "ops@example.com"],
        ["1h1m", "a", "1", "0Mi", "pod", "ml/train"],
    ]
    found = json.loads(cluster.top("-A", "--idle-for", "2h", "-o", "json").stdout)
    assert [one["index"] for one in found["nodes"][0]["gpus"]] == ["2"]
    assert "not listed: 1 idle for up to 1h1m" in found["warnings"][0]
    cluster.report("a", hostile())
    assert cluster.top("-A", "--idle-for", "1s").stdout.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("answer", "doubt", "code"),
    [
        (node(gpu(0, pod("p")), tracks_idle=False), "b: idle time is not tracked", 1),
        ((503, {"message": "the agent is starting"}), "the agent is starting", 1),
        (node(gpu(0, pod("p"))), "b GPU 0: the idle time of a pod or hold is unknown", 0),
        (node(gpu(0, pods_unknown=True)), "b GPU 0: the pods are unknown", 0),
        (node(problem="the driver hangs"), "b: the driver hangs", 0),
    ],
)
def test_an_empty_list_says_what_it_may_lack(cluster, answer, doubt, code):
    cluster.report("b", answer)
    output = cluster.top("-A", "--idle-for", "9d", code=code).output
    assert "no pod or hold is known" in output and doubt in output


@pytest.mark.parametrize(
    ("answer", "where", "cause"),
    [
        ((403, {"message": "no"}), {}, "kubectl -n system create rolebinding gpuplug-top-user --role gpuplug-top"),
        (
            (403, {"message": 'RBAC: role.rbac.authorization.k8s.io "gpuplug-top" not found'}),
            {},
            "kubectl -n system create role gpuplug-top --verb get --resource pods/proxy",
        ),
        ((404, {}), {}, "of an earlier release"),
        ((404, {"message": "gone", "details": {"name": "b"}}), {}, "pod no longer exists"),
        ((503, {"message": "error trying to reach service: dial: no route"}), {}, "9411 of the agent's pod (no route)"),
        ((500, {"message": HOSTILE}), {}, r"\x1b]0;x"),
        ((200, {"version": 2}), {}, "use the same release"),
        ((200, {"version": 1, "node": "b", "time": float("nan")}), {}, "cannot be read"),
        ((200, {"padding": "x" * MAX_ANSWER_BYTES}), {}, "the answer is longer than"),
        (node(), {"pod": ""}, "runs outside a pod"),
        (node(), {"runs_on": "a"}, "a pod of another node"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_failure_names_its_cause_and_costs_only_that_nodes_rows(cluster, answer, where, cause):
    cluster.report("b", answer, **where)
    result = cluster.top("-A", code=1)
    assert "ml/train" in result.stdout and "node b" not in result.stdout
    assert result.stderr.startswith("gpuplug: b: ") and cause in result.stderr and result.stderr[:-1].isprintable()


def test_a_pod_that_never_answers_is_given_up(cluster, monkeypatch):
    monkeypatch.setattr(agent_stats, "_ANSWER_SECONDS", 0.05)
    end = threading.Event()
    cluster.report("a", (200, iter(end.wait, True)))
    try:
        assert "gave no answer" in cluster.top("--node", "a", code=1).stderr
    finally:
        end.set()


def test_a_silent_node_is_asked_once_while_the_others_go_on():
    asked, end = [], threading.Event()

    def ask(view):
        asked.append(view.name)
        if view.name == "silent":
            end.wait()
        return node(node=view.name, driver_version=str(asked.count(view.name)))

    nodes = OtherNodes(lambda: [NodeView(name=name, status=STATUS) for name in ("silent", "well")], ask)
    while not (top := nodes.read(0.01)).nodes or int(top.nodes[0].driver_version) < 3:
        assert [failure.node for failure in top.failures][:1] == ["silent"]
    assert asked.count("silent") == 1
    end.set()
    assert [found.node for found in nodes.read(60).nodes] == ["silent", "well"]


@pytest.mark.parametrize(
    ("words", "cause", "code"),
    [
        ("--node b", "there is no node b", 1),
        ("--node a -A", "cannot go with", 2),
        ("-A --idle-for 60", "as in 2h or 1h30m", 2),
        ("--once", "name it with --node", 2),
    ],
)
def test_a_wrong_command_line_gets_the_cause(cluster, words, cause, code):
    assert cause in cluster.top(*words.split(), code=code).stderr


# This node


@pytest.fixture
def run_dir():
    with tempfile.TemporaryDirectory(prefix="gp-") as folder:  # short enough for a Unix socket
        yield Path(folder)


@contextlib.contextmanager
def agent_answering(run_dir, reply):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.readline().strip():
                pass
            self.wfile.write(reply)

    with socketserver.UnixStreamServer(str(run_dir / "stats.sock"), Handler) as listener:
        threading.Thread(target=listener.handle_request, daemon=True).start()
        yield
    (run_dir / "stats.sock").unlink()


def test_the_nodes_own_agent_is_followed_through_a_restart(run_dir):
    source, status = ThisNode(Settings(run_dir=str(run_dir))), StatusFile(run_dir / "status.json")
    reply = b"HTTP/1.0 200 OK\r\n\r\n" + msgspec.json.encode(in_use())
    status.write(STATUS)
    with pytest.raises(GpuplugError, match="earlier release"):
        source.read()
    with agent_answering(run_dir, reply):
        assert source.read().nodes[0].gpus[2].holders[0].requested_by == "ops@example.com"
    status.remove()
    with pytest.raises(GpuplugError, match="the agent has stopped"):
        source.read()
    with agent_answering(run_dir, reply):
        assert source.read().nodes[0].gpus


def test_without_an_agent_the_driver_is_read_and_no_idle_time_is_claimed(run_dir):
    machine = "--simulate", "t4", "--simulate-root", run_dir / "host", "--run-dir", run_dir, "--state-dir", run_dir
    shown = run(*machine).stdout
    assert "0 Tesla T4" in shown and " 0% " in shown and "no agent runs here" in shown
    assert "idle time is not tracked" in run(*machine, "--idle-for", "1s", code=1).stdout


def test_a_gpu_that_was_lost_before_it_was_ever_seen_is_named(run_dir):
    with SimulatedHost("pcie", run_dir / "host").changing() as machine:
        inject(machine, "lose", ("1",))
    options = "--simulate", "pcie", "--simulate-root", run_dir / "host", "--run-dir", run_dir, "--state-dir", run_dir
    assert "GPU 1 cannot be read: GPU is lost" in run(*options).stdout


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"", "does not answer"),
        (b"\x1b[2J\xff\n", "does not answer"),
        (b"HTTP/1.0 503 No\r\n\r\nthe agent is starting\n", "answers 503: the agent is starting"),
        (b"HTTP/1.0 200 OK\r\n\r\n" + b'{"a":' * 50_000, "cannot be read"),
    ],
    ids=["nothing", "noise", "starting", "nested"],
)
def test_a_garbled_answer_is_an_error_in_plain_text(run_dir, reply, cause):
    with agent_answering(run_dir, reply):
        message = run("--run-dir", run_dir, code=1).stderr
    assert cause in message and message[:-1].isprintable()


# The live screen


@pytest.mark.parametrize("leave", ["q", "Ctrl-C"])
def test_the_live_screen_outlasts_an_error_and_a_resize_and_restores_the_terminal(monkeypatch, leave):
    outside, inside = os.openpty()
    readings, before = queue.SimpleQueue(), termios.tcgetattr(inside)

    def read():
        if isinstance(reading := readings.get(), Exception):
            raise reading
        return reading

    def wait_shown(text):
        shown = b""
        while text.encode() not in shown:
            assert select.select([outside], [], [], 60)[0], shown
            shown += os.read(outside, 1 << 16)
        return shown

    def watch():
        try:
            assert b"\x1b[32m" not in wait_shown("q quits")
            assert not termios.tcgetattr(inside)[3] & termios.ECHO
            readings.put(GpuplugError("an outage"))
            wait_shown("trying again: an outage")
            readings.put(Top(nodes=(replace(in_use(), node="back"),)))
            wait_shown("node back")
            fcntl.ioctl(inside, termios.TIOCSWINSZ, struct.pack("4H", 30, 150, 0, 0))
            wait_shown("2040MHz")
        finally:
            os.write(outside, b"q") if leave == "q" else os.kill(os.getpid(), signal.SIGINT)
        wait_shown("\x1b[?1049l")  # the way back from the alternate screen

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    interrupts = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    with open(outside, "rb"), open(inside, "w", encoding="utf-8") as terminal, ThreadPoolExecutor() as pool:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", terminal)
            patch.setattr(sys, "stdout", terminal)
            watcher = pool.submit(watch)
            top_screen.run_live(Top(nodes=(in_use(),)), read, 0)
        signal.signal(signal.SIGINT, interrupts)
        watcher.result()
        assert termios.tcgetattr(inside) == before
