"""`mortal.py MODE ARGUMENTS` is `gpuplug fabric ARGUMENTS`, with a mishap at an exact point.

die: SIGKILL right after its first change to the cluster or the fabric.
stall: SIGSTOP between reading a claim and writing Ready to it.
"""

import json
import os
import runpy
import signal
import sys
import threading
from typing import NoReturn

from deviceplugin.fabric.backends.redfish.session import Session
from deviceplugin.kube.client import ApiError, Client

request, send = Client.request, Session.send

# The fabric is called on other threads. Without turns, one change could kill the process while another is under way,
# which would then be made and never be the cause of a death.
one_change = threading.Lock()


def die(after) -> NoReturn:
    print(f"dying after {after}", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def request_and_die(self, method, path, reply, **options):
    if method == "GET" or "/leases" in path or "dryRun" in options.get("params", ()):
        return request(self, method, path, reply, **options)
    with one_change:
        request(self, method, path, reply, **options)
        die(f"{method} {path} {options.get('json')}")


def send_and_die(self, method, target, *arguments, **options):
    if method != "POST" or "ResourceBlock" not in target:
        return send(self, method, target, *arguments, **options)
    with one_change:
        send(self, method, target, *arguments, **options)
        die(target)


def stall_and_request(self, method, path, reply, **options):
    if not (path.endswith("/status") and '"status": "True"' in json.dumps(options["json"])):
        return request(self, method, path, reply, **options)
    print("stalling", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)
    try:
        return request(self, method, path, reply, **options)
    except ApiError as error:
        print(f"the late write got {error.code}", flush=True)
        raise


if sys.argv[1] == "die":
    Client.request, Session.send = request_and_die, send_and_die
else:
    Client.request = stall_and_request
sys.argv[:2] = "gpuplug", "fabric"
runpy.run_module("deviceplugin", run_name="__main__")
