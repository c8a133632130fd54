import pytest

from tests.release.trees import TODAY, assert_kept, on_release, recorded

# The values of a hold's `env` may be secrets, so they have left the files that all can read.
PRIVATE_ENV = [
    "files: etc/cdi/gpuplug-train.json .annotations.gpuplug.dev/allocation.assignment.env.NCCL_DEBUG is a text",
    "files: etc/gpuplug/assignments.d/train.yaml has mode 0644",
    "files: state/owners.json .allocations.train.assignment.env.NCCL_DEBUG is a text",
]
READ_PROCESSES = {fact for fact in recorded("helper") if " ReadProcesses " in fact}
LATER_READ_PROCESSES = (
    '{"do":"ReadProcesses","query":{"pids":[],"pods":true,"without_marks":false,"newest":0,"afresh":true,"active":[]},'
    '"version":1}'
)


@pytest.fixture(scope="module")
def helper_facts(release):
    return on_release(release, "helper.py", TODAY, LATER_READ_PROCESSES)


def test_node(release):
    """A busy node has the release's files, cluster records, routes, metrics, JSON output and exit codes."""
    assert_kept("node", on_release(release, "tour.py", TODAY), changed=PRIVATE_ENV)


def test_upgrade(release):
    """Holds, releases, claims, faults and the journal outlast an upgrade, and the release's commands still work."""
    on_release(release, "upgrade.py", TODAY)


def test_helper_messages(helper_facts):
    """The helper serves the release's bytes in the release's form, and `ReadProcesses` in its later form."""
    assert_kept("helper", helper_facts, changed=READ_PROCESSES)
    assert "10 ReadProcesses is served" in helper_facts


def test_helper_reads_processes_for_the_releases_agent(helper_facts):
    """The helper lists processes for an agent of the release."""
    assert helper_facts >= READ_PROCESSES
