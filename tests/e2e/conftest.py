import contextlib
import os
import signal

import pytest

from tests.e2e import images
from tests.e2e.cluster import CLUSTERS, OLD, PLAIN, Node
from tests.e2e.dra import EXAMPLE_IMAGE, DraHost
from tests.e2e.lab import Lab


class Clusters:
    """At most one cluster at a time, kept for as long as tests ask for the same one."""

    def __init__(self, *, lab_comes):
        self._name = self._cluster = self._next_lab = None
        self._lab_comes = lab_comes

    def node(self, name):
        if name == OLD and self._lab_comes:  # its tests mostly wait, which leaves a core for the lab's images
            self._lab_comes, self._next_lab = False, Lab()
            self._next_lab.get_ready()
        return self._only(name, lambda: Node(*CLUSTERS[name]))

    @contextlib.contextmanager
    def installed(self, name, make_host, folder):
        """A host that a module's tests share. If it cannot be set up or removed, no later test gets its cluster."""
        node = self.node(name)
        try:
            host = make_host(node, folder)
            yield host
            host.uninstall()
        except BaseException:
            print(node.report())
            self.close()
            raise

    def lab(self):
        return self._only("kind", self._take_lab)

    def _take_lab(self):
        lab, self._next_lab = self._next_lab, None
        return lab or Lab()

    def _only(self, name, make):
        if self._cluster is None or self._name != name:
            self.close()
            self._name, self._cluster = name, make()
            try:
                self._cluster.up()
            except BaseException:
                self.close()
                raise
        return self._cluster

    def close(self):
        cluster, self._cluster = self._cluster, None
        if cluster:
            cluster.down()

    def close_all(self):
        self.close()
        if self._next_lab:
            self._next_lab.down()


def cluster_of(item):
    """Of a test, or of a module."""
    if "lab" in getattr(item, "fixturenames", ()):
        return "kind"
    if marker := item.get_closest_marker("cluster"):
        return marker.args[0]
    return item.callspec.params.get("node", PLAIN) if hasattr(item, "callspec") else PLAIN


def pytest_configure(config):
    config.addinivalue_line("markers", "new_cluster: needs a kubelet that no other test has used")
    config.addinivalue_line("markers", "last_on_cluster: leaves its cluster unfit for other tests")
    config.addinivalue_line("markers", "cluster(name): runs on that one of CLUSTERS")


def pytest_collection_modifyitems(items):
    def turn(item):
        first, last = (bool(item.get_closest_marker(name)) for name in ("new_cluster", "last_on_cluster"))
        return [*CLUSTERS, "kind"].index(cluster_of(item)), not first, last

    items.sort(key=turn)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when == "call":
        for name in item.funcargs.keys() & {"node", "lab", "dra", "host", "fleet"}:
            report.sections.append((f"the {name}", item.funcargs[name].report()))
    return report


@pytest.fixture(scope="session")
def clusters(request):
    if os.geteuid():
        pytest.fail("the end-to-end tests make namespaces and device nodes: run them as root", pytrace=False)
    # A cluster has a session of its own, and would outlive a run that a time limit ends.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    clusters = Clusters(lab_comes="kind" in map(cluster_of, request.session.items))
    yield clusters
    clusters.close_all()
    signal.signal(signal.SIGTERM, previous)


@pytest.fixture
def node(request, clusters):
    """A cluster with no pods and no gpuplug. Mark a test `on_both_runtimes` to repeat it on containerd 2."""
    if request.node.get_closest_marker("new_cluster"):
        clusters.close()
    node = clusters.node(cluster_of(request.node))
    yield node
    try:
        node.reset()
    except BaseException:
        clusters.close()
        raise


@pytest.fixture(scope="module")
def module_dra(request, clusters, roots):
    """gpuplug with DRA for a whole module, which names its `HOST` and `DRIVER_FLAGS`, and may mark its cluster."""
    node = clusters.node(cluster_of(request.node))
    try:
        node.load_image(roots["debian"], EXAMPLE_IMAGE)
        quick = {"GPUPLUG_SCAN_INTERVAL": 1, "GPUPLUG_HEALTH_QUIET": 1}
        dra = DraHost(
            node, request.module.HOST, request.module.DRIVER_FLAGS, quick | getattr(request.module, "ENV", {})
        )
        yield dra
        dra.uninstall()
    except BaseException:
        print(node.report())
        clusters.close()
        raise


@pytest.fixture
def dra(module_dra):
    """Every GPU is published and free. Afterwards, nothing may be left of the test's claims."""
    module_dra.restore_driver()
    yield module_dra
    try:
        module_dra.clear()
    except Exception:
        print(module_dra.report())
        raise


@pytest.fixture
def lab(clusters):
    """The kind cluster. Nodes keep what earlier tests gave them, so tests go from the least set-up to the most."""
    lab = clusters.lab()
    yield lab
    if lab.pods():
        lab.kubectl("delete", "pods", "--all")


@pytest.fixture(scope="session")
def roots(tmp_path_factory):
    """Folders for `node.load_image`, by layout: "debian" and "redhat"."""
    return images.build(tmp_path_factory.mktemp("images"))
