"""Memory, threads and file descriptors of each process under long, even work on a simulated node."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random

import grpc
import pytest

from deviceplugin.simulation.kubelet import wait_for
from tests.support.dra import ALL_GATES, DraRig, config

_STEPS = 5  # and one before them, in which pools and caches fill
_LEEWAY = {"KiB": 2048, "threads": 4, "descriptors": 2}  # a pool can start a thread late, with its own heap
_FULL = {"RPCs": 100_000, "reconnections": 1000, "claims": 2000, "holds": 400}
_SHORT = {"RPCs": 2500, "reconnections": 25, "claims": 50, "holds": 40}
_HOLDS_AT_ONCE, _CACHED_SPECS = 8, 64
_LEAKER = """
import os, sys, threading
kept = []
for _ in sys.stdin:
    kept.append((os.dup(0), b"x" * (1 << 20)))
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    print(flush=True)
"""


def start(diary, *, full):
    """Returns the threads that do it."""
    amounts, scenes = _FULL if full else _SHORT, {"serve": _plugin, "dra": _driver, "agent": _agent}
    return [diary.beside(_test_the_measure), *(diary.beside(_search, diary, amounts, *one) for one in scenes.items())]


def _search(diary, amounts, name, scene):
    with tempfile.TemporaryDirectory(prefix="gp-") as folder, contextlib.closing(DraRig(Path(folder), "h100")) as rig:
        process, works = scene(rig)
        for what, work in works.items():
            before, after = _measure(process.pid, work, amounts[what] // _STEPS)
            figures = ", ".join(f"{before[unit]} to {after[unit]} {unit}" for unit in _LEEWAY)
            line = f"{name} over {amounts[what]:,} {what}: {figures}"
            if _grown(before, after):
                diary.accuse(f"not flat: {line}")
            else:
                diary.note(line, aloud=True)


def _usage(pid):
    """The least of some looks, which leaves out what a pass has open just then."""
    looks = []
    for _ in range(10):
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        memory = sum(int(status[key].split()[0]) for key in ("RssAnon", "VmSwap"))
        looks.append((memory, int(status["Threads"]), len(os.listdir(f"/proc/{pid}/fd"))))
        time.sleep(0.03)
    return dict(zip(_LEEWAY, map(min, zip(*looks, strict=True)), strict=True))


def _measure(pid, work, amount):
    work(amount)
    before = _usage(pid)
    for _ in range(_STEPS):
        work(amount)
    return before, _usage(pid)


def _grown(before, after):
    return [unit for unit, leeway in _LEEWAY.items() if after[unit] > before[unit] + leeway]


def _test_the_measure():
    with subprocess.Popen([sys.executable, "-c", _LEAKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as leaker:

        def leak(_amount):
            os.write(leaker.stdin.fileno(), b"\n")
            leaker.stdout.readline()

        assert _grown(*_measure(leaker.pid, leak, 1)) == list(_LEEWAY), "a staged leak went unnoticed"


def _plugin(rig):
    kubelet = rig.kubelet
    kubelet.start()
    process = rig.start("serve", DEVICE_LIST_STRATEGY="cdi-cri")
    rig.offers(*range(len(rig.gpus)))
    random = Random(0)

    def call(amount):
        plugin = kubelet.plugin()
        for number in range(amount // 2):
            available = random.sample(rig.gpus, random.randint(1, len(rig.gpus)))
            chosen = plugin.prefer(available, random.randint(1, len(available)))
            if number % 10:
                assert plugin.allocate(chosen).cdi_devices
            else:
                with pytest.raises(grpc.RpcError):
                    plugin.allocate([f"GPU-unknown-{random.random()}"])

    def reconnect(amount):
        for _ in range(amount):
            before = kubelet.registrations
            kubelet.stop()
            kubelet.start()
            wait_for(lambda before=before: kubelet.registrations > before, "the plugin to register again")
            kubelet.plugin()

    return process, {"RPCs": call, "reconnections": reconnect}


def _driver(rig):
    rig.own()
    rig.start_driver(ALL_GATES)
    wait_for(lambda: len(rig.slices()) == len(rig.gpus), "a slice for each GPU")
    instance = min(name for name in rig.devices() if name.startswith("gpu-1-mig-"))
    sliced = config("GpuConfig", sharing={"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}})
    kinds = itertools.cycle([(instance, ()), ("gpu-2", (sliced,))] + [("gpu-0", ())] * 23)

    def cycle(amount):
        for device, configs in itertools.islice(kinds, amount):
            claim = rig.claim(device, configs=configs)
            rig.prepare(claim)
            rig.unprepare(claim)
            rig.delete(claim)

    return rig.driver, {"claims": cycle}


def _agent(rig):
    rig.kubelet.start()
    rig.start("serve", DEVICE_LIST_STRATEGY="cdi-cri")
    # With a small journal, the part that each pass reads has its final size after the first step.
    process, numbers = rig.start_agent(GPUPLUG_JOURNAL_SIZE="8Ki"), itertools.count()

    def hold_at_once(count):
        """Two whole GPUs, and slots of a third. Pods have to leave two of them."""
        first, second, third, _ = rig.gpus
        rig.offers(*range(len(rig.gpus)))
        atoms = first, second, *(f"{third}/slot{slot}" for slot in range(count - 2))
        holds = [{"id": f"hold-{next(numbers)}", "devices": [atom]} for atom in atoms]
        for gpu in (first, third):
            rig.kubelet.run_pod(f"ml/pod-{next(numbers)}", [gpu])
        rig.assign(*holds)
        wait_for(lambda: [a.state for a in rig.status().assignments] == ["bound"] * count, "the holds", 120)
        rig.kubelet.pods.clear()  # as the real checkpoint forgets them
        rig.assign()
        wait_for(lambda: not ((status := rig.status()).assignments or status.releases), "the releases", 120)

    def hold(amount):
        for _ in range(amount // _HOLDS_AT_ONCE):
            hold_at_once(_HOLDS_AT_ONCE)

    hold_at_once(_CACHED_SPECS)
    return process, {"holds": hold}
