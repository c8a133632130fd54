"""The DRA driver publishes only for a kubelet that has registered it, and a restart loses nothing."""

from tests.e2e.cluster import wait_for
from tests.e2e.dra import DRIVER, UnservedDraHost
from tests.e2e.holds import GPUS


def test_gpus_move_only_once_the_kubelet_has_found_the_driver(node):
    """As on k0s, where the kubelet's folder is not the usual one."""

    def slices():
        found = node.items("resourceslice", f"spec.driver={DRIVER}")
        return [(one["metadata"]["resourceVersion"], len(one["spec"]["devices"])) for one in found]

    def reports(text):
        return any(text in path.read_text() for path in node.path("/run/gpuplug/dra").glob("*.json"))

    elsewhere = "--kubelet-registrar-directory-path", "/run/unwatched"
    host = UnservedDraHost(node, *elsewhere)
    try:
        host.wait_kept("the kubelet has not found /run/unwatched")
        assert not slices()

        assert host.driver.stop() == 0
        host.start_driver()
        wait_for("every GPU to be published", lambda: [count for _, count in slices()] == [GPUS])
        published = slices()

        assert host.driver.stop() == 0
        host.start_driver(*elsewhere)
        wait_for("a reconcile without a registration", lambda: reports("the kubelet has not found"))
        assert host.driver.stop() == 0
        host.start_driver()
        wait_for("a reconcile after the registration", lambda: reports('"registered": true'))
        assert (slices(), host.advertised()) == (published, set())
    finally:
        host.driver.stop()
        node.kubectl("delete", "resourceslices", "--all")
