"""A pod is known by its cgroup, also while it has no process."""

import pytest

from deviceplugin.kubelet.pod_cgroups import pods_with_cgroups

UID = "0a1b2c3d-1111-4222-8333-444455556666"
ESCAPED = UID.replace("-", "_")


@pytest.mark.parametrize(
    "cgroup",
    [
        f"pids/kubepods/besteffort/pod{UID}",
        f"kubepods/pod{UID}",
        f"kubepods.slice/kubepods-pod{ESCAPED}.slice",
        f"kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{ESCAPED}.slice",
        f"kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod{ESCAPED}.slice",
    ],
)
def test_every_layout_of_the_kubelet_is_read(tmp_path, cgroup):
    assert pods_with_cgroups(str(tmp_path)) == set()
    (tmp_path / cgroup).mkdir(parents=True)
    assert pods_with_cgroups(str(tmp_path)) == {UID}
    (tmp_path / cgroup).rmdir()
    assert pods_with_cgroups(str(tmp_path)) == set()
