"""A kubeconfig that impersonates has only the rights of whom it names."""

import json


def test_an_admins_kubeconfig_with_as_has_only_that_users_rights(node, tmp_path):
    def explain(**user):
        config = json.loads(node.kubectl("config", "view", "--flatten", "-o", "json"))
        config["users"][0]["user"] |= user
        (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
        return node.gpuplug("explain", "absent", "--kubeconfig", path, check=False).stderr

    assert 'User "viewer" cannot get resource "pods"' in explain(**{"as": "viewer"})
    assert "there is no pod absent" in explain(**{"as": "viewer", "as-groups": ["system:masters"]})
