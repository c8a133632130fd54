"""The shipped units and the real commands, on a real systemd with cgroup v2."""

import os
import subprocess
from pathlib import Path

from checks import run_checks, sh, status, wait

ENV = {"GPUPLUG_SIMULATE": "pcie", "GPUPLUG_SIMULATE_ROOT": "/srv/host", "GPUPLUG_NO_KUBERNETES": "true"}
PARENT = Path("/sys/fs/cgroup/gpuplug.slice/gpuplug-alloc.slice")
NAME = r"gpuplug-alloc-my\x2djob.slice"
SLICE = PARENT / NAME
LIMITS = {
    "cpuset.cpus": "1",
    "cpuset.mems": "0",
    "cpu.max": "76000 100000",
    "memory.max": str(64 << 20),
    "memory.swap.max": "0",
    "hugetlb.2MB.max": str(8 << 20),
}
HOLD = "gpuplug hold my-job --gpu 0 --timeout 90"
FLAGS = "--cpus 1 --mems 0 --cpu-millis 755 --memory 64Mi --hugepages 2Mi=4"


def limits(folder=SLICE):
    return {name: (folder / name).read_text().strip() for name in LIMITS if (folder / name).exists()}


def units_start():
    sh("useradd --system gpuplug && systemd-tmpfiles --create gpuplug.conf")
    Path("/etc/default/gpuplug").write_text("".join(f"{key}={value}\n" for key, value in ENV.items()))
    from deviceplugin.simulation.host import SimulatedHost

    SimulatedHost("pcie", Path("/srv/host"))
    sh("chown -R gpuplug /srv/host && systemctl start gpuplug-agent")
    wait(lambda: status().get("gpus") and "devices.limits" in status()["capabilities"])


def every_limit_reaches_the_kernel():
    assert NAME in sh(f"{HOLD} {FLAGS}")
    assert limits() == LIMITS, limits()
    sh("systemctl daemon-reload")
    assert limits() == LIMITS, limits()


def admission_reads_the_real_host():
    refusal = sh("gpuplug hold big --gpu 1 --timeout 90 --memory 8Gi --hugepages 2Mi=13 --cpus 0-7 --mems 0-1", 1)
    for text in ("resources-exhausted", "8Gi needed", "13 needed, 12 left", "0-7 needed, the host has 0-1", "mems"):
        assert text in refusal, refusal


def environment_file_drops_the_backslash():
    shown = sh("systemd-run -qP -p EnvironmentFile=/run/gpuplug/allocations/my-job.env printenv GPUPLUG_CGROUP_PARENT")
    assert shown.strip() == NAME.replace("\\", ""), shown


def borrow_is_killed_at_its_memory_limit():
    script = (
        "print(open('/proc/self/cgroup').read(), flush=True); a = b'x' * (8 << 20); print('fits', flush=True); a * 12"
    )
    output = sh(f'exec gpuplug borrow --gpu 1 --timeout 90 --memory 64Mi --user nobody -- python3 -c "{script}"', -9)
    assert r"/gpuplug-alloc.slice/gpuplug-alloc-borrow\x2d" in output, output
    assert "fits" in output, output
    assert "oom_kill 1" in (PARENT / "memory.events").read_text()
    wait(lambda: not list(PARENT.glob("*borrow*")))


def huge_pages_end_at_their_limit():
    for pages, code in ((4, 0), (5, -7)):  # SIGBUS
        script = f"import mmap; m = mmap.mmap(-1, {pages} << 21, 0x40022); m[::1 << 21] = bytes({pages})"
        sh(f"exec systemd-run -q --scope --slice '{NAME}' python3 -c '{script}'", code)


def an_edit_lifts_what_it_drops():
    sh(f"{HOLD} --memory 96Mi")
    found = limits()
    assert found.pop("memory.max") == str(96 << 20), limits()
    assert set(found.values()) <= {"", "0", "max", "max 100000"}, found


def a_lost_slice_is_made_again():
    sh(f"{HOLD} {FLAGS}")
    sh(f"systemctl stop gpuplug-agent '{NAME}' && rm -r /run/systemd/system.control && systemctl daemon-reload")
    assert not SLICE.exists()
    sh("systemctl start gpuplug-agent")
    wait(lambda: limits() == LIMITS and status().get("gpus"))


def a_workload_outlives_the_release():
    sh(f"systemd-run -q --unit work --slice '{NAME}' sleep 999")
    assert "sleep" in sh("gpuplug release my-job --timeout 5", 1)
    sh("systemctl is-active work")
    assert limits() == LIMITS, limits()
    sh("systemctl stop work")
    wait(lambda: not SLICE.exists() and not status()["releases"])
    assert not Path(f"/run/systemd/system.control/{NAME}.d").exists()


def slices_are_reached_as_from_a_pod():
    script = (
        "from deviceplugin.agent.systemd import *; s = SystemdSlices('/proc'); assert not can_join_slices(); "
        "assert not s.unavailable(); s.apply('pod', Limits('1', 755, 64 << 20, '0', ((2 << 20, 4),)))"
    )
    sh("systemctl stop gpuplug-agent")  # it would stop a slice that no hold has
    hide = "mount -t tmpfs none /run && mount -t tmpfs none /sys/fs/cgroup"
    subprocess.run(
        ["unshare", "--mount", "--cgroup", "--net", "sh", "-c", f'{hide} && python3 -c "{script}"'], check=True
    )
    assert limits(PARENT / "gpuplug-alloc-pod.slice") == LIMITS


CHECKS = (
    units_start,
    every_limit_reaches_the_kernel,
    admission_reads_the_real_host,
    environment_file_drops_the_backslash,
    borrow_is_killed_at_its_memory_limit,
    huge_pages_end_at_their_limit,
    an_edit_lifts_what_it_drops,
    a_lost_slice_is_made_again,
    a_workload_outlives_the_release,
    slices_are_reached_as_from_a_pod,
)

if __name__ == "__main__":
    os.environ |= ENV
    run_checks(CHECKS, "journalctl --no-pager -o cat -n 10 -u gpuplug-agent -u gpuplug-helper", needed=[units_start])
