"""The agent's timers repair what no file event reports."""

import subprocess
import sys

import pytest

from deviceplugin.simulation.kubelet import wait_for

# The real agent, deaf to file events, with one of its timers shortened.
DEAF_AGENT = """
import sys
from deviceplugin.agent import run
from deviceplugin.cli import main
from deviceplugin.daemon.folder_watch import FolderWatch
FolderWatch.follow = lambda *_: None
assert hasattr(run, sys.argv[1])
setattr(run, sys.argv[1], 0.2)
main(["agent", "--no-kubernetes", "--scan-interval", "600"])
"""


@pytest.mark.parametrize("timer", ["_RETRY_SECONDS", "_RESYNC_SECONDS"])
def test_timers_repair(make_node, timer):
    """A failed write is tried again by the retry timer, and a deleted spec comes back by the resync timer."""
    node = make_node("t4")
    assignments, spec = node.folder / "etc/gpuplug/assignments.yaml", node.folder / "etc/cdi/gpuplug-a.json"
    assignments.parent.mkdir(parents=True)
    assignments.write_text(f"assignments: [{{id: a, devices: [{node.host.state.read().gpus[0].uuid}]}}]")
    if timer == "_RETRY_SECONDS":
        spec.mkdir(parents=True)
    with subprocess.Popen([sys.executable, "-c", DEAF_AGENT, timer], env=node.env, stderr=subprocess.DEVNULL) as agent:
        try:
            if timer == "_RETRY_SECONDS":
                wait_for(lambda: any("cannot write the files" in text for text in node.status().problems))
                spec.rmdir()
            else:
                wait_for(lambda: [a for a in node.status().assignments if a.state == "bound"])
                spec.unlink()
            wait_for(spec.is_file, "the spec")
        finally:
            agent.kill()
