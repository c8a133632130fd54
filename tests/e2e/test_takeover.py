"""A new plugin and agent start beside old ones and take over, on a real kubelet. test_kind.py rolls the DaemonSet."""

import json
import sys

import pytest

from tests.e2e.cluster import wait_for
from tests.e2e.holds import GPUS, RULES
from tests.release.trees import CHECKOUT, extract_release, has_release

SERVE = "serve", "--simulate", "a100", "--device-list-strategy", "cdi-cri"
DROPPED = "the kubelet is not watching"


def new_plugin(node):
    plugin = node.start(*SERVE)
    wait_for("the new plugin to register", lambda: "the kubelet now calls this one" in plugin.log)
    return plugin


def wait_registered_again(plugin):
    wait_for("another registration", lambda: plugin.log.count(" is registered on ") > 1)


@pytest.mark.parametrize(("tree", "signal"), [("today", "KILL"), ("release", "TERM")])
def test_upgrade_has_no_gap_and_a_borrow_does_not_notice(node, tmp_path, tree, signal):
    if tree == "release" and not has_release():
        pytest.skip("the release is not in this checkout's history")
    root = extract_release(tmp_path).root if tree == "release" else CHECKOUT

    def start_old(*arguments):
        return node.spawn(sys.executable, "-c", _FROM_TREE, root, *arguments)

    def bound():
        shown = node.gpuplug("status", "-o", "json", check=False).stdout or "{}"
        return [one["state"] for one in json.loads(shown).get("assignments", ())] == ["bound"]

    agent = "agent", "--simulate", "a100", "--labels", "none", "--kubeconfig", node.audited_kubeconfig(RULES)
    old = [start_old(*SERVE), start_old(*agent)]
    node.wait_allocatable(GPUS)
    wait_for("the old agent", lambda: "GPU-" in node.gpuplug("status", "-o", "json", check=False).stdout)
    borrow = start_old("borrow", "--gpu", "0", "--", "sleep", "600")
    wait_for("the borrow", lambda: "borrowed" in borrow.log)

    plugin, new_agent = new_plugin(node), node.start(*agent, "--stand-by")
    wait_for("the new agent to stand by", lambda: "standing by" in new_agent.log)
    for process in old:
        process.stop(signal)

    assert bound()  # at the first try, since a command waits for the agent that takes over
    wait_registered_again(plugin)
    node.run_pod("newcomer", GPUS - 1)
    assert DROPPED not in plugin.log
    assert borrow.running and len(borrow.log.splitlines()) == 1
    borrow.stop()
    node.wait_allocatable(GPUS)

    plugin.kill()  # The kubelet has to notice the end of the one that is left.
    node.wait_allocatable(0)


def test_the_old_plugin_serves_again_when_an_upgrade_is_given_up(node):
    old = node.start(*SERVE)
    node.wait_allocatable(GPUS)
    new_plugin(node).kill()

    wait_registered_again(old)
    node.run_pod("newcomer", GPUS)


_FROM_TREE = "import sys; sys.path.insert(0, sys.argv.pop(1)); from deviceplugin.cli import main; main()"
