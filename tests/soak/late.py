"""A workload that starts only after its hold has been released. Nothing can stop it, but it must not go unnoticed."""

import time

from tests.e2e.cluster import wait_for
from tests.soak.holds import MANNERS, Job, hold, release

_BIND_SECONDS = 60
_BORROW_SECONDS = 5  # an idle GPU changes hands in less


def start_late(stage, diary, workloads, gpu, manner, seconds):
    """Returns the job if it computes, or None if the hold or the runtime did not let it come to that."""
    name = workloads.new_name("hold")
    if not hold(stage, name, gpu, "wait", seconds):
        release(stage, name, seconds)  # on a full disk, the request may not have been taken back
        return None
    try:
        job = Job(stage, workloads, name, manner, "late")
    finally:
        released = release(stage, name, seconds)
    if released and job.start():
        job.compute()
        diary.note(f"{job.workload.name} ({manner}) computes on {sorted(job.workload.gpus)} after {name}")
        diary.count("late starts")
        return job
    if released:
        diary.count("late containers that the runtime refused")
    job.end()
    return None


def check_late_starts(stage, diary, workloads, owners, gpu):
    """On a calm node, where each reaction is due at once."""
    uuid = stage.hardware.uuid(gpu)
    for unassigned, manner in (("kubernetes", MANNERS[1]), ("kubernetes", MANNERS[0]), ("none", MANNERS[0])):
        owners.unassign(gpu, unassigned)
        began = time.time()
        job = start_late(stage, diary, workloads, gpu, manner, _BIND_SECONDS)
        if job is None:
            assert manner == "container" and stage.events("AllocationReleased", uuid, began), stage.status()
            continue
        try:
            if unassigned == "kubernetes":
                wait_for(f"a report of {job.workload.name}", lambda t=began: stage.events("HostProcessOnGpu", uuid, t))
            else:
                wait_for(f"GPU {gpu} not to be free", lambda: not _is_said_to_be_free(stage, uuid))
            rival = workloads.announce("borrow")  # the witness accuses it if it runs
            rival.dismissed = True
            command = "timeout", 1, *workloads.command(rival)
            stage.command("borrow", "--gpu", uuid, "--timeout", _BORROW_SECONDS, "--", *command, check=False)
        finally:
            job.end()
    wait_for(f"GPU {gpu} to be free", lambda: _is_said_to_be_free(stage, uuid))


def _is_said_to_be_free(stage, uuid):
    return stage.command("status", "--check-free", uuid, check=False).returncode == 0
