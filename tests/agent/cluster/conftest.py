import threading

import pytest

from deviceplugin.kube.api import Api
from tests.support.apiserver import ApiServer


@pytest.fixture
def server(tmp_path):
    server = ApiServer(tmp_path / "kubeconfig")
    server.start()
    yield server
    server.stop()


@pytest.fixture
def api(server):
    """A watch never ends, so it is parked afterwards. It would otherwise find another test's server on that port."""
    api = Api(str(server.kubeconfig), "node")
    yield api
    api.client.items = api.client.changes = lambda *_arguments, **_options: threading.Event().wait()
