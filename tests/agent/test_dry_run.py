"""`hold --dry-run` has no credentials, and asks the agent what the API server would say."""

from msgspec.structs import replace

from deviceplugin.agent import dry_run_files
from deviceplugin.holds import messages
from deviceplugin.simulation.kubelet import wait_for


def test_a_dry_run_names_the_pod_that_a_budget_protects_and_evicts_none(node, monkeypatch):
    guarded, plain = (node.kubelet.run_pod(f"ml/{name}", [node.gpus[n]]) for n, name in enumerate(["guarded", "plain"]))
    guarded.protected = True
    wait_for(lambda: all(gpu.pods for gpu in node.status().gpus[:2]), "the agent to see the pods")
    ask = "hold", "job", "--gpu", "0,1", "--dry-run"
    first, second = node.cli(*ask).output.splitlines()
    assert first.startswith("would wait for ml/guarded: a disruption budget blocks its eviction")
    assert second == "would evict ml/plain"
    assert node.cli(*ask, "--force").output.startswith("would take it by force from ml/guarded: a disruption budget")

    guarded.protected = False
    assert node.cli(*ask).output == "would evict ml/guarded\nwould evict ml/plain\n"
    assert guarded.active and plain.active and not list(node.paths.dry_runs.iterdir())
    assert not any("deletionTimestamp" in pod["metadata"] for pod in node.kubelet.api.pods.values())

    with monkeypatch.context() as patched:
        forecast = messages.foresee
        patched.setattr(messages, "foresee", lambda request, status: forecast(request, replace(status, evicts=False)))
        assert node.cli(*ask).output.endswith("would wait for ml/plain (the agent runs with --no-eviction)\n")

    monkeypatch.setattr(node.kubelet.api, "evict", lambda _options: (403, {"message": ""}))
    assert "ml/plain: its eviction fails (the API server answers 403" in node.cli(*ask).output

    def closed(*_):
        raise PermissionError

    monkeypatch.setattr(dry_run_files, "try_evictions", closed)
    assert "budget blocks is not checked: only root may ask the agent" in node.cli(*ask).stderr
