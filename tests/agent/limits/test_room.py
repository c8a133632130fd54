import pytest
from msgspec.structs import replace

from deviceplugin.agent.forecast import reasons_not_free
from deviceplugin.agent.privileged.hold_files import env_text
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.limits import HostMemory, Limits
from deviceplugin.model.sharing import MpsStatus
from tests.agent.planner.world import A, B, World, binding, hold

GI = 1 << 30
HOST = HostMemory(100 * GI, {GI: 16}, {0: {GI: 10}, 1: {GI: 6}}, "0-7", "0-1")  # 80Gi for holds


class Host(World):
    def __init__(self, memory=HOST, **capabilities):
        super().__init__(memory_reserve=4 * GI, **capabilities)
        self.host = memory

    def observe(self):
        return replace(super().observe(), memory=self.host)

    def ask(self, *assignments):
        """The refusals' messages, by id."""
        self.write(*assignments)
        self.run(3)
        return {key: f"{refusal.reason}: {refusal.message}" for key, refusal in self.ledger.refusals.items()}

    def memory_of(self, name):
        return self.specs[name].limits.memory // GI


def sized(name, gpu, gib):
    return hold(name, gpu, limits=Limits(memory=int(gib * GI)))


def pages(count, mems=None):
    return Limits(mems=mems, hugepages=((GI, count),))


def test_memory():
    """Holds fill normal memory less the reserve exactly, in order, and a refusal gives the figures."""
    assert not Host().ask(sized("a", A, 50), sized("b", B, 30))
    assert Host().ask(sized("a", A, 50), sized("b", B, 30.5)) == {
        "b": "resources-exhausted: memory: 30.5Gi needed, 30Gi left "
        "(84Gi of normal memory, less a reserve of 4Gi and 50Gi for other holds)"
    }
    refused = Host().ask(hold("a", A, limits=Limits(memory=80 * GI + 1)))
    assert f"{80 * GI + 1} bytes needed, {80 * GI} left" in refused["a"]


@pytest.mark.parametrize(
    ("first", "second", "complaint"),
    [
        (pages(10, "0"), pages(6, "1"), None),
        (pages(4), pages(12), None),
        (pages(4, "1"), pages(12, "0-1"), None),
        (pages(4, "0"), pages(7, "0"), "7 needed, 6 left on NUMA node 0"),
        (pages(4, "0"), pages(13), "13 needed, 12 left on the host"),
        (pages(12), pages(5, "1"), "5 needed, 4 left on the host"),
        (None, Limits(hugepages=((2 << 20, 1),)), "2Mi: 1 needed, 0 left on the host"),
        (Limits("0-7", 8000), Limits("0-7", 8000), None),
        (None, Limits("6-8"), "cpus: 6-8 needed, the host has 0-7"),
        (None, Limits(mems="2"), "mems: 2 needed, the host has 0-1"),
    ],
)
def test_pages_and_cpus(first, second, complaint):
    """Huge pages must fit their nodes and the host; CPUs and nodes need only exist."""
    refused = Host().ask(hold("a", A, limits=first), hold("b", B, limits=second))
    assert (refused.pop("b").endswith(complaint) if complaint else True) and not refused


def test_it_is_the_last_check_and_evicts_nobody():
    """Any other refusal comes first, and a hold that does not fit disturbs no pod."""
    host = Host()
    host.admit(B)
    refused = host.ask(hold("a", A), sized("twin", A, 999), sized("gone", "GPU-gone", 999), sized("big", B, 999))
    reasons = {key: text.partition(":")[0] for key, text in refused.items()}
    assert reasons == {"twin": "overlap", "gone": "device-missing", "big": "resources-exhausted"}
    assert not host.evicted and not host.leaving()


def test_kubernetes_bindings_take_no_room():
    """A binding's limits are neither checked nor counted."""
    assert not Host().ask(binding("pods", A, limits=Limits(memory=999 * GI)), sized("b", B, 80))


def test_unreadable_memory_binds():
    """Without figures, a hold of any size is bound."""
    host = Host(Unknown("no meminfo"))
    assert not host.ask(sized("a", A, 999)) and host.memory_of("a") == 999


def test_an_edit_is_admitted_too():
    """An edit that asks for too much keeps the old limits, and one edit can move memory between holds."""
    host = Host()
    host.ask(sized("a", A, 40), sized("b", B, 40))
    assert "41Gi needed, 40Gi left" in host.ask(sized("a", A, 41), sized("b", B, 40))["a"]
    assert host.memory_of("a") == 40
    assert not host.ask(sized("a", A, 70), sized("b", B, 10))
    assert (host.memory_of("a"), host.memory_of("b")) == (70, 10)


def test_a_refused_edit_keeps_its_memory():
    """A new hold that is listed first does not get the memory of a hold that stays."""
    host = Host()
    host.ask(sized("a", A, 60))
    refused = host.ask(sized("b", B, 60), hold("a", "GPU-0"))
    assert refused["a"].startswith("device-missing")
    assert "60Gi needed, 20Gi left" in refused["b"]


def test_a_hold_can_shrink_on_an_overfull_host():
    """A host that has lost memory keeps its holds, and takes an edit that asks for less."""
    host = Host()
    host.ask(sized("a", A, 70))
    host.host = replace(HOST, total=50 * GI)
    assert not host.ask(sized("a", A, 70))
    assert not host.ask(sized("a", A, 60)) and host.memory_of("a") == 60


def test_without_systemd():
    """Limits are refused with the reason, also when an edit adds them, and other holds go on."""
    host, refusal = Host(limits_error="no systemd"), "unsupported-binding: no systemd"
    assert host.ask(hold("a", A), sized("b", B, 1)) == {"b": refusal}
    assert host.ask(sized("a", A, 1)) == {"a": refusal}
    assert host.specs["a"].limits is None


def test_kubernetes_gets_no_slice_and_is_not_free():
    """A binding with limits names no slice, and neither it nor an unassigned GPU counts as free."""
    host = Host()
    host.ask(binding("pods", A, limits=Limits(memory=GI)))
    assert host.specs["pods"].slice is None and b"CGROUP" not in env_text(host.specs["pods"], MpsStatus(1))
    assert [(event.type, event.cgroup_parent) for event in host.journal] == [("AllocationBound", None)]
    assert [next(reasons_not_free(gpu, host.status)) for gpu in (A, B)] == [
        "kubernetes pods has it",
        "kubernetes has it",
    ]
