"""What the scenes in the guest share."""

import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

PATIENCE = 240  # seconds; an emulated CPU is slow, and only a failing check waits this long


def sh(command, code=0):
    done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    assert code in (None, done.returncode), f"{command} gave {done.returncode}: {done.stdout}"
    return done.stdout


def wait(look):
    """Returns the first true value of `look()`."""
    end = time.monotonic() + PATIENCE
    while not (value := look()):
        assert time.monotonic() < end, "timed out"
        time.sleep(0.5)
    return value


def status():
    path = Path("/run/gpuplug/status.json")
    return json.loads(path.read_text()) if path.exists() else {}


def run_checks(checks, report, *, needed):
    """Prints the output of the command `report` after a failure, and goes on unless the check is among `needed`."""
    print(f"\nLinux {os.uname().release}, {sh('systemctl --version').splitlines()[0]}")
    failed = False
    for check in checks:
        began = time.monotonic()
        try:
            check()
            print(f"ok      {check.__name__} ({time.monotonic() - began:.0f} s)")
        except Exception:
            failed = True
            print(f"FAILED  {check.__name__}\n{traceback.format_exc()}")
            print(sh(report, code=None))
            if check in needed:
                break
    print("some checks failed" if failed else "all checks passed")
    time.sleep(1)  # the serial line drains
    sys.exit(failed)
