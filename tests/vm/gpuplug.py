#!/usr/bin/python3
"""The guest's `gpuplug`: its GPUs are simulated, but its slices and its memory are real."""

import sys

from deviceplugin.cli import main, wiring

if sys.argv[1] in ("agent", "helper"):
    from deviceplugin.agent import observe
    from deviceplugin.agent.host_memory import read_host_memory
    from deviceplugin.agent.systemd import SystemdSlices

    wiring.slices_for = lambda settings: SystemdSlices(settings.proc_root)
    observe.read_host_memory = lambda _root: read_host_memory("/")
main()
