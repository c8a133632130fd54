"""The hold scenes that depend most on the kubelet and the API server, on an older Kubernetes."""

import pytest

from tests.e2e import test_holds
from tests.e2e.cluster import OLD
from tests.e2e.test_holds import scene as scene
from tests.e2e.test_holds import shared as shared

pytestmark = [pytest.mark.cluster(OLD), pytest.mark.last_on_cluster]


@pytest.fixture(scope="module")
def node(clusters):
    yield clusters.node(OLD)
    clusters.close()


test_borrow_of_a_busy_gpu = test_holds.test_borrow_of_a_busy_gpu
test_disruption_budget_blocks_then_lifts = test_holds.test_disruption_budget_blocks_then_lifts
test_force_deleted_pod_whose_process_lives_on = test_holds.test_force_deleted_pod_whose_process_lives_on
test_gpu_used_only_by_an_init_container = test_holds.test_gpu_used_only_by_an_init_container
test_kubelet_restarted_in_mid_release = test_holds.test_kubelet_restarted_in_mid_release
