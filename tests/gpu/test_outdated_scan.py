"""What a kubelet plugin may offer while its scan is older than a change of the hardware."""

from deviceplugin.daemon.gpus import GpuObserver
from deviceplugin.daemon.wake import Waker
from deviceplugin.gpu.gate import NvmlGate
from deviceplugin.host.files import write_if_changed
from deviceplugin.model.atoms import Atom
from deviceplugin.model.ledger import Ledger, OwnerRecord
from deviceplugin.model.owners import Owner
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths


def test_an_instance_that_was_destroyed_under_a_hold_is_never_offered(make_rig, tmp_path):
    rig = make_rig("mig", run_dir=str(tmp_path / "run"), scan_interval=0.05)
    first, second = (rig.card(position).uuid for position in (0, 1))
    held, neighbour = Atom(first, 3, 0), Atom(first, 2, 0)

    def store(owners):
        units = {name: OwnerRecord(Owner.KUBERNETES) for name in (first, second)} | owners
        write_if_changed(
            Paths(rig.settings).ledger, stored.encode(Ledger(version=1, epoch="e", sequence=1, units=units))
        )

    store({str(held.unit): OwnerRecord(Owner.HOLD)})
    observer = GpuObserver(rig.settings, rig.discovery, Waker(), Owner.KUBERNETES, "plugin")
    try:
        wait_for(observer.snapshot, "the first scan")
        with NvmlGate(rig.settings.run_dir).closed_everywhere(20):
            with rig.host.changing() as machine:
                machine.gpus[0].mig = [one for one in machine.gpus[0].mig if one.gi != held.gi]
            rig.inject("stall", "nvmlInitWithFlags")
        store({second: OwnerRecord(Owner.KUBERNETES, leaving_since=1)})
        old = observer.snapshot()
        assert held.gi in [one.gi for one in old.scan.inventory.gpus[0].instances]
        assert [old.owners.may_offer(one) for one in (held, neighbour, Atom(second))] == [False, True, False]
        rig.inject("resume", "nvmlInitWithFlags")
        new = wait_for(lambda: (found := observer.snapshot()).owners.may_offer(held) and found, "the next scan")
        assert held.gi not in [one.gi for one in new.scan.inventory.gpus[0].instances]
    finally:
        observer.scanner.stop(5)
        rig.discovery.nvml.close()
