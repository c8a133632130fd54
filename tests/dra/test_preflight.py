import pytest
from msgspec.structs import replace

from deviceplugin.dra.preflight import preflight
from deviceplugin.dra.sockets import registration_socket
from deviceplugin.errors import GpuplugError
from deviceplugin.host.files import write_if_changed
from deviceplugin.settings.resolve import resolve
from deviceplugin.simulation.host import SimulatedHost
from tests.support.dra import DraRig


def test_a_driver_that_could_not_serve_fails_before_it_takes_over():
    with DraRig.temporary("t4") as rig:
        settings = resolve(("driver", "cdi", "kubelet", "files", "dra", "service"), {}, rig.env).settings
        settings = SimulatedHost.of(settings).apply(settings)
        write_if_changed(registration_socket(settings), b"")
        preflight(settings)
        for change, reason in [
            ({"cdi_max_version": "0.4.0"}, "raise --cdi-max-version"),
            ({"registrar_dir": str(rig.folder)}, "check --kubelet-registrar-directory-path"),
            ({"kubeconfig": str(rig.folder / "absent")}, "no way to the API server"),
        ]:
            with pytest.raises(GpuplugError, match=reason):
                preflight(replace(settings, **change))
