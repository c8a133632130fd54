"""Which of the agent's problems keep `status --check-free` from calling a GPU free."""

import pytest

from deviceplugin.agent.forecast import reasons_not_free
from deviceplugin.model.status import GpuStatus, Problem, ProblemKind, Status
from deviceplugin.simulation.kubelet import wait_for

GPU = GpuStatus(id="GPU-a", index="0", name=None, fault=None, owners={"GPU-a": "none"}, holds=(), pods=(), processes=())
MESSAGE = "the slice of job stays until its processes have ended"


@pytest.mark.parametrize(
    ("kind", "reasons"),
    [
        (ProblemKind.SLICE_NOT_REMOVED, []),
        ("HoldBlocked", []),
        (ProblemKind.API_DENIED, [MESSAGE]),
        ("OfALaterRelease", [MESSAGE]),
        (None, [MESSAGE]),
    ],
)
def test_the_kind_decides_and_not_the_message(kind, reasons):
    status = Status(version=1, gpus=(GPU,)).with_problems([Problem(MESSAGE, kind)])
    assert status.problems == (MESSAGE,)
    assert list(reasons_not_free(GPU.id, status)) == reasons


def test_every_problem_of_an_earlier_agent_counts():
    status = Status(version=1, gpus=(GPU,), problems=(MESSAGE,))
    assert list(reasons_not_free(GPU.id, status)) == [MESSAGE]


def test_an_alarm_has_its_type_and_atoms(make_rig):
    """A hold that is blocked on one GPU leaves another free."""
    rig = make_rig("pcie").start_alone(GPUPLUG_STUCK_AFTER="0.2")
    rig.fault("use", "1", str(rig.kubelet.proc.spawn("cuda")))
    rig.cli("hold", "job", "--gpu", "1", "--no-wait")
    (problem,) = wait_for(lambda: rig.status().problem_details, "the alarm")
    assert (problem.kind, problem.atoms) == ("HoldBlocked", (rig.gpus[1],))
    rig.cli("status", "--check-free", "0")
