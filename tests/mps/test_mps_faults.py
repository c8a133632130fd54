from deviceplugin.host.files import write_if_changed
from deviceplugin.model.atoms import Atom
from deviceplugin.model.owners import EVERYTHING
from deviceplugin.model.sharing import MpsMemory, MpsRecord, Share
from deviceplugin.sharing.mps_faults import mps_faults
from deviceplugin.sharing.mps_files import mps_memory_file
from deviceplugin.state import stored
from tests.support.agent import settings_in


def test_gpu_left_in_exclusive_mode_is_unhealthy(tmp_path):
    """After `gpuplug mps` was killed, a GPU that it had changed is not offered to time-sliced pods."""
    settings = settings_in(tmp_path)
    shapes = {
        gpu: (Share(atom=gpu, device=gpu, resource="nvidia.com/gpu", mode="time-slicing", replicas=2),)
        for gpu in ("GPU-a", "GPU-b")
    }
    assert mps_faults(shapes, settings, EVERYTHING) == {}
    write_if_changed(mps_memory_file(settings), stored.encode(MpsMemory(1, {"GPU-a": MpsRecord(0, 2, "/mps")})))
    faults = mps_faults(shapes, settings, EVERYTHING)
    assert list(faults) == [Atom("GPU-a")]
    assert "compute mode" in faults[Atom("GPU-a")]
