import pytest

from deviceplugin.kube.client import Client
from tests.support.apiserver import ApiServer


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    api = ApiServer(tmp_path / "kubeconfig")
    api.start()
    api.client = Client(str(api.kubeconfig))
    yield api
    api.stop()
