"""What a DRA driver that stands by can check before the running one is stopped for it. It changes nothing."""

from deviceplugin.dra.sockets import registration_socket
from deviceplugin.dra.specs import usable_style
from deviceplugin.errors import GpuplugError
from deviceplugin.host.view import HostView
from deviceplugin.kube.api import Api
from deviceplugin.kube.resources import ResourceSlices
from deviceplugin.settings.table import Settings


def preflight(settings: Settings) -> None:
    """Raises if this driver could not publish, write specs or be found by the kubelet."""
    api = Api(settings.kubeconfig, settings.own_node)
    ResourceSlices.of_node(api.client, api.node).would_keep({"nodeName": api.node})
    usable_style(HostView(settings), settings, None)
    if not (socket := registration_socket(settings)).exists():
        raise GpuplugError(f"the running driver has no {socket}", "check --kubelet-registrar-directory-path")
