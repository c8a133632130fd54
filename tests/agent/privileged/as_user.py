"""`as_user.py UID COMMAND...` runs gpuplug as that user. It imports first, since Python may be closed to others."""

import importlib
import os
import sys

from deviceplugin.cli import main

for name in ("cli.agent", "agent.run", "daemon.runner", "simulation.host", "simulation.slices", "simulation.tree"):
    importlib.import_module(f"deviceplugin.{name}")
for name in ("encodings.idna", "encodings.utf_8_sig", "fractions", "pynvml"):
    importlib.import_module(name)
uid = int(sys.argv.pop(1))
os.setgroups([])
os.setgid(uid)
os.setuid(uid)
main()
