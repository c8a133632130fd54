"""The fabric file."""

import json

import pytest

from deviceplugin.errors import BadInputError
from deviceplugin.fabric.config import parse_config
from deviceplugin.fabric.types import Pool, RedfishConfig

FILE = """\ufeffVersion: v1\r
Redfish: {URL: "https://fabric:8443", cafile: /ca.pem, insecure: "No", systems: {gpu-1: 010}, client: k8s}\r
uuids: {B1: " 5F1C0000-0000-4000-8000-00000000000A "}\r
pools:\r
  - {name: rack, nodeselector: {rack: 1}, memory: 80 Gi, attributes: {ProductName: NVIDIA H100}}\r
"""


def test_the_file_is_read_as_people_save_it():
    config = parse_config(FILE.encode(), "f")
    assert config.backend == RedfishConfig(
        "https://fabric:8443", "/etc/gpuplug-credentials", "/ca.pem", False, {"gpu-1": "010"}, "k8s"
    )
    assert config.pools == (Pool("rack", {"rack": "1"}, attributes={"productName": "NVIDIA H100"}, memory=80 << 30),)
    assert config.uuids == {"B1": "GPU-5f1c0000-0000-4000-8000-00000000000a"}


POOL = {"name": "a", "nodeSelector": {"k": "v"}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"command": None}, "needs one back end"),
        ({"redfish": {"url": "https://x"}}, "needs one back end"),
        ({"command": "fabricctl --json"}, "no shell reads it"),
        ({"command": None, "redfish": {"url": "https://admin:secret@x"}}, "without a user name"),
        ({"command": None, "redfish": {"url": "https://x", "password": "secret"}}, "unknown key 'password'"),
        ({"pools": []}, "pools must be a list"),
        ({"pools": [POOL, POOL]}, "twice"),
        ({"pools": [{"name": "a"}]}, "has no nodeSelector"),
        ({"pools": [POOL | {"name": "Rack 1"}]}, "small letters"),
        ({"pools": [POOL | {"attributes": {"uuid": "x"}}]}, "unknown key 'uuid'"),
        ({"pools": [POOL | {"memory": "lots"}]}, "a size like 2Gi"),
        ({"uuids": {"B1": "0"}}, "nvidia-smi -L"),
    ],
)
def test_mistakes_in_the_file(change, message):
    with pytest.raises(BadInputError, match=message) as refusal:
        parse_config(json.dumps({"command": ["fabricctl"], "pools": [POOL]} | change).encode(), "f")
    assert "secret" not in str(refusal.value)
