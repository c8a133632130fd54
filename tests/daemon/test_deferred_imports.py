"""Modules that the plugin seldom needs do not delay its start."""

import re
import subprocess
import sys

USES_THEM_LATER = """
import sys
from deviceplugin.daemon.process import defer_imports
defer_imports("asyncio", "grpc.aio", "subprocess")
import grpc, subprocess
assert not {"asyncio.base_events", "grpc.aio._server", "_posixsubprocess"} & sys.modules.keys()
assert subprocess.run(["true"]).returncode == 0
import asyncio
async def serve():
    server = grpc.aio.server()
    await server.start()
    await server.stop(0)
asyncio.run(serve())
"""


def test_a_deferred_module_works_when_it_is_used():
    """Nothing is loaded by the import, and everything works afterwards."""
    done = subprocess.run([sys.executable, "-c", USES_THEM_LATER], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_plugin_registers_without_them(make_node):
    """Neither asyncio nor the API client is loaded before the kubelet has its devices."""
    node = make_node("t4")
    node.kubelet.start()
    node.start("serve", PYTHONPROFILEIMPORTTIME="1")
    node.kubelet.plugin()
    imported = set(re.findall(r"(?m)^import time:.*\| +(\S+)$", node.log("serve")))
    assert "grpc" in imported
    assert not imported & {"asyncio.base_events", "ssl", "lzma", "httpx2", "prometheus_client"}
