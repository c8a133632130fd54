"""A real Prometheus on the node, with the scrapes that the Prometheus Operator makes of the chart's PodMonitor."""

import json
import shutil
from urllib.parse import urlencode

import pytest
import yaml

from tests.e2e.cluster import run
from tests.e2e.lab import MANIFESTS

CHART = MANIFESTS / "helm/gpuplug"
_ADDRESS = "127.0.0.1:9090"
_SNAKE_CASE = {"sourceLabels": "source_labels", "targetLabel": "target_label"}


def require_programs():
    for program, source in (("prometheus", "Debian's package prometheus"), ("helm", "conda-forge's kubernetes-helm")):
        if not shutil.which(program):
            pytest.fail(f"{program} is not on PATH; install it, for example from {source}", pytrace=False)


def scrape_configs(job, ports, **values):
    """For the PodMonitor with these values. `ports` has the numbers on this node of each port's name."""
    chart = "gpuplug", CHART, "--namespace=kube-system", "--values=-", "--show-only=templates/monitoring.yaml"
    chosen = {"dra": {"enabled": True}, "podMonitor": {"enabled": True, "interval": "2s", **values}}
    monitor = yaml.safe_load(run("helm", "template", *chart, stdin=json.dumps(chosen)).stdout)
    for number, endpoint in enumerate(monitor["spec"]["podMetricsEndpoints"]):
        port = endpoint["port"]
        # The operator sets these before the endpoint's own relabelling.
        labels = {"job": job, "endpoint": port, "container": port.removesuffix("-metrics")}
        labels |= {"namespace": "kube-system", "pod": "gpuplug-x7k2p"}
        yield {
            "job_name": f"{job}/{number}",
            "metrics_path": endpoint["path"],
            "scrape_interval": endpoint["interval"],
            "honor_labels": endpoint.get("honorLabels", False),
            "static_configs": [{"targets": [f"127.0.0.1:{one}" for one in ports.get(port, ())], "labels": labels}],
            "relabel_configs": _rules(endpoint.get("relabelings", ())),
            "metric_relabel_configs": _rules(endpoint.get("metricRelabelings", ())),
        }


def _rules(relabelings):
    return [{_SNAKE_CASE.get(key, key): value for key, value in rule.items()} for rule in relabelings]


class Prometheus:
    def __init__(self, node, folder, configs):
        self._node = node
        config = folder / "prometheus.yaml"
        config.write_text(json.dumps({"scrape_configs": configs}))
        flags = f"--config.file={config}", f"--storage.tsdb.path={folder}/data", f"--web.listen-address={_ADDRESS}"
        node.spawn(shutil.which("prometheus"), *flags)

    def query(self, expressions):
        """For each expression, its series as pairs of labels and a value. None while Prometheus starts."""
        urls = [f"http://{_ADDRESS}/api/v1/query?{urlencode({'query': expression})}" for expression in expressions]
        done = self._node.run("curl", "--silent", "--noproxy", "*", "--write-out", r"\n", *urls, check=False)
        if done.returncode or "Service Unavailable" in done.stdout:
            return None
        answers = [json.loads(line) for line in done.stdout.splitlines() if line]
        assert [answer.get("error") for answer in answers] == [None] * len(urls)
        return [[(one["metric"], float(one["value"][1])) for one in answer["data"]["result"]] for answer in answers]
