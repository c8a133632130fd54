"""Chaos on the real node and, beside it, the search for leaks. docs/dev/soak.md tells what is done and checked."""

import argparse
import os
import secrets
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.soak import chaos, leaks
from tests.soak.diary import Diary

_FULL_MINUTES = 10  # a shorter run has no time for the full amounts of work


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--only", choices=("chaos", "leaks"))
    options = parser.parse_args()
    if options.only != "leaks" and os.geteuid():
        parser.error("the real node makes namespaces and device nodes: run this as root, or with --only leaks")
    # The node has a session of its own, and would outlive a run that a time limit ends.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)

    began, logs = time.monotonic(), Path(tempfile.mkdtemp(prefix="gp-soak-"))
    replay = f"make soak SEED={options.seed} MINUTES={options.minutes:g}"
    print(f"seed {options.seed}; logs in {logs}", flush=True)
    diary, results = Diary(logs / "diary.txt"), []
    searches = [] if options.only == "chaos" else leaks.start(diary, full=options.minutes >= _FULL_MINUTES)
    if options.only != "leaks":
        try:
            results = chaos.run(options.seed, options.minutes, diary, logs)
        except Exception:
            diary.accuse(traceback.format_exc())
    for search in searches:
        search.join()

    print(*results, f"{time.monotonic() - began:.0f} s in all", sep="\n")
    if diary.findings:
        sys.exit(f"FAILED with {len(diary.findings)} findings. The logs are in {logs}; to replay: {replay}")
    print("passed")


main()
